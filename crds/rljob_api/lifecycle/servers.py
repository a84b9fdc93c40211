"""The generation servers. They hold no state, so each is replaced on its own while training goes on."""

from rljob_api.lifecycle.autoscaling import fleet_size
from rljob_api.lifecycle.nodes import judge_node, with_barred_nodes
from rljob_api.lifecycle.turn import Turn, cause_of, most_telling
from rljob_api.lifecycle.workers import Cause, Obstacle, Worker, WorkerId
from rljob_api.plan import Plan
from rljob_api.protocol import Ending, Outcome
from rljob_api.status import Phase, ServerSlot

# With no server left, this many failures of one of them, and no step in between, fail the job.
MAX_FAILURES = 6
# How long they wait for a trainer that is refused. If they stayed, two jobs' servers could fill a quota for ever.
HOLD_SECONDS = 60


def run_servers(turn: Turn, plan: Plan, obstacle: Obstacle | None) -> None:
    if not (plan.generation and plan.generation.decoupled):
        return
    slots, count = turn.status.servers, fleet_size(turn, plan)
    slots += [ServerSlot() for _ in range(count - len(slots))]
    servers = {worker.id: worker for worker in turn.of_role("generation")}
    occupied = {worker.id.number for worker in servers.values() if turn.may_be_running(worker)}
    chosen = _choose_slots(slots, servers, count) if turn.status.autoscale else range(count)
    began = turn.status.attempt_start_time
    if obstacle and began is not None and turn.lacks_trainers(plan) and turn.reached(began + HOLD_SECONDS):
        chosen = []
    ready = sum(worker.ready for worker in servers.values() if worker.id.number in chosen)
    causes = [obstacle.cause] if obstacle else []
    for number in chosen:
        slot = slots[number]
        server = servers.get(WorkerId("generation", number, slot.attempt))
        if server and (outcome := turn.trouble(server) or turn.late_start(server, server.placed_at)):
            _replace(turn, slot, server, outcome, is_last=not ready)
            server = None
        due = slot.retry_time is None or turn.reached(slot.retry_time)
        if server or (due and number not in occupied):
            turn.wanted.add(WorkerId("generation", number, slot.attempt))
        if server and server.waiting:
            causes.append(with_barred_nodes(turn, server.waiting))
        elif not (server and server.ready) and slot.last_failure:
            causes.append(Cause(slot.last_failure.reason, slot.last_failure.message))
    turn.set_condition("ServersReady", 0 < count == ready, _describe(ready, count, causes))


def _choose_slots(slots: list[ServerSlot], servers: dict[WorkerId, Worker], count: int) -> list[int]:
    """A fleet that shrinks loses those that have no machine before those that have one."""

    def has_no_machine(number: int) -> bool:
        server = servers.get(WorkerId("generation", number, slots[number].attempt))
        return server is None or server.placed_at is None or server.kill_at is not None

    return sorted(sorted(range(len(slots)), key=has_no_machine)[:count])


def _replace(turn: Turn, slot: ServerSlot, server: Worker, outcome: Outcome, is_last: bool) -> None:
    cause, failed = cause_of(server.id, outcome), outcome.ending in (Ending.RETRY, Ending.FAILED)
    if failed:
        no_step_since = slot.last_failure is not None and slot.last_failure.step == turn.status.progress.step
        slot.failures = slot.failures + 1 if no_step_since else 1
        judge_node(turn, server, outcome, slot.last_failure)
        slot.last_failure = turn.failure(cause, slot.attempt, server)
    slot.attempt += 1
    slot.retry_time = turn.retry_time(slot.failures if failed else 0)
    if is_last and failed and (outcome.ending is Ending.FAILED or slot.failures >= MAX_FAILURES):
        turn.enter(Phase.FAILED, cause)


def _describe(ready: int, count: int, causes: list[Cause]) -> Cause:
    if count == 0:
        return Cause("ScaledToZero", "generation.replicas is 0. Raise it with `kubectl scale`.")
    summary = f"{ready} of {count} generation servers are ready."
    if ready == count:
        return Cause("Ready", summary)
    cause = most_telling(causes)
    return Cause(cause.reason, f"{summary} {cause.message}") if cause else Cause("Starting", summary)
