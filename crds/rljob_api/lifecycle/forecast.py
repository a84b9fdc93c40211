"""How long a batch would take with another number of servers, going by what the trainer has measured.

A token takes some time even on a server that has nothing else to do. All time beyond that is put down to crowding,
which grows with the batches under way and shrinks with the servers. Rewards, tools and training stay as they are.
"""

import math
from dataclasses import dataclass

from rljob_api.protocol import Load

# The fastest request bounds that time, but it too shared its server. At this many groups on each, half counts.
_CROWD_GROUPS = 100
_ROUNDS = 40


@dataclass(frozen=True)
class Forecast:
    load: Load
    depth: int  # batches that may be under way: maxStaleness + 1
    batch_size: int
    fastest_token_seconds: float  # of any request so far

    def seconds(self, servers: int) -> float:
        load = self.load
        generating = load.generating_seconds
        crowding = max(1, generating / load.seconds) / load.servers  # batches at once on each
        lone = self.fastest_token_seconds / (1 + crowding * self.batch_size / _CROWD_GROUPS)
        fixed = min(lone * load.longest_tokens, generating)
        work = (generating - fixed) / crowding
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
