"""`rljob run`."""

import importlib.util
from typing import Annotated

import typer

from rljob.commands.options import ManifestFile, NewName, OneJob, Overrides, Overwrite
from rljob_api.errors import ManifestError, UserError

_OUTPUT_HELP = "The output folder or URI; for several jobs, what holds one for each.  [default: outputs/NAME]"


def run(
    file: ManifestFile,
    output: Annotated[str | None, typer.Option("--output", "-o", metavar="DIR", help=_OUTPUT_HELP)] = None,
    overrides: Overrides = None,
    job: OneJob = None,
    name: NewName = None,
    overwrite: Overwrite = False,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Show the workers' logs as they come.")] = False,
) -> None:
    """Run a manifest's jobs on this machine. Ctrl-C takes a checkpoint, and the same command resumes."""
    from rljob_api.manifest import load_manifest

    manifest = load_manifest(file, overrides or (), job)
    chosen = manifest.chosen(job)
    if name is not None:
        if len(chosen) > 1:
            raise ManifestError(f"--name: {file} holds several RLJobs. Choose one of them with --job.")
        if name != chosen[0].name and name in (each.name for each in manifest.jobs):
            raise ManifestError(f"--name: another RLJob in {file} is named {name}. Choose another name.")
        # In quotes, so that a name such as `no` or `1e3` is judged as the text that it is.
        manifest = load_manifest(file, [*(overrides or ()), f"metadata.name={name!r}"], job)
    require_the_worker()
    from rljob.local.command import run_manifest

    try:
        run_manifest(manifest, output, verbose, only=job and (name or job), overwrite=overwrite)
    except BrokenPipeError:
        raise
    except OSError as error:  # such as a full disk, or storage that is out of reach
        raise UserError(f"{error}. Mend that, and run the same command again.") from None


def require_the_worker() -> None:
    if not all(map(importlib.util.find_spec, ("torch", "transformers", "fsspec", "xxhash"))):
        raise UserError('training needs the worker\'s packages. In the repository, run: pip install ".[worker]"')
