"""How many generation servers a job should have: the number with which a step takes the fewest device-seconds."""

import math
from dataclasses import dataclass

from rljob_api.lifecycle.forecast import Forecast
from rljob_api.lifecycle.turn import Turn
from rljob_api.lifecycle.workers import Cause
from rljob_api.plan import Autoscaling, Plan
from rljob_api.protocol import Load
from rljob_api.status import AutoscaleStatus, Growth, Phase

# Nothing is decided on less measured time than this, and a measurement has settled after this many batches.
_MIN_SECONDS, _SETTLED_BATCHES = 20, 6
# A change must save this share of a step's cost. One that rests on few batches must save more.
_MIN_SAVING, _DOUBT = 0.01, 0.25
# A change of direction needs a settled measurement, this many start-ups of a server since the last, and this saving.
_HOLD_STARTUPS, _MIN_SAVING_TO_TURN = 3, 0.03
# Two sizes may each look better from the other. So going straight back waits this many batches, unless it saves this.
_HOLD_BATCHES, _CLEAR_SAVING = 40, 0.15
# A fleet that has grown by this factor must have brought a token's time down to this share.
_TELLING_GROWTH, _LEAST_GAIN = 1.5, 0.9
_NOTABLE_WAIT = 0.05  # of a step
_FACTORS = (0.25, 0.35, 0.5, 0.6, 0.7, 0.8, 0.9, 1.1, 1.2, 1.35, 1.5, 1.75, 2, 2.5, 3, 4)
# A restarted trainer that has had no machine for this long gets those of the servers, which may have taken its own.
_TRAINER_PATIENCE_SECONDS = 60


def fleet_size(turn: Turn, plan: Plan) -> int:
    status = turn.status
    if not (plan.generation and (limits := plan.generation.autoscaling)):
        status.autoscale = None
        return plan.generation_replicas
    # A running job that is given the setting goes on from the size that it has.
    state = status.autoscale = status.autoscale or AutoscaleStatus(
        replicas=status.replicas or plan.generation_replicas, starting=not status.ready_replicas
    )
    trainers = [each for each in turn.of_role("trainer") if each.id.attempt == status.attempt]
    if state.replicas != limits.within(state.replicas):
        _resize(turn, state, limits.within(state.replicas), f"The job may have {limits.fewest} to {limits.most}.")
    elif status.phase is Phase.PENDING and status.attempt_start_time is not None:
        homeless = sum(each.placed_at is not None for each in trainers) < plan.trainer_pods
        has_trained = status.progress.total_steps is not None
        if homeless and has_trained and turn.reached(status.attempt_start_time + _TRAINER_PATIENCE_SECONDS):
            _resize(turn, state, limits.fewest, "They idle while the trainer waits for a machine.")
    elif trainers and trainers[0].ready and (report := trainers[0].report) and (load := report.load):
        _time_startup(turn, state, load)
        # Servers that were given back count for a moment longer.
        if load.batches * load.seconds >= _MIN_SECONDS and 0 < load.servers <= state.replicas:
            _Review(turn, state, limits, load, plan.trainer_devices / plan.generation.devices_each).decide()
    return state.replicas


def _time_startup(turn: Turn, state: AutoscaleStatus, load: Load) -> None:
    """From when the last one got a machine until all serve. Time in a queue costs no devices."""
    if state.starting and load.servers >= state.replicas:
        placed = max((each.placed_at for each in turn.workers if each.placed_at is not None), default=turn.now)
        state.starting, state.startup_seconds = False, max(round(turn.now - placed), 0)


def _resize(turn: Turn, state: AutoscaleStatus, replicas: int, why: str) -> None:
    if replicas != state.replicas:
        state.starting = replicas > state.replicas
        state.reason = "ScaledUp" if state.starting else "ScaledDown"
        state.message = f"From {state.replicas} to {replicas} generation servers. {why}"
        state.replicas, state.last_scale_time = replicas, math.floor(turn.now)
        state.previous_replicas = state.growth = None


@dataclass(frozen=True)
class _Review:
    """Of the fleet's size, on a measurement."""

    turn: Turn
    state: AutoscaleStatus
    limits: Autoscaling
    load: Load
    trainer_weight: float  # its devices, in servers

    def decide(self) -> None:
        state, load = self.state, self.load
        state.fastest_token_seconds = min(state.fastest_token_seconds or math.inf, load.fastest_token_seconds)
        if self._take_back_useless_growth():
            return
        best = min(self._candidates(), key=self._cost)
        if self._is_worth_moving(best):
            previous, growth = state.replicas, state.growth or self._as_it_is()
            waits = f"The trainer waits for tokens {load.late_seconds / load.seconds:.0%} of the time."
            change = f"about {self._seconds(best):.3g} s, against {load.seconds:.3g} s with {load.servers}"
            _resize(self.turn, state, best, f"{waits} With {best}, a batch should take {change}.")
            state.previous_replicas, state.growth = previous, growth if best > previous else None
        elif self._settled and (cause := self._why_no_more()) and cause.reason != state.reason:
            waits = f"The trainer waits {load.waiting_seconds / load.seconds:.0%} of the time"
            state.reason, state.message = cause.reason, f"No server is added. {waits}, but {cause.message}."

    @property
    def _settled(self) -> bool:
        return self.load.batches >= _SETTLED_BATCHES

    @property
    def _step(self) -> int:
        return self.turn.status.progress.step

    def _as_it_is(self) -> Growth:
        load = self.load
        return Growth(servers=load.servers, token_seconds=load.token_seconds, longest_tokens=load.longest_tokens)

    def _take_back_useless_growth(self) -> bool:
        """The forecast takes servers to be independent. They are not if they share a machine's cores, or a link."""
        state, load, before = self.state, self.load, self.state.growth
        if not (before and self._settled and load.servers >= _TELLING_GROWTH * before.servers):
            return False
        state.growth = None
        lengthened = max(load.longest_tokens / max(before.longest_tokens, 1), 1)
        if load.token_seconds < _LEAST_GAIN * lengthened * before.token_seconds:
            return False
        why = f"Tokens come no faster with {load.servers} than with {before.servers}."
        _resize(self.turn, state, self.limits.within(before.servers), why)
        state.grow_again_step = 2 * self._step
        return True

    def _candidates(self) -> list[int]:
        load, serving = self.load, self.load.servers
        # Asking for more cannot help while some of those that were asked for are missing.
        most = self.state.replicas if serving < self.state.replicas else self.limits.most
        if load.late_seconds < _NOTABLE_WAIT * load.seconds or self._step < self.state.grow_again_step:
            most = serving
        sizes = {serving - 1, serving, serving + 1, *(round(serving * factor) for factor in _FACTORS)}
        return sorted({self.limits.within(min(size, most)) for size in sizes})

    def _seconds(self, servers: int) -> float:
        depth, fastest = self.limits.depth, self.state.fastest_token_seconds or 0
        return Forecast(self.load, depth, self.limits.usable // depth, fastest).seconds(servers)

    def _cost(self, servers: int) -> float:
        """Of a step. New servers hold their devices while they start, and help only with the steps after that."""
        load, seconds = self.load, self._seconds(servers)
        if servers > load.servers:
            steps_left = (self.turn.status.progress.total_steps or 0) - self._step - self.limits.depth
            unhelped = min(self.state.startup_seconds / load.seconds / steps_left, 1) if steps_left > 0 else 1
            seconds += unhelped * (load.seconds - seconds)
        return (self.trainer_weight + servers) * seconds

    def _is_worth_moving(self, best: int) -> bool:
        state = self.state
        saving = 1 - self._cost(best) / self._cost(state.replicas)
        if saving < _MIN_SAVING + _DOUBT / self.load.batches**2:
            return False
        if state.previous_replicas is None or (best > state.replicas) == (state.replicas > state.previous_replicas):
            return True
        hold = _HOLD_STARTUPS * state.startup_seconds
        if best == state.previous_replicas and saving < _CLEAR_SAVING:
            hold = max(hold, math.ceil(_HOLD_BATCHES * self.load.seconds))
        held_until = (state.last_scale_time or 0) + hold
        return saving >= _MIN_SAVING_TO_TURN and self._settled and self.turn.reached(held_until)

    def _why_no_more(self) -> Cause | None:
        """For a trainer that waits much, and gets no further server."""
        load, limits, replicas = self.load, self.limits, self.state.replicas
        if load.waiting_seconds < 3 * _NOTABLE_WAIT * load.seconds:
            return None
        if load.servers < replicas:
            servers = self.turn.of_role("generation")
            placed = sum(each.placed_at is not None and each.ended_at is None for each in servers)
            missing = Cause("ServersNotPlaced", f"only {placed} of its {replicas} servers have a machine")
            return missing if placed < replicas else None
        slow = Cause("SlowRewardsOrTools", "much of that is for rewards or tools")
        share = 0.75 if self.state.reason == slow.reason else 0.5  # or the reason would change with every batch
        if min(load.late_seconds, load.generating_seconds) < share * load.waiting_seconds:
            return slow
        if replicas >= limits.usable:
            return Cause("StalenessBound", f"batchSize and maxStaleness give work to only {limits.usable} servers")
        if replicas >= limits.most:
            return Cause("AtMaxReplicas", f"maxReplicas is {limits.most}")
        return Cause("NotWorthMore", "further servers would cost more device time than they save")
