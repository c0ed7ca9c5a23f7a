"""Real OpenEnv servers for the tests, under one port. It runs in a Python that has ``openenv``."""

import socket

import uvicorn
from fastapi import FastAPI
from fastmcp import FastMCP
from openenv.core import env_server as openenv


class Say(openenv.Action):
    message: str


class Point(openenv.Action):
    x: int
    y: int


class Seen(openenv.Observation):
    text: str


class Repeat(openenv.Environment):
    """Pays for the seed, ends at the third turn, and fails on the word ``crash``."""

    SUPPORTS_CONCURRENT_SESSIONS = True
    state = openenv.State()

    def reset(self, seed=None, **_):
        self.seed, self.turn = seed, 0
        return Seen(text=f"Say {seed}")

    def step(self, action, **_):
        said = action.message if isinstance(action, Say) else str(action.x + action.y)
        if said == "crash":
            raise RuntimeError("crashed")
        self.turn += 1
        won = said == str(self.seed)
        flags = {"success": won, "truncated": not won and self.turn == 3}
        return Seen(text=f"Heard {said}", reward=won, done=any(flags.values()), metadata=flags)


class Adder(openenv.MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = openenv.State()

    def __init__(self):
        tools = FastMCP("adder")

        @tools.tool
        def add(a: int, b: int) -> int:
            """Add two numbers."""
            return a + b

        super().__init__(tools)

    def reset(self, **_):
        return openenv.Observation(metadata={"message": "Add."})

    def _step_impl(self, action, **_):
        raise NotImplementedError


app = FastAPI()
for path, arguments in {
    "/text": (Repeat, Say, Seen, 64),
    "/single": (Repeat, Say, Seen, 1),
    "/point": (Repeat, Point, Seen, 64),
    "/tools": (Adder, openenv.CallToolAction, openenv.CallToolObservation, 64),
}.items():
    app.mount(path, openenv.create_fastapi_app(*arguments))

listening = socket.create_server(("127.0.0.1", 0))
print(listening.getsockname()[1], flush=True)
uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([listening])
