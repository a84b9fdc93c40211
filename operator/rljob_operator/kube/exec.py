"""Feeds a command in a pod and reads what it prints, through the official client's exec."""

import io
import json
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any

from kubernetes.stream.ws_client import ERROR_CHANNEL, WSClient, get_websocket_url
from websocket import WebSocketException

from rljob_operator.kube.client import Kube
from rljob_operator.kube.kinds import PODS

_SILENCE_SECONDS = 300


@contextmanager
def output_of(
    kube: Kube, namespace: str, pod: str, command: Sequence[str], stdin: Iterable[bytes] | None = None
) -> Iterator[io.BufferedReader]:
    """Its standard output, which ends only if the command has succeeded. Raises OSError.

    All of `stdin` is sent first, and its end is not signalled.
    """
    configuration = kube.official.configuration
    query = [("command", list(command)), ("stdout", "true"), ("stderr", "true")]
    query += [] if stdin is None else [("stdin", "true")]
    url = get_websocket_url(configuration.host + PODS.path(namespace, pod, "exec"), query)
    headers = {setting["key"]: setting["value"] for setting in configuration.auth_settings().values()}
    try:
        # Not through kubernetes.stream.stream, which keeps a copy of all that it reads.
        session = _FrameByFrame(configuration, url, headers, capture_all=False, binary=True)
    except WebSocketException as error:
        raise OSError(str(error)) from None
    with closing(session):
        session.sock.settimeout(_SILENCE_SECONDS)
        with suppress(WebSocketException, OSError):  # the command may have ended, and then its verdict says why
            for chunk in stdin or ():
                session.write_stdin(chunk)
        yield io.BufferedReader(_Output(session), 1 << 20)


class _FrameByFrame(WSClient):
    def _frames_immediately_available(self) -> bool:
        """WSClient gathers frames for as long as more are waiting. On a fast link that is a whole model."""
        return False


class _Output(io.RawIOBase):
    def __init__(self, session: WSClient) -> None:
        self._chunks, self._pending = _chunks(session), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        pending = self._pending or memoryview(next(self._chunks, b""))
        size = min(len(buffer), len(pending))
        buffer[:size], self._pending = pending[:size], pending[size:]
        return size


def _chunks(session: WSClient) -> Iterator[bytes]:
    with suppress(WebSocketException, OSError):  # however the connection ends, the verdict decides
        while session.is_open():
            deadline = time.monotonic() + _SILENCE_SECONDS
            if chunk := session.read_stdout(_SILENCE_SECONDS):
                yield chunk
            elif time.monotonic() >= deadline:
                break
    session.close()
    if not (verdict := json.loads(session.read_channel(ERROR_CHANNEL) or "{}")):
        raise OSError("the connection was lost. Try again.")
    if verdict.get("status") != "Success":
        raise OSError(session.read_stderr()[-1000:].decode(errors="replace").strip() or verdict.get("message"))
