"""The `python` reward: calls a function the way that TRL or verl would. It runs in a reward process."""

import asyncio
import functools
import inspect
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from rljob_api.errors import suggest
from rljob_worker.data.values import by_lower_case
from rljob_worker.rewards.outcome import Misuse, Outcome, finite_numbers, outcome_of, outcomes_of
from rljob_worker.user_code import load_attribute

_TRL = ("prompts", "completions", "completion_ids")
_VERL = ("data_source", "solution_str", "ground_truth", "extra_info")


@dataclass(frozen=True)
class Job:
    """What a function may ask about the job."""

    tokenizer: str | None  # a folder or a hub name, for samples that have text but no token ids
    total_steps: int


class UserFunction:
    def __init__(self, reference: str, field: str, signature: str | None, args: dict[str, Any], job: Job) -> None:
        self._function = load_attribute(reference, f"{field}.function")
        if inspect.isclass(self._function) or not callable(self._function):
            raise Misuse(f"{reference} is not a function. Name a function, or an object that can be called.")
        self._args, self._job = args, job
        parameters = inspect.signature(self._function).parameters.values()
        self._named = {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        self._takes_any = any(p.kind == p.VAR_KEYWORD for p in parameters)
        for name in args.keys() - self._named.keys() if not self._takes_any else ():
            raise Misuse(f"has no parameter `{name}`, which args sets. {suggest(name, self._named)}")
        self.per_completion = (signature or self._guess_signature(reference)) == "verl"
        self.is_async = any(map(inspect.iscoroutinefunction, (self._function, type(self._function).__call__)))

    async def __call__(self, row: dict[str, Any], samples: list[dict[str, Any]]) -> list[Outcome]:
        if self.per_completion:
            return [await self._call_as_verl(row, sample["text"]) for sample in samples]
        return await self._call_as_trl(row, samples)

    def check(self, row: dict[str, Any]) -> None:
        """Raises Misuse if the function needs something that this row cannot give."""
        self._bind(_verl_arguments(row, "") if self.per_completion else self._trl_arguments(row, [], {}))

    def _guess_signature(self, reference: str) -> str:
        as_trl, as_verl = self._named.keys() & set(_TRL), "solution_str" in self._named
        if as_trl and not as_verl:
            return "trl"
        if not as_trl and (as_verl or reference.endswith("compute_score")):
            return "verl"
        raise Misuse(
            "its parameters do not tell how to call it. Set `signature: trl` for f(prompts, completions, **columns), "
            "or `signature: verl` for f(data_source, solution_str, ground_truth, extra_info)."
        )

    async def _call_as_verl(self, row: dict[str, Any], text: str) -> Outcome:
        result = await self._call(_verl_arguments(row, text))
        return Outcome(error="it returned None, not a number") if result is None else outcome_of(result)

    async def _call_as_trl(self, row: dict[str, Any], samples: list[dict[str, Any]]) -> list[Outcome]:
        logged: dict[str, list[Any]] = {}
        result = await self._call(self._trl_arguments(row, samples, logged))
        if hasattr(result, "tolist"):
            result = result.tolist()
        elif isinstance(result, Iterable) and not isinstance(result, str | dict):
            result = list(result)
        outcomes = outcomes_of(result, len(samples))
        for index, outcome in enumerate(outcomes):
            outcome.details.update(finite_numbers({k: v[index] for k, v in logged.items() if index < len(v)}))
        return outcomes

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
            "trainer_state": SimpleNamespace(global_step=step, max_steps=self._job.total_steps),
            "log_extra": lambda column, values: logged.update({column: list(values)}),
            "log_metric": lambda name, value: logged.update({name: [value] * count}),
        }

    async def _call(self, offered: dict[str, Any]) -> Any:
        positional, keywords = self._bind(offered)
        result = self._function(*positional, **keywords)
        if not inspect.isawaitable(result):
            return result
        # A decorator can hide that a function is async. No loop is running then.
        return await result if self.is_async else asyncio.get_event_loop().run_until_complete(result)

    def _bind(self, offered: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """By name. Only a function that has other names for the completions gets the convention's by position."""
        offered = offered | self._args
        order, completions = (_VERL, "solution_str") if self.per_completion else (_TRL, "completions")
        required = [name for name, parameter in self._named.items() if parameter.default is parameter.empty]
        if completions not in self._named:
            for name, usual in zip(self._named, order, strict=False):
                if name not in offered and (name in required or usual == "extra_info") and usual not in self._named:
                    offered[name] = offered.pop(usual)
        for name in required:
            if name not in offered and name.lower() not in offered:
                raise Misuse(f"needs `{name}`, which is neither a column nor in args. {suggest(name, offered)}")
            offered.setdefault(name, offered.get(name.lower()))
        only_positional = [name for name, p in self._named.items() if p.kind == p.POSITIONAL_ONLY and name in offered]
        positional = [offered.pop(name) for name in only_positional]
        return positional, {name: value for name, value in offered.items() if self._takes_any or name in self._named}


def _verl_arguments(row: dict[str, Any], text: str) -> dict[str, Any]:
    """Rows in verl's shape keep their own values. For others, extra_info holds the columns."""
    columns = by_lower_case(row["columns"])
    rule, extra = columns.get("reward_model"), columns.get("extra_info")
    return {
        "data_source": columns.get("data_source") or row["source"],
        "solution_str": text,
        "ground_truth": rule.get("ground_truth", row["answer"]) if isinstance(rule, dict) else row["answer"],
        "extra_info": row["columns"] | columns if extra is None else extra,
    }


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
