"""Canonical records to and from episodes. Text is taken literally, and other fields are kept."""

import json
import sys
from typing import Any

from torchrl_actprm._errors import ActPRMError, at, check_choice
from torchrl_actprm.data.conversation import Episode, Message, Role, ToolCall
from torchrl_actprm.data.parsing.masks import take_mask
from torchrl_actprm.data.values import MOST_MESSAGES, Record, dumps, embedded, expect, take

FORMAT_VERSION = 1
_CALL_FIELDS = {"name", "arguments", "id", "type", "index", "requestor", "parsed_arguments"}


def _parse_call(record: Any) -> ToolCall:
    record = expect(record, "a tool call", dict)
    function = expect(record.get("function", record), "a tool call's 'function'", dict)
    name = expect(function.get("name"), "a tool call's 'name'", str)
    if not name.strip():
        raise ActPRMError("a tool call's 'name' is empty")
    if unknown := set(function) - _CALL_FIELDS:
        raise ActPRMError(f"the call of {name!r} has unsupported fields: {sorted(unknown)}")
    arguments = expect(function.get("arguments"), "a call's 'arguments'", str, dict, type(None))
    embedded(arguments)  # Within the limits, whether or not it is well formed.
    identity = expect(record.get("id"), "a tool call's 'id'", str, int, type(None))
    return ToolCall(
        name,
        arguments if isinstance(arguments, str) else dumps(arguments or {}),
        id=None if identity is None else str(identity),
    )


def parse_message(record: Any) -> Message:
    rest = dict(expect(record, "a message", dict))
    role = expect(rest.pop("role", None), "'role'", str)
    check_choice("'role'", role, Role)
    if rest.get("function_call") is not None:
        raise ActPRMError("'function_call' is not canonical; put the call in 'tool_calls'")
    answered = take(rest, "tool_call_id", str, int)
    message = Message(
        role,
        take(rest, "content", str),
        thought=take(rest, "reasoning_content", str),
        tool_calls=tuple(map(_parse_call, take(rest, "tool_calls", list) or ())),
        tool_call_id=None if answered is None else str(answered),
        trained=role != "assistant" or take_mask(rest),
        extra=dumps(rest) if rest else "{}",
    )
    if message.tool_calls and role != "assistant":
        raise ActPRMError("only an assistant calls tools, not system, user, tool")
    return message


def check_count(messages: list[Any]) -> None:
    if len(messages) > MOST_MESSAGES:
        raise ActPRMError(f"the episode has more than {MOST_MESSAGES:,} messages; split it")


def parse_episode(record: Record) -> Episode:
    rest = dict(record)
    version = take(rest, "format_version", int)
    if version is not None and version > FORMAT_VERSION:
        raise ActPRMError(f"it has log format {version}; upgrade torchrl_actprm to read it")
    check_count(records := expect(rest.pop("messages", None), "'messages'", list))
    messages = []
    for number, message in enumerate(records, 1):
        with at(f"message {number}"):
            messages.append(parse_message(message))
    reward = take(rest, "reward", int, float, bool)
    if reward is not None and not abs(reward) <= sys.float_info.max:
        raise ActPRMError(f"'reward' should be finite, but is {reward}")
    return Episode(
        tuple(messages),
        tools=tuple(dumps(expect(t, "a tool", dict)) for t in take(rest, "tools", list) or ()),
        id=take(rest, "id", str, int),
        task_id=take(rest, "task_id", str, int),
        reward=None if reward is None else float(reward),
        extra=dumps(rest),
    )


def _present(**fields: Any) -> Record:
    return {key: value for key, value in fields.items() if value is not None}


def function_call(call: ToolCall) -> Record:
    """A call in the form of OpenAI's chat API."""
    function = {"name": call.name, "arguments": call.arguments}
    return _present(id=call.id, type="function", function=function)


def _message_record(message: Message) -> Record:
    optional = _present(
        reasoning_content=message.thought,
        tool_calls=[function_call(call) for call in message.tool_calls] or None,
        tool_call_id=message.tool_call_id,
        weight=None if message.trained else 0,
    )
    return {"role": message.role, "content": message.content} | optional | json.loads(message.extra)


def episode_record(episode: Episode) -> Record:
    return _present(
        format_version=FORMAT_VERSION,
        id=episode.id,
        task_id=episode.task_id,
        reward=episode.reward,
        messages=[_message_record(message) for message in episode.messages],
        tools=[json.loads(tool) for tool in episode.tools] or None,
    ) | json.loads(episode.extra)
