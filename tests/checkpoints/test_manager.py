"""The checkpoint manager on a stand-alone state, so that every kind of damage is cheap to try."""

import json
import shutil
import threading
import weakref
from contextlib import closing, contextmanager

import pytest
import torch

from rljob_api.errors import UserError
from rljob_api.protocol import Assignment
from rljob_api.validation import parse_job
from rljob_worker.checkpoints import manager
from rljob_worker.checkpoints.snapshot import snapshot
from rljob_worker.output.folder import OutputFolder
from rljob_worker.runtime.ranks import Ranks
from rljob_worker.runtime.reporting import Reporter
from tests.support.jobs import manifest_of, read_rows
from tests.support.ranks import run_ranks
from tests.support.runs.specs import SFT, checkpoints_of


class Weights:
    def __init__(self, name="weights", size=1000):
        self.name, self.tensor = name, torch.zeros(size)

    def state(self):
        return {self.name: self.tensor}

    def load_state(self, state):
        self.tensor = state[self.name]


class Listener(Reporter):
    def __init__(self):
        super().__init__()
        self.warnings = []

    def warn(self, text):
        self.warnings.append(text)


class Attempt:
    def __init__(self, output, checkpoints, reporter, weights):
        self.output, self.checkpoints, self.reporter, self.weights = output, checkpoints, reporter, weights
        self.step, self.extra = checkpoints.restore({"actor": weights})
        output.start_after(self.step)

    def train_to(self, last):
        for step in range(self.step + 1, last + 1):
            self.weights.tensor += 1
            self.output.log_step({"step": step}, [{"prompt": f"of step {step}"}])
            if self.checkpoints.due(step):
                self.checkpoints.save(step, {"actor": self.weights}, {"position": step})
        self.step = last
        self.checkpoints.wait()


@contextmanager
def attempt(folder, number=0, uid="one", fingerprint="rows", ranks=Ranks(), weights=None, **spec):  # noqa: B008
    spec = parse_job(manifest_of(SFT | {"steps": 100} | spec)).spec
    places = {"output": str(folder), "scratch": "", "outcome_file": "", "spec_file": ""}
    assignment, reporter = Assignment(role="trainer", job_name="job", job_uid=uid, attempt=number, **places), Listener()
    with (
        closing(OutputFolder(assignment, spec, ranks)) as output,
        closing(manager.Checkpoints(spec, output, ranks, reporter, fingerprint)) as checkpoints,
    ):
        yield Attempt(output, checkpoints, reporter, weights or Weights(f"weights of rank {ranks.rank}"))


def train(folder, last, number=0, **options):
    with attempt(folder, number, **options) as run:
        first = run.step
        assert run.weights.tensor.unique().tolist() == [first]
        run.train_to(last)
    return first, run.reporter.warnings


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def refusal(reason, *arguments, **options):
    with pytest.raises(UserError) as error:
        train(*arguments, **options)
    assert error.value.reason == reason
    return str(error.value)


def test_the_newest_are_kept_and_a_resume_drops_later_lines(tmp_path):
    train(tmp_path, 7)
    assert checkpoints_of(tmp_path) == ["step-000004-attempt-0", "step-000006-attempt-0"]
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 8, "lo')

    with attempt(tmp_path, 1) as run:
        assert (run.step, run.extra) == (6, {"position": 6})
        run.train_to(9)

    assert checkpoints_of(tmp_path) == ["step-000006-attempt-0", "step-000008-attempt-1"]
    for name in ("metrics.jsonl", "samples.jsonl"):
        assert [line["step"] for line in read_rows(tmp_path / name)] == list(range(1, 10))


DAMAGE = {
    "a flipped byte": lambda folder: flip_a_byte(folder / "__0_0.distcp"),
    "a flipped byte in the index": lambda folder: flip_a_byte(folder / ".metadata"),
    "a changed position": lambda folder: flip_a_byte(folder / "state.json"),
    "a cut file": lambda folder: (folder / "__0_0.distcp").write_bytes(b""),
    "a missing file": lambda folder: (folder / "__0_0.distcp").unlink(),
    "no last file": lambda folder: (folder / "checkpoint.json").unlink(),
    "a torn last file": lambda folder: (folder / "checkpoint.json").write_text('{"formatVers'),
    "another's last file": lambda folder: (folder / "checkpoint.json").write_text("[]"),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_checkpoint_is_passed_over_and_none_whole_fails_the_job(tmp_path, damage):
    train(tmp_path, 4)
    damage(tmp_path / "checkpoints/step-000004-attempt-0")

    first, (warning,) = train(tmp_path, 3, 1)
    assert first == 2
    assert "step 4" in warning

    damage(tmp_path / "checkpoints/step-000002-attempt-0")
    assert "remove checkpoints/" in refusal("CheckpointsDamaged", tmp_path, 6, 2)
    assert len(read_rows(tmp_path / "metrics.jsonl")) == 3
    shutil.rmtree(tmp_path / "checkpoints")
    assert train(tmp_path, 1, 3) == (0, [])


def test_a_damaged_checkpoint_does_not_count_among_those_kept(tmp_path):
    train(tmp_path, 4)
    flip_a_byte(tmp_path / "checkpoints/step-000004-attempt-0/__0_0.distcp")
    train(tmp_path, 5, 1, checkpoint={"everySteps": 5})
    assert checkpoints_of(tmp_path) == ["step-000002-attempt-0", "step-000005-attempt-1"]


def test_a_first_checkpoint_that_was_cut_short_means_a_first_start(tmp_path):
    train(tmp_path, 1)
    (tmp_path / "checkpoints/step-000002-attempt-0").mkdir(parents=True)
    (tmp_path / "checkpoints/step-000002-attempt-0/__0_0.distcp").write_bytes(b"half")
    assert train(tmp_path, 2, 1)[0] == 0
    assert checkpoints_of(tmp_path) == ["step-000002-attempt-1"]


def test_all_ranks_pass_over_what_one_rank_finds_damaged(tmp_path):
    def work(ranks):
        train(tmp_path, 4, ranks=ranks)
        if ranks.is_first:
            flip_a_byte(tmp_path / "checkpoints/step-000004-attempt-0/__1_0.distcp")
        ranks.barrier()
        return train(tmp_path, 4, 1, ranks=ranks)

    warning = "Passed over the checkpoint of step 4: __1_0.distcp is not what was written."
    assert run_ranks(2, work) == [(2, [warning])] * 2


def test_training_goes_on_while_a_checkpoint_is_written_and_does_not_change_it(tmp_path, monkeypatch):
    trained_on, save_tensors = threading.Event(), manager.save_tensors
    monkeypatch.setattr(manager, "save_tensors", lambda *given: trained_on.wait(120) and save_tensors(*given))
    with attempt(tmp_path) as run:
        run.weights.tensor += 1
        run.checkpoints.save(1, {"actor": run.weights}, {})
        run.weights.tensor += 1
        assert checkpoints_of(tmp_path) == []
        trained_on.set()
    assert train(tmp_path, 1, 1)[0] == 1


def test_the_copy_in_host_memory_is_freed_without_waiting_for_the_garbage_collector():
    live = {"actor": {"weights": torch.zeros(4)}}
    copy = weakref.ref(snapshot(live)["actor"]["weights"].untyped_storage())
    assert copy() is None


def test_checkpoints_come_by_the_clock_too(tmp_path, monkeypatch):
    clock = [0]
    monkeypatch.setattr(manager, "time", type("Clock", (), {"monotonic": lambda: clock[0]}))
    with attempt(tmp_path, checkpoint={"everySeconds": 60, "keep": 9}) as run:
        for step in range(1, 8):
            clock[0] += 25
            run.train_to(step)
    assert checkpoints_of(tmp_path) == ["step-000003-attempt-0", "step-000006-attempt-0"]


def test_a_checkpoint_knows_its_data_its_format_and_its_model(tmp_path):
    train(tmp_path, 2)
    assert "spec.data.train" in refusal("DataChanged", tmp_path, 4, 1, fingerprint="other rows")
    assert "spec.batchSize" in refusal("DataChanged", tmp_path, 4, 2, batchSize=5)
    refusal("CheckpointIncompatible", tmp_path, 4, 3, weights=Weights("weights of rank 0", size=5))
    refusal("CheckpointIncompatible", tmp_path, 4, 4, weights=Weights("other weights"))
    commit = tmp_path / "checkpoints/step-000002-attempt-0/checkpoint.json"
    commit.write_text(json.dumps(json.loads(commit.read_text()) | {"formatVersion": 99}))
    assert "format version 99" in refusal("CheckpointIncompatible", tmp_path, 4, 5)


def test_a_new_job_takes_an_old_ones_checkpoint_only_on_purpose(tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    train(old, 4)
    before = {path: path.read_bytes() for path in old.rglob("*") if path.is_file()}

    assert "resumeFrom" in refusal("OutputInUse", old, 6, uid="two")
    assert "2, 4" in refusal("CheckpointNotFound", new, 6, uid="two", resumeFrom={"path": str(old), "step": 3})
    refusal("CheckpointNotFound", new, 6, uid="two", resumeFrom={"path": str(tmp_path / "nowhere")})
    assert "spec.steps" in refusal("InvalidSpec", new, 6, uid="two", resumeFrom={"path": str(old)}, steps=3)
    assert train(new, 6, uid="two", resumeFrom={"path": str(old), "step": 2})[0] == 2
    assert train(new, 7, 1, uid="two", resumeFrom={"path": str(old), "step": 2})[0] == 6

    assert [line["step"] for line in read_rows(new / "metrics.jsonl")] == list(range(1, 8))
    assert before == {path: path.read_bytes() for path in old.rglob("*") if path.is_file()}


def test_a_folder_with_someone_elses_results_is_left_alone(tmp_path):
    (tmp_path / "model").mkdir()
    refusal("OutputInUse", tmp_path, 2)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_an_attempt_that_was_given_up_for_dead_can_no_longer_write(tmp_path):
    with attempt(tmp_path) as zombie:
        zombie.train_to(3)
        train(tmp_path, 5, 1)
        with pytest.raises(UserError, match="taken over"):
            zombie.train_to(6)
    assert checkpoints_of(tmp_path) == ["step-000002-attempt-0", "step-000004-attempt-1"]
    assert [line["step"] for line in read_rows(tmp_path / "metrics.jsonl")] == [1, 2, 3, 4, 5]
    refusal("OutputInUse", tmp_path, 6, 0)
