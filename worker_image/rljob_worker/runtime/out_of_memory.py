"""Telling a failed allocation from other errors. No torch here."""

import re

_FAILED_ALLOCATION = re.compile(r"(CUDA|HIP) out of memory|DefaultCPUAllocator: (can't allocate|not enough) memory")


class RestartSmaller(Exception):
    """A rank ran out of memory where it cannot get back in step with the others, so all must start again."""

    def __init__(self, tokens: int) -> None:
        super().__init__(f"micro-batches are cut to {tokens} tokens")
        self.tokens = tokens


def is_failed_allocation(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or bool(_FAILED_ALLOCATION.search(str(error)))


def is_out_of_memory(error: BaseException) -> bool:
    """Also when that is its cause: pipeline schedules wrap whatever a stage raises."""
    return is_failed_allocation(error) or (error.__cause__ is not None and is_out_of_memory(error.__cause__))


def halving_warning(who: str, tokens: int) -> str:
    return (
        f"{who} ran out of memory, so micro-batches now have up to {tokens} tokens. The result is the same. "
        f"Set spec.maxTokensPerMicroBatch to {tokens} to start with that."
    )
