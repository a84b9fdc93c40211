"""The learning-rate schedule. It is a pure function of the step, so a checkpoint need not hold it."""

import math

from rljob_api.spec.models import OptimizerSpec


def learning_rate(optimizer: OptimizerSpec, step: int, total_steps: int) -> float:
    """The rate of `step`, counted from 1. Warm-up starts above 0 and decay stops above its floor: no step is idle."""
    warmup = optimizer.warmup_steps or math.ceil(round((optimizer.warmup_ratio or 0) * total_steps, 6))
    if step <= warmup:
        return optimizer.learning_rate * step / warmup
    if optimizer.schedule == "constant":
        return optimizer.learning_rate
    progress = (step - 1 - warmup) / (total_steps - warmup)
    left = 1 - progress if optimizer.schedule == "linear" else (1 + math.cos(math.pi * progress)) / 2
    floor = optimizer.min_learning_rate_ratio
    return optimizer.learning_rate * (floor + (1 - floor) * left)
