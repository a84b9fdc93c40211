"""The reward that a sample is trained on."""

import math
from collections.abc import Mapping, Sequence

from rljob_api.spec.rewards import RewardSpec


def error_key(spec: RewardSpec) -> str:
    """Among a sample's rewards: 1 where this reward failed, else 0. Its mean is the reward's error rate."""
    return f"{spec.key}/error"


def is_unjudged(specs: Sequence[RewardSpec], rewards: Mapping[str, float | None]) -> bool:
    """A sandbox or a judge that counts has failed, so the sum is unknown."""
    return any(spec.weight and spec.errors_are_ours and rewards.get(error_key(spec)) for spec in specs)


def reaches(reward: float, threshold: float) -> bool:
    """Weights of 0.7, 0.2 and 0.1 add up to just under 1."""
    return reward >= threshold or math.isclose(reward, threshold)


def total_reward(specs: Sequence[RewardSpec], rewards: Mapping[str, float | None]) -> float | None:
    """The weighted sum, or None if no reward with a weight applies. One that failed adds its errorScore."""
    weighted = [spec for spec in specs if spec.weight]
    if is_unjudged(specs, rewards):
        return None
    scores = (spec.error_score if rewards.get(error_key(spec)) else rewards.get(spec.key) for spec in weighted)
    terms = [spec.weight * score for spec, score in zip(weighted, scores, strict=True) if score is not None]
    return sum(terms, 0.0) if terms or not weighted else None
