"""Tool calls as text: the fallback form, and a reader of every JSON form."""

import json
from collections.abc import Sequence
from typing import Any

from torchrl_actprm.data.conversation import ToolCall
from torchrl_actprm.data.values import dumps

FALLBACK_OPENER = "<tool_call>"
FALLBACK_TAGS = (FALLBACK_OPENER, "</tool_call>", "<tool_response>", "</tool_response>")


def arguments_of(call: ToolCall) -> Any:
    """The arguments as a value. A log can hold malformed JSON, which then stays a string."""
    try:
        return json.loads(call.arguments) if call.arguments.strip() else {}
    except json.JSONDecodeError:
        return call.arguments


def fallback_call(name: str, arguments: Any) -> str:
    return f"<tool_call>\n{dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def fallback_result(content: str) -> str:
    return f"<tool_response>\n{content}\n</tool_response>"


def fallback_tools(tools: Sequence[str]) -> str:
    how = fallback_call("NAME", {"ARGUMENT": "VALUE"})
    return "\n".join(["These are your tools:", *tools, f"Call one like this:\n{how}"])


def read_calls(text: str, opener: str) -> tuple[str, tuple[ToolCall, ...]]:
    """The narration and the calls in a reply, or the whole text and no calls.

    Args:
        text: what a model wrote.
        opener: what comes before the first call's JSON. If nothing does, the JSON must come first.
    """
    start = text.find(opener) if opener else (0 if text.lstrip().startswith("{") else -1)
    calls, position = [], start
    while position >= 0 and (position := text.find("{", position)) >= 0:
        try:
            value, position = json.JSONDecoder().raw_decode(text, position)
        except (json.JSONDecodeError, RecursionError):
            return text, ()
        arguments = value.get("arguments", value.get("parameters"))
        if not isinstance(value.get("name"), str) or not isinstance(arguments, dict):
            return text, ()
        calls.append(ToolCall(value["name"], dumps(arguments)))
    return (text[:start].strip(), tuple(calls)) if calls else (text, ())
