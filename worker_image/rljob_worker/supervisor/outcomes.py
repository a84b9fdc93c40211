"""From an exception or an exit status to an Outcome: whether a retry can mend it, and what to tell the user."""

import errno
import os
import re
import signal
import time
import traceback
from collections.abc import Iterator

from rljob_api.errors import UserError
from rljob_api.protocol import DEVICE_FAULT, MAX_OUTCOME_BYTES, Ending, Outcome, Report
from rljob_worker.runtime.logs import Redactor
from rljob_worker.runtime.out_of_memory import RestartSmaller, is_failed_allocation
from rljob_worker.runtime.reporting import DeviceFault, Outgrown, Preempted

PEER_LOST = "PeerLost"

_MAX_MESSAGE_LENGTH = 100_000
_MAX_MESSAGE_BYTES = 1500  # once last words are too long
_MAX_LAST_EDITS = 8  # more have come in many attempts, and were reported then
_LESS_MEMORY = "Lower spec.maxTokensPerMicroBatch, turn on activationCheckpointing, or use more devices or memory."
_FULL_DISK = re.compile(f"{os.strerror(errno.ENOSPC)}|{os.strerror(errno.EDQUOT)}")
_LOST_CONNECTION = re.compile(r"gloo/transport|Connection (closed|reset) by (remote )?peer|ncclRemoteError")


def outcome(ending: Ending, reason: str = "", message: str = "") -> Outcome:
    message = message[:_MAX_MESSAGE_LENGTH].encode(errors="backslashreplace").decode()
    return Outcome(ending=ending, reason=reason, message=message, time=time.time())


def outcome_of_error(error: BaseException, who: str) -> Outcome:
    if isinstance(error, Preempted):
        return outcome(Ending.PREEMPTED, "Preempted", "Stopped on request.")
    if isinstance(error, DeviceFault):
        return outcome(Ending.RETRY, DEVICE_FAULT, str(error))
    if isinstance(error, Outgrown):
        return outcome(Ending.RETRY, "Resized", str(error)).model_copy(update={"needs": error.needs})
    for cause in _causes(error):
        if isinstance(cause, RestartSmaller):
            message = f"{who} ran out of memory. Its {cause}, and it goes on from the last checkpoint."
            return outcome(Ending.RETRY, "OutOfMemory", message).model_copy(update={"micro_batch_tokens": cause.tokens})
        # By its text, since libraries written in C++ and Rust keep nothing else of an errno.
        if _FULL_DISK.search(str(cause)):
            message = f"The disk is full ({cause}). Free or add space, or lower spec.checkpoint.keep."
            return outcome(Ending.FAILED, "DiskFull", message)
        if isinstance(cause, UserError):
            return outcome(Ending.FAILED, cause.reason, str(cause))
        if is_failed_allocation(cause):
            return outcome(Ending.FAILED, "OutOfMemory", f"{who} ran out of memory. {_LESS_MEMORY} {cause}")
    if type(error) is ConnectionError:  # raised by us, with a message for the user
        return outcome(Ending.RETRY, "Unreachable", str(error))
    summary = "".join(traceback.format_exception_only(error)).strip()
    if isinstance(error, RuntimeError) and (
        type(error).__name__ == "DistNetworkError" or _LOST_CONNECTION.search(summary)
    ):
        return outcome(Ending.RETRY, PEER_LOST, f"{who} lost its connection to another rank: {summary}")
    return outcome(Ending.RETRY, "WorkerError", f"{who}: {summary}")


def outcome_of_exit(code: int, who: str, out_of_memory: bool) -> Outcome:
    """For a process that ended without a word. A negative code is a signal."""
    if code == -signal.SIGKILL and out_of_memory:
        return outcome(Ending.RETRY, "OutOfMemory", f"{who} was killed for using too much memory. {_LESS_MEMORY}")
    if code < 0:
        return outcome(Ending.RETRY, "Killed", f"{who} was ended by signal {-code} ({signal.strsignal(-code)}).")
    return outcome(Ending.RETRY, "WorkerError", f"{who} exited with status {code} before it had finished.")


def last_words(result: Outcome, report: Report | None, redact: Redactor) -> str:
    """The Outcome as JSON that fits a termination message. The cause stays; warnings and the last metrics give way."""
    message = redact(result.message)
    while True:
        text = result.model_copy(update={"message": message, "report": report}).model_dump_json()
        if len(text.encode()) <= MAX_OUTCOME_BYTES:
            return text
        if report is None or len(message.encode()) > _MAX_MESSAGE_BYTES:
            message = message[: len(message) * 3 // 4] + "..."
        elif len(report.edits or ()) > _MAX_LAST_EDITS:
            report = report.model_copy(update={"edits": None})
        elif len(report.warnings) > 1:
            report = report.model_copy(update={"warnings": report.warnings[:-1]})
        elif report.metrics:
            # The main metrics have the shortest names.
            kept = sorted(report.metrics, key=len)[: len(report.metrics) * 3 // 4]
            report = report.model_copy(update={"metrics": {name: report.metrics[name] for name in kept}})
        else:
            report = None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    seen: list[BaseException] = []
    while error is not None and error not in seen:
        seen.append(error)
        yield error
        error = error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error.__cause__
