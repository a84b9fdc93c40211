"""One run. The life cycle sees only workers and the trainer's report, as under the operator."""

import heapq
import random
from collections import deque
from dataclasses import replace
from operator import attrgetter

from rljob_api.lifecycle import Cause, Worker, WorkerId, decide
from rljob_api.plan import make_plan
from rljob_api.protocol import Load, Report
from rljob_api.status import JobStatus
from rljob_api.validation import parse_spec
from rljob_worker.rollouts.load import LoadMeter, Timing
from tests.support.fleet_simulation.servers import Clock, Group, Server
from tests.support.fleet_simulation.workloads import SAMPLES, Workload

_MAX_LOAD = 512  # as the dispatcher's
_POLL_SECONDS = 12  # the operator's slowest
_GRACE_SECONDS = 15
_TRAINER = WorkerId("trainer", 0, 0)


class Job:
    """With `servers`, a fixed fleet. Devices count from when a pod is placed until it has gone."""

    def __init__(self, workload: Workload, servers: int | None = None) -> None:
        self.workload, self.clock, self.status = workload, Clock(), JobStatus()
        self.device_seconds, self.step = 0.0, 0
        self.decisions: list[tuple[int, int, str]] = []  # the step, the servers and the reason
        sizing = {"autoscale": {"maxReplicas": workload.max_servers}} if servers is None else {"replicas": servers}
        self._spec = parse_spec(
            {
                "algorithm": {"name": "grpo", "samplesPerPrompt": SAMPLES, "maxStaleness": workload.staleness},
                "allocation": f"vllm.d{workload.first_servers}m{workload.devices_each}+d{workload.trainer_devices}",
                "trainer": {"devicesPerPod": workload.trainer_devices},
                "generation": sizing,
                "batchSize": workload.groups,
                "models": {"actor": {"path": "model"}},
                "data": {"train": [{"path": "rows.jsonl"}]},
                "rewards": [{"type": "python", "function": "rewards:score"}],
            }
        )
        self._plan, self._rng = make_plan(self._spec), random.Random(workload.seed)
        self._load: Load | None = None
        self._meter = LoadMeter(self._note_load)
        self._workers: dict[WorkerId, Worker] = {}
        self._servers: dict[WorkerId, Server] = {}
        self._ahead: deque[list[Group]] = deque()
        self._unplaced: list[Group] = []
        self._unscored: deque[Group] = deque()
        self._admitted = self._scoring = self._placed = self._transfers = 0
        self._asked_at: float | None = None
        self._look_due = False

    def run(self) -> "Job":
        clock, workload = self.clock, self.workload
        self._look()
        clock.after(workload.startup_seconds / 2, self._publish)
        while self.step < workload.steps:
            before, devices = clock.now, workload.trainer_devices + self._placed * workload.devices_each
            clock.advance()
            self.device_seconds += devices * (clock.now - before)
        return self

    # The control side and the cluster

    def _note_load(self, load: Load) -> None:
        self._load = load
        self._look_soon()

    def _look_soon(self) -> None:
        if not self._look_due:
            self._look_due = True
            self.clock.after(_POLL_SECONDS, self._look)

    def _look(self) -> None:
        now, self._look_due = self.clock.now, False
        report = Report(step=self.step, total_steps=self.workload.steps, load=self._load)
        trainer = [Worker(_TRAINER, self.status.start_time, up=True, report=report)] if self.status.start_time else []
        decision = decide(self._spec, self._plan, self.status, [*trainer, *self._workers.values()], now)
        if news := decision.status.autoscale and decision.status.autoscale.news_since(self.status.autoscale):
            self.decisions.append((self.step, decision.status.autoscale.replicas, news[0]))
        self.status = decision.status
        for name in sorted(self._workers.keys() - decision.workers):
            self._stop(self._workers[name])
        for name in sorted(decision.workers - self._workers.keys() - {_TRAINER}):
            self._workers[name] = Worker(name, waiting=Cause("Unschedulable", "No node has room."))
        for name, worker in self._workers.items():
            if worker.placed_at is None and self._placed < self.workload.room:
                self._placed += 1
                self._workers[name] = Worker(name, now, up=True)  # it answers long before it serves
                self.clock.after(self.workload.startup_seconds * self._rng.uniform(0.8, 1), self._join, name, now)

    def _join(self, name: WorkerId, placed_at: float) -> None:
        if self._workers.get(name) == Worker(name, placed_at, up=True):
            self._servers[name] = Server(self.workload, self.clock, self._end_turn)
            self._meter.note_servers(len(self._servers), self.clock.now)
            self._dispatch([])

    def _stop(self, worker: Worker) -> None:
        if worker.placed_at is None:
            del self._workers[worker.id]
        elif worker.kill_at is None:
            self._workers[worker.id] = replace(worker, kill_at=self.clock.now + _GRACE_SECONDS)
            self.clock.after(_GRACE_SECONDS, self._remove, worker.id)
            if server := self._servers.pop(worker.id, None):
                self._meter.note_servers(len(self._servers), self.clock.now)
                self._dispatch(server.hand_back())

    def _remove(self, name: WorkerId) -> None:
        del self._workers[name]
        self._placed -= 1
        self._look_soon()

    # The trainer

    def _publish(self) -> None:
        workload, now, new = self.workload, self.clock.now, []
        while self._admitted < min(self.step + workload.staleness + 1, workload.steps):
            batch = enumerate(workload.shapes[self._admitted], self._admitted * workload.groups)
            self._ahead.append([Group(rank, *shape, Timing(now), workload.turns) for rank, shape in batch])
            new += map(self._call, self._ahead[-1])
            self._admitted += 1
        self._meter.note_weights(not self._transfers, now)
        self._transfers += 1
        self.clock.after(workload.transfer_seconds, self._switch_weights, new)
        self._asked_at = now
        self._train_if_ready()

    def _switch_weights(self, new: list[Group]) -> None:
        self._meter.note_weights(False, self.clock.now)
        self._transfers -= 1
        for group in (group for batch in self._ahead for group in batch):
            group.home = None
        self._dispatch(new + [group for server in self._servers.values() for group in server.hand_back()])

    def _train_if_ready(self) -> None:
        if self._asked_at is not None and self._ahead and all(group.scored for group in self._ahead[0]):
            self._meter.note_batch([group.timing for group in self._ahead.popleft()], self._asked_at, self.clock.now)
            self._asked_at = None
            self.clock.after(self.workload.train_seconds(self.step), self._end_step)

    def _end_step(self) -> None:
        self.step += 1
        self._publish()

    # Episodes

    def _call(self, group: Group) -> Group:
        group.called_at, group.passes_left = self.clock.now, group.longest / self.workload.turns
        return group

    def _dispatch(self, groups: list[Group]) -> None:
        for group in groups:
            heapq.heappush(self._unplaced, group)
        servers = self._servers.values()
        while self._unplaced and servers:
            if (server := self._unplaced[0].home) is None or server not in servers:
                server = min(servers, key=attrgetter("load"))
                if server.load >= _MAX_LOAD:
                    return
            server.take(heapq.heappop(self._unplaced))

    def _end_turn(self, group: Group) -> None:
        group.timing.add_call(group.called_at, self.clock.now, round(group.longest / self.workload.turns))
        group.turns_left -= 1
        if group.turns_left:
            seconds = self.workload.tool_seconds * self._rng.uniform(0.5, 1.5)
            self.clock.after(seconds, lambda: self._dispatch([self._call(group)]))
        else:
            group.timing.longest_sample = group.longest
            self._unscored.append(group)
            self._score()
        self._dispatch([])

    def _score(self) -> None:
        if self._unscored and self._scoring < self.workload.reward_concurrency:
            self._scoring += 1
            seconds = self.workload.reward_seconds * self._rng.uniform(0.5, 1.5)
            self.clock.after(seconds, self._end_scoring, self._unscored.popleft())

    def _end_scoring(self, group: Group) -> None:
        group.scored, self._scoring = True, self._scoring - 1
        self._score()
        self._train_if_ready()


def best_fixed(workload: Workload) -> tuple[int, float]:
    """The size and device-seconds of the cheapest fleet.

    A size is skipped only if it would be no cheaper even at the speed of the next larger one that was run.
    """
    most = min(workload.max_servers, workload.room)
    costs = {servers: Job(workload, servers).run().device_seconds for servers in {min(6, most), most}}

    def devices(servers: int) -> int:
        return workload.trainer_devices + servers * workload.devices_each

    for servers in range(most - 1, 0, -1):
        larger = min(size for size in costs if size >= servers)
        if larger != servers and costs[larger] / devices(larger) * devices(servers) < min(costs.values()):
            costs[servers] = Job(workload, servers).run().device_seconds
    return min(costs.items(), key=lambda each: each[1])
