"""Exec takes a kubelet, so a stand-in on loopback sends its frames. tests/e2e/test_dashboard.py has the real one."""

import asyncio
import json
import tracemalloc

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from rljob_operator.kube import exec as exec_module
from rljob_operator.kube.client import Kube

SUCCESS, FAILURE = (b"\3" + json.dumps({"status": status}).encode() for status in ("Success", "Failure"))


def run(frames, read=lambda output: output.read(), ending="close"):
    async def answer(request):
        if request.path != "/api/v1/namespaces/team/pods/pod/exec" or request.query.getall("command") != ["tar", "a b"]:
            return web.Response(status=400)
        if ending == "refuse":
            return web.Response(status=403, text="may not exec")
        socket = web.WebSocketResponse(protocols=["v5.channel.k8s.io"])
        await socket.prepare(request)
        for frame in frames:
            await socket.send_bytes(frame)
        if ending == "hang":
            await socket.receive()
        if ending == "drop":
            request.transport.close()
        return socket

    def call(port):
        kube = Kube.without_credentials(f"http://127.0.0.1:{port}", None)
        with exec_module.output_of(kube, "team", "pod", ["tar", "a b"]) as output:
            return read(output)

    async def serve():
        async with RawTestServer(answer, host="127.0.0.1") as server:
            return await asyncio.to_thread(call, server.port)

    return asyncio.run(serve())


@pytest.mark.parametrize("ending", ["close", "drop"])
def test_only_standard_output_is_read_byte_for_byte(ending):
    assert run([b"\1", b"\1\xff\0", b"\2a warning", b"\1\xc3", SUCCESS], ending=ending) == b"\xff\0\xc3"


@pytest.mark.parametrize(
    ("frames", "ending", "words"),
    [
        ([b"\1half", b"\2tar: no such folder\n", FAILURE], "close", "^tar: no such folder$"),
        ([b"\1half"], "close", "connection was lost"),
        ([b"\1half"], "drop", "connection was lost"),
        ([b"\1half"], "hang", "connection was lost"),
        ([], "refuse", "may not exec"),
    ],
)
def test_output_that_may_be_incomplete_never_ends_quietly(frames, ending, words, monkeypatch):
    monkeypatch.setattr(exec_module, "_SILENCE_SECONDS", 2 if ending == "hang" else 60)
    with pytest.raises(OSError, match=words):
        run(frames, ending=ending)


def test_output_is_not_gathered_in_memory():
    def count(output):
        return sum(map(len, iter(lambda: output.read(1 << 16), b"")))

    tracemalloc.start()
    try:
        assert run([b"\1" + bytes(32 << 10)] * 2048 + [SUCCESS], count) == 64 << 20
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()
