"""Tells from a function's parameters how to call it, and which value goes to which of them."""

import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from rljob_api.errors import suggest
from rljob_worker.rewards.grade import Misuse


@dataclass(frozen=True)
class Convention:
    """In each convention the completions come second."""

    order: tuple[str, ...]
    synonyms: dict[str, str]
    # Words for the ground truth that also serve for the completion. They count once that has another name.
    doubtful: tuple[str, ...] = ()

    @property
    def completions(self) -> str:
        return self.order[1]


def _synonyms(**words: str) -> dict[str, str]:
    return {word: name for name, some in words.items() for word in some.split()}


_COMPLETIONS = "predicts predict_strs predictions preds responses response_strs model_outputs outputs texts"
TRL = Convention(("prompts", "completions", "completion_ids"), _synonyms(completions=_COMPLETIONS))
VERL = Convention(
    ("data_source", "solution_str", "ground_truth", "extra_info"),
    _synonyms(
        data_source="source",
        solution_str="predict predict_str prediction pred response response_str model_output output text completion",
        ground_truth="gt truth gold target label reference test_cases",
    ),
    ("answer", "solution"),
)
VERL_BATCHED = Convention(
    ("data_sources", "solution_strs", "ground_truths", "extra_infos"),
    _synonyms(data_sources="sources", solution_strs=_COMPLETIONS, ground_truths="gts golds targets labels references"),
    ("answers", "solutions"),
)


class Parameters:
    def __init__(self, function: Callable[..., Any], args: Collection[str]) -> None:
        signature = inspect.signature(function)
        every = signature.parameters.values()
        self.named = {p.name: p for p in every if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        self.takes_any = any(p.kind == p.VAR_KEYWORD for p in every)
        self.unfilled = [name for name, p in self.named.items() if p.default is p.empty and name not in args]
        self._returns_function = inspect.isclass(function) or "Callable" in str(signature.return_annotation)
        for name in set(args) - self.named.keys() if not self.takes_any else ():
            raise Misuse(f"has no parameter `{name}`, which args sets. {suggest(name, self.named)}")

    @property
    def is_factory(self) -> bool:
        """Whether it makes the reward function, as TRL's get_* do: it says so, or has no place for a completion."""
        if self.named.keys() & {*TRL.order, *VERL.order, *VERL_BATCHED.order}:
            return False
        return self._returns_function or not (self.unfilled or self.takes_any)

    def convention(self, signature: str | None, reference: str) -> Convention:
        names = self.named.keys()
        as_trl, as_verl = names & set(TRL.order), names & {VERL.completions, VERL_BATCHED.completions}
        if signature == "trl" or (signature is None and as_trl and not as_verl):
            return TRL
        verl_like = as_verl or reference.endswith("compute_score") or VERL_BATCHED.order[2] in names
        if signature == "verl" or (verl_like and not as_trl):
            plural = names & set(VERL_BATCHED.order) or set(self.unfilled) & set(_COMPLETIONS.split())
            return VERL_BATCHED if plural and VERL.completions not in names else VERL
        raise Misuse(
            "its parameters do not tell how to call it. Set `signature: trl` for f(prompts, completions, **columns), "
            "or `signature: verl` for f(data_source, solution_str, ground_truth, extra_info). "
            "If it returns the reward function, give its parameters in args."
        )


@dataclass
class Binding:
    """By name, then by a name's synonym. By position only where the parameters fit the convention's whole order."""

    parameters: Parameters
    convention: Convention
    declared: bool  # by `signature`
    args: dict[str, Any]
    warn: Callable[[str], None]

    def __post_init__(self) -> None:
        if self.convention.completions in self.args:
            raise Misuse(f"args sets `{self.convention.completions}`, which would hide the completions. Remove it.")

    @property
    def takes_ground_truth(self) -> bool:
        convention = self.convention
        names = {convention.synonyms.get(name, name) for name in self.parameters.unfilled}
        return bool(names & {convention.order[2], *convention.doubtful})

    @property
    def takes_ids(self) -> bool:
        """Whether it may get them: by name, in its **kwargs, or by position, as one with no `completions` can."""
        named = self.parameters.named
        may = "completion_ids" in map(str.lower, named) or self.parameters.takes_any or "completions" not in named
        return self.convention is TRL and may

    def arguments(self, offered: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        named, offered = self.parameters.named, offered | self.args
        offered = {
            name: offered[name.lower()] for name in self.parameters.unfilled if name.lower() in offered
        } | offered
        places = self._places([name for name in self.parameters.unfilled if name not in offered])
        offered |= {name: offered.pop(usual) for name, usual in places.items()}
        optional = self._optional_places(offered, places)
        offered |= {name: offered[usual] for name, usual in optional.items()}
        places |= optional
        for name in self.parameters.unfilled:
            if name not in offered:
                raise Misuse(self._explain(name, places, offered))
        self._check_what_it_gets({*named, *places.values()})
        positional = [offered.pop(name) for name, p in named.items() if p.kind == p.POSITIONAL_ONLY and name in offered]
        return positional, {
            name: value for name, value in offered.items() if self.parameters.takes_any or name in named
        }

    def _places(self, unknown: list[str]) -> dict[str, str]:
        """The convention's name for each parameter that has another."""
        convention, named = self.convention, self.parameters.named
        meanings = {name: convention.synonyms[name] for name in unknown if name in convention.synonyms}
        if convention.completions in {*named, *meanings.values()}:
            meanings |= {name: convention.order[2] for name in unknown if name in convention.doubtful}
        taken = [*named, *meanings.values()]
        places = {name: usual for name, usual in meanings.items() if taken.count(usual) == 1}
        if convention.completions in named or not self._fits_order(places):
            return places
        # verl's fourth value is optional, and so is its parameter.
        open_names = {*unknown, *(name for name in list(named)[3:4] if named[name].default is None)}
        open_names -= {*places, *self.args, *convention.order}
        by_position = {name: usual for name, usual in zip(named, convention.order, strict=False) if name in open_names}
        if by_position and not self.declared:
            given = ", ".join(f"{usual} as `{name}`" for name, usual in by_position.items())
            self.warn(f"gets {given}, by position. If that is right, set `signature`; if not, use those names.")
        return places | by_position

    def _optional_places(self, offered: dict[str, Any], places: dict[str, str]) -> dict[str, str]:
        """Parameters with a default get what no other takes. A default such as `target=100` marks a setting."""
        convention, named = self.convention, self.parameters.named
        free = [name for name in named if name not in offered and name not in self.parameters.unfilled]
        taken, found = {*named, *places.values()}, {}
        for meanings in (convention.synonyms, dict.fromkeys(convention.doubtful, convention.order[2])):
            for usual in convention.order:
                names = [name for name in free if meanings.get(name) == usual and usual not in taken]
                empty = [name for name in names if named[name].default in (None, "", [], (), {})]
                if len(empty) == 1:
                    found[empty[0]] = usual
                    taken.add(usual)
                elif names:
                    self.warn(f"keeps the default of `{'`, `'.join(names)}`. To get {usual}, name a parameter so.")
            if convention.completions not in taken:
                break
        return found

    def _fits_order(self, places: dict[str, str]) -> bool:
        """f(a, b) may be verl's (data_source, solution_str), but is more likely (solution_str, ground_truth)."""
        order = self.convention.order
        names = [places.get(name, name) for name in self.parameters.named]
        if any(name in order and order.index(name) != index for index, name in enumerate(names)):
            return False
        least = 2 if self.convention is TRL or names[:1] == [order[0]] else 3
        return sum(name in self.parameters.unfilled or name in order for name in names[:least]) == least

    def _explain(self, name: str, places: dict[str, str], offered: dict[str, Any]) -> str:
        convention = self.convention
        if convention is not TRL:
            return (
                f"its parameter `{name}` does not say what it takes. Name it one of {', '.join(convention.order)}, "
                "or set it in args. A row's columns are in extra_info."
            )
        if name == "environments":
            return (
                "needs `environments`, which only episodes in spec.agent.environments have. `rljob sample` plays some."
            )
        problem = f"needs `{name}`, which is neither a column nor in args. {suggest(name, offered)}"
        has_them = convention.completions in {*self.parameters.named, *places.values()}
        return problem if has_them else f"{problem} If it takes the completions, name it `completions`."

    def _check_what_it_gets(self, names: set[str]) -> None:
        if names & {self.convention.completions, "completion_ids"}:
            return
        fix = f"Name the parameter that takes them `{self.convention.completions}`."
        if not self.parameters.takes_any:
            self.warn(f"never sees the completions. {fix}")
        elif names and self.convention is not TRL:  # one with no names at all is a decorator's wrapper
            self.warn(f"never sees the completions, unless it reads them from its **kwargs. {fix}")
