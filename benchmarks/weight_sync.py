"""A whole version against a difference: bytes, and the time until four servers serve it over one link of 1 Gbit/s.

Linux only: it runs in a network namespace of its own. Run: python -m benchmarks.weight_sync [STEPS]
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub
import torch

from benchmarks import workloads
from benchmarks.rank_memory import engine_of
from benchmarks.weight_sync_at_scale import Rates, print_table
from rljob_worker.core.batch import Batch
from rljob_worker.generation.base import Request, Sampling
from rljob_worker.generation.builtin.create import create_decoder
from rljob_worker.modeling.loading import load_tokenizer
from rljob_worker.replicas.served import ServedActor
from rljob_worker.rollouts.publisher import Publisher
from rljob_worker.rollouts.shelf import Shelf
from rljob_worker.runtime.machine import usable_cpus
from rljob_worker.runtime.ranks import Ranks
from rljob_worker.weights.collector import Collector
from rljob_worker.weights.difference import DIFFERENCE_FILE, apply_difference
from rljob_worker.weights.publishing import copy_description
from rljob_worker.weights.shards import mapped_tensors
from rljob_worker.weights.staging import Version
from tests.support.same_bytes import assert_same_bytes
from tests.support.servers.running import Fleet, Server, server_spec
from tests.support.tiny import completed

SERVERS, SERVED = 4, torch.bfloat16
SAMPLES, NEW_TOKENS = 4, 16
# Large models have smaller weights, of which 1 to 3% change in a step. This rate changes as many of this one's.
RATE_LIKE_LARGE_MODELS = 8e-6
_LINK = "ip link set lo up mtu 9000 && tc qdisc add dev lo root tbf rate 1gbit burst 1mb latency 100ms"


@dataclass(frozen=True)
class Delivery:
    size: int
    writing: float
    seconds: float  # from the end of the update until all servers serve it


def main(steps: str = "3") -> None:
    model = workloads.gsm8k_trial("grpo", 1).model
    folder = huggingface_hub.snapshot_download(model, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    inside = [sys.executable, "-c", f"from {__spec__.name} import measure; measure({folder!r}, {int(steps)})"]
    command = ["unshare", "--map-root-user", "--net", "sh", "-c", f'{_LINK} && exec "$@"', "sh", *inside]
    if subprocess.run(command, env=os.environ | {"PATH": f"{os.environ['PATH']}:/usr/sbin"}, check=False).returncode:
        raise SystemExit("It failed. It needs unshare, ip and tc, and the right to make a user namespace.")


def measure(model: str, steps: int) -> None:
    torch.set_num_threads(1)  # for the servers, which are forked and share the cores
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        spec = server_spec(models={"actor": {"path": model, "dtype": "bfloat16"}}, generation={"maxCacheTokens": 4096})
        servers = [stack.enter_context(closing(Server(spec, scratch))) for _ in range(SERVERS)]
        fleet = stack.enter_context(closing(Fleet([server.address for server in servers], scratch)))
        torch.set_num_threads(usable_cpus())
        run = Run(Path(model), fleet)
        run.deliver(whole=True)  # which starts the servers
        wholes = [run.step(whole=True) for _ in range(steps)]
        run.step(whole=False)  # in which servers copy the files that they will patch from then on
        differences = [run.step(whole=False) for _ in range(steps)]
        expected = {name: weight.to(SERVED) for name, weight in run.engine.weights()}
        for server in servers:
            assert_same_bytes(dict(mapped_tensors(server.scratch / "served")), expected)
        whole, difference = _median(wholes), _median(differences)
        print(
            f"A difference is {whole.size / difference.size:.0f} times smaller, and all {SERVERS} servers serve it "
            f"{whole.seconds / difference.seconds:.1f} times sooner. Their weights equal the trainer's."
        )
        print_table(run.rates(spec, scratch / "rates"))


class Run:
    """The trainer's parts without its loop. It computes in float32, as a CPU must to be quick, and serves bfloat16."""

    def __init__(self, model: Path, fleet: Any) -> None:
        self._model, self._fleet, self._step = model, fleet, 0
        self._tokenizer, self._rows = load_tokenizer(model), iter(workloads.gsm8k_trial("grpo", 100).rows)
        self.engine = engine_of(model, "d1", Ranks())
        self.engine.load_weights((name, _as_after_long_training(weight)) for name, weight in self.engine.weights())
        self._actor = ServedActor(lambda: self.engine.pieces({}))
        self._shelf = Shelf(fleet.staging, None, 0, fleet.publish)

    def step(self, whole: bool) -> Delivery:
        self._train(workloads.LEARNING_RATE)
        sent = self.deliver(whole)
        what = "whole" if whole else f"{self._publisher.changed_share:.2%} changed"
        times = f"written in {sent.writing:.2f} s, served after {sent.seconds:.2f} s"
        print(f"step {self._step}, {what}: {sent.size / 1e6:.2f} MB, {times}", flush=True)
        return sent

    def deliver(self, whole: bool) -> Delivery:
        if whole:
            self._shelf.start_over()
            self._publisher = Publisher(
                self._actor, SERVED, Ranks(), self._shelf, partial(copy_description, self._model)
            )
        version, before, start = Version(0, self._step), self._shelf.bytes_written, time.perf_counter()
        self._publisher.publish(version)
        writing = time.perf_counter() - start
        while [server.state.serving for server in self._fleet.members.started()] != [version] * SERVERS:
            if self._fleet.warnings:
                raise SystemExit(self._fleet.warnings[0])
            time.sleep(0.005)
        return Delivery(self._shelf.bytes_written - before, writing, time.perf_counter() - start)

    def rates(self, spec: Any, folder: Path) -> Rates:
        """Each alone, on one core."""
        folder.mkdir()
        collector = Collector(self._actor.weights, SERVED, Ranks())
        collector.write_whole(folder)
        size = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
        self._train(RATE_LIKE_LARGE_MODELS)
        torch.set_num_threads(1)
        start = time.perf_counter()
        changed = collector.write_difference(folder)
        comparing = time.perf_counter() - start
        patching = _seconds(partial(apply_difference, folder, folder, threads=1))
        decoder = create_decoder(spec, self._model, torch.device("cpu"))
        _, loading = (_seconds(lambda: decoder.load_weights(mapped_tensors(folder), 0)) for _ in ("first", "again"))
        share = (folder / DIFFERENCE_FILE).stat().st_size / size
        return Rates(changed, share, size / comparing, size / patching, size / loading)

    def _train(self, learning_rate: float) -> None:
        """A policy gradient, on a group that the servers sample."""
        chat = self._tokenizer.apply_chat_template(next(self._rows)["prompt"], add_generation_prompt=True)
        prompt = chat["input_ids"]
        completions = self._fleet.generate([Request(prompt, seed, Sampling(NEW_TOKENS)) for seed in range(SAMPLES)])
        rewards = torch.tensor([statistics.mean(each.token_ids) for each in completions], dtype=torch.float32)
        advantages = ((rewards - rewards.mean()) / rewards.std()).repeat_interleave(NEW_TOKENS)
        batch = Batch.of([[completed(prompt, each.token_ids) for each in completions]])
        batch = batch.with_per_token(weight=advantages / len(advantages))
        result = self.engine.train_batch(
            batch, lambda b, out: -(b.per_token["weight"] * out.logprobs).sum(), learning_rate
        )
        if not (result.updated and result.grad_norm):
            raise SystemExit("A step changed nothing.")
        self._step += 1


def _as_after_long_training(weight: torch.Tensor) -> torch.Tensor:
    """Anywhere among the numbers that round to it. From their very middle, the first steps would change far fewer."""
    low_bits = torch.randint(-0x7FFF, 0x8000, weight.shape, dtype=torch.int32, generator=torch.manual_seed(0))
    return (weight.view(torch.int32) + low_bits * (weight != 0)).view(torch.float32)


def _median(deliveries: list[Delivery]) -> Delivery:
    return Delivery(
        *(statistics.median(column) for column in zip(*(vars(each).values() for each in deliveries), strict=True))
    )


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


if __name__ == "__main__":
    main(*sys.argv[1:])
