"""The entry point. Commands import what is heavy only when they run, so that help and `plan` start at once."""

import sys

import typer

from rljob.commands import cluster, dashboard, data, export, init, options, plan, run, sweep
from rljob_api.errors import ManifestError, UserError

app = typer.Typer(
    help="RL post-training of language models, on Kubernetes or on this machine, from one manifest.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
app.callback()(options.cluster_options)
app.command()(init.init)
app.command()(run.run)
app.command()(plan.plan)
app.command()(sweep.sweep)
app.command()(sweep.compare)
app.command()(export.export)
app.command()(data.data)
app.command()(data.score)
app.command()(data.sample)
app.command()(cluster.submit)
app.command("list")(cluster.list_jobs)
app.command()(cluster.watch)
app.command()(cluster.logs)
app.command()(cluster.suspend)
app.command()(cluster.resume)
app.command()(cluster.download)
app.command()(dashboard.dashboard)


def main() -> None:
    try:
        app()
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ManifestError) else 1)
