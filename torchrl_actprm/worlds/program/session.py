"""One episode's requests, which become turns in the order of their arrival.

Everything here runs on the endpoint's event loop.
"""

import asyncio
import json
import secrets
from collections import defaultdict
from dataclasses import dataclass, field, replace
from itertools import count

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm.data.conversation import Conversation, Message
from torchrl_actprm.data.reply import Reply
from torchrl_actprm.data.values import Record
from torchrl_actprm.worlds.program.requests import (
    ChatRequest,
    RefusalError,
    Request,
    ResponsesRequest,
)
from torchrl_actprm.worlds.program.responses import chat_body, responses_body, token_counts


@dataclass
class Turn:
    """A request that the policy is to answer.

    Args:
        request: its parameters.
        observation: what the policy is shown.
        with_usage: whether a stream of chunks ends with the usage.
        body: the response, once there is one.
        abandoned: whether the client hung up before that.
    """

    request: Request
    observation: Conversation
    with_usage: bool
    body: asyncio.Future[str] = field(default_factory=asyncio.Future)
    abandoned: bool = False

    def cut_by_policy(self, reply: Reply) -> bool:
        """Whether the policy's own ``action_tokens`` ended a reply before the request's limit."""
        if not (reply.capped and reply.action_tokens):
            return False
        limit = self.observation.limits.max_tokens
        return limit is None or token_counts(reply).reply < limit


class Session:
    """What the endpoint knows of an episode.

    Args:
        model: the name under which the program asks for the policy, if it has other models too.
        upstream: the server of those other models.

    Attributes:
        key: the episode's API key.
        turns: the requests that the env has not seen yet, or a mistake that must stop the env.
    """

    def __init__(self, model: str | None, upstream: str) -> None:
        self.model, self.upstream = model, upstream
        self.key = f"actprm-{secrets.token_urlsafe(24)}"
        self.turns: asyncio.Queue[Turn | ActPRMError] = asyncio.Queue()
        self._by_body: defaultdict[str, list[Turn]] = defaultdict(list)
        self._responses: dict[str, tuple[Message, ...]] = {}
        self._first_model: str | None = None
        self._numbers = count()

    def ask(self, kind: type[Request], body: Record, *, is_retry: bool) -> Turn:
        """The request's turn: a new one, unless the client is sending an earlier request again."""
        same = self._by_body[json.dumps(body)]
        abandoned = [turn for turn in same if turn.abandoned]
        if abandoned or (is_retry and same):
            turn = (abandoned or same)[-1]
            turn.abandoned = False
            return turn
        request, options = kind.read(body), body.get("stream_options")
        self._check_one_model(request.model)
        with_usage = isinstance(options, dict) and bool(options.get("include_usage"))
        same.append(turn := Turn(request, request.observation(self._responses), with_usage))
        self.turns.put_nowait(turn)
        return turn

    def _check_one_model(self, model: str) -> None:
        if self._first_model is None:
            self._first_model = model
        elif model != self._first_model:
            cause = (
                f"the program asks for the models {self._first_model!r} and {model!r}; name the "
                "one to train, as in program:PATH,model=NAME"
            )
            self.turns.put_nowait(ActPRMError(cause))
            raise RefusalError("model", cause)

    def answer(self, turn: Turn, reply: Reply) -> Message:
        """Send a reply, and return its message as the program gets it."""
        request, number = turn.request, next(self._numbers)
        calls = reply.message.tool_calls[: None if request.parallel_tool_calls else 1]
        calls = tuple(replace(call, id=f"call_{number}_{i}") for i, call in enumerate(calls))
        message = replace(reply.message, tool_calls=calls, extra="{}")
        # openai-agents raises on an incomplete response. If our own cap made one, a long reply
        # would be a fault, and would never get the low reward that teaches the model to stop.
        capped = reply.capped and not turn.cut_by_policy(reply)
        reply = replace(reply, message=message, capped=capped)
        name = f"resp_{secrets.token_hex(12)}"
        if isinstance(request, ChatRequest):
            turn.body.set_result(chat_body(request, reply, name, with_usage=turn.with_usage))
        elif isinstance(request, ResponsesRequest):
            self._responses[name] = (*request.history(self._responses), message)
            turn.body.set_result(responses_body(request, reply, name))
        return message

    def close(self) -> None:
        """Let go of the clients that still wait."""
        for same in self._by_body.values():
            for turn in same:
                turn.body.cancel()
