"""The commands, flags and Python names that programs may rely on, each as one line."""

import inspect

import typer

import rljob
from rljob.main import app
from rljob_worker import algorithms
from rljob_worker.core.stats import Stats

_STATS = ("mean", "total", "minimum", "maximum", "set", "scope", "timed")


def surface():
    return sorted([*_commands(), *_names(rljob), *_names(algorithms), *_stats()])


def _commands():
    for name, command in typer.main.get_command(app).commands.items():
        yield f"rljob {name}"
        yield from (f"rljob {name} {flag}" for each in command.params for flag in each.opts if flag.startswith("-"))


def _names(module):
    for name in module.__all__:
        yield (path := f"{module.__name__}.{name}")
        yield from _members(path, vars(getattr(module, name)))


def _stats():
    return _members("rljob_worker.algorithms.Algorithm.stats", {name: getattr(Stats, name) for name in _STATS})


def _members(path, members):
    for name, member in members.items():
        if name.startswith(("_", "model_")) and name != "__init__":
            continue
        yield f"{path}.{name}"
        if inspect.isfunction(member):
            yield from (f"{path}.{name}({each})" for each in list(inspect.signature(member).parameters)[1:])
