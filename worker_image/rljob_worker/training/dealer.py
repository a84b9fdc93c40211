"""Makes the ranks' batches of what the first rank has read or sampled, if it can while the step before trains."""

import copy
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from itertools import chain
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from rljob_worker.core.batch import Batch
from rljob_worker.core.dealing import Arrays, Placement, deal
from rljob_worker.core.records import Group, Trace
from rljob_worker.core.share import Images, Share
from rljob_worker.data.dataset import Dataset
from rljob_worker.runtime.ranks import Ranks

Dealt = tuple[Batch, list[Trace]]  # and on the first rank, what its sequences were made of
_T = TypeVar("_T")


class Dealer:
    """Every method is a collective. With no `place`, every rank gets the whole batch."""

    def __init__(self, ranks: Ranks, place: Placement | None) -> None:
        self._ranks, self._place = ranks, place
        self._sending = ranks  # those of the thread that it is used in
        self._aside = ranks.for_another_thread()

    def ahead(self, work: Callable[["Dealer"], _T]) -> Future[_T]:
        """One at a time. The thread does not keep the process alive: it may be waiting for a rank that has stopped."""
        result: Future[_T] = Future()
        dealer = copy.copy(self)
        dealer._sending = self._aside

        def run() -> None:
            try:
                result.set_result(work(dealer))
            except BaseException as error:
                result.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        return result

    def rows(self, dataset: Dataset, row_ids: Sequence[int]) -> Batch:
        """Each row is a group. Preference pairs stay whole, with the chosen sequence first."""
        read = map(dataset.arrays, row_ids if self._ranks.is_first else ())
        groups: list[list[Arrays]] = [
            [{"tokens": ids, "loss_mask": mask} for ids, mask in sequences] for sequences in read
        ]
        images: Images = ()
        if dataset.has_images and self._ranks.is_first:
            shown = zip((dataset.row(row_id).images for row_id in row_ids), groups, strict=True)
            images = tuple(own for own, group in shown for _ in group)
        return self._deal(groups, images, whole_groups=any(len(group) > 1 for group in groups))

    def tokens(self, groups: Sequence[Group], step: int) -> Dealt:
        """The bulk of a batch of samples, which is known before their rewards and the choice among them are."""
        traces = [[trace for sample in group.samples for trace in sample.traces] for group in groups]
        width = max((t.experts.shape[1] for each in traces for t in each if t.experts is not None), default=0)
        shown = zip(groups, traces, strict=True)
        images = tuple(group.example.row.images for group, each in shown for _ in each)
        batch = self._deal([[_arrays(trace, width) for trace in each] for each in traces], images)
        if len(batch):
            versions = batch.per_token["staleness"].numpy()
            np.subtract(step - 1, versions, out=versions)
        return batch, list(chain.from_iterable(traces))

    def samples(self, groups: Sequence[Group], rewards: list[float], step: int, dealt: Dealt | None = None) -> Batch:
        """`dealt` is used if it has all of their tokens."""
        samples = [(number, sample) for number, group in enumerate(groups) for sample in group.samples]
        traces = [trace for _, sample in samples for trace in sample.traces]
        places = {trace: place for place, trace in enumerate(dealt[1] if dealt else ())}
        found = [places[trace] for trace in traces] if places.keys() >= set(traces) else None
        facts = [(number, len(sample.traces), sample.truncated) for number, sample in samples]
        found, facts, rewards = self._ranks.broadcast((found, facts, rewards))
        if dealt and found is not None:
            batch = dealt[0] if found == list(range(len(dealt[0]))) else dealt[0].select(found)
        else:
            batch, _ = self.tokens(groups, step)
        numbers, sequences, truncated = torch.tensor(facts, dtype=torch.long).view(-1, 3).unbind(1)
        episodes = torch.repeat_interleave(sequences)
        return replace(batch, groups=numbers[episodes]).with_per_sequence(
            reward=torch.tensor(rewards, dtype=torch.float64)[episodes],
            truncated=truncated.bool()[episodes],
            episode=episodes,
        )

    def _deal(self, groups: list[list[Arrays]], images: Images, whole_groups: bool = False) -> Batch:
        batch = deal(groups, self._place, self._sending, whole_groups, images)
        return replace(batch, ranks=self._ranks) if isinstance(batch, Share) else batch


def _arrays(trace: Trace, experts_each: int) -> Arrays:
    """Its versions become its staleness once they are dealt."""
    names: dict[str, NDArray] = {"tokens": trace.ids, "loss_mask": trace.loss_mask}
    if experts_each:
        names["experts"] = np.full((len(trace.ids), experts_each), -1, np.int16)
        if trace.experts is not None:  # a replay selector may have written the tokens
            names["experts"][:-1] = trace.experts
    return names | {"sampled_logprobs": trace.logprobs, "staleness": trace.versions}
