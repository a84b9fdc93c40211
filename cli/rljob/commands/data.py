"""`rljob data`, `rljob score` and `rljob sample`."""

import json
import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rljob.commands.options import ManifestFile, Overrides
from rljob_api.errors import ManifestError, UserError, suggest

if TYPE_CHECKING:
    from rljob.checks.subject import Subject

JobName = Annotated[str | None, typer.Option("--job", metavar="NAME", help="Which job, in a file with several.")]
HeldOut = Annotated[bool, typer.Option("--eval", help="Take the rows of data.eval in place of data.train.")]
Output = Annotated[
    str | None, typer.Option("--output", "-o", metavar="DIR", help="As given to `rljob run`, to find a fromJob model.")
]
Samples = Annotated[
    Path | None,
    typer.Option("--samples", metavar="PATH", help="Score a run's own samples: its output folder, or a file of them."),
]
Tokenized = Annotated[bool, typer.Option("--tokens", help="Load the tokenizer, and show what the model gets.")]


def data(
    file: ManifestFile,
    held_out: HeldOut = False,
    tokenized: Tokenized = False,
    job: JobName = None,
    output: Output = None,
    overrides: Overrides = None,
) -> None:
    """Print the training rows as they were understood, in file order, one JSON object a line."""
    with _opened(file, overrides, job, output, held_out) as (subject, emit):
        from rljob.checks.rows import tokenized_rows, understood_rows

        for line in tokenized_rows(subject) if tokenized else understood_rows(subject):
            emit(line)


def score(
    file: ManifestFile,
    samples: Samples = None,
    step: Annotated[int | None, typer.Option("--step", metavar="N", help="With --samples: only this step's.")] = None,
    held_out: HeldOut = False,
    job: JobName = None,
    output: Output = None,
    overrides: Overrides = None,
) -> None:
    """Run the job's rewards on the rows' `completion` column, or on a run's samples, one JSON object a line."""
    if step is not None and samples is None:
        raise UserError("--step: it chooses among a run's samples. Add --samples.")
    if samples and held_out:
        raise UserError("--eval: for held-out samples, give --samples a file in the run's evaluation/ instead.")
    samples = samples and samples.absolute()
    with _opened(file, overrides, job, output, held_out) as (subject, emit):
        from rljob.checks.logged import Logged
        from rljob.checks.scores import score_rows
        from rljob_worker.runtime.debugger import lending_the_terminal

        with lending_the_terminal():
            score_rows(subject, emit, Logged(samples, step) if samples else None)


def sample(
    file: ManifestFile,
    rows: Annotated[int, typer.Option("--rows", metavar="N", min=1, help="Rows of each source to play.")] = 4,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object a line.")] = False,
    held_out: HeldOut = False,
    job: JobName = None,
    output: Output = None,
    overrides: Overrides = None,
) -> None:
    """Play an episode for each source's first rows on this machine, and print them with their rewards. No training."""
    with _opened(file, overrides, job, output, held_out) as (subject, emit):
        from rljob.checks.episodes import as_text, sampled_episodes
        from rljob_worker.runtime.debugger import lending_the_terminal

        problems = []
        with lending_the_terminal():
            for line in sampled_episodes(subject, rows):
                emit(line if as_json else as_text(line))
                problems += [line["problem"]] if "problem" in line else []
        if problems:
            raise UserError(f"{len(problems)} of the episodes broke. The first did because {problems[0]}.")


@contextmanager
def _opened(
    file: Path, overrides: list[str] | None, name: str | None, output: str | None, held_out: bool
) -> Iterator[tuple["Subject", Callable[[dict[str, Any] | str], None]]]:
    """Gives the job its files and variables, as `rljob run` would. Only what is emitted reaches standard output."""
    from rljob.local.surroundings import environment, working_directory
    from rljob_api.manifest import load_manifest

    manifest = load_manifest(file, overrides or (), name)
    jobs = {job.name: job for job in manifest.jobs}
    if name is None and len(jobs) > 1:
        raise ManifestError(f"{file}: holds several RLJobs. Choose one of {', '.join(jobs)} with --job.")
    if name is not None and name not in jobs:
        raise ManifestError(f"{file}: holds no RLJob named `{name}`. {suggest(name, jobs)}")
    job = jobs[name] if name else manifest.jobs[0]
    os.environ.update(environment(manifest, job)[0])
    logging.basicConfig(format="warning: %(message)s", level=logging.WARNING)
    results = sys.stdout.buffer

    def emit(line: dict[str, Any] | str) -> None:
        results.write(f"{line if isinstance(line, str) else json.dumps(line, ensure_ascii=False)}\n".encode())
        results.flush()

    try:
        from rljob.checks.subject import Subject

        subject = Subject(manifest, job, held_out, output, Path.cwd())
        with working_directory(manifest, job) as folder, chdir(folder), redirect_stdout(sys.stderr):
            yield subject, emit
    except ModuleNotFoundError as error:
        raise UserError(f'this needs {error.name}. In the repository, run: pip install ".[worker]"') from None
    except BrokenPipeError:
        raise  # as under `| head`, which typer ends quietly
    except ConnectionError as error:
        raise UserError(str(error)) from None
