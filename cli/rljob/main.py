"""The entry point. Commands import what is heavy only when they run, so that help and `plan` start at once."""

import sys

import typer

from rljob.commands import plan, run
from rljob_api.errors import ManifestError, UserError

app = typer.Typer(
    help="RL post-training of language models, on Kubernetes or on this machine, from one manifest.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
app.callback()(lambda: None)
app.command()(run.run)
app.command()(plan.plan)


def main() -> None:
    try:
        app()
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ManifestError) else 1)
