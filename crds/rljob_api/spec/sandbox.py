"""The limits on one run of model-written code. A section that runs such code inherits them."""

from pydantic import Field

from rljob_api.spec.base import Section


class SandboxLimits(Section):
    timeout_seconds: float | None = Field(None, gt=0, le=86400, description="How long a run may take. Left out: 10.")
    memory_megabytes: int = Field(
        1024, ge=64, le=1 << 20, description="sandbox: a run's address space, with the interpreter's own."
    )
    output_kilobytes: int = Field(
        1024, ge=1, le=1 << 20, description="sandbox: what a run may print, to both streams together."
    )
    max_threads: int = Field(
        32, ge=0, le=1024, description="sandbox: how many threads a run may start. It can start no process."
    )
    # Removing nested folders recurses, so their number stays below Python's recursion limit.
    max_files: int = Field(
        64, ge=0, le=512, description="sandbox: how often a run may make a folder, or open a file to create it."
    )
    file_megabytes: int = Field(4, ge=1, le=1 << 20, description="sandbox: the largest file that a run may write.")

    @property
    def timeout(self) -> float:
        return self.timeout_seconds or 10.0

    @property
    def output_bytes(self) -> int:
        return self.output_kilobytes << 10
