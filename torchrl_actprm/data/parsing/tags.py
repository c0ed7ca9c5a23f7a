"""Tool calls that an assistant wrote into its text, between tags.

A call's JSON is parsed and not matched, so a tag inside an argument stays text.
"""

import json
import re
from typing import Any

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm.data.parsing.parts import call_of, call_record
from torchrl_actprm.data.values import Record, check_size, decode, python_literal, type_of

Schemas = dict[str, Record]  # For each tool, the schema of each of its arguments.
_GAP = r"(?:\s|\\n)*"  # Some data sets escaped their line ends once too often.
_FUNCTION = r"<function=([^>\s]+)>(?=\s*(?:<parameter=|</function>|\{|\Z))"
_OPENING = re.compile(
    rf"<(tool_call|functioncall)>{_GAP}(?=[{{\[]|<function=)|^<(tool_call)>\s*|{_FUNCTION}",
    re.I | re.M,
)
_FUNCTION_START = re.compile(_FUNCTION, re.I)
_FUNCTION_END = re.compile(r"\s*(?:</function>|(?=</tool_call>)|\Z)", re.I)
_OBJECT = re.compile(r"\s*(?=\{)")
_PARAMETER = re.compile(
    r"\s*<parameter=([^>\s]+)>\n?(.*?)\n?</parameter>"
    r"(?=\s*(?:<parameter=|</function>|</tool_call>|\Z))",
    re.I | re.S,
)
_ENDS = {
    "tool_call": re.compile(rf"{_GAP}(?:</tool_call>|\Z)", re.I),
    "functioncall": re.compile(r"\s*(?:</functioncall>|<\|endoftext\|>|\Z|(?=<functioncall>))"),
}
# Glaive's data quotes the arguments' JSON with apostrophes, and escapes nothing inside.
_GLAIVE = re.compile(r"""\{\s*"name":\s*"([^"]+)",\s*"arguments":\s*'(\{.*\})'\s*\}""", re.S)
_MOST_ENDS_TRIED = 20


def _typed(text: str, schema: Any) -> Any:
    """Every parameter is written as text, so only its schema can say that it is something else."""
    options = schema.get("anyOf", [schema]) if isinstance(schema, dict) else []
    kinds = [each.get("type") for each in options if isinstance(each, dict)]
    if not any(kinds) or "string" in str(kinds):
        return text
    stripped = text.strip()
    try:
        value, end = decode(stripped.lower() if stripped in ("True", "False") else stripped)
    except json.JSONDecodeError:
        return text if (literal := python_literal(text)) is None else literal
    return value if end == len(stripped) else text


def _function_call(text: str, opened: re.Match[str], schemas: Schemas) -> tuple[Record, int]:
    name, position = opened[1], opened.end()
    arguments: Record = {}
    while (parameter := _PARAMETER.match(text, position)) is not None:
        if parameter[1] in arguments:
            raise ActPRMError(f"<function={name}> has the parameter {parameter[1]!r} twice")
        schema = schemas.get(name, {}).get(parameter[1])
        arguments[parameter[1]], position = _typed(parameter[2], schema), parameter.end()
    if not arguments and (brace := _OBJECT.match(text, position)):  # As Llama writes them.
        arguments, position = _value(text, brace.end(), _FUNCTION_END, f"function={name}")
    if (closed := _FUNCTION_END.match(text, position)) is None:
        raise ActPRMError(f"<function={name}> should hold only closed <parameter=...> tags")
    return call_record(name, arguments), closed.end()


def _value(text: str, start: int, closing: re.Pattern[str], tag: str) -> tuple[Any, int]:
    """The JSON or Python literal at ``start``, and its end."""
    try:
        return decode(text, start)
    except json.JSONDecodeError as error:
        for _, end in zip(range(_MOST_ENDS_TRIED), closing.finditer(text, start), strict=False):
            body = text[start : end.start()]
            if glaive := _GLAIVE.fullmatch(body):
                return {"name": glaive[1], "arguments": glaive[2].replace("\\'", "'")}, end.start()
            if (literal := python_literal(body)) is not None:
                return literal, end.start()
        raise ActPRMError(f"a <{tag}> does not hold valid JSON ({error.msg})") from error


def _calls_at(text: str, opened: re.Match[str], schemas: Schemas) -> tuple[list[Record], int]:
    tag = (opened[1] or opened[2] or "").lower()
    calls, position = list[Any](), opened.end() if tag else opened.start()
    while (function := _FUNCTION_START.match(text, position)) is not None:
        call, position = _function_call(text, function, schemas)
        calls.append(call)
        position += len(text[position:]) - len(text[position:].lstrip())
    if not tag:
        return calls, position
    if not calls:
        value, position = _value(text, position, _ENDS[tag], tag)
        check_size(value)
        stated = value if isinstance(value, list) else [value]
        calls = [call_of(e.get("function", e) if type_of(e) == "function" else e) for e in stated]
    if not calls or None in calls or (closed := _ENDS[tag].match(text, position)) is None:
        raise ActPRMError(f"a <{tag}> should hold one object, with 'name' and 'arguments'")
    return calls, closed.end()


def tagged_calls(text: str, schemas: Schemas) -> tuple[str, list[Record]]:
    """The text around the calls, and the calls."""
    around, calls, position = [], list[Record](), 0
    while (opened := _OPENING.search(text, position)) is not None:
        around.append(text[position : opened.start()].strip())
        more, position = _calls_at(text, opened, schemas)
        calls += more
    later = "\n".join([*around[1:], text[position:]]) if calls else ""
    if re.search(r"<tool_response>|^[ \t]*\**observation(?: ?\d+)?\**:", later, re.I | re.M):
        raise ActPRMError("it holds a call's result as well; give the result a message of its own")
    return "\n".join(filter(None, [*around, text[position:].strip()])), calls
