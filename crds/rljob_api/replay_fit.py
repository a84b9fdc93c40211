"""What vLLM and SGLang need in order to tell which experts they chose."""

from collections.abc import Mapping
from typing import Any

from rljob_api.dimensions import Dimensions
from rljob_api.errors import ManifestError
from rljob_api.plan import Generation
from rljob_api.spec import RLJobSpec


def check_served_replay(spec: RLJobSpec, generation: Generation, config: Mapping[str, Any] | None = None) -> None:
    """`config` is the actor's config.json, if it is at hand."""
    if not spec.algorithm.routing_replay or generation.backend == "hf":
        return
    sizes = Dimensions.read(config or {})
    if config and not (sizes and sizes.expert_parameters):
        problem = "the actor's config.json names no experts. Remove it"
    elif generation.backend == "vllm" and generation.layout.pipeline > 1:
        problem = "vllm does not name its experts with p above 1. Give its devices to m, or use sglang"
    elif generation.backend == "vllm" and (spec.sampling.top_p < 1 or spec.sampling.top_k):
        problem = (
            "where vllm names its experts, it cannot give log-probabilities from before topP and topK. "
            "Leave those out, or use sglang or hf"
        )
    else:
        return
    raise ManifestError(f"spec.algorithm.routingReplay: {problem}.")
