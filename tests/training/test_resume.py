"""A job that is asked to stop, and then resumed, equals an unbroken one."""

import os

import pytest
import torch

from rljob_api.validation import parse_spec
from rljob_worker.runtime.reporting import Preempted, Reporter
from rljob_worker.training.session import run_trainer
from tests.algorithms.steps import assignment_in
from tests.algorithms.toy import toy_spec, weights_in, without_costs
from tests.support.jobs import read_rows
from tests.support.ranks import run_ranks

STATEFUL = """
import random

import numpy
import torch
from rljob_worker.algorithms.grpo import Grpo

class Stateful(Grpo):
    seen = 0

    def prepare(self, batch, models):
        self.seen += len(batch)
        self.stats.set({"seen": self.seen})
        noisy = batch.per_sequence["reward"] + torch.rand(len(batch)) + random.random()
        return super().prepare(batch.with_per_sequence(reward=noisy), models)

    def state(self):
        return {"seen": self.seen}

    def load_state(self, state):
        self.seen = state["seen"]

def draw(step):
    return {"drawn": random.random() + numpy.random.rand() + torch.rand(()).item()}
"""


class Stopping(Reporter):
    """Is asked to stop when the rank begins an activity for the nth time."""

    def __init__(self, activity, times):
        super().__init__()
        self.activity, self.left = activity, times

    def progress(self, activity=""):
        self.left -= activity == self.activity

    @property
    def stop_requested(self):
        return self.left <= 0


def run_attempts(ranks, spec, folder, output, stops):
    """Only the last rank hears of a stop. Returns the steps that had been logged at each."""
    os.chdir(folder)
    logged = []
    for attempt, stop in enumerate([*stops, None]):
        assignment = assignment_in(folder).model_copy(update={"attempt": attempt, "output": str(folder / output)})
        reporter = Stopping(*stop) if stop and ranks.rank == ranks.size - 1 else Reporter()
        try:
            run_trainer(assignment, parse_spec(spec), ranks, reporter)
        except Preempted:
            logged.append(len(read_rows(folder / output / "metrics.jsonl")) - 1)
        ranks.barrier()
    return logged


@pytest.mark.parametrize("size", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_stop_between_steps_or_in_an_evaluation_changes_nothing(tmp_path, actor, scorer, size):
    algorithm = {"name": "stateful:Stateful", "calls": ["actor_gen", "actor_inf", "actor_train"], "miniBatches": 2}
    spec = toy_spec(
        tmp_path,
        str(actor),
        algorithm | {"klCoefficient": 0.05, "klPlacement": "reward", "samplesPerPrompt": 3},
        steps=5,
        allocation=f"d{size}",
        rewards=[{"type": "model", "path": str(scorer)}],
        replay={"keepSteps": 2, "fromStep": 2},
        hooks={"beforeStep": "stateful:draw"},
        evaluation={"everySteps": 3},
    )
    (tmp_path / "stateful.py").write_text(STATEFUL)
    run_ranks(size, run_attempts, spec, tmp_path, "unbroken", [])
    # Before step 1; in step 2, at an epoch's end; and in step 3, whose evaluation is then still to come.
    stops = [("evaluating held", 1), ("training the actor", 3), ("training the actor", 1)]
    assert run_ranks(size, run_attempts, spec, tmp_path, "broken", stops)[0] == [0, 2, 2]

    unbroken, broken = (read_rows(tmp_path / name / "metrics.jsonl") for name in ("unbroken", "broken"))
    assert without_costs(broken) == without_costs(unbroken)
    assert [line["replay/kept_groups"] for line in broken[1:]] == [0, 0, 4, 8, 8]
    assert [line["replay/chosen_groups"] for line in broken[1:]] == [4, 4, 8, 8, 8]
    assert len({line["drawn"] for line in broken[1:]}) == 5
    assert read_rows(tmp_path / "broken/samples.jsonl") == read_rows(tmp_path / "unbroken/samples.jsonl")
    torch.testing.assert_close(*(weights_in(tmp_path / n / "model") for n in ("broken", "unbroken")), rtol=0, atol=0)
