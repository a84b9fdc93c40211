"""Real OpenEnv servers under one address. It runs in an environment of its own, and is given a listening socket."""

import socket
import sys
import time
from pathlib import Path

import uvicorn
from fastapi import FastAPI
from fastmcp import FastMCP
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation


class Stride(Action):
    """Takes a step."""

    n: int


class Place(Observation):
    left: int


class Walk(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, goal=0, distance=1000, gate="/"):
        self.left, self.gate = distance + goal, Path(gate)
        return Place(left=self.left, metadata={"hint": "secret"})

    def step(self, action):
        if action.n == -1:
            raise ValueError("not backwards")
        while not self.gate.exists():
            time.sleep(0.02)
        self.left -= action.n
        return Place(left=self.left, reward=action.n, done=self.left <= 0)


class Shop(MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def __init__(self):
        tools, self.basket = FastMCP("shop"), []

        @tools.tool
        def buy(item: str) -> str:
            """Buys it."""
            if item == "moon":
                raise ValueError("not for sale")
            self.basket.append(item)
            return " and ".join(self.basket)

        super().__init__(tools)

    def reset(self, **_):
        return Observation(metadata={"task": "Buy two things."})

    async def step_async(self, action, **keywords):
        observation = await super().step_async(action, **keywords)
        observation.reward = observation.done = len(self.basket) == 2
        return observation

    def _step_impl(self, action, **_):
        raise ValueError("it has only tools")


app = FastAPI()
app.mount("/walk", create_fastapi_app(Walk, Stride, Place, 64))
app.mount("/narrow", create_fastapi_app(Walk, Stride, Place, 1))
app.mount("/shop", create_fastapi_app(Shop, CallToolAction, CallToolObservation, 64))
config = uvicorn.Config(app, log_level="critical", ws_ping_interval=0.2, ws_ping_timeout=2)
uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
