"""A policy's reply as the body of an HTTP response, built from the ``openai`` package's types.

The reply is whole before any of it is sent, so a stream holds the very same reply.
"""

import time
from collections.abc import Iterator
from typing import NamedTuple

from openai import BaseModel
from openai.types import responses as events
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from torchrl_actprm.data.conversation import Message
from torchrl_actprm.data.openai_messages import assistant_record
from torchrl_actprm.data.reply import Reply
from torchrl_actprm.data.values import Record
from torchrl_actprm.endpoint.replies import THOUGHT_FIELDS
from torchrl_actprm.worlds.program.requests import Request

_EVENTS: dict[str, type[BaseModel]] = {
    "created": events.ResponseCreatedEvent,
    "output_item.added": events.ResponseOutputItemAddedEvent,
    "content_part.added": events.ResponseContentPartAddedEvent,
    "reasoning_text.delta": events.ResponseReasoningTextDeltaEvent,
    "reasoning_text.done": events.ResponseReasoningTextDoneEvent,
    "output_text.delta": events.ResponseTextDeltaEvent,
    "output_text.done": events.ResponseTextDoneEvent,
    "content_part.done": events.ResponseContentPartDoneEvent,
    "function_call_arguments.delta": events.ResponseFunctionCallArgumentsDeltaEvent,
    "function_call_arguments.done": events.ResponseFunctionCallArgumentsDoneEvent,
    "output_item.done": events.ResponseOutputItemDoneEvent,
    "completed": events.ResponseCompletedEvent,
    "incomplete": events.ResponseIncompleteEvent,
}


def _json(kind: type[BaseModel], fields: Record) -> str:
    """Only the tests validate, so that a field that ``openai`` adds later breaks no episode."""
    return kind.construct(**fields).to_json(indent=None)


class TokenCounts(NamedTuple):
    """The tokens of the prompt, of the whole reply, and of its thought."""

    prompt: int
    reply: int
    thought: int


def token_counts(reply: Reply) -> TokenCounts:
    thought = 0 if reply.thought is None else len(reply.thought.sampled)
    return TokenCounts(reply.prompt_length, thought + len(reply.action_tokens), thought)


def chat_body(request: Request, reply: Reply, name: str, *, with_usage: bool) -> str:
    """A completion called ``name``, or its chunks. ``with_usage`` adds the chunk of the usage."""
    message = assistant_record(reply.message, turn=0)
    if reply.message.thought is not None:
        message |= dict.fromkeys(THOUGHT_FIELDS, reply.message.thought)
    ending = "tool_calls" if reply.message.tool_calls else "length" if reply.capped else "stop"
    read, written, _ = token_counts(reply)
    usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    head = {"id": name, "created": int(time.time()), "model": request.model}
    if not request.stream:
        choices = [{"index": 0, "message": message, "finish_reason": ending}]
        whole = {"object": "chat.completion", "choices": choices, "usage": usage}
        return _json(ChatCompletion, head | whole)
    for index, call in enumerate(message.get("tool_calls", ())):
        call["index"] = index
    chunks: list[Record] = [
        {"choices": [{"index": 0, "delta": message, "finish_reason": None}]},
        {"choices": [{"index": 0, "delta": {}, "finish_reason": ending}]},
    ]
    if with_usage:
        chunks.append({"choices": [], "usage": usage})
    head["object"] = "chat.completion.chunk"
    data = [*(_json(ChatCompletionChunk, head | chunk) for chunk in chunks), "[DONE]"]
    return "".join(f"data: {each}\n\n" for each in data)


def _items(message: Message, name: str) -> list[Record]:
    items: list[Record] = []
    if message.thought is not None:
        thought = {"type": "reasoning_text", "text": message.thought}
        items.append({"type": "reasoning", "summary": [], "content": [thought]})
    if message.content or not message.tool_calls:
        text = {"type": "output_text", "text": message.content or "", "annotations": []}
        items.append({"type": "message", "role": "assistant", "content": [text]})
    for call in message.tool_calls:
        fields = {"call_id": call.id, "name": call.name, "arguments": call.arguments}
        items.append({"type": "function_call"} | fields)
    return [item | {"id": f"{name}_{i}", "status": "completed"} for i, item in enumerate(items)]


def _events(response: Record) -> Iterator[tuple[str, Record]]:
    begun = {"status": "in_progress"}
    yield "created", {"response": response | begun | {"output": [], "usage": None}}
    for index, item in enumerate(response["output"]):
        place = {"output_index": index, "item_id": item["id"]}
        if item["type"] == "function_call":
            yield "output_item.added", place | {"item": item | begun | {"arguments": ""}}
            yield "function_call_arguments.delta", place | {"delta": item["arguments"]}
            whole = {"name": item["name"], "arguments": item["arguments"]}
            yield "function_call_arguments.done", place | whole
        else:
            yield "output_item.added", place | {"item": item | begun | {"content": []}}
            (part,), inside = item["content"], place | {"content_index": 0, "logprobs": []}
            yield "content_part.added", inside | {"part": part | {"text": ""}}
            yield f"{part['type']}.delta", inside | {"delta": part["text"]}
            yield f"{part['type']}.done", inside | {"text": part["text"]}
            yield "content_part.done", inside | {"part": part}
        yield "output_item.done", place | {"item": item}
    yield response["status"], {"response": response}


def responses_body(request: Request, reply: Reply, name: str) -> str:
    """A response called ``name``, or its events."""
    read, written, thought = token_counts(reply)
    capped = reply.capped and not reply.message.tool_calls
    response = {
        "id": name,
        "object": "response",
        "created_at": int(time.time()),
        "model": request.model,
        "status": "incomplete" if capped else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if capped else None,
        "output": _items(reply.message, name),
        "tools": [{"strict": False, "parameters": None} | tool for tool in request.tools],
        "tool_choice": request.tool_choice,
        "parallel_tool_calls": request.parallel_tool_calls,
        "usage": {
            "input_tokens": read,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": written,
            "output_tokens_details": {"reasoning_tokens": thought},
            "total_tokens": read + written,
        },
    }
    if not request.stream:
        return _json(events.Response, response)
    sent = []
    for number, (kind, fields) in enumerate(_events(response)):
        data = _json(
            _EVENTS[kind], fields | {"type": f"response.{kind}", "sequence_number": number}
        )
        sent.append(f"event: response.{kind}\ndata: {data}\n\n")
    return "".join(sent)
