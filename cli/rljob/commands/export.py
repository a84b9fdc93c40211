"""`rljob export`."""

import importlib.util
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from rljob_api.errors import ManifestError, UserError

_STEP_HELP = "The checkpoint's step.  [default: that of model/ if the job has finished, else the newest]"
_MERGE_HELP = "Merge adapters into the model, or write them alone.  [default: the job's]"
_BASE_HELP = "The model that the job began with, if it is not where it was then."
_MANIFEST_HELP = "The job's manifest, for a checkpoint of release 0.1.0."


class Dtype(StrEnum):
    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"


def export(
    folder: Annotated[
        str, typer.Argument(metavar="FOLDER", help="A job's output folder or URI, or a checkpoint in it.")
    ],
    output: Annotated[
        str | None, typer.Option("--output", "-o", metavar="DIR", help="A new folder.  [default: NAME-step-N]")
    ] = None,
    step: Annotated[int | None, typer.Option(min=1, help=_STEP_HELP)] = None,
    best: Annotated[bool, typer.Option("--best", help="The best step so far, by checkpoint.keepBest.")] = False,
    dtype: Annotated[Dtype | None, typer.Option(help="The weights' type.  [default: the job's]")] = None,
    merge_lora: Annotated[bool | None, typer.Option(help=_MERGE_HELP, show_default=False)] = None,
    push: Annotated[str | None, typer.Option(metavar="OWNER/NAME", help="Also upload it to the hub.")] = None,
    branch: Annotated[str | None, typer.Option(help="The branch to push to.")] = None,
    public: Annotated[bool, typer.Option("--public", help="A repository that the push creates is public.")] = False,
    base: Annotated[str | None, typer.Option(metavar="MODEL", help=_BASE_HELP)] = None,
    manifest: Annotated[Path | None, typer.Option(metavar="FILE", help=_MANIFEST_HELP)] = None,
) -> None:
    """Make a loadable model, with its card, from a checkpoint or a finished job. It needs no GPU."""
    if best and step:
        raise ManifestError("--best: --step is given too. Keep one of them.")
    if (branch or public) and not push:
        raise ManifestError(f"--{'branch' if branch else 'public'}: it needs --push OWNER/NAME.")
    if output and "://" in output:
        raise ManifestError(f"--output: {output} is a URI. Name a folder on this machine, and copy it from there.")
    if not all(map(importlib.util.find_spec, ("torch", "transformers", "fsspec", "xxhash"))):
        raise UserError('exporting needs the worker\'s packages. In the repository, run: pip install ".[worker]"')

    from rljob.exporting.command import export_model
    from rljob.exporting.trained import find_trained

    pushed = {"repository": push, "private": not public, "branch": branch} if push else None
    settings = {"dtype": dtype and dtype.value, "mergeLora": merge_lora, "push": pushed}
    try:
        export_model(find_trained(folder, step, best, manifest), Path(output) if output else None, settings, base)
    except OSError as error:  # such as a full disk, or a hub that is out of reach
        raise UserError(f"{error} Mend that, and run the same command again.") from None
