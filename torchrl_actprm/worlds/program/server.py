"""The OpenAI-compatible endpoint: one for each process, on loopback, in a thread of its own.

An API key names an episode. The user's real key goes to the upstream server, and nowhere else.
"""

import asyncio
import json
import os
import socket
import threading
from collections.abc import Coroutine
from functools import cached_property
from typing import Any, TypeVar

import openai
import uvicorn
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from torchrl_actprm.data.values import Record
from torchrl_actprm.endpoint.urls import api_key, without_key
from torchrl_actprm.worlds.hosting.runners import start_thread
from torchrl_actprm.worlds.program.requests import ChatRequest, RefusalError, ResponsesRequest
from torchrl_actprm.worlds.program.session import Session, Turn

_Result = TypeVar("_Result")
_APIS: dict[str, Any] = {"chat/completions": ChatRequest, "responses": ResponsesRequest}
_PASSED_HEADERS = ("content-type", "retry-after", "retry-after-ms", "x-should-retry")
_ENDED = json.dumps({"error": {"message": "the episode has ended"}})
_SHORTEST_SECRET = 16
HEARTBEAT_SECONDS = 1.0


def without_secret(text: str) -> str:
    """Without the user's key, unless that is a placeholder such as "none", which text may hold."""
    return without_key(text) if len(api_key()) >= _SHORTEST_SECRET else text


def _error(status: int, message: str, parameter: str | None = None) -> Response:
    error = {"message": message, "type": "invalid_request_error", "param": parameter, "code": None}
    return JSONResponse({"error": error}, status)


class _TurnResponse(Response):
    """Waits for the policy, which may be in the middle of an update.

    Meanwhile it sends line ends, which JSON and event streams ignore, so that no client times out.
    """

    def __init__(self, turn: Turn) -> None:
        self.turn = turn

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        turn = self.turn
        kind = b"text/event-stream" if turn.request.stream else b"application/json"
        headers = [(b"content-type", kind)]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        hung_up = asyncio.ensure_future(receive())  # The request's body has been read.
        either: list[asyncio.Future[Any]] = [hung_up, turn.body]
        while True:
            await asyncio.wait(either, timeout=HEARTBEAT_SECONDS, return_when="FIRST_COMPLETED")
            if hung_up.done():
                turn.abandoned = True
                return
            if turn.body.done():
                break
            await send({"type": "http.response.body", "body": b"\n", "more_body": True})
        hung_up.cancel()
        body = _ENDED if turn.body.cancelled() else turn.body.result()
        await send({"type": "http.response.body", "body": body.encode()})


class Server:
    """Serves the episodes that are under way.

    Attributes:
        url: where the API begins.
        sessions: those episodes, by their keys.
    """

    def __init__(self) -> None:
        listener = socket.create_server(("127.0.0.1", 0))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Or a reply waits 40 ms.
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        self.sessions: dict[str, Session] = {}
        app = Starlette(routes=[Route("/v1/{path:path}", self._handle, methods=["GET", "POST"])])
        config = uvicorn.Config(
            app, log_config=None, access_log=False, lifespan="off", ws="none", timeout_keep_alive=60
        )
        self._loop = asyncio.new_event_loop()
        start_thread(self._loop.run_until_complete, uvicorn.Server(config).serve([listener]))

    def run(self, coroutine: Coroutine[Any, Any, _Result]) -> _Result:
        """Run a coroutine on the server's event loop, and wait for it."""
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _handle(self, request: Request) -> Response:
        key = request.headers.get("authorization", "").removeprefix("Bearer ")
        if (session := self.sessions.get(key)) is None:
            return _error(401, "this is no running episode's key; use the given OPENAI_API_KEY")
        try:
            body = json.loads(without_secret((await request.body()).decode()) or "{}")
        except (ValueError, RecursionError, ClientDisconnect):
            body = None
        if not isinstance(body, dict):
            return _error(400, "the request's body must be a JSON object")
        path = request.path_params["path"]
        if session.model is not None and body.get("model") != session.model:
            return await self._pass_on(request, f"{session.upstream}/{path}", body)
        if path not in _APIS:
            remedy = "to pass it on to its real server, use program:PATH,model=NAME"
            return _error(404, f"the policy does not serve /{path}; {remedy}")
        is_retry = request.headers.get("x-stainless-retry-count", "0") != "0"
        try:
            return _TurnResponse(session.ask(_APIS[path], body, is_retry=is_retry))
        except RefusalError as error:
            return _error(400, str(error), error.parameter)

    @cached_property
    def _client(self) -> Any:
        return openai.DefaultAsyncHttpxClient()

    async def _pass_on(self, request: Request, url: str, body: Record) -> Response:
        """A request for another model, such as a judge, gets whatever its real server says."""
        try:
            answer = await self._client.request(
                request.method,
                url,
                params=request.url.query,
                json=body or None,
                headers={"authorization": f"Bearer {api_key()}"},
            )
        except Exception as error:  # noqa: BLE001 - Its class depends on openai's HTTP library.
            return _error(502, without_secret(f"{url} failed: {error!r}"))
        headers = {name: answer.headers[name] for name in _PASSED_HEADERS if name in answer.headers}
        content = answer.content if answer.is_success else without_secret(answer.text)
        return Response(content, answer.status_code, headers)


_servers: dict[int, Server] = {}
_starting = threading.Lock()


def shared_server() -> Server:
    """This process's server. A forked worker starts its own, as it inherits no thread."""
    with _starting:
        if os.getpid() not in _servers:
            _servers[os.getpid()] = Server()
        return _servers[os.getpid()]
