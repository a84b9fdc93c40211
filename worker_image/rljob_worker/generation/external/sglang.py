"""How to start and drive SGLang."""

import base64
import math
from pathlib import Path
from typing import Any

import numpy as np

from rljob_api.memory import SERVER_SHARE
from rljob_worker.generation.backend import BackendConfig
from rljob_worker.generation.external.dialect import Ask, Event, Launch, Post
from rljob_worker.generation.limits import ModelLimits

# Pausing returns before the scheduler has let go of the aborted requests. The flush waits until it has.
_FALL_IDLE = [Post("/pause_generation", {"mode": "abort"}), Post("/flush_cache?timeout=120")]
# It refuses input within a few tokens of its context's end, where an interrupted sample may have to go on.
_CONTEXT_MARGIN = 16
_MOST_OF_THE_FREE = 0.85  # the rest is for its activations


class Sglang:
    ready_route = "/model_info"  # its health route generates a token
    only_repeats_placeholders = True

    def launch(self, config: BackendConfig, folder: Path, port: int, key: str) -> Launch:
        spec, layout = config.spec, config.generation.layout
        defaults = ["--log-level-http=warning", "--grammar-backend=none", "--skip-server-warmup"]
        fixed = [
            *(f"--model-path={folder}", "--host=127.0.0.1", f"--port={port}", f"--admin-api-key={key}"),
            *(f"--device={config.accelerator}", f"--dtype={config.dtype}"),
            *(f"--tp-size={layout.tensor}", f"--pp-size={layout.pipeline}"),
            *("--sampling-defaults=openai", "--skip-tokenizer-init", "--incremental-streaming-output"),
        ]
        if spec.algorithm.routing_replay:
            fixed += ["--enable-return-routed-experts"]
        if tokens := spec.generation.max_cache_tokens:
            defaults += [f"--max-total-tokens={tokens}"]
        if (context := ModelLimits.read(folder).context) < math.inf:
            defaults += [f"--context-length={context + _CONTEXT_MARGIN}"]
        environment = {"SGLANG_HOST_IP": "127.0.0.1", "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1"}
        if config.shares_gpu:
            import torch  # only a trainer shares its GPU, and has imported it already

            # Its fraction is of the memory that is free as it starts.
            free, total = torch.cuda.mem_get_info(config.first_device)
            fraction = min(SERVER_SHARE * total / free, _MOST_OF_THE_FREE)
            defaults += ["--enable-memory-saver", f"--mem-fraction-static={fraction:.3f}"]
            # Ranks hold unequal amounts. Without the check it goes by the fullest of its GPUs.
            environment["SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK"] = "0"
        return Launch("sglang.launch_server", defaults, fixed, environment)

    def generate(self, ask: Ask) -> Post:
        parameters = {
            "max_new_tokens": ask.count,
            "sampling_seed": ask.seed,
            "temperature": ask.sampling.temperature,
            "top_p": ask.sampling.top_p,
            "top_k": ask.sampling.top_k or -1,
            "stop_token_ids": ask.sampling.stop_token_ids,
            "logit_bias": ask.logit_bias,
        }
        body = {"input_ids": ask.tokens, "sampling_params": parameters, "return_logprob": True, "stream": True}
        if ask.experts_from is not None:
            body |= {"return_routed_experts": True, "routed_experts_start_len": ask.experts_from}
        if ask.images:
            body |= {"image_data": ask.images, "return_prompt_token_ids": True}
        return Post("/generate", body)

    def read(self, event: dict[str, Any]) -> Event:
        told = event["meta_info"]
        reason, experts = told.get("finish_reason"), told.get("routed_experts")
        return Event(
            stream_id=told["id"],
            tokens=[(token, logprob) for logprob, token, *_ in told.get("output_token_logprobs") or ()],
            end=None if not reason else "aborted" if reason["type"] == "abort" else "done",
            experts=np.frombuffer(base64.b64decode(experts), np.int32) if experts else None,
            prompt=event.get("prompt_token_ids"),
        )

    def abort(self, stream_id: str) -> Post:
        return Post("/abort_request", {"rid": stream_id})

    def reload(self, folder: Path, asleep: bool) -> list[Post]:
        load = Post("/update_weights_from_disk", {"model_path": str(folder), "flush_cache": True})
        return [*([Post("/resume_memory_occupation")] if asleep else _FALL_IDLE), load, Post("/continue_generation")]

    def sleep(self) -> list[Post]:
        return [*_FALL_IDLE, Post("/release_memory_occupation")]
