"""One logged message, of any chat dialect, as the OpenAI-style messages that it amounts to."""

from functools import cache
from itertools import groupby
from typing import Any

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm.data.formats import (
    anthropic,
    bedrock,
    gemini,
    langchain,
    llamafactory,
    otel_messages,
    responses,
    sharegpt,
    swift,
    vercel,
)
from torchrl_actprm.data.formats.dialect import Dialect, Part, part_text, result_text, text_of
from torchrl_actprm.data.formats.findings import PLAIN_CHAT, Findings
from torchrl_actprm.data.formats.outcomes import MASKS
from torchrl_actprm.data.values import Record, expect, folded, take, type_of

_MODULES = (sharegpt, swift, langchain, otel_messages, vercel, gemini)
DIALECTS: dict[str, Dialect] = {"openai": Dialect(name="openai", label=PLAIN_CHAT)} | {
    module.DIALECT.name: module.DIALECT
    for module in (*_MODULES, llamafactory, anthropic, bedrock, responses)
}
ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool")},
    "developer": "system",
    "human": "user",
    **dict.fromkeys(("gpt", "ai", "model"), "assistant"),
    **dict.fromkeys(("function", "observation", "function_response", "ipython"), "tool"),
}
_THOUGHTS = ("reasoning_content", "reasoning", "thinking", "thought")
_PLAIN_KEYS = {"role", "content", "tool_calls", "tool_call_id", "name", "reasoning_content"}
KEYS = {"role", "content", "from", "value", "type", "tool_calls", "tool_call_id", "name"}
KEYS |= {"function_call", *MASKS, *_THOUGHTS}


@cache
def dialects(name: str | None) -> tuple[Dialect, ...]:
    """Those that a log of this dialect may hold, or all of them."""
    names = DIALECTS if name is None else (name, *DIALECTS[name].includes)
    return tuple(dialect for dialect in DIALECTS.values() if dialect.name in names)


def recognise(dialect: Dialect, found: Findings) -> None:
    found.format = dialect.label if found.format in (PLAIN_CHAT, "tau-bench") else found.format
    found.itemised |= dialect.itemised


def is_message(record: Any) -> bool:
    if not isinstance(record, dict):
        return False
    keyed = bool({"role", "from", "parts"} & set(map(str.lower, record)))
    return keyed or type_of(record) in responses.ITEMS or langchain.is_message(record)


def _known_parts(logged: Any, found: Findings) -> list[Part] | None:
    if isinstance(logged, Part):
        return [logged]
    if isinstance(logged, dict):
        present = {key: value for key, value in logged.items() if value is not None}
        for dialect in dialects(found.options.dialect):
            if (parts := dialect.read_part(present, found)) is not None:
                recognise(dialect, found)
                return parts
    return None


def _parts(content: list[Any], found: Findings) -> list[Part]:
    parts: list[Part] = []
    for each in content:
        known = _known_parts(each, found)
        parts += [Part("text", part_text(each))] if known is None else known
        for key in MASKS if isinstance(each, dict) else ():
            if each.get(key) in (0, "false"):
                found.notes[f"parts of messages have the mask {key!r}, which was not used"] += 1
    return parts


def _holds_results(content: Any, found: Findings) -> bool:
    """Whether a tool's message lists results, and is not itself a result that is a JSON list."""
    if not isinstance(content, list):
        return False
    marks = ("toolCallId", "toolResult", "tool_use_id", "call_id")
    return any(
        isinstance(each, Part)
        or type_of(each) in responses.ITEMS[2:]
        or (isinstance(each, dict) and any(mark in each for mark in marks))
        for each in content
    ) and any(_known_parts(each, Findings(options=found.options)) for each in content)


def _filled(message: Record, parts: list[Part]) -> Record:
    """The message with these texts, thoughts and calls."""
    text, previous = None, None
    for part in (part for part in parts if part.kind == "text"):
        glued = message["role"] == "assistant" and previous and (previous.glued or part.glued)
        text = part.value if text is None else text + "\n" * (not glued) + part.value
        previous = part
    message = message | {"content": text}
    if thoughts := [part.value for part in parts if part.kind == "thought"]:
        message["reasoning_content"] = "\n".join(thoughts)
    if calls := [part.value for part in parts if part.kind == "call"]:
        message["tool_calls"] = calls
    return message


def _split(message: Record, parts: list[Part]) -> list[Record]:
    """A result is a message of its own. One inside an assistant's message ends a turn."""
    listed = take(message, "tool_calls", list) or []
    ids = [call.get("id") for call in listed if isinstance(call, dict) and call.get("id")]
    # Some frameworks log each call twice: in the list, and as the provider's own block.
    parts = [part for part in parts if part.kind != "call" or part.value.get("id") not in ids]
    calls = [Part("call", call) for call in listed]
    results = [part.value for part in parts if part.kind == "result"]
    if message["role"] != "assistant" or not results:
        filled = _filled(message, calls + parts)
        empty = filled["content"] is None and "tool_calls" not in filled
        return results if results and empty else [*results, filled]
    messages: list[Record] = []
    for is_result, grouped in groupby(parts + calls, key=lambda part: part.kind == "result"):
        run = list(grouped)
        messages += [part.value for part in run] if is_result else [_filled(message, run)]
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
    for key in ("text", "message", "parts", "images", "audio"):
        if message.get(key) and (message.get("content") is None or key in ("images", "audio")):
            raise ActPRMError(f"{key!r} is not supported; a message's text belongs in 'content'")
    if (field_name := next((k for k in _THOUGHTS if message.get(k) is not None), None)) is not None:
        message["reasoning_content"] = text_of(message.pop(field_name), repr(field_name))
    content = message.get("content")
    if role == "tool" and not _holds_results(content, found):
        if message.get("tool_call_id") is None and "id" in message:
            message["tool_call_id"] = message.pop("id")
        return [message | {"content": result_text(content)}]
    if isinstance(content, list):
        return _split(message, _parts(content, found))
    return [message | {"content": text_of(content)}]


def _is_plain(record: Any) -> bool:
    """Whether it is OpenAI's own, as most messages are. Then no dialect need be asked."""
    if type_of(record, "role") not in ROLES or not record.keys() <= _PLAIN_KEYS:
        return False
    calls = record.get("tool_calls") or []
    return isinstance(calls, list) and not any(isinstance(c, dict) and "args" in c for c in calls)


def translate(record: Any, found: Findings) -> list[Record]:
    if _is_plain(record):
        return _normalised(dict(record), found)
    message = folded(record, "a message", KEYS)
    for camel, name in (("toolCalls", "tool_calls"), ("toolCallId", "tool_call_id")):
        if camel in message:
            message.setdefault(name, message.pop(camel))
    for dialect in dialects(found.options.dialect):
        if (messages := dialect.read_message(message, found)) is not None:
            recognise(dialect, found)
            return [each for message in messages for each in _normalised(message, found)]
    return _normalised(message, found)
