"""The `python` reward: calls a function the way that TRL or verl would. It runs in a reward process."""

import asyncio
import functools
import inspect
import json
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from rljob_worker.data.values import as_on_a_cluster, by_lower_case, structured
from rljob_worker.rewards.binding import TRL, VERL, Binding, Parameters
from rljob_worker.rewards.grade import Grade, Misuse, finite_numbers, grade_of, grades_of
from rljob_worker.runtime.remote_objects import Remote
from rljob_worker.runtime.user_code import describe_error, load_attribute


@dataclass(frozen=True)
class Job:
    """What a function may ask about the job."""

    tokenizer: str | None  # a folder or a hub name, for samples that have text but no token ids
    total_steps: int
    has_environments: bool = False


class UserFunction:
    def __init__(
        self,
        reference: str,
        field: str,
        signature: str | None,
        args: dict[str, Any],
        job: Job,
        warn: Callable[[str], None],
    ) -> None:
        function = load_attribute(reference, f"{field}.function")
        written, args = args, as_on_a_cluster(args)
        for name in (name for name in args if str(args[name]) != str(written[name])):
            warn(f"gets the keys of args.{name} sorted, as on a cluster. If their order matters, use a list.")
        if callable(function) and Parameters(function, args).is_factory:
            function, args = _made_by(function, args), {}
        if inspect.isclass(function) or not callable(function):
            raise Misuse(f"{reference} is not a function. Name a function, or an object that can be called.")
        parameters = Parameters(function, args)
        self._function, self._job, self._warn = function, job, warn
        self._convention = parameters.convention(signature, reference)
        self._binding = Binding(parameters, self._convention, signature is not None, args, warn)
        self.per_completion = self._convention is VERL
        self.takes_ids = self._binding.takes_ids
        self.is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))

    async def __call__(self, row: dict[str, Any], samples: list[dict[str, Any]]) -> list[Grade]:
        if row["images"]:
            from rljob_worker.rewards.images import with_pictures  # here, so that others start without Pillow

            row = with_pictures(row)
        if self.per_completion:
            grades = [grade_of(await self._call(self._offered(row, [sample], {}))) for sample in samples]
        else:
            grades = await self._call_on_group(row, samples)
        if self._convention is TRL:
            return grades
        # Only TRL gives None a meaning.
        return [Grade(error="it returned None, not a number") if each == Grade() else each for each in grades]

    def check(self, row: dict[str, Any]) -> None:
        """Raises Misuse if the function needs something that this row cannot give."""
        episode = {"prompt": [], "messages": [], "environment": "any"} if self._job.has_environments else None
        self._binding.arguments(self._offered(row, [{"text": "", "token_ids": [], "step": 0, "episode": episode}], {}))

    async def _call_on_group(self, row: dict[str, Any], samples: list[dict[str, Any]]) -> list[Grade]:
        logged: dict[str, list[Any]] = {}
        result = await self._call(self._offered(row, samples, logged))
        if hasattr(result, "tolist"):
            result = result.tolist()
        elif isinstance(result, Iterable) and not isinstance(result, str | dict):
            result = list(result)
        grades = grades_of(result, len(samples))
        for index, grade in enumerate(grades):
            grade.details.update(finite_numbers({k: v[index] for k, v in logged.items() if index < len(v)}))
        return grades

    def _offered(
        self, row: dict[str, Any], samples: list[dict[str, Any]], logged: dict[str, list[Any]]
    ) -> dict[str, Any]:
        if self._convention is TRL:
            return self._trl_arguments(row, samples, logged)
        source, truth, extra = _verl_values(row)
        if truth is None and self._binding.takes_ground_truth:
            self._warn("gets None as the ground truth of some rows. Name its column with `columns: {answer: NAME}`.")
        calls = [(source, sample["text"], truth, extra) for sample in samples]
        values = calls[0] if self.per_completion else map(list, zip(*calls, strict=True))
        return dict(zip(self._convention.order, values, strict=True))

    def _trl_arguments(
        self, row: dict[str, Any], samples: list[dict[str, Any]], logged: dict[str, list[Any]]
    ) -> dict[str, Any]:
        count, step = len(samples), max((sample["step"] for sample in samples), default=0)
        columns = row["columns"] | by_lower_case(row["columns"])
        if columns.get("answer") is None:
            columns["answer"] = row["answer"]
        texts = [sample["text"] for sample in samples]
        as_turns = [[{"role": "assistant", "content": text}] for text in texts]
        return {
            **{name: [value] * count for name, value in columns.items() if name not in ("prompt", "completion")},
            "prompts": [row["prompt"]] * count,
            "completions": texts if isinstance(row["prompt"], str) else as_turns,
            "completion_ids": [s["token_ids"] or _TokenizedOnUse(s["text"], self._job.tokenizer) for s in samples],
            **(_of_episodes(episodes) if (episodes := [s["episode"] for s in samples if s.get("episode")]) else {}),
            "trainer_state": SimpleNamespace(global_step=step, max_steps=self._job.total_steps),
            "log_extra": lambda column, values: logged.update({column: list(values)}),
            "log_metric": lambda name, value: logged.update({name: [value] * count}),
        }

    async def _call(self, offered: dict[str, Any]) -> Any:
        positional, keywords = self._binding.arguments(offered)
        result = self._function(*positional, **keywords)
        if not inspect.isawaitable(result):
            return result
        # A decorator can hide that a function is async. No loop is running then.
        return await result if self.is_async else asyncio.get_event_loop().run_until_complete(result)


def _of_episodes(episodes: list[dict[str, Any]]) -> dict[str, Any]:
    arguments = {"prompts": [each["prompt"] for each in episodes], "completions": [e["messages"] for e in episodes]}
    environments = [Remote(each["environment"]) for each in episodes if each["environment"]]
    return arguments | ({"environments": environments} if environments else {})


def _made_by(factory: Callable[..., Any], args: dict[str, Any]) -> Any:
    if missing := Parameters(factory, args).unfilled:
        raise Misuse(f"makes a reward function, and needs `{'`, `'.join(missing)}` for that. Set them in args.")
    try:
        function = factory(**args)
    except Exception as error:
        raise Misuse(f"was called with args to make a reward function, and raised {describe_error(error)}") from None
    if not callable(function):
        raise Misuse("has no parameter for the completions, and returns no function. Add `completions` to it.")
    return function


def _verl_values(row: dict[str, Any]) -> tuple[Any, Any, Any]:
    """Source, ground truth and extra_info. Rows in verl's shape keep their own; for others the last is the columns."""
    columns = by_lower_case(row["columns"])
    rule, extra = structured(columns.get("reward_model")), structured(columns.get("extra_info"))
    own = rule.get("ground_truth") if isinstance(rule, dict) else None
    # The row's answer is that as text, unless `columns` has put another in the `answer` column.
    renamed = "answer" in columns and row["answer"] not in (None, own, json.dumps(own))
    truth = row["answer"] if own is None or renamed else own
    return columns.get("data_source") or row["source"], truth, row["columns"] | columns if extra is None else extra


class _TokenizedOnUse(Sequence[int]):
    """The ids of a completion that came as text. Few functions look at them, and only those need a tokenizer."""

    def __init__(self, text: str, tokenizer: str | None) -> None:
        self._text, self._tokenizer = text, tokenizer

    @functools.cached_property
    def _ids(self) -> list[int]:
        return _load_tokenizer(self._tokenizer).encode(self._text, add_special_tokens=False).ids if self._text else []

    def __len__(self) -> int:
        return len(self._ids)

    def __getitem__(self, index: Any) -> Any:
        return self._ids[index]


@functools.cache
def _load_tokenizer(source: str | None) -> Any:
    from tokenizers import Tokenizer

    try:
        file = os.path.join(source or "", "tokenizer.json")
        return Tokenizer.from_file(file) if os.path.isfile(file) else Tokenizer.from_pretrained(source or "")
    except Exception as error:
        raise Misuse(f"reads completion_ids, which needs a tokenizer.json at models.actor.path: {error}") from None
