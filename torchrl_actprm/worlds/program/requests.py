"""Requests of the Chat Completions and Responses APIs, as observations.

A parameter is honoured, or is one that cannot change the reply, or is refused by name. Only the
sampling parameters are overridden, as the policy must draw from the distribution that is trained.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm.data.conversation import Conversation, Message, ReplyLimits
from torchrl_actprm.data.openai_messages import read_conversation
from torchrl_actprm.data.values import Record

_SAMPLING = {"temperature", "top_p", "seed"}
_HINTS = {"reasoning", "reasoning_effort", "verbosity", "truncation", "include", "stream_options"}
_ACCOUNTING = {"user", "metadata", "store", "service_tier", "safety_identifier"}
_CACHING = {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
_UNUSED = _SAMPLING | _HINTS | _ACCOUNTING | _CACHING
_StopText = Annotated[str, Field(min_length=1)]


class RefusalError(Exception):
    """A request that gets a status of 400."""

    def __init__(self, parameter: str, cause: str) -> None:
        super().__init__(f"cannot honour the parameter {parameter!r}: {cause}")
        self.parameter = parameter


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid")


class _PlainText(_Strict):
    type: Literal["text"]


class _TextOptions(_Strict):
    format: _PlainText | None = None
    verbosity: str | None = None


class Request(_Strict):
    """What the requests of both APIs have."""

    model: str = ""
    stream: bool = False
    tools: list[Record] = []
    tool_choice: Literal["auto", "none", "required"] | Record = "auto"
    parallel_tool_calls: bool = True
    top_logprobs: Literal[0] = 0

    @classmethod
    def read(cls, body: Record) -> Self:
        given = {key: value for key, value in body.items() if value is not None}
        try:
            return cls.model_validate({key: given[key] for key in given.keys() - _UNUSED})
        except ValidationError as error:
            first = error.errors()[0]
            cause = "it is not supported" if first["type"] == "extra_forbidden" else first["msg"]
            raise RefusalError(str(first["loc"][0]), cause) from None

    def observation(self, earlier: Mapping[str, tuple[Message, ...]]) -> Conversation:
        """``earlier`` has the messages of the episode's responses so far, by their ids."""
        raise NotImplementedError

    def _with_tools(self, messages: tuple[Message, ...], **limits: Any) -> Conversation:
        functions = [_function("tools", tool) for tool in self.tools]
        if isinstance(choice := self.tool_choice, dict):
            limits["tool"], choice = _function("tool_choice", choice)["name"], "required"
        names = [function["name"] for function in functions]
        if choice == "required" and (not names or limits.get("tool", names[0]) not in names):
            raise RefusalError("tool_choice", "the request does not list the tool")
        tools: Any = [{"type": "function", "function": function} for function in functions]
        return Conversation(messages, tools=tools, limits=ReplyLimits(tool_choice=choice, **limits))


def _function(parameter: str, tool: Record) -> Record:
    """A tool's fields as servers show them to a model, whichever API they came through."""
    fields = tool.get("function", tool)
    if tool.get("type") == "function" and isinstance(fields, dict):
        with suppress(KeyError):
            return {
                "name": fields["name"],
                "description": fields.get("description") or "",
                "parameters": fields.get("parameters") or {},
            }
    raise RefusalError(parameter, "only functions with a name are supported")


def _messages(parameter: str, records: list[Record]) -> tuple[Message, ...]:
    try:
        messages = read_conversation(records, None).messages
    except ActPRMError as error:
        raise RefusalError(parameter, str(error)) from None
    return tuple(replace(message, extra="{}") for message in messages)


class ChatRequest(Request):
    """A request of the Chat Completions API."""

    messages: list[Record]
    stop: _StopText | list[_StopText] = []
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    response_format: _PlainText | None = None
    n: Literal[1] = 1
    logprobs: Literal[False] = False
    frequency_penalty: Annotated[float, Field(ge=0, le=0)] = 0
    presence_penalty: Annotated[float, Field(ge=0, le=0)] = 0
    logit_bias: Annotated[Record, Field(max_length=0)] = {}

    def observation(self, earlier: Mapping[str, tuple[Message, ...]]) -> Conversation:
        return self._with_tools(
            _messages("messages", self.messages),
            stop=(self.stop,) if isinstance(self.stop, str) else tuple(self.stop),
            max_tokens=self.max_completion_tokens or self.max_tokens,
        )


class ResponsesRequest(Request):
    """A request of the Responses API."""

    input: str | list[Record]
    instructions: str | None = None
    previous_response_id: str | None = None
    max_output_tokens: PositiveInt | None = None
    text: _TextOptions | None = None
    background: Literal[False] = False

    def history(self, earlier: Mapping[str, tuple[Message, ...]]) -> tuple[Message, ...]:
        """The messages without the instructions, which a later request does not inherit."""
        before: tuple[Message, ...] = ()
        if self.previous_response_id is not None:
            if self.previous_response_id not in earlier:
                raise RefusalError("previous_response_id", "this episode has no such response")
            before = earlier[self.previous_response_id]
        items = self.input
        if isinstance(items, str):
            items = [{"role": "user", "content": items}]
        return before + _whole_replies(_messages("input", items))

    def observation(self, earlier: Mapping[str, tuple[Message, ...]]) -> Conversation:
        system = (Message("system", self.instructions),) if self.instructions else ()
        return self._with_tools(system + self.history(earlier), max_tokens=self.max_output_tokens)


def _whole_replies(items: tuple[Message, ...]) -> tuple[Message, ...]:
    """The Responses API lists a reply's thought, its text and each of its calls separately."""
    messages: list[Message] = []
    for item in items:
        last = messages[-1] if messages else None
        if last and last.role == item.role == "assistant" and (last.is_blank or item.tool_calls):
            messages[-1] = Message(
                "assistant",
                last.content or item.content,
                thought=item.thought if last.thought is None else last.thought,
                tool_calls=last.tool_calls + item.tool_calls,
            )
        else:
            messages.append(item)
    return tuple(messages)
