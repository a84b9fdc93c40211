"""The replay buffer: the last steps' rollouts, and the choice of what a step trains on. On the first rank only."""

import base64
import random
from collections import deque
from dataclasses import asdict, dataclass, field, replace
from itertools import chain
from typing import Any

import numpy as np
import safetensors.numpy

from rljob_api.spec.monitoring import ReplaySpec
from rljob_worker.core.records import Episode, Example, Group, Sample, ToolCall, Trace, derive_seed
from rljob_worker.data.schedule import Schedule
from rljob_worker.training.hooks import Hook


@dataclass(frozen=True)
class ListedSample:
    """A sample as a selector sees it. Its lists have one entry for each sampled token."""

    token_ids: list[int]
    logprobs: list[float]
    versions: list[int]
    truncated: bool
    text: str
    rewards: dict[str, float | None] = field(default_factory=dict)
    # Unless it is just the prompt and these tokens.
    traces: tuple[Trace, ...] = field(default=(), repr=False, compare=False)
    episode: Episode | None = None
    routed: Trace | None = field(default=None, repr=False, compare=False)  # else, its trace if that has experts


@dataclass(frozen=True)
class ListedGroup:
    example: Example
    samples: tuple[ListedSample, ...]

    @property
    def prompt_ids(self) -> list[int]:
        return self.example.sequences[0].ids


class Replay:
    """With a selector, groups are kept as it sees them, so that it meets the same objects again."""

    def __init__(self, spec: ReplaySpec, select: Hook, schedule: Schedule, seed: int) -> None:
        self._from_step, self._select, self._schedule, self._seed = spec.from_step, select, schedule, seed
        self._steps: deque[list[Any]] = deque(maxlen=spec.keep_steps)

    def __len__(self) -> int:
        return sum(map(len, self._steps))

    def choose(self, step: int, fresh: list[Group]) -> list[Group]:
        """What the step trains on: the user's choice, or the fresh groups and as many kept ones at random."""
        if step < self._from_step:
            return fresh
        kept = list(chain.from_iterable(self._steps))
        self._keep(fresh)
        if not self._select:
            chooser = random.Random(derive_seed(self._seed, step, "replay"))
            return fresh + chooser.sample(kept, min(len(fresh), len(kept)))
        chosen = self._select.call(step, step, list(self._steps[-1]), kept)
        if not isinstance(chosen, list | tuple) or not all(isinstance(g, ListedGroup) and g.samples for g in chosen):
            raise self._select.error(f"returned {chosen!r:.80}. Return a list of the groups that it was given")
        return list(map(self._unlisted, chosen))

    def state(self) -> list[Any]:
        """Rows are saved by their number, since a resume reads the same data."""
        steps = (map(self._unlisted, step) if self._select else step for step in self._steps)
        return [[[g.example.epoch, g.example.row.id, list(map(_saved, g.samples))] for g in step] for step in steps]

    def load_state(self, state: list[Any]) -> None:
        for step in state:
            examples = [(self._schedule.example(epoch, row_id), samples) for epoch, row_id, samples in step]
            self._keep([Group(row, tuple(_loaded(each, row) for each in samples)) for row, samples in examples])

    def _keep(self, groups: list[Group]) -> None:
        self._steps.append(list(map(_listed, groups)) if self._select else groups)

    def _unlisted(self, group: ListedGroup) -> Group:
        samples = []
        for listed in group.samples:
            lists: list[Any] = [listed.token_ids, listed.logprobs, listed.versions]
            sample = Sample(listed.traces, listed.truncated, listed.text, listed.rewards, listed.episode)
            if not listed.traces and not listed.episode:
                trace = Trace.completing(group.prompt_ids, *lists)
                if listed.routed and np.array_equal(listed.routed.ids, trace.ids):
                    trace = replace(trace, experts=listed.routed.experts)
                sample = replace(sample, traces=(trace,))
            elif lists != _lists_of(sample):
                raise self._select.error(
                    "changed the tokens of an episode with several turns. Keep it, or leave it out"
                )
            samples.append(sample)
        return Group(group.example, tuple(samples))


def _lists_of(sample: Sample) -> list[Any]:
    return [values.tolist() for values in (sample.token_ids, sample.logprobs, sample.versions)]


def _listed(group: Group) -> ListedGroup:
    def listed(sample: Sample) -> ListedSample:
        token_ids, logprobs, versions = _lists_of(sample)
        plain = [trace.ids.tolist() for trace in sample.traces] == [group.prompt_ids + token_ids]
        traces = () if plain and not sample.episode else sample.traces
        routed = next((trace for trace in sample.traces if trace.experts is not None and not traces), None)
        rest = sample.truncated, sample.text, sample.rewards, traces, sample.episode, routed
        return ListedSample(token_ids, logprobs, versions, *rest)

    return ListedGroup(group.example, tuple(map(listed, group.samples)))


def _saved(sample: Sample) -> dict[str, Any]:
    traces = ({name: values for name, values in vars(t).items() if values is not None} for t in sample.traces)
    return vars(sample) | {
        "traces": [base64.b64encode(safetensors.numpy.save(arrays)).decode() for arrays in traces],
        "episode": asdict(sample.episode) if sample.episode else None,
    }


def _loaded(saved: dict[str, Any], example: Example) -> Sample:
    if "traces" in saved:
        traces = tuple(Trace(**safetensors.numpy.load(base64.b64decode(each))) for each in saved["traces"])
    else:  # release 0.1.0 wrote lists
        traces = (Trace.completing(example.sequences[0].ids, saved["token_ids"], saved["logprobs"], saved["versions"]),)
    episode = saved.get("episode")
    episode = episode and Episode(**episode | {"calls": tuple(ToolCall(**call) for call in episode["calls"])})
    return Sample(traces, saved["truncated"], saved["text"], saved["rewards"], episode)
