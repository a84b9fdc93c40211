"""The bound on how far generation runs ahead, whenever and in whatever order episodes finish."""

import random
from concurrent.futures import Future

import pytest

from rljob_worker.core.records import Example, Group, Row, Sample, Trace
from rljob_worker.rollouts.admission import Admission

BATCH, STEPS = 3, 12


class Numbers:
    """A schedule of rows 0, 1, 2 and so on."""

    total_steps = STEPS

    def batch(self, number):
        return [Example(Row(number * BATCH + n, "rows", ""), ()) for n in range(BATCH)]


class Episodes:
    """Each samples from the oldest weights that it may: those at its start."""

    def __init__(self, staleness, version=0):
        self.started, self._running = [], {}
        self.admission = Admission(Numbers(), staleness, self._start)
        self.admission.batches_taken = version
        self.publish(version)

    def publish(self, version):
        self._version = version
        self.admission.advance(version)

    def take(self, chance):
        while self.admission.awaited():
            for future in [future for future in self._running if chance.random() < 0.3]:
                example, version = self._running.pop(future)
                future.set_result(Group(example, (Sample((Trace.completing([0], [1], [0.0], [version]),), False, ""),)))
        return self.admission.take()

    def _start(self, example):
        self.started.append(example.row.id)
        self._running[future := Future()] = example, self._version
        return future


@pytest.mark.parametrize("staleness", [0, 1, 4])
@pytest.mark.parametrize("resumed_at", [0, 5])
def test_rows_are_trained_in_order_within_the_bound_and_none_is_wasted(staleness, resumed_at):
    episodes, chance, trained = Episodes(staleness, resumed_at), random.Random(0), []
    for version in range(resumed_at, STEPS):
        assert resumed_at * BATCH + len(episodes.started) == min(version + staleness + 1, STEPS) * BATCH
        groups = episodes.take(chance)
        assert all(version - group.samples[0].versions[0] <= staleness for group in groups)
        trained += [group.example.row.id for group in groups]
        episodes.publish(version + 1)
    assert trained == episodes.started == list(range(resumed_at * BATCH, STEPS * BATCH))


def test_rows_that_got_too_old_are_counted_and_sampled_again_in_their_places():
    episodes = Episodes(staleness=1)
    episodes.publish(1)
    episodes.publish(2)  # two steps that took no batch
    groups = episodes.take(random.Random(0))
    assert [(group.example.row.id, group.samples[0].versions) for group in groups] == [(0, [2]), (1, [2]), (2, [2])]
    assert episodes.admission.dropped_rows == BATCH


def test_a_step_that_resamples_gets_further_batches():
    episodes, chance = Episodes(staleness=0), random.Random(0)
    assert [episodes.take(chance)[0].example.row.id for _ in range(3)] == [0, BATCH, 2 * BATCH]
