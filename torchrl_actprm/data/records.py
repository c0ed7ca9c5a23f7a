"""Episodes to and from JSON records. What we have no use for is kept, and written back."""

import json
import math
from typing import Any, get_args

from torchrl_actprm._errors import ActPRMError, check_choice
from torchrl_actprm.data.conversation import Episode, Message, Role, ToolCall

FORMAT_VERSION = 1
_JSON_TYPES = {
    dict: "an object",
    list: "a list",
    str: "a string",
    int: "a number",
    float: "a number",
    bool: "true or false",
    type(None): "null",
}


def dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def expect(value: Any, what: str, *types: type) -> Any:
    """``value``, if it has one of these JSON types."""
    if type(value) not in types:
        wanted = " or ".join(dict.fromkeys(_JSON_TYPES[t] for t in types if t is not type(None)))
        found = "missing" if value is None else _JSON_TYPES[type(value)]
        raise ActPRMError(f"{what} should be {wanted}, but is {found}")
    return value


def _take(record: dict[str, Any], key: str, *types: type) -> Any:
    """Remove an optional field from the record, and return it or ``None``."""
    value = record.pop(key, None)
    if isinstance(value, float) and int in types and float not in types:
        if not value.is_integer():
            raise ActPRMError(f"{key!r} should be a whole number, but is {value}")
        value = int(value)  # Data frames write 7 as 7.0 once a column has a gap.
    return expect(value, repr(key), *types, type(None))


def _parse_call(record: Any) -> ToolCall:
    record = expect(record, "a tool call", dict)
    function = expect(record.get("function", record), "a tool call's 'function'", dict)
    name = expect(function.get("name"), "a tool call's 'name'", str)
    if not name.strip():
        raise ActPRMError("a tool call's 'name' is empty")
    if unknown := set(function) - {"name", "arguments", "id", "type", "index"}:
        raise ActPRMError(f"the call of {name!r} has unsupported fields: {sorted(unknown)}")
    arguments = expect(function.get("arguments", "{}"), "a tool call's 'arguments'", str, dict)
    return ToolCall(
        name,
        arguments if isinstance(arguments, str) else dumps(arguments),
        id=expect(record.get("id"), "a tool call's 'id'", str, type(None)),
    )


def parse_message(record: Any) -> Message:
    rest = dict(expect(record, "a message", dict))
    role = expect(rest.pop("role", None), "'role'", str)
    check_choice("'role'", role, Role)
    if rest.get("function_call") is not None:
        raise ActPRMError("'function_call' is not supported; put the call in 'tool_calls'")
    if "content" not in rest and not rest.get("tool_calls"):
        raise ActPRMError("it has neither 'content' nor 'tool_calls'")
    message = Message(
        role,
        _take(rest, "content", str),
        thought=_take(rest, "reasoning_content", str),
        tool_calls=tuple(map(_parse_call, _take(rest, "tool_calls", list) or ())),
        tool_call_id=_take(rest, "tool_call_id", str),
        extra=dumps(rest),
    )
    if message.tool_calls and role != "assistant":
        others = ", ".join(r for r in get_args(Role) if r != "assistant")
        raise ActPRMError(f"only an assistant calls tools, not {others}")
    return message


def parse_episode(record: Any) -> Episode:
    """A canonical record, or a tau-bench result, which has its messages under ``traj``."""
    rest = dict(expect(record, "an episode", dict))
    version = _take(rest, "format_version", int)
    if version is not None and version > FORMAT_VERSION:
        raise ActPRMError(f"it has log format {version}; upgrade torchrl_actprm to read it")
    key = "traj" if "traj" in rest and "messages" not in rest else "messages"
    if key not in rest:
        raise ActPRMError(f"an episode needs 'messages', but its keys are {sorted(rest)}")
    if key == "traj" and "task_id" in rest and "trial" in rest:
        rest.setdefault("id", f"{rest['task_id']}/{rest['trial']}")
    messages = []
    for number, message in enumerate(expect(rest.pop(key), repr(key), list), 1):
        try:
            messages.append(parse_message(message))
        except ActPRMError as error:
            raise ActPRMError(f"message {number}: {error}") from error
    reward = _take(rest, "reward", int, float, bool)
    if reward is None:
        reward = expect(rest.get("success"), "'success'", int, float, bool, type(None))
    if reward is not None and not math.isfinite(reward):
        raise ActPRMError(f"'reward' should be finite, but is {reward}")
    return Episode(
        tuple(messages),
        tools=tuple(dumps(expect(t, "a tool", dict)) for t in _take(rest, "tools", list) or ()),
        id=_take(rest, "id", str, int),
        task_id=_take(rest, "task_id", str, int),
        reward=None if reward is None else float(reward),
        extra=dumps(rest),
    )


def _present(**fields: Any) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def _call_record(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": call.arguments}
    return _present(id=call.id, type="function", function=function)


def _message_record(message: Message) -> dict[str, Any]:
    optional = _present(
        reasoning_content=message.thought,
        tool_calls=[_call_record(call) for call in message.tool_calls] or None,
        tool_call_id=message.tool_call_id,
    )
    return {"role": message.role, "content": message.content} | optional | json.loads(message.extra)


def episode_record(episode: Episode) -> dict[str, Any]:
    return _present(
        format_version=FORMAT_VERSION,
        id=episode.id,
        task_id=episode.task_id,
        reward=episode.reward,
        messages=[_message_record(message) for message in episode.messages],
        tools=[json.loads(tool) for tool in episode.tools] or None,
    ) | json.loads(episode.extra)
