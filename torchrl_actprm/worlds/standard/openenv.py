"""An OpenEnv server, over its WebSocket protocol.

The ``openenv`` package pins an older ``mcp`` than ours, so it is not imported.
"""

import json
import time
from contextlib import ExitStack, suppress
from typing import Any
from urllib.request import urlopen

from torchrl_actprm._errors import ActPRMError, require
from torchrl_actprm.data.conversation import Conversation, Message
from torchrl_actprm.data.tool_calls import arguments_of
from torchrl_actprm.data.values import Record, dumps
from torchrl_actprm.endpoint.urls import check_url
from torchrl_actprm.worlds.base import Outcome, WorldError
from torchrl_actprm.worlds.moves import tool_schema
from torchrl_actprm.worlds.standard.base import SeededWorld, making

_CONNECT_TRIES = 10  # A session that has just been closed holds its place for a moment.
_FLAGS = ("metadata", "success", "truncated")


class _InvalidActionError(WorldError):
    """The action does not fit the server's schema."""


def _text(observation: Record) -> str:
    """The observation's one text, or else its fields as JSON. Without fields, its metadata."""
    fields = {k: v for k, v in observation.items() if k not in _FLAGS and v is not None}
    values = list((fields := fields or observation.get("metadata") or {}).values())
    return values[0] if len(values) == 1 and isinstance(values[0], str) else dumps(fields)


def _tool_result(observation: Record) -> str:
    if error := observation.get("error"):
        return f"Error: {error['message']}"
    result = observation.get("result")
    blocks = result.get("content", ()) if isinstance(result, dict) else ()
    return "\n".join(block["text"] for block in blocks if block.get("text")) or _text(observation)


class OpenEnvWorld(SeededWorld):
    """One session of an OpenEnv server.

    An action with one text field is the agent's plain reply. An env with MCP tools offers those,
    and any other action is a call of the tool ``act``. The protocol has only ``done``, which
    terminates unless the observation or its metadata says ``truncated``. ``success`` is read there
    too, at the end.

    Args:
        url: the server's, such as ``http://localhost:8000``.
        instructions: the system prompt, for an env whose first observation does not state the task.
        hold_out: as in :class:`SeededWorld`.
        options: sent with each reset, beside the seed.
    """

    max_turns = 100

    def __init__(
        self, url: str, *, instructions: str | None = None, hold_out: bool = True, **options: Any
    ) -> None:
        require("websockets", extra="openenv")
        check_url(url)
        self._url, self._instructions, self._options = url.rstrip("/"), instructions, options
        super().__init__(f"openenv:{self._url}", hold_out=hold_out)
        with making(self._name), urlopen(f"{self._url}/schema", timeout=60) as response:
            self._schema = json.load(response)["action"]
        (fields := self._schema.setdefault("properties", {})).pop("metadata", None)
        self._has_tools = "tool_name" in fields and "arguments" in fields
        first, *others = self._schema.get("required") or fields or [None]
        is_text = not others and fields.get(first, {}).get("type") == "string"
        self._text_field = first if is_text and not self._has_tools else None
        self._connection, self._socket = ExitStack(), None  # type: tuple[ExitStack, Any]

    def _request(self, kind: str, data: Record) -> Record:
        from websockets import ConnectionClosed
        from websockets.sync.client import connect

        for _ in range(_CONNECT_TRIES):
            if self._socket is None:
                opened = connect(f"ws{self._url[len('http') :]}/ws", max_size=None)
                self._socket = self._connection.enter_context(opened)
            with suppress(ConnectionClosed):  # A full server says why, and closes at once.
                self._socket.send(json.dumps({"type": kind, "data": data}))
            reply = json.loads(self._socket.recv())
            if reply["type"] != "error":
                return reply["data"]
            if (error := reply["data"])["code"] == "VALIDATION_ERROR":
                faults = (": ".join([*map(str, e["loc"]), e["msg"]]) for e in error["errors"])
                raise _InvalidActionError("; ".join(faults))
            if error["code"] != "CAPACITY_REACHED":
                raise WorldError(f"got {error['code']} from the server: {error['message']}")
            self.close()
            time.sleep(0.1)
        raise ActPRMError(
            f"{self._name} allows only {error['max_sessions']} sessions, and each episode in play "
            "needs one; raise the server's max_concurrent_envs, or lower --num-envs"
        )

    def _tools(self) -> tuple[str, ...]:
        if self._has_tools:
            listed = self._request("step", {"type": "list_tools"})["observation"]["tools"]
            return tuple(
                tool_schema(t["name"], t["description"], t["input_schema"]) for t in listed
            )
        if self._text_field is None:
            return (tool_schema("act", self._schema.get("description", "Act."), self._schema),)
        return ()

    def start(self, seed: int) -> Conversation:
        first = self._request("reset", self._options | {"seed": seed})["observation"]
        system = () if self._instructions is None else (Message("system", self._instructions),)
        return Conversation((*system, Message("user", _text(first))), tools=self._tools())

    def _action(self, action: Message) -> Record:
        if self._text_field is not None:
            if action.tool_calls:
                raise _InvalidActionError("reply in plain text")
            return {self._text_field: (action.content or "").strip()}
        calls = action.tool_calls
        if len(calls) != 1 or not isinstance(arguments := arguments_of(calls[0]), dict):
            raise _InvalidActionError("make one call, with a JSON object as its arguments")
        if self._has_tools:
            return {"type": "call_tool", "tool_name": calls[0].name, "arguments": arguments}
        return arguments

    def step(self, action: Message) -> Outcome:
        try:
            result = self._request("step", self._action(action))
        except _InvalidActionError as reason:
            return Outcome(observation=f"Invalid action: {reason}.", invalid=True)
        seen, done = result["observation"], result["done"]
        flags = (seen.get("metadata") or {}) | seen if done else {}
        error = seen.get("error") if self._has_tools else None
        if error and error["error_type"] in ("transport_error", "timeout"):
            raise WorldError(f"lost its tool server: {error['message']}")
        return Outcome(
            observation=_tool_result(seen) if self._has_tools else _text(seen),
            reward=result["reward"] or 0.0,
            terminated=done and not flags.get("truncated"),
            truncated=bool(flags.get("truncated")),
            success=flags.get("success"),
            invalid=bool(error),
        )

    def close(self) -> None:
        self._connection.close()
        self._socket = None
