"""One logged message, of any chat dialect, as the OpenAI-style messages that it amounts to."""

from itertools import groupby
from typing import Any

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm.data.parsing.dialects import read_dialect
from torchrl_actprm.data.parsing.findings import Findings
from torchrl_actprm.data.parsing.masks import MASKS
from torchrl_actprm.data.parsing.parts import Part, is_result, read_part, result_text, text_of
from torchrl_actprm.data.values import Record, as_list, expect, lower_keys, take, type_of

ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool")},
    "developer": "system",
    "human": "user",
    **dict.fromkeys(("gpt", "ai", "model"), "assistant"),
    **dict.fromkeys(("function", "observation", "function_response", "ipython"), "tool"),
}
_THOUGHTS = ("reasoning_content", "reasoning", "thinking", "thought")
_PLAIN_KEYS = {"role", "content", "tool_calls", "tool_call_id", "name", "reasoning_content"}
_KEYS = {"role", "content", "from", "value", "type", "tool_calls", "tool_call_id", "name"}
_KEYS |= {"function_call", *MASKS, *_THOUGHTS}


def _parts(content: list[Any], found: Findings) -> list[Part]:
    for part in (each for each in content if isinstance(each, dict)):
        for key in (key for key in MASKS if part.get(key) in (0, "false")):
            found.notes[f"parts of messages have the mask {key!r}, which was not used"] += 1
    return [part for each in content for part in read_part(each, found)]


def _with_parts(message: Record, parts: list[Part]) -> Record:
    """The message with these texts, thoughts and calls."""
    text, previous = None, None
    for part in (part for part in parts if part.kind == "text"):
        glued = message["role"] == "assistant" and previous and (previous.glued or part.glued)
        text = part.value if text is None else text + ("" if glued else "\n") + part.value
        previous = part
    message = message | {"content": text}
    if thoughts := [part.value for part in parts if part.kind == "thought"]:
        message["reasoning_content"] = "\n".join(thoughts)
    if calls := [part.value for part in parts if part.kind == "call"]:
        message["tool_calls"] = calls
    return message


def _split_at_results(message: Record, parts: list[Part]) -> list[Record]:
    """A result is a message of its own. One inside an assistant's message ends a turn."""
    logged = take(message, "tool_calls", list) or []
    ids = [call.get("id") for call in logged if isinstance(call, dict) and call.get("id")]
    # Some frameworks log each call twice: in the list, and as the provider's own block.
    parts = [part for part in parts if part.kind != "call" or part.value.get("id") not in ids]
    calls = [Part("call", call) for call in logged]
    results = [part.value for part in parts if part.kind == "result"]
    if message["role"] != "assistant" or not results:
        filled = _with_parts(message, calls + parts)
        empty = filled["content"] is None and "tool_calls" not in filled
        return results if results and empty else [*results, filled]
    messages: list[Record] = []
    for are_results, grouped in groupby(parts + calls, key=lambda part: part.kind == "result"):
        run = list(grouped)
        messages += [part.value for part in run] if are_results else [_with_parts(message, run)]
        message.pop("reasoning_content", None)
    return messages


def _normalised(message: Record, found: Findings) -> list[Record]:
    role = expect(message.get("role"), "'role'", str).strip().lower()
    message["role"] = role = ROLES.get(role, role)
    if message.get("type") == "message":
        del message["type"]
    if (call := message.pop("function_call", None)) is not None:
        message["tool_calls"] = [*(take(message, "tool_calls", list) or ()), call]
    if message.get("content") is None and message.get("refusal") is not None:
        message["content"] = message.pop("refusal")
    for key in ("text", "message", "parts"):
        if message.get(key) and message.get("content") is None:
            raise ActPRMError(f"{key!r} is not supported; a message's text belongs in 'content'")
    for key, kind in (("images", "image"), ("audio", "audio")):
        if message.get(key):
            media = [{"type": kind} for _ in as_list(message.pop(key))]
            message["content"] = as_list(message.get("content")) + media
    if (field_name := next((k for k in _THOUGHTS if message.get(k) is not None), None)) is not None:
        message["reasoning_content"] = text_of(message.pop(field_name), repr(field_name))
    content = message.get("content")
    if role == "tool" and not (isinstance(content, list) and any(map(is_result, content))):
        if message.get("tool_call_id") is None and "id" in message:
            message["tool_call_id"] = message.pop("id")
        return [message | {"content": result_text(content)}]
    if isinstance(content, list):
        return _split_at_results(message, _parts(content, found))
    return [message | {"content": text_of(content)}]


def _is_openai(record: Any) -> bool:
    """Whether it is OpenAI's own, as most messages are. Then no dialect need be asked."""
    if type_of(record, "role") not in ROLES or not record.keys() <= _PLAIN_KEYS:
        return False
    calls = record.get("tool_calls") or []
    return isinstance(calls, list) and not any(isinstance(c, dict) and "args" in c for c in calls)


def translate(record: Any, found: Findings) -> list[Record]:
    if _is_openai(record):
        return _normalised(dict(record), found)
    message = lower_keys(record, "a message", _KEYS)
    for camel, name in (("toolCalls", "tool_calls"), ("toolCallId", "tool_call_id")):
        if camel in message:
            message.setdefault(name, message.pop(camel))
    dialect, messages = read_dialect(message, found)
    found.recognise(dialect)
    return [each for message in messages for each in _normalised(message, found)]
