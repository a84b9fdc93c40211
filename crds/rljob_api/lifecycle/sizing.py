"""What a trainer's last words change about the next attempt: the allocation, the micro-batch, the pods' requests."""

from rljob_api.lifecycle.turn import Turn
from rljob_api.lifecycle.workers import Cause, Worker
from rljob_api.plan import Plan
from rljob_api.protocol import Outcome
from rljob_api.status import Phase, PinnedChoice


def pin_choice(turn: Turn, plan: Plan, leader: Worker) -> bool:
    """Whether the attempt was only there to choose the allocation, and has."""
    if not (plan.provisional and leader.outcome and (choice := leader.outcome.choice)):
        return False
    turn.status.choice = PinnedChoice(**dict(choice), first_attempt=turn.status.attempt + 1)
    message = f"Chose {choice}, for each {choice.hardware}. A step should take about {choice.step_seconds:g} s."
    turn.enter(Phase.PENDING, Cause("AllocationChosen", message))
    return True


def raise_requests(turn: Turn, outcome: Outcome) -> bool:
    """Whether it asks for more than was known. The servers too are made again with that."""
    known = turn.status.needs
    if all(role in known and known[role].covers(needs) for role, needs in outcome.needs.items()):
        return False
    turn.status.needs = {str(role): needs for role, needs in outcome.needs.items()}
    for slot in turn.status.servers:
        slot.attempt, slot.retry_time = slot.attempt + 1, turn.retry_time(0)
    return True


def shrink_micro_batch(turn: Turn, outcome: Outcome) -> bool:
    """Whether the outcome asks for fewer tokens than any before it. So such restarts come to an end."""
    tokens, limit = outcome.micro_batch_tokens, turn.status.micro_batch_tokens
    if tokens is None or (limit is not None and tokens >= limit):
        return False
    turn.status.micro_batch_tokens = tokens
    return True
