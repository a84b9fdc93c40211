"""Profiler traces of chosen steps."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch.profiler import profile

from rljob_worker.output.folder import OutputFolder
from rljob_worker.training.context import Context


@contextmanager
def profiled(context: Context, output: OutputFolder, step: int) -> Iterator[None]:
    """Writes the first rank's trace, for Perfetto or chrome://tracing, if the step is one of logging.profileSteps."""
    if step not in context.spec.logging.profile_steps or not context.ranks.is_first:
        yield
        return
    with profile() as profiler:
        yield
    with output.local_file(f"profiles/step-{step}.json") as path:
        profiler.export_chrome_trace(str(path))
