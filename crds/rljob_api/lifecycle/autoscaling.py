"""How many generation servers a job should have: the number with which a step takes the fewest device-seconds."""

import math
from collections.abc import Callable

from rljob_api.lifecycle.forecast import Forecast, crowding, learn_lone_seconds
from rljob_api.lifecycle.turn import Turn
from rljob_api.lifecycle.workers import Cause
from rljob_api.plan import Autoscaling, Plan
from rljob_api.protocol import Load
from rljob_api.status import AutoscaleStatus, Measured, Phase

# Nothing is decided on less than this much measured time.
MIN_MEASURED_SECONDS = 20
# A trainer that has had no machine for this long gets those of the servers.
TRAINER_PATIENCE_SECONDS = 60
# A change must save this share of a step's cost. One that rests on few batches must save more.
_MIN_SAVING, _DOUBT = 0.015, 0.25
# A change is undone no sooner than after this many start-ups of a server, and this many measured batches.
_HOLD_STARTUPS, _HOLD_BATCHES = 3, 6
_FACTORS = (0.5, 0.6, 0.7, 0.8, 0.9, 1.1, 1.2, 1.35, 1.5, 1.75, 2, 2.5, 3, 4)
_NOTABLE_WAIT = 0.05  # of a step


def fleet_size(turn: Turn, plan: Plan) -> int:
    limits, status = plan.generation and plan.generation.autoscaling, turn.status
    if not limits:
        status.autoscale = None
        return plan.generation_replicas
    if status.autoscale is None:
        # A running job that is given the setting goes on from the size that it has.
        status.autoscale = AutoscaleStatus(replicas=status.replicas or plan.generation_replicas)
        status.autoscale.starting = not status.ready_replicas
    state = status.autoscale
    trainers = [each for each in turn.of_role("trainer") if each.id.attempt == status.attempt]
    if not limits.fewest <= state.replicas <= limits.most:
        _resize(turn, state, limits.within(state.replicas), f"The job may have {limits.fewest} to {limits.most}.")
    elif status.phase is Phase.PENDING and status.attempt and status.attempt_start_time is not None:
        placed = sum(each.placed_at is not None for each in trainers) == plan.trainer_pods
        if not placed and turn.reached(status.attempt_start_time + TRAINER_PATIENCE_SECONDS):
            _resize(turn, state, limits.fewest, "They idle while the trainer waits for a machine.")
    elif trainers and trainers[0].ready and (report := trainers[0].report) and report.load:
        load = report.load
        _time_startup(turn, state, load)
        measured = load.batches * load.seconds >= MIN_MEASURED_SECONDS
        # Servers that were given back count for a moment longer.
        if measured and 0 < load.servers <= state.replicas:
            _judge(turn, plan, limits, state, load)
    return state.replicas


def _time_startup(turn: Turn, state: AutoscaleStatus, load: Load) -> None:
    """From when the last one got a machine until all serve. Time in a queue costs no devices."""
    if state.starting and load.servers >= state.replicas:
        placed = max((worker.placed_at or 0 for worker in turn.workers), default=0)
        state.starting, state.startup_seconds = False, max(round(turn.now - placed), 0) if placed else 0


def _judge(turn: Turn, plan: Plan, limits: Autoscaling, state: AutoscaleStatus, load: Load) -> None:
    assert plan.generation
    lone, serving = state.lone_token_seconds, load.servers
    if state.before:
        lone = learn_lone_seconds(load, lone, state.before.token_seconds, state.before.crowding)
    forecast, each = Forecast(load, limits.depth, lone), plan.generation.devices_each
    progress = turn.status.progress
    steps_left = max((progress.total_steps or 0) - progress.step - limits.depth, 0)

    def cost(servers: int) -> float:
        """Device-seconds for a step. New servers hold devices while they start, and help only after that."""
        seconds = forecast.seconds(servers)
        running = (plan.trainer_devices + servers * each) * seconds
        if servers <= serving:
            return running
        unhelped = min(state.startup_seconds / load.seconds / max(steps_left, 1e-9), 1)
        return running + unhelped * ((plan.trainer_devices + servers * each) * load.seconds - running)

    sizes = {serving - 1, serving, serving + 1, *(round(serving * factor) for factor in _FACTORS)}
    # Asking for more cannot help while some of those that were asked for are missing.
    most = state.replicas if serving < state.replicas else limits.most
    if load.late_seconds < _NOTABLE_WAIT * load.seconds:
        most = min(most, serving)
    best = min(sorted({min(max(size, limits.fewest), max(most, limits.fewest)) for size in sizes}), key=cost)
    if _should_move(turn, state, load, best, cost):
        before = Measured(replicas=state.replicas, token_seconds=load.token_seconds, crowding=crowding(load))
        change = f"about {forecast.seconds(best):.3g} s, against {load.seconds:.3g} s with {serving}"
        waits = f"The trainer waits for tokens {load.late_seconds / load.seconds:.0%} of the time."
        _resize(turn, state, best, f"{waits} With {best}, a batch should take {change}.")
        state.before, state.lone_token_seconds = before, lone
    elif (
        load.batches >= _HOLD_BATCHES and (cause := _why_no_more(limits, state, load)) and cause.reason != state.reason
    ):
        state.reason, state.message = cause


def _should_move(turn: Turn, state: AutoscaleStatus, load: Load, best: int, cost: Callable[[int], float]) -> bool:
    if best == state.replicas or 1 - cost(best) / cost(state.replicas) < _MIN_SAVING + _DOUBT / load.batches**2:
        return False
    if state.before is None or (best > state.replicas) == (state.replicas > state.before.replicas):
        return True
    held_until = (state.last_scale_time or 0) + _HOLD_STARTUPS * state.startup_seconds
    return load.batches >= _HOLD_BATCHES and turn.reached(held_until)


def _why_no_more(limits: Autoscaling, state: AutoscaleStatus, load: Load) -> Cause | None:
    """For a trainer that waits, and gets no further server."""
    share = load.waiting_seconds / load.seconds
    if share < 3 * _NOTABLE_WAIT:
        return None
    if load.servers < state.replicas:
        cause = Cause("ServersMissing", f"only {load.servers} of the {state.replicas} servers are in service")
    elif min(load.late_seconds, load.generating_seconds) < load.waiting_seconds / 2:
        cause = Cause("SlowRewardsOrTools", "most of that is for rewards or tools")
    elif state.replicas >= limits.usable:
        cause = Cause("StalenessBound", f"batchSize and maxStaleness give work to only {limits.usable} servers")
    elif state.replicas >= limits.most:
        cause = Cause("AtMaxReplicas", f"maxReplicas is {limits.most}")
    else:
        cause = Cause("NotWorthMore", "further servers would cost more device time than they save")
    return Cause(cause.reason, f"No server is added. The trainer waits {share:.0%} of the time, but {cause.message}.")


def _resize(turn: Turn, state: AutoscaleStatus, replicas: int, why: str) -> None:
    if replicas != state.replicas:
        state.starting = replicas > state.replicas
        state.reason = "ScaledUp" if state.starting else "ScaledDown"
        state.message = f"From {state.replicas} to {replicas} generation servers. {why}"
        state.replicas, state.last_scale_time, state.before = replicas, math.floor(turn.now), None
