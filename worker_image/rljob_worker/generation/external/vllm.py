"""How to start and drive vLLM."""

import base64
import io
import os
import secrets
from pathlib import Path
from typing import Any

import numpy as np

from rljob_api.memory import SERVER_SHARE
from rljob_worker.generation.backend import BackendConfig
from rljob_worker.generation.external.dialect import Ask, Event, Launch, Post
from rljob_worker.generation.limits import ModelLimits

_NAME = "actor"
_BLOCK_TOKENS = 32
_SECOND_RUNNER = "VLLM_USE_V2_MODEL_RUNNER"
_PLUGINS = Path(__file__).parent / "plugins"


class Vllm:
    ready_route = "/health"
    only_repeats_placeholders = False

    def launch(self, config: BackendConfig, folder: Path, port: int, key: str) -> Launch:
        spec, layout = config.spec, config.generation.layout
        defaults = ["serve", str(folder), "--max-model-len=auto", "--disable-uvicorn-access-log"]
        fixed = [
            *("--host=127.0.0.1", f"--port={port}", f"--served-model-name={_NAME}", f"--dtype={config.dtype}"),
            *(f"--tensor-parallel-size={layout.tensor}", f"--pipeline-parallel-size={layout.pipeline}"),
            *("--generation-config=vllm", "--enable-scale-out"),  # the second opens the route that takes token ids
            f"--seed={secrets.randbits(31)}",  # or all servers would draw alike for requests that have none
        ]
        if ModelLimits.read(folder).placeholder is None:
            fixed += ["--skip-tokenizer-init"]  # only a processor of images needs it
        # Development mode opens the routes that pause, reload and sleep.
        environment = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"}
        if spec.algorithm.routing_replay:
            fixed += ["--logprobs-mode=processed_logprobs", "--enable-return-routed-experts"]
            environment[_SECOND_RUNNER] = "1"  # the first records no experts
        elif spec.sampling.top_p < 1 or spec.sampling.top_k:
            fixed += ["--logprobs-mode=processed_logits", "--logits-processors=rljob_vllm_logits:LogSoftmax"]
            paths = [str(_PLUGINS), *filter(None, [os.environ.get("PYTHONPATH")])]
            # The second model runner would call the processor before it applies the temperature.
            environment |= {"PYTHONPATH": os.pathsep.join(paths), _SECOND_RUNNER: "0"}
        else:
            fixed += ["--logprobs-mode=processed_logprobs"]
            # The second model runner has been checked against our log-probabilities only in Triton's interpreter.
            environment[_SECOND_RUNNER] = os.environ.get(_SECOND_RUNNER, "0")
        if tokens := spec.generation.max_cache_tokens:
            defaults += [f"--block-size={_BLOCK_TOKENS}", f"--num-gpu-blocks-override={tokens // _BLOCK_TOKENS + 1}"]
        if config.shares_gpu:
            defaults += ["--enable-sleep-mode", f"--gpu-memory-utilization={SERVER_SHARE}"]
        return Launch("vllm.entrypoints.cli.main", defaults, fixed, environment)

    def generate(self, ask: Ask) -> Post:
        greedy = ask.sampling.temperature == 0  # at 0 vLLM would skip our logits processor
        parameters = {
            "max_tokens": ask.count,
            "seed": ask.seed,
            "temperature": 1.0 if greedy else ask.sampling.temperature,
            "top_p": ask.sampling.top_p,
            "top_k": 1 if greedy else ask.sampling.top_k,
            "stop_token_ids": ask.sampling.stop_token_ids,
            "ignore_eos": True,
            "detokenize": False,
            "logprobs": 0,
            "logit_bias": ask.logit_bias,
            # Once it records experts, it sends them whether they are wanted or not.
            "routed_experts_prompt_start": len(ask.tokens) if ask.experts_from is None else ask.experts_from,
        }
        body = {"model": _NAME, "token_ids": ask.tokens, "sampling_params": parameters, "stream": True}
        if ask.images:
            parts = [{"type": "image_url", "url": url} for url in ask.images]
            body |= {"content_parts": parts, "return_token_ids": True}
        return Post("/inference/v1/generate", body)

    def read(self, event: dict[str, Any]) -> Event:
        (choice,) = event["choices"]
        tokens, reason, experts = choice["token_ids"], choice["finish_reason"], choice.get("routed_experts")
        logprobs = [each["logprob"] for each in choice["logprobs"]["content"]] if tokens else []
        return Event(
            stream_id=event["request_id"],
            tokens=list(zip(tokens or (), logprobs, strict=True)),
            end=None if not reason else "aborted" if reason == "abort" else "done",
            experts=np.load(io.BytesIO(base64.b64decode(experts))) if experts else None,
            prompt=event.get("prompt_token_ids"),
        )

    def abort(self, stream_id: str) -> Post:
        return Post("/abort_requests", {"request_ids": [stream_id]})

    def reload(self, folder: Path, asleep: bool) -> list[Post]:
        load = Post("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}})
        if asleep:
            return [Post("/wake_up?tags=weights"), load, Post("/wake_up"), Post("/reset_prefix_cache")]
        return [Post("/pause?mode=abort"), load, Post("/reset_prefix_cache"), Post("/resume")]

    def sleep(self) -> list[Post]:
        return [Post("/sleep?level=2")]
