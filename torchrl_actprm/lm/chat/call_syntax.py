"""The ways in which models write tool calls, for transformers' response parser.

Each entry is the ``tool_calls`` field of a response template. The same entry reads a model's calls
here and, in an exported tokenizer, under ``transformers serve``.
"""

import json
import re
from collections.abc import Sequence

from transformers.utils.chat_parsing import parse_response

from torchrl_actprm.data.conversation import ToolCall
from torchrl_actprm.data.values import Record, dumps

_NAME = r"(?P<name>[\w.-]+)"


def _field(opens: str, closes: str, content: str = "json", **content_args: object) -> Record:
    named = {"name": "{name}", "arguments": "{content}"}
    return {
        "open_pattern": opens,
        "close_pattern": closes,
        "content": content,
        "content_args": content_args,
        "repeats": True,
        "transform": {"type": "function", "function": named if _NAME in opens else "{content}"},
    }


def _list_field(opens: str, closes: str, content: str) -> Record:
    """All the calls of a turn in one list."""
    function = {"name": "{name}", "arguments": "{arguments}"}
    each = {"transform": {"type": "function", "function": function}, "transform_each": True}
    return {"open_pattern": opens, "close_pattern": closes, "content": content} | each


CALL_SYNTAXES: dict[str, Record] = {
    "tagged_json": _field(r"\s*<tool_call>", r"</tool_call>\s*"),
    "llama": _field(
        rf'(?:<\|python_tag\|>)?\{{"name": "{_NAME}", "parameters": ',
        r'\}(?:\n(?=\{"name")|<\|eo[tm]_id\|>|\Z)',
    ),
    "qwen_xml": _field(
        rf"\s*<tool_call>\s*<function={_NAME}>",
        r"</function>\s*</tool_call>\s*",
        "xml-inline",
        tag_pattern=r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>",
    ),
    "glm": _field(
        rf"\s*<tool_call>{_NAME}",
        r"</tool_call>\s*",
        "xml-inline",
        tag_pattern=r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
    ),
    "gemma": _field(
        rf"<\|tool_call>call:{_NAME}",
        r"<tool_call\|>",
        unquoted_keys=True,
        string_delims=[['<|"|>', '<|"|>']],
    ),
    # The model names the tool before or after the channel. Its template does so before.
    "harmony": _field(
        rf"(?:<\|start\|>assistant)?(?:<\|channel\|>commentary)?\s*to=functions\.{_NAME}"
        r".{0,60}?<\|message\|>",
        r"<\|call\|>|\Z",
    ),
    "mistral": _field(rf"\[TOOL_CALLS\]{_NAME}\[ARGS\]", r"(?=\[TOOL_CALLS\])|</s>|\Z"),
    "mistral_list": _list_field(r"\[TOOL_CALLS\]", r"</s>|\Z", "json"),
    "lfm2": _list_field(r"<\|tool_call_start\|>", r"<\|tool_call_end\|>", "python-call-list"),
}


def _with_types(tool: str) -> Record:
    """The schema, with its parameters' references filled in, since the parser follows none."""
    schema = json.loads(tool)
    parameters = schema.get("function", schema).get("parameters") or {}
    defined = parameters.get("$defs") or parameters.get("definitions") or {}
    for own in filter(_is_schema, (parameters.get("properties") or {}).values()):
        for choice in filter(_is_schema, [own, *own.get("anyOf", ()), *own.get("oneOf", ())]):
            choice |= defined.get(choice.get("$ref", "").rpartition("/")[2], {})
    return schema


def _is_schema(value: object) -> bool:
    return isinstance(value, dict)  # JSON Schema also allows true and false.


def read_calls(
    text: str, syntax: Record, tools: Sequence[str] = ()
) -> tuple[str, tuple[ToolCall, ...]]:
    """The narration and the calls in a reply, or the whole text and no calls.

    The tools' schemas give the arguments their types, where the syntax writes all as text.
    """
    fields = {"tool_calls": syntax, "content": {"repeats": True, "join": ""}}
    template = {"start_anchor": "\n", "fields": fields}
    try:
        found = parse_response(text, template, prefix="", tools=list(map(_with_types, tools)))
    except (ValueError, KeyError, RecursionError):  # The reply is malformed.
        return text, ()
    calls = [call["function"] for call in found.get("tool_calls", ())]
    shaped = (isinstance(c, dict) and isinstance(c.get("arguments"), dict) for c in calls)
    if not (calls and all(shaped) and all(isinstance(call.get("name"), str) for call in calls)):
        return text, ()
    if syntax.get("content") == "xml-inline":  # The parser takes a cut call for a whole one.
        closings = re.findall(syntax.get("close_pattern") or re.escape(syntax["close"]), text)
        if len(closings) < len(calls):
            return text, ()
    return found.get("content", ""), tuple(
        ToolCall(c["name"], dumps(c["arguments"])) for c in calls
    )
