"""`rljob run`."""

import importlib.util
from typing import Annotated

import typer

from rljob.commands.options import ManifestFile, Overrides
from rljob_api.errors import UserError

_OUTPUT_HELP = "The output folder or URI; for several jobs, what holds one for each.  [default: outputs/NAME]"


def run(
    file: ManifestFile,
    output: Annotated[str | None, typer.Option("--output", "-o", metavar="DIR", help=_OUTPUT_HELP)] = None,
    overrides: Overrides = None,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Show the workers' logs as they come.")] = False,
) -> None:
    """Run a manifest's jobs on this machine. Ctrl-C takes a checkpoint, and the same command resumes."""
    from rljob_api.manifest import load_manifest

    manifest = load_manifest(file, overrides or ())
    if not all(map(importlib.util.find_spec, ("torch", "transformers", "fsspec", "xxhash"))):
        raise UserError('training needs the worker\'s packages. In the repository, run: pip install ".[worker]"')

    from rljob.local.command import run_manifest

    try:
        run_manifest(manifest, output, verbose)
    except BrokenPipeError:
        raise
    except OSError as error:  # such as a full disk, or storage that is out of reach
        raise UserError(f"{error}. Mend that, and run the same command again.") from None
