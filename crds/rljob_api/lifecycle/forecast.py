"""How long a batch would take with another number of servers, going by what the trainer has measured.

A token takes some time even on a server that has nothing else to do. All time beyond that is put down to crowding,
which grows with the batches under way and shrinks with the servers. Rewards, tools and training stay as they are.
"""

import math
from dataclasses import dataclass

from rljob_api.protocol import Load

# Until the fleet has had two sizes, this share of a token's time is taken to be what no further server would save.
_LONE_SHARE = 0.15
# A token's time varies by about this share between two measurements of one fleet.
_NOISE = 0.06
_ROUNDS = 40


def crowding(load: Load) -> float:
    """Batches that are being generated at once, for each server."""
    return max(1, load.generating_seconds / load.seconds) / load.servers


def learn_lone_seconds(load: Load, known: float | None, earlier_seconds: float, earlier_crowding: float) -> float:
    """A token's time at two degrees of crowding gives its time at none. Two that are close tell little."""
    fastest = min(load.token_seconds, earlier_seconds)
    known = min(_LONE_SHARE * fastest if known is None else known, fastest)
    change = crowding(load) - earlier_crowding
    if not change:
        return known
    found = load.token_seconds - crowding(load) * (load.token_seconds - earlier_seconds) / change
    spread = (change / (crowding(load) + earlier_crowding)) ** 2
    return known + (min(max(found, 0), fastest) - known) * spread / (spread + _NOISE**2)


@dataclass(frozen=True)
class Forecast:
    load: Load
    depth: int  # batches that may be under way: maxStaleness + 1
    lone_token_seconds: float | None

    def seconds(self, servers: int) -> float:
        load = self.load
        lone = _LONE_SHARE * load.token_seconds if self.lone_token_seconds is None else self.lone_token_seconds
        fixed = min(lone * load.longest_tokens, load.generating_seconds)
        work = (load.generating_seconds - fixed) / crowding(load)
        generating = load.generating_seconds
        # Slower batches overlap more, which slows them further.
        for _ in range(_ROUNDS):
            generating = fixed + work * max(1, generating / self._seconds_if(generating)) / servers
        return self._seconds_if(generating)

    def _seconds_if(self, generating: float) -> float:
        """A delay is spread over the batches under way, and first uses up the time that tokens were early by.

        Some batches are late while others are early, so the corner is a hyperbola through what was measured.
        """
        load = self.load
        late, early = load.late_seconds, load.early_seconds / self.depth
        behind = late - early + (generating - load.generating_seconds) / self.depth
        own = max(load.seconds - late, load.seconds / 100)
        return own + (behind + math.sqrt(behind**2 + 4 * late * early)) / 2
