"""How many processes run a job's episodes, and each one's part of its rewards' concurrency."""

import math

from rljob_api.spec import RLJobSpec
from rljob_api.spec.endpoint import CONCURRENT_REQUESTS
from rljob_api.spec.rewards import RewardSpec

# One process is given about this much of what is under way at once. It takes a few seconds of a core to get through.
_SAMPLES_EACH = 1024
_TOKENS_EACH = 8 << 20


def episode_processes(spec: RLJobSpec, cpus: int) -> int:
    if spec.generation.episode_processes:
        return spec.generation.episode_processes
    rows = spec.batch_size * (spec.algorithm.max_staleness + 1)
    samples = rows * spec.algorithm.samples_per_prompt
    needed = math.ceil(max(samples / _SAMPLES_EACH, samples * spec.sampling.max_new_tokens / _TOKENS_EACH))
    if spec.agent:
        needed = max(needed, math.ceil(samples / spec.agent.concurrency))
    return min(needed, rows, cpus, *filter(None, map(_concurrency, spec.rewards)))


def rewards_of_process(spec: RLJobSpec, index: int, count: int) -> list[RewardSpec]:
    """A limit that protects a service or a function's state holds for the job, not for each process."""
    return [
        reward.model_copy(update={"concurrency": len(range(index, limit, count)) or 1}) if limit else reward
        for reward, limit in zip(spec.rewards, map(_concurrency, spec.rewards), strict=True)
    ]


def _concurrency(reward: RewardSpec) -> int | None:
    return reward.concurrency or (CONCURRENT_REQUESTS if reward.url else None)
