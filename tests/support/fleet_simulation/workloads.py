"""Seeded jobs whose completions lengthen as they train."""

import math
import random
from dataclasses import dataclass
from functools import cached_property

SAMPLES = 8
PROMPT_TOKENS = 300


@dataclass(frozen=True)
class Workload:
    seed: int = 0
    steps: int = 200
    groups: int = 64  # in a batch
    staleness: int = 1
    trainer_devices: int = 8
    devices_each: int = 1
    first_servers: int = 4  # the user's guess
    max_servers: int = 32
    room: int = 32  # servers that the cluster can place
    startup_seconds: float = 120
    transfer_seconds: float = 5  # of a version's weights
    first_tokens: float = 600  # a completion's median length at the start
    growth: float = 4  # and how many times longer it gets
    spread: float = 0.5  # of the lengths' logarithms
    # One pass of a server, which gives each running sample a token: by itself, per sample and per token in the cache.
    pass_seconds: float = 0.008
    sample_seconds: float = 6e-5
    cached_seconds: float = 3e-8
    cache_tokens: int = 400_000
    train_token_seconds: float = 4e-4  # on one device
    reward_seconds: float = 0.1  # for a group
    reward_concurrency: int = 16
    turns: int = 1
    tool_seconds: float = 0

    @cached_property
    def shapes(self) -> list[list[tuple[int, float, float]]]:
        """By batch and group: its longest sample, and its mean samples and cached tokens. The same for every fleet."""
        rng, limit = random.Random(self.seed), 4 * self.first_tokens * self.growth

        def group(median: float) -> tuple[int, float, float]:
            own = median * rng.lognormvariate(0, self.spread)
            lengths = [math.ceil(min(own * rng.lognormvariate(0, self.spread), limit)) for _ in range(SAMPLES)]
            longest = max(lengths)
            return longest, sum(lengths) / longest, PROMPT_TOKENS + sum(n * n / 2 for n in lengths) / longest

        medians = (self.first_tokens * (1 + (self.growth - 1) * step / self.steps) for step in range(self.steps))
        return [[group(median) for _ in range(self.groups)] for median in medians]

    def train_seconds(self, batch: int) -> float:
        tokens = sum(PROMPT_TOKENS + longest * running for longest, running, _ in self.shapes[batch])
        return 2 + tokens * self.train_token_seconds / self.trainer_devices


def drawn(seed: int) -> Workload:
    """One in six each has slow rewards, slow tools, and a cluster with little room."""
    rng = random.Random(seed)
    size, devices_each = rng.choice([(0.4, 1), (1, 1), (1, 1), (2, 2), (4.5, 4)])  # against a model of 7B
    trainer_devices, each = rng.choice([4, 8, 16]) * devices_each, size / devices_each
    trouble = [
        {"reward_seconds": rng.uniform(5, 30), "reward_concurrency": rng.choice([8, 16, 64])},
        {"turns": 3, "tool_seconds": rng.uniform(3, 20)},
        {"room": rng.randint(4, 8)},
    ]
    return Workload(
        seed=seed,
        steps=rng.choice([150, 200, 300]),
        groups=rng.choice([32, 64, 128]),
        staleness=rng.choice([0, 1, 1, 2, 4]),
        trainer_devices=trainer_devices,
        devices_each=devices_each,
        first_servers=rng.choice([1, trainer_devices // devices_each, trainer_devices // devices_each // 2]),
        startup_seconds=rng.uniform(60, 600),
        transfer_seconds=rng.uniform(1, 6) * size,
        first_tokens=rng.uniform(200, 1200),
        growth=rng.uniform(2, 8),
        spread=rng.uniform(0.3, 0.6),
        pass_seconds=rng.uniform(0.005, 0.012) * max(each, 0.7),
        sample_seconds=rng.uniform(4e-5, 12e-5) * each,
        cached_seconds=rng.uniform(2e-8, 6e-8) * each,
        cache_tokens=rng.choice([150_000, 400_000, 800_000]),
        train_token_seconds=rng.uniform(1.2e-4, 3e-4) * size,
        **(trouble[seed % 6] if seed % 6 < len(trouble) else {}),
    )
