"""Loads what `spec.agent` names. Episodes' processes are forks of the one that did."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

from rljob_api.errors import UserError
from rljob_api.spec.agent import AgentSpec, EnvironmentSpec, ToolSpec
from rljob_worker.runtime.user_code import load_attribute
from rljob_worker.tools.base import Environment, Program, Toolbox
from rljob_worker.tools.python import Function, Instance

_Made = TypeVar("_Made", covariant=True)


@dataclass(frozen=True)
class Maker(Generic[_Made]):
    field: str
    timeout: float
    make: Callable[[], _Made]


class Equipment:
    def __init__(self, spec: AgentSpec) -> None:
        self.toolboxes = {
            index: Maker(field := f"spec.agent.tools[{index}]", tool.timeout, _toolbox(tool, field))
            for index, tool in enumerate(spec.tools)
            if tool.type != "sandbox"
        }
        self.environments = [
            Maker(field := f"spec.agent.environments[{index}]", each.timeout_seconds, _environment(each, field, spec))
            for index, each in enumerate(spec.environments)
        ]
        self.program: Any = _program(spec.program) if spec.program else None


def _toolbox(spec: ToolSpec, field: str) -> Callable[[], Toolbox]:
    if spec.type == "mcp":
        with _needs_extra("mcp", field):
            from rljob_worker.tools.mcp_server import McpServer
        return partial(McpServer, spec)
    function = load_attribute(spec.function or "", f"{field}.function")
    if not inspect.isroutine(function):
        raise UserError(f"{field}.function: {spec.function} is not a function. A class goes in agent.environments.")
    return partial(Function, function)


def _environment(spec: EnvironmentSpec, field: str, agent: AgentSpec) -> Callable[[], Environment | Program]:
    if spec.type == "openenv":
        with _needs_extra("openenv", field):
            from rljob_worker.tools.openenv_session import OpenEnvSession
        return partial(OpenEnvSession, spec)
    if spec.type == "verifiers":
        with _needs_extra("verifiers", field):
            from rljob_worker.tools.verifiers_episode import prepare
        return prepare(spec, field, agent.max_turns)
    factory = load_attribute(spec.factory or "", f"{field}.factory")
    if not callable(factory):
        raise UserError(f"{field}.factory: {spec.factory} cannot be called. Name a class, or a function.")
    return partial(Instance, factory, spec.args)


@contextmanager
def _needs_extra(extra: str, field: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        fix = f"Install RLJob with its extra, `rljob[{extra}]`, or use an image that has it"
        raise UserError(f"{field}: the type {extra} lacks a library ({error}). {fix}.", "InvalidAgent") from None


def _program(reference: str) -> Any:
    program = load_attribute(reference, "spec.agent.program")
    try:
        inspect.signature(program).bind(row={}, base_url="", api_key="")
    except TypeError as error:
        problem = f"{reference} cannot be called ({error}). Write it as run(row, base_url, api_key)."
        raise UserError(f"spec.agent.program: {problem}") from None
    return program
