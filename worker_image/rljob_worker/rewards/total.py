"""The reward that a sample is trained on."""

from collections.abc import Mapping, Sequence

from rljob_api.spec.rewards import RewardSpec


def error_key(spec: RewardSpec) -> str:
    """Among a sample's rewards: 1 where this reward failed, else 0. Its mean is the reward's error rate."""
    return f"{spec.key}/error"


def total_reward(specs: Sequence[RewardSpec], rewards: Mapping[str, float | None]) -> float | None:
    """The weighted sum, or None if no reward with a weight applies. One that failed adds its errorScore."""
    weighted = [spec for spec in specs if spec.weight]
    if any(spec.errors_are_ours and rewards.get(error_key(spec)) for spec in weighted):
        return None
    scores = (spec.error_score if rewards.get(error_key(spec)) else rewards.get(spec.key) for spec in weighted)
    terms = [spec.weight * score for spec, score in zip(weighted, scores, strict=True) if score is not None]
    return sum(terms, 0.0) if terms or not weighted else None
