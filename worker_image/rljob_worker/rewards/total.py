"""The reward that a sample is trained on."""

from collections.abc import Mapping, Sequence

from rljob_api.spec.rewards import RewardSpec


def error_key(spec: RewardSpec) -> str:
    """Among a sample's rewards: 1 where this reward failed, else 0. Its mean is the reward's error rate."""
    return f"{spec.key}/error"


def total_reward(specs: Sequence[RewardSpec], rewards: Mapping[str, float | None]) -> float:
    """The weighted sum. A reward that does not apply adds nothing, and one that failed adds its errorScore."""
    scores = (spec.error_score if rewards.get(error_key(spec)) else rewards.get(spec.key) for spec in specs)
    return sum((spec.weight * (score or 0.0) for spec, score in zip(specs, scores, strict=True)), 0.0)
