"""The part of `spec.generation` that chooses and sets up what generates."""

from typing import Literal

from pydantic import Field

from rljob_api.allocation import GenerationBackend
from rljob_api.errors import ManifestError
from rljob_api.spec.base import Section
from rljob_api.spec.sampling import SamplingSpec

_OWN_FLAGS = {
    flag: reason
    for flags, reason in {
        "--host --port --api-key --admin-api-key": "The server listens on loopback, behind the job's token.",
        "--model --model-path --served-model-name --dtype": "It comes from spec.models.actor.",
        "--tensor-parallel-size -tp --tp-size --tp --pipeline-parallel-size -pp --pp-size --data-parallel-size -dp "
        "--dp-size": "It comes from spec.allocation.",
        "--logprobs-mode --logits-processors --generation-config --override-generation-config --sampling-defaults "
        "--preferred-sampling-params": "Sampling comes from spec.sampling alone, so that training can match it.",
    }.items()
    for flag in flags.split()
}


class GeneratorSpec(Section):
    backend: GenerationBackend | None = Field(
        None, description="What generates. Left out: the one in the allocation, or else hf, the built-in one."
    )
    args: list[str] = Field([], max_length=128, description="vllm, sglang: further command-line arguments.")
    weight_sync: Literal["http", "storage"] = Field("http", description="How servers get new weights.")
    max_cache_tokens: int | None = Field(
        None, ge=16, description="How many tokens' keys and values one generator may hold at once."
    )
    timeout_seconds: int = Field(
        300,
        ge=2,
        description="A server that has work and produces no token for this long is replaced. One that does not "
        "answer at all loses its requests after 20 seconds, or after this long if that is less.",
    )
    episode_processes: int | None = Field(
        None,
        ge=1,
        le=256,
        description="How many processes of the first trainer pod call the servers and the rewards. "
        "Left out: as many as the samples under way need, up to its cores.",
    )
    staging_size: str | None = Field(
        None,
        pattern=r"^[1-9][0-9]{0,15}([KMGT]i|[kMGT])?$",
        description="Local disk for weights in transit, on each server and the first trainer pod, such as 40Gi. "
        "It holds two copies of the actor in its dtype. Left out: what the node has free.",
    )

    def check_backend(self, backend: str, sampling: SamplingSpec) -> None:
        """Refuses what this backend would ignore, or would take to mean something else than the others do."""
        if backend == "hf" and self.args:
            raise ManifestError(
                "spec.generation.args: the built-in generator takes none. They are for vllm and sglang."
            )
        for index, argument in enumerate(self.args):
            flag = argument.partition("=")[0].replace("_", "-")
            if flag in _OWN_FLAGS:
                raise ManifestError(f"spec.generation.args[{index}]: remove {flag}. {_OWN_FLAGS[flag]}")
        if backend == "vllm" and sampling.temperature and not 0.01 <= sampling.temperature <= 2:
            raise ManifestError(
                "spec.sampling.temperature: vllm takes 0, or 0.01 to 2. Change it, or use sglang or hf."
            )
        if backend == "sglang" and sampling.top_k and sampling.top_p < 1:
            raise ManifestError(
                "spec.sampling.topP: sglang takes it as a share of all tokens, and the other backends of the topK "
                "likeliest. Keep one of the two, or use vllm or hf."
            )
