"""Tools and environments as they are written for TRL."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from rljob_api.errors import UserError
from rljob_worker.tools.base import Tool


@dataclass(frozen=True)
class Function:
    function: Callable[..., Any]

    def tools(self) -> list[Tool]:
        return [_tool(self.function)]

    def close(self) -> None:
        """It holds nothing."""


class Instance:
    def __init__(self, factory: Callable[..., Any], args: dict[str, Any]) -> None:
        self.shown = factory(**args)
        if not callable(getattr(self.shown, "reset", None)):
            raise UserError(f"{type(self.shown).__name__} has no `reset`. Add `def reset(self, **row)`.")

    def tools(self) -> list[Tool]:
        # Listed on the class, so that no property is evaluated.
        methods = inspect.getmembers(type(self.shown), inspect.isfunction)
        names = [name for name, method in methods if name != "close" or inspect.getdoc(method)]
        return [_tool(getattr(self.shown, n), n) for n in names if n[0] != "_" and n not in ("reset", "get_reward")]

    def reset(self, row: dict[str, Any]) -> Any:
        parameters = inspect.signature(self.shown.reset).parameters
        takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
        return self.shown.reset(**{name: value for name, value in row.items() if takes_any or name in parameters})

    def reward(self) -> Any:
        return self.shown.get_reward() if hasattr(self.shown, "get_reward") else None

    def close(self) -> Any:
        close = getattr(self.shown, "close", None)
        if callable(close) and not any(p.default is p.empty for p in inspect.signature(close).parameters.values()):
            return close()
        return None


def _tool(function: Callable[..., Any], name: str | None = None) -> Tool:
    name = name or function.__name__
    return Tool(name, function, partial(_schema, function, name))


def _schema(function: Callable[..., Any], name: str) -> dict[str, Any]:
    from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

    try:
        schema: dict[str, Any] = get_json_schema(function)
    except (DocstringParsingException, TypeHintParsingException, NameError) as error:
        fix = "Give it type hints and a Google-style docstring, or start a method's name with _ to hide it."
        raise UserError(f"the tool `{name}` cannot be described ({str(error).rstrip('.')}). {fix}") from None
    return schema | {"function": schema["function"] | {"name": name}}
