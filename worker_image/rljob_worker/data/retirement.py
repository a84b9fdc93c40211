"""A schedule that passes over the rows which are always solved."""

from collections.abc import Sequence
from typing import Any

from rljob_api.spec import RLJobSpec
from rljob_worker.data.dataset import Dataset
from rljob_worker.data.schedule import Draw, Schedule


class RetiringSchedule(Schedule):
    """What a batch shows takes effect `maxStaleness` batches later than it could, since those may be under way.

    So a batch's rows depend on the rewards of earlier ones and never on timing, and a resume finds the same.
    """

    _noted: int  # batches

    def __init__(self, dataset: Dataset, spec: RLJobSpec) -> None:
        super().__init__(dataset, spec)
        assert spec.data.retire_solved
        self._visits, self._delay = spec.data.retire_solved.visits, spec.algorithm.max_staleness + 1
        self._ends_with_epoch = not self._weights and spec.data.last_batch == "keep"
        self.load_state(None, 0)

    @property
    def retired_rows(self) -> int:
        return len(self._retired)

    @property
    def is_exhausted(self) -> bool:
        """Then all rows are drawn again."""
        return self._exhausted_from is not None

    def draws(self, number: int) -> list[Draw]:
        assert self._noted <= number < self._noted + self._delay, "the rewards that decide this batch are not in"
        while number >= self._noted + len(self._ahead):
            self._ahead.append(self._choose(self._noted + len(self._ahead)))
        return self._ahead[number - self._noted][0]

    def note(self, solved: Sequence[bool]) -> None:
        """For each row of the next batch, on every rank."""
        applies_from = self._noted + self._delay
        for (_, row), is_solved in zip(self.draws(self._noted), solved, strict=True):
            streak = self._streaks.pop(row, 0) + 1
            if is_solved and streak >= self._visits:
                self._retired.setdefault(row, applies_from)
            elif is_solved and row not in self._retired:
                self._streaks[row] = streak
        if not self.is_exhausted and len(self._retired) >= self._rows_per_epoch:
            self._exhausted_from = applies_from
        self._noted, self._place = self._noted + 1, self._ahead.pop(0)[1]

    def state(self) -> dict[str, Any]:
        rows = {"streaks": list(self._streaks.items()), "retired": list(self._retired.items())}
        return {"place": self._place, "exhausted_from": self._exhausted_from, **rows}

    def load_state(self, state: dict[str, Any] | None, batches_taken: int) -> None:
        """With no state, as in a fork of a job that retired nothing, it goes on where that job would."""
        state = state or {"place": self._start(batches_taken), "exhausted_from": None, "streaks": [], "retired": []}
        self._noted, self._place, self._exhausted_from = batches_taken, state["place"], state["exhausted_from"]
        self._streaks: dict[int, int] = dict(state["streaks"])
        self._retired: dict[int, int] = dict(state["retired"])  # each with the first batch that passes over it
        self._ahead: list[tuple[list[Draw], int]] = []  # each with the place after it

    def _choose(self, number: int) -> tuple[list[Draw], int]:
        start = self._ahead[-1][1] if self._ahead else self._place
        takes_all = self._exhausted_from is not None and number >= self._exhausted_from
        chosen: list[Draw] = []
        for end, draw in enumerate(self._order(start), start + 1):
            if takes_all or number < self._retired.get(draw.row, number + 1):
                chosen.append(draw)
            if len(chosen) == self._size or (chosen and self._ends_with_epoch and end % self._rows_per_epoch == 0):
                break
        return chosen, end


def create_schedule(dataset: Dataset, spec: RLJobSpec) -> Schedule:
    return (RetiringSchedule if spec.data.retire_solved else Schedule)(dataset, spec)
