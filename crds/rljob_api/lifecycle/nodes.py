"""The nodes that a job has reason to keep away from."""

from rljob_api.lifecycle.turn import Turn
from rljob_api.lifecycle.workers import Cause, Worker
from rljob_api.protocol import DEVICE_FAULT, Ending, Outcome, Report
from rljob_api.status import AvoidedNode, Failure

_MOST_AVOIDED = 32
# They tell of the job, or of what it depends on, wherever it runs.
_NOT_THE_NODES = ("Unreachable", "OutOfMemory", "OOMKilled", "Resized", "Stalled")


def judge_node(turn: Turn, worker: Worker | None, outcome: Outcome, before: Failure | None) -> None:
    """For the worker that failed first. `before` is the last failure of the trainer, or of this server's slot."""
    if worker is None or not worker.node or outcome.ending is not Ending.RETRY:
        return
    here_and_now = worker.node, worker.id.attempt
    if outcome.reason == DEVICE_FAULT:
        _avoid(turn, worker.node, f"{worker.id}: {outcome.message}", barred=True)
    elif outcome.reason not in _NOT_THE_NODES and before and (before.node, before.attempt + 1) == here_and_now:
        _avoid(turn, worker.node, f"{worker.id} was the first to fail there, twice running ({outcome.reason}).")


def leave_slow_nodes(turn: Turn, trainers: dict[int, Worker], report: Report | None) -> Cause | None:
    """Why the attempt should start again, if it should. Each node is left only once."""
    slow = report.checkup.slow_trainers if report and report.checkup else {}
    known = {each.name for each in turn.status.avoided_nodes}
    of_others = {worker.node for number, worker in trainers.items() if number not in slow}
    new = [each for number, each in trainers.items() if number in slow and each.node not in {"", *known, *of_others}]
    if not new or len(known) + len(new) > _MOST_AVOIDED:
        return None
    for worker in new:
        _avoid(turn, worker.node, f"a rank of {worker.id} computes {slow[worker.id.number]:g} times slower than most.")
    return Cause("SlowNode", f"Starting again, away from {', '.join(sorted({worker.node for worker in new}))}.")


def with_barred_nodes(turn: Turn, cause: Cause) -> Cause:
    barred = ", ".join(each.name for each in turn.status.avoided_nodes if each.barred)
    if cause.reason != "Unschedulable" or not barred:
        return cause
    advice = f"The job keeps off {barred}, where a device failed. Suspend and resume it to try there again."
    return Cause(cause.reason, f"{cause.message} {advice}")


def _avoid(turn: Turn, name: str, why: str, barred: bool = False) -> None:
    others = [each for each in turn.status.avoided_nodes if each.name != name]
    if barred or len(others) == len(turn.status.avoided_nodes):
        turn.status.avoided_nodes = [*others, AvoidedNode(name=name, why=why[:256], barred=barred)][-_MOST_AVOIDED:]
