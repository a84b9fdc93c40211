"""The environment of the agent benchmark, as it would be written for TRL."""

import random
import time
from typing import Any


class Walk:
    def reset(self, goal: int, **row: Any) -> str:
        self._left = goal
        return " Walk."

    def step(self, n: int) -> int:
        """Takes a step.

        Args:
            n: Its length.
        """
        time.sleep(random.uniform(0, 2))
        self._left -= n
        return self._left

    def get_reward(self) -> float:
        return -abs(self._left)
