"""The user's functions that the loop calls: step hooks, the replay choice and an evaluation's post-processing."""

from collections.abc import Mapping
from typing import Any

from rljob_api.errors import UserError
from rljob_worker.runtime.user_code import describe_error, load_attribute
from rljob_worker.training.context import Context


class Hook:
    """It runs on the first rank alone, so that its side effects happen once."""

    def __init__(self, context: Context, path: str | None, field: str) -> None:
        self._context, self._path, self._field = context, path, field
        self._function = load_attribute(path, field) if path else None
        if path and not callable(self._function):
            raise self.error("is not a function. Name a function")

    def __bool__(self) -> bool:
        return self._function is not None

    def call(self, step: int, *arguments: Any) -> Any:
        if self._function is None or not self._context.ranks.is_first:
            return None
        self._context.seed_generators(step, self._field)
        try:
            return self._function(*arguments)
        except (Exception, SystemExit) as error:
            raise self.error(f"raised {describe_error(error)} in step {step}. Mend the function") from error

    def metrics(self, step: int, *arguments: Any) -> dict[str, float]:
        """A collective. Calls a function that returns further metrics, or None."""
        result = self._context.ranks.broadcast(self.call(step, *arguments)) if self else None
        if result is None:
            return {}
        try:
            if isinstance(result, Mapping):
                return {str(name): float(value) for name, value in result.items()}
        except (TypeError, ValueError):
            pass
        raise self.error(f"returned {result!r:.80}. Return a dict of names and numbers, or None")

    def error(self, problem: str) -> UserError:
        return UserError(f"{self._field}: `{self._path}` {problem}.", "UserCodeFailed")


class Hooks:
    """All of a job's hooks. They are imported here, before any model loads, so that a mistake shows at once."""

    def __init__(self, context: Context) -> None:
        spec = context.spec
        self.before_step = Hook(context, spec.hooks.before_step, "spec.hooks.beforeStep")
        self.after_step = Hook(context, spec.hooks.after_step, "spec.hooks.afterStep")
        self.select = Hook(context, spec.replay.select if spec.replay else None, "spec.replay.select")
        self.post_process = Hook(context, spec.evaluation.post_process, "spec.evaluation.postProcess")
