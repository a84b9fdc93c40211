"""How to start and drive vLLM."""

import os
from pathlib import Path
from typing import Any

from rljob_api.memory import SERVER_SHARE
from rljob_worker.generation.backend import BackendConfig
from rljob_worker.generation.base import Sampling
from rljob_worker.generation.external.dialect import Launch, Post

_NAME = "actor"
_BLOCK_TOKENS = 32
_SECOND_RUNNER = "VLLM_USE_V2_MODEL_RUNNER"
_PLUGINS = Path(__file__).parent / "plugins"


class Vllm:
    ready_route = "/health"

    def launch(self, config: BackendConfig, folder: Path, port: int, key: str) -> Launch:
        spec, layout = config.spec, config.generation.layout
        defaults = ["serve", str(folder), "--max-model-len=auto", "--disable-uvicorn-access-log"]
        fixed = [
            *("--host=127.0.0.1", f"--port={port}", f"--served-model-name={_NAME}", f"--dtype={config.dtype}"),
            *(f"--tensor-parallel-size={layout.tensor}", f"--pipeline-parallel-size={layout.pipeline}"),
            *("--generation-config=vllm", "--skip-tokenizer-init"),
        ]
        # Development mode opens the routes that pause, reload and sleep.
        environment = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"}
        if spec.sampling.top_p < 1 or spec.sampling.top_k:
            fixed += ["--logprobs-mode=processed_logits", "--logits-processors=rljob_vllm_logits:LogSoftmax"]
            paths = [str(_PLUGINS), *filter(None, [os.environ.get("PYTHONPATH")])]
            # The second model runner would call the processor before it applies the temperature.
            environment |= {"PYTHONPATH": os.pathsep.join(paths), _SECOND_RUNNER: "0"}
        else:
            fixed += ["--logprobs-mode=processed_logprobs"]
            # The second model runner needs a GPU, so its log-probabilities have not been checked against ours.
            environment[_SECOND_RUNNER] = os.environ.get(_SECOND_RUNNER, "0")
        if tokens := spec.generation.max_cache_tokens:
            defaults += [f"--block-size={_BLOCK_TOKENS}", f"--num-gpu-blocks-override={tokens // _BLOCK_TOKENS + 1}"]
        if config.shares_gpu:
            defaults += ["--enable-sleep-mode", f"--gpu-memory-utilization={SERVER_SHARE}"]
        return Launch("vllm.entrypoints.cli.main", defaults, fixed, environment)

    def generate(self, tokens: list[int], count: int, seed: int, sampling: Sampling) -> Post:
        greedy = sampling.temperature == 0  # at 0 vLLM would skip our logits processor
        body = {
            "model": _NAME,
            "prompt": tokens,
            "max_tokens": count,
            "seed": seed,
            "temperature": 1.0 if greedy else sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": 1 if greedy else sampling.top_k,
            "stop_token_ids": sampling.stop_token_ids,
            "ignore_eos": True,
            "logprobs": 0,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
            "stream": True,
        }
        return Post("/v1/completions", body)

    def tokens_of(self, event: dict[str, Any]) -> list[tuple[int, float]]:
        (choice,) = event["choices"]
        if not choice.get("token_ids"):
            return []
        return list(zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True))

    def reload(self, folder: Path, asleep: bool) -> list[Post]:
        load = Post("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}})
        if asleep:
            return [Post("/wake_up?tags=weights"), load, Post("/wake_up"), Post("/reset_prefix_cache")]
        return [Post("/pause?mode=abort"), load, Post("/reset_prefix_cache"), Post("/resume")]

    def sleep(self) -> list[Post]:
        return [Post("/sleep?level=2")]
