"""An MCP server's tools. Each episode has a session of its own, and with `command` a server of its own."""

import asyncio
import subprocess
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

import anyio
import httpx2
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from mcp.server.stdio import stdio_server

from rljob_api.spec.agent import ToolSpec
from rljob_worker.tools.base import Broken, Tool
from rljob_worker.tools.mcp_results import text_of_mcp_result

_EXIT_SECONDS = 2.0


class McpServer:
    def __init__(self, spec: ToolSpec) -> None:
        self._spec = spec
        # Other words of a command, and the rest of a URL, may be secrets.
        names = [word for word in spec.command if word.endswith((".py", ".js"))] or spec.command
        self._title = f"the MCP server `{names[0] if names else httpx2.URL(spec.url or '').netloc.decode()}`"
        self._process: subprocess.Popen[str] | None = None
        self._session: asyncio.Task[None] | None = None
        self._offered: asyncio.Future[list[Tool]]
        self._closing = asyncio.Event()

    async def tools(self) -> list[Tool]:
        if not self._session:
            self._offered = asyncio.get_running_loop().create_future()
            self._session = asyncio.create_task(self._hold_session())
        return await asyncio.shield(self._offered)

    async def close(self) -> None:
        self._closing.set()
        if self._process and self._process.stdin:
            with suppress(BrokenPipeError, subprocess.TimeoutExpired):
                self._process.stdin.close()
                self._process.wait(_EXIT_SECONDS)
            self._process.kill()
            self._process.wait()
        elif self._session:
            await asyncio.wait([self._session], timeout=_EXIT_SECONDS)

    async def _hold_session(self) -> None:
        """The client must be left by the task that entered it, and each call is another task."""
        try:
            async with Client(self._pipes() if self._spec.command else self._http(), cache=None) as client:
                self._offered.set_result([tool async for tool in self._list(client)])
                await self._closing.wait()
        except Exception as error:
            if not self._offered.done():
                fix = (
                    "Check that the command is installed and talks MCP on standard input; its errors are in the log"
                    if self._spec.command
                    else "Check that it runs, and that url is its Streamable HTTP address, which often ends in /mcp"
                )
                self._offered.set_exception(Broken(f"{self._title} does not answer ({_cause(error)}). {fix}"))

    @asynccontextmanager
    async def _pipes(self) -> AsyncIterator[Any]:
        # stdio_client would take the server out of the episode's process group, and so let it outlive a killed episode.
        process = self._process = subprocess.Popen(
            self._spec.command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, encoding="utf-8", errors="replace"
        )
        assert process.stdin and process.stdout
        async with stdio_server(anyio.wrap_file(process.stdout), anyio.wrap_file(process.stdin)) as streams:
            try:
                yield streams  # the framing is the same at both ends
            finally:
                process.kill()  # ends the thread that reads from it
                await streams[1].aclose()

    @asynccontextmanager
    async def _http(self) -> AsyncIterator[Any]:
        async with (
            httpx2.AsyncClient(timeout=None, follow_redirects=True) as http,  # each call has its own deadline
            streamable_http_client(self._spec.url or "", http_client=http) as streams,
        ):
            yield streams

    async def _list(self, client: Client) -> AsyncIterator[Tool]:
        cursor = None
        while True:
            page = await client.list_tools(cursor=cursor)
            for tool in page.tools:
                call = partial(self._call, client, tool.name)
                yield Tool.of_schema(tool.name, call, tool.description or "", tool.input_schema)
            if not (cursor := page.next_cursor):
                return

    async def _call(self, client: Client, name: str, /, **arguments: Any) -> str:
        try:
            result = await client.call_tool(name, arguments)
        except Exception:
            # A refused call and a failed gateway come with the same codes. Only a live server still answers.
            try:
                await client.list_tools()
            except Exception as error:
                raise Broken(f"{self._title} is gone ({_cause(error)})") from None
            raise
        text = text_of_mcp_result(result.model_dump(mode="json"))
        if result.is_error:
            raise RuntimeError(text)
        return text


def _cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return str(error) or type(error).__name__
