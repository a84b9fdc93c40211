"""A long job in bfloat16 in which all goes wrong that can with weights on their way, on each backend."""

import os
import signal
from pathlib import Path

import pytest
import torch

from rljob_worker.rollouts.shelf import Shelf
from rljob_worker.weights.difference import DIFFERENCE_FILE
from rljob_worker.weights.shards import mapped_tensors, read_shards
from tests.rollouts.jobs import grpo_spec, run_up_to
from tests.rollouts.test_decoupled import scale, server_group
from tests.support.jobs import start_job
from tests.support.same_bytes import assert_same_bytes
from tests.support.servers.environments import generation_for
from tests.support.servers.memory import let_builtin_show_its_weights, weights_in_memory

VERSIONS = 200
DAMAGED_ON_DISK, WRONG_WITH_A_RIGHT_INVENTORY = (10, 150), (20, 160)


def flip_a_bit(path, at=-1):
    with path.open("r+b") as file:
        file.seek(at, os.SEEK_END)
        byte = file.read(1)[0]
        file.seek(at, os.SEEK_END)
        file.write(bytes([byte ^ 1]))


def feed_corrupt_patches(monkeypatch):
    def add_and_damage(shelf, kind, version):
        patch = shelf._staging.folder(f"{version}.{kind}") / DIFFERENCE_FILE
        if kind == "difference" and version.step in WRONG_WITH_A_RIGHT_INVENTORY:
            flip_a_bit(patch)
        add(shelf, kind, version)
        if kind == "difference" and version.step in DAMAGED_ON_DISK:
            flip_a_bit(patch, -patch.stat().st_size // 2)

    add = Shelf.add
    monkeypatch.setattr(Shelf, "add", add_and_damage)


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    ("backend", "sync"), [("hf", "http"), ("hf", "storage"), ("vllm", "http"), ("sglang", "storage")]
)
def test_after_200_versions_every_server_has_the_trainers_bytes(tmp_path, monkeypatch, backend, sync):
    spec = grpo_spec(
        tmp_path,
        f"{backend}.d1+d2",
        staleness=1,
        steps=VERSIONS + 1,
        batchSize=2,
        backoffLimit=1,
        sampling={"maxNewTokens": 4},
        rewards=[{"type": "python", "function": "user.py:token_sum"}],
        checkpoint={"everySteps": 50, "exportEverySteps": VERSIONS // 2},
        generation=generation_for(backend) | {"replicas": 2, "weightSync": sync},
    )
    spec["models"]["actor"] |= {"dtype": "bfloat16", "optimizer": {"learningRate": 1e-5}}
    feed_corrupt_patches(monkeypatch)
    let_builtin_show_its_weights(monkeypatch)

    def go_to(step):
        run_up_to(tmp_path, step)
        job.until(lambda: job.status.progress.step == step, f"step {step}")

    def served(number):
        return Path(job.worker("generation", number).assignment.scratch, "served")

    def wait_for_servers(count, step):
        def serve_it():
            reports = [job.worker("generation", number).state.report for number in range(count)]
            attempt = job.worker().assignment.attempt
            return all(each and (each.attempt, each.step) == (attempt, step) for each in reports)

        job.until(lambda: job.status.ready_replicas == count and serve_it(), f"{count} servers at step {step}")

    def assert_servers_have_the_trainers_bytes(count, step):
        go_to(step)
        wait_for_servers(count, step)
        export = job.home / f"exports/step-{step}"
        job.until(export.exists, "the export")
        expected = {name: tensor.to(torch.bfloat16) for name, tensor in read_shards(export)}
        for number in range(count):
            assert_same_bytes(dict(mapped_tensors(served(number))), expected)
            server = job.worker("generation", number)
            in_memory = weights_in_memory(backend, server.process.pid, server.assignment.scratch, expected)
            assert_same_bytes(in_memory, expected)
        return expected

    run_up_to(tmp_path, 0)
    with start_job(spec, tmp_path) as job:
        job.tick()  # the trainer learns both ports
        scale(job, 1)
        go_to(30)
        wait_for_servers(1, 30)
        flip_a_bit(served(0) / "model-00001.safetensors")
        halfway = assert_servers_have_the_trainers_bytes(1, VERSIONS // 2)  # past a renewal of the whole version

        scale(job, 2)
        go_to(110)
        wait_for_servers(2, 110)
        job.until(lambda: job.status.progress.checkpoint_step == 100)
        job.worker().process.send_signal(signal.SIGKILL)
        run_up_to(tmp_path, 105)
        job.until(lambda: job.status.restarts == 1)
        go_to(140)

        os.killpg(server_group(job.worker("generation", 1)), signal.SIGKILL)
        go_to(180)
        wait_for_servers(2, 180)
        last = assert_servers_have_the_trainers_bytes(2, VERSIONS)
        run_up_to(tmp_path, VERSIONS + 1)
        result = job.finish()

    assert result.status.restarts == 1
    assert not any(torch.equal(halfway[name], last[name]) for name in last if last[name].dim() == 2)
    for fault in ("cannot fetch weights", "cannot patch its weights"):
        assert fault in result.log
    whole = sum(tensor.nbytes for tensor in last.values())
    assert sum(line["fleet/published_bytes"] < whole / 4 for line in result.metrics) > 180
    assert max(line["logprob_mismatch"] for line in result.metrics) < 0.05
