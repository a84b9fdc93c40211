"""A real MCP server: on standard input, or over HTTP on the listening socket whose descriptor it is given."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import anyio
import uvicorn
from mcp import MCPError
from mcp.server.mcpserver import Image, MCPServer

server, taken = MCPServer("walk", log_level="WARNING"), []


@server.tool()
def step(n: int) -> str:
    """Takes a step."""
    taken.append(n)
    return f"Took {taken}."


@server.tool()
async def act(what: str):
    """Runs Python."""
    names = {"os": os, "time": time, "anyio": anyio, "Image": Image, "subprocess": subprocess, "refuse": refuse}
    result = eval(what, names)
    return await result if hasattr(result, "__await__") else result


def refuse():
    raise MCPError(-32603, "not today")


Path(f"server-{os.getpid()}").touch()
if sys.argv[1:]:
    config = uvicorn.Config(server.streamable_http_app(), log_level="warning")
    uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
else:
    server.run()
