"""How to start and drive SGLang."""

import math
from pathlib import Path
from typing import Any

from rljob_api.memory import SERVER_SHARE
from rljob_worker.generation.backend import BackendConfig
from rljob_worker.generation.base import Sampling
from rljob_worker.generation.external.dialect import Launch, Post
from rljob_worker.generation.limits import ModelLimits

# Pausing returns before the scheduler has let go of the aborted requests. The flush waits until it has.
_FALL_IDLE = [Post("/pause_generation", {"mode": "abort"}), Post("/flush_cache?timeout=120")]
# It refuses input within a few tokens of its context's end, where an interrupted sample may have to go on.
_CONTEXT_MARGIN = 16


class Sglang:
    ready_route = "/model_info"  # its health route generates a token

    def launch(self, config: BackendConfig, folder: Path, port: int, key: str) -> Launch:
        spec, layout = config.spec, config.generation.layout
        defaults = ["--log-level-http=warning", "--grammar-backend=none", "--skip-server-warmup"]
        fixed = [
            *(f"--model-path={folder}", "--host=127.0.0.1", f"--port={port}", f"--admin-api-key={key}"),
            *(f"--device={config.accelerator}", f"--dtype={config.dtype}"),
            *(f"--tp-size={layout.tensor}", f"--pp-size={layout.pipeline}"),
            *("--sampling-defaults=openai", "--skip-tokenizer-init", "--incremental-streaming-output"),
        ]
        if tokens := spec.generation.max_cache_tokens:
            defaults += [f"--max-total-tokens={tokens}"]
        if (context := ModelLimits.read(folder).context) < math.inf:
            defaults += [f"--context-length={context + _CONTEXT_MARGIN}"]
        if config.shares_gpu:
            defaults += ["--enable-memory-saver", f"--mem-fraction-static={SERVER_SHARE}"]
        environment = {"SGLANG_HOST_IP": "127.0.0.1", "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1"}
        return Launch("sglang.launch_server", defaults, fixed, environment)

    def generate(self, tokens: list[int], count: int, seed: int, sampling: Sampling) -> Post:
        parameters = {
            "max_new_tokens": count,
            "sampling_seed": seed,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k or -1,
            "stop_token_ids": sampling.stop_token_ids,
        }
        body = {"input_ids": tokens, "sampling_params": parameters, "return_logprob": True, "stream": True}
        return Post("/generate", body)

    def tokens_of(self, event: dict[str, Any]) -> list[tuple[int, float]]:
        return [(token, logprob) for logprob, token, *_ in event["meta_info"].get("output_token_logprobs") or ()]

    def reload(self, folder: Path, asleep: bool) -> list[Post]:
        load = Post("/update_weights_from_disk", {"model_path": str(folder), "flush_cache": True})
        return [*([Post("/resume_memory_occupation")] if asleep else _FALL_IDLE), load, Post("/continue_generation")]

    def sleep(self) -> list[Post]:
        return [*_FALL_IDLE, Post("/release_memory_occupation")]
