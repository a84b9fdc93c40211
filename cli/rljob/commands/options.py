"""Arguments and options that several commands take."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

_SET_HELP = "Change a field, as in seed=1, or in one job of several, as in sft:seed=1. Repeatable."

ManifestFile = Annotated[Path, typer.Argument(metavar="FILE", help="The manifest.")]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="PATH=VALUE", help=_SET_HELP),
]
OneJob = Annotated[str | None, typer.Option("--job", metavar="NAME", help="Only this job, in a file with several.")]
NewName = Annotated[str | None, typer.Option("--name", help="In place of the manifest's name.")]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="First remove what an earlier run of the same job left in its folder.")
]
Include = Annotated[
    list[Path] | None,
    typer.Option(metavar="PATH", help="Also carry this file or folder, which your code opens by itself. Repeatable."),
]
JobName = Annotated[str, typer.Argument(metavar="NAME", help="The job.")]
Namespace = Annotated[str | None, typer.Option("--namespace", "-n", help="Left out: the context's namespace.")]
Context = Annotated[str | None, typer.Option("--context", help="The kubeconfig's context. Left out: the current one.")]
Kubeconfig = Annotated[str | None, typer.Option("--kubeconfig", help="Left out: $KUBECONFIG, or ~/.kube/config.")]


class Format(StrEnum):
    JSON = "json"
    YAML = "yaml"
    NAME = "name"
    WIDE = "wide"


Output = Annotated[Format | None, typer.Option("--output", "-o", help="The output format, as for kubectl.")]


def cluster_options(
    command: typer.Context, namespace: Namespace = None, context: Context = None, kubeconfig: Kubeconfig = None
) -> None:
    # As with kubectl, these may come before the command or after it.
    given = {"namespace": namespace, "context": context, "kubeconfig": kubeconfig}
    command.default_map = {command.invoked_subcommand or "": {key: value for key, value in given.items() if value}}
