"""One logged message, of any chat dialect, as the OpenAI-style messages that it amounts to."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm.data.values import Record, dumps, embedded, expect, folded, take

_ROLES = {
    "developer": "system",
    "human": "user",
    **dict.fromkeys(("gpt", "ai", "model"), "assistant"),
    **dict.fromkeys(("function", "observation", "function_response", "ipython"), "tool"),
}
_THOUGHTS = ("reasoning_content", "reasoning", "thinking", "thought")
_KEYS = {"role", "content", "from", "value", "type", "tool_calls", "tool_call_id", "name"}
_KEYS |= {"function_call", "loss", "weight", *_THOUGHTS}
_TEXT_PARTS = ("text", "input_text", "output_text", "summary_text", "reasoning_text")
_PARTS = (*_TEXT_PARTS, "image", "image_url", "input_image", "input_file", "document", "audio")
_ITEMS = ("message", "reasoning", "function_call", "function_call_output")


@dataclass
class Findings:
    """What reading an episode found: its dialect, and what was not taken as it stood."""

    format: str = "OpenAI chat"
    notes: Counter[str] = field(default_factory=Counter)


def is_message(record: Any) -> bool:
    if not isinstance(record, dict):
        return False
    return bool({"role", "from"} & set(map(str.lower, record))) or record.get("type") in _ITEMS


def text_of(content: Any, what: str = "'content'") -> str | None:
    """A string, or a list of text parts, which are joined as lines."""
    if not isinstance(expect(content, what, str, list, type(None)), list):
        return content
    texts = []
    for part in content:
        if isinstance(expect(part, f"a part of {what}", str, dict), dict):
            kind = part.get("type", "text")
            if kind not in (*_TEXT_PARTS, "refusal"):
                raise ActPRMError(f"a part of type {kind!r} is not supported; logs are text")
            part = expect(part.get("refusal" if kind == "refusal" else "text"), "its text", str)
        texts.append(part)
    return "\n".join(texts) if texts else None


def call_of(value: Any) -> Record | None:
    """The call that a JSON object states, if it has a name, arguments and nothing else."""
    if isinstance(value, dict):
        for name, arguments in (("name", "arguments"), ("name", "parameters")):
            if name in value and value.keys() <= {name, arguments, "id", "type"}:
                return {
                    "name": value[name],
                    "arguments": value.get(arguments),
                    "id": value.get("id"),
                }
    return None


def _result_text(content: Any) -> str | None:
    """A tool may have returned any JSON value."""
    parts = content if isinstance(content, list) else []
    is_parts = any(isinstance(part, dict) and part.get("type") in _PARTS for part in parts)
    return text_of(content) if is_parts or isinstance(content, str | None) else dumps(content)


def _responses_item(item: Record, found: Findings) -> Record:
    kind, identity = item["type"], item.get("call_id")
    if kind == "function_call":
        call = {"name": item.get("name"), "arguments": item.get("arguments"), "id": identity}
        return {"role": "assistant", "tool_calls": [call]}
    if kind == "function_call_output":
        return {
            "role": "tool",
            "content": _result_text(item.get("output")),
            "tool_call_id": identity,
        }
    if kind != "reasoning":
        raise ActPRMError(f"an item of type {kind!r} is not supported")
    if (thought := text_of(item.get("content") or item.get("summary"))) is None:
        found.notes["encrypted thoughts were left out"] += 1
    return {"role": "assistant", "reasoning_content": thought}


def _blocks(message: Record, found: Findings) -> list[Record]:
    """Take Anthropic's blocks out of the content. Returns the results that were among them."""
    results, rest, thoughts = [], [], []
    for block in message["content"]:
        kind = block.get("type") if isinstance(block, dict) else None
        if kind == "tool_use":
            call = {
                "name": block.get("name"),
                "arguments": block.get("input"),
                "id": block.get("id"),
            }
            message["tool_calls"] = [*(take(message, "tool_calls", list) or ()), call]
        elif kind == "tool_result":
            result = {"content": _result_text(block.get("content"))}
            result |= {"is_error": True} if block.get("is_error") else {}  # type: ignore[dict-item]
            results.append({"role": "tool", "tool_call_id": block.get("tool_use_id")} | result)
        elif kind == "thinking":
            thoughts.append(expect(block.get("thinking"), "a block's 'thinking'", str))
        elif kind == "redacted_thinking":
            found.notes["encrypted thoughts were left out"] += 1
        else:
            rest.append(block)
            continue
        found.format = "Anthropic"
    if thoughts:
        message["reasoning_content"] = "\n".join(thoughts)
    message["content"] = rest
    return results


def _sharegpt_calls(value: Any) -> list[Record]:
    stated = embedded(value)
    calls = [call_of(each) for each in (stated if isinstance(stated, list) else [stated])]
    if not calls or None in calls:
        raise ActPRMError("a function_call turn should be JSON with 'name' and 'arguments'")
    return calls  # type: ignore[return-value]


def translate(record: Any, found: Findings) -> list[Record]:
    message = folded(record, "a message", _KEYS)
    for camel, name in (("toolCalls", "tool_calls"), ("toolCallId", "tool_call_id")):
        if camel in message:
            message.setdefault(name, message.pop(camel))
    if "from" in message and "role" not in message:
        found.format = "ShareGPT"
        message["role"] = message.pop("from")
        if "value" in message:
            message["content"] = message.pop("value")
    elif "role" not in message and "type" in message:
        found.format = "OpenAI Responses"
        return [_responses_item(message, found)]
    elif message.get("type") == "message":
        del message["type"]
    role = expect(message.get("role"), "'role'", str).strip().lower()
    if role in ("function_call", "tool_call"):
        role, message["tool_calls"] = "assistant", _sharegpt_calls(message.pop("content", None))
    message["role"] = role = _ROLES.get(role, role)
    if (call := message.pop("function_call", None)) is not None:
        message["tool_calls"] = [*(take(message, "tool_calls", list) or ()), call]
    if message.get("content") is None and message.get("refusal") is not None:
        message["content"] = message.pop("refusal")
    for key in ("text", "message", "parts", "images", "audio"):
        if message.get(key) and (message.get("content") is None or key in ("images", "audio")):
            raise ActPRMError(f"{key!r} is not supported; a message's text belongs in 'content'")
    if (field_name := next((k for k in _THOUGHTS if message.get(k) is not None), None)) is not None:
        message["reasoning_content"] = text_of(message.pop(field_name), repr(field_name))
    if role == "tool":
        if message.get("tool_call_id") is None and "id" in message:
            message["tool_call_id"] = message.pop("id")
        return [message | {"content": _result_text(message.get("content"))}]
    results = _blocks(message, found) if isinstance(message.get("content"), list) else []
    if results and role != "user":
        raise ActPRMError("a tool_result block belongs in a user message")
    message["content"] = text_of(message.get("content"))
    return results if results and message["content"] is None else [*results, message]
