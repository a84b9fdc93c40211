"""The commands, flags and Python names that programs may rely on, each as one line."""

import inspect

import typer

import rljob
from rljob.main import app
from rljob_worker import algorithms


def surface():
    return sorted([*_commands(), *_names(rljob), *_names(algorithms)])


def _commands():
    for name, command in typer.main.get_command(app).commands.items():
        yield f"rljob {name}"
        yield from (f"rljob {name} {flag}" for each in command.params for flag in each.opts if flag.startswith("-"))


def _names(module):
    for name in module.__all__:
        value, path = getattr(module, name), f"{module.__name__}.{name}"
        yield path
        for member_name, member in vars(value).items():
            if member_name.startswith(("_", "model_")) and member_name != "__init__":
                continue
            yield f"{path}.{member_name}"
            if inspect.isfunction(member):
                yield from (f"{path}.{member_name}({each})" for each in list(inspect.signature(member).parameters)[1:])
