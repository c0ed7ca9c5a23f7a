"""Tools' schemas and calls in any vendor's form, mended where logging has damaged them."""

import json
from typing import Any

from torchrl_actprm.data.parsing.findings import Findings
from torchrl_actprm.data.parsing.parts import qualified
from torchrl_actprm.data.values import (
    Record,
    as_json,
    dumps,
    embedded,
    expect,
    first_of,
    get,
    objects,
    python_literal,
    without,
)

_PARAMETERS = ("input_schema", "inputSchema", "parametersJsonSchema", "parameters_json_schema")
_DECLARATIONS = ("functionDeclarations", "function_declarations")
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_GEMINI_TYPES = ("OBJECT", "ARRAY", "STRING", "NUMBER", "INTEGER", "BOOLEAN", "NULL")


def _json_schema(schema: Any) -> Any:
    """Gemini writes its types in capitals, and its SDK writes every unset field as null."""
    if isinstance(schema, list):
        return list(map(_json_schema, schema))
    if not isinstance(schema, dict):
        return schema
    return {
        key: value.lower() if key == "type" and value in _GEMINI_TYPES else _json_schema(value)
        for key, value in schema.items()
        if value is not None
    }


def _function(fields: Record) -> Record:
    names = {key: "parameters" if key in _PARAMETERS else key for key in fields if key != "type"}
    return {"type": "function", "function": {name: fields[key] for key, name in names.items()}}


def _tools_in(logged: Any) -> list[Record]:
    # A cache marker is an instruction to the provider, and never part of the prompt.
    tool = without(expect(embedded(logged), "a tool", dict), "cache_control")
    if isinstance(function := tool.get("function"), dict):
        return [tool | {"function": without(function, "cache_control")}]
    if key := next((key for key in _DECLARATIONS if tool.get(key)), None):
        return [_function(_json_schema(each)) for each in objects(tool, key)]
    if (spec := get(tool, "toolSpec", dict)) is not None:
        schema = embedded((get(spec, "inputSchema", dict) or {}).get("json"))
        return [_function(spec | {"inputSchema": schema})]
    if tool.get("type") == "namespace":
        inner, namespace = objects(tool, "tools"), tool.get("name")
        return read_tools([t | {"name": qualified(t.get("name"), namespace)} for t in inner])
    if tool.get("type") == "custom":
        tool = get(tool, "custom", dict) or tool
        if first_of(tool, "parameters", *_PARAMETERS) is None:
            tool = without(tool, "format") | {"parameters": _FREE_TEXT}
    if tool.get("type", "function") not in ("function", "custom") or "name" not in tool:
        return [tool]  # A provider's own tool, which has no schema.
    return [_function(tool)]


def read_tools(logged: Any) -> list[Record]:
    """A list of tools, one tool, or the Vercel AI SDK's object of tools by name."""
    if isinstance(tools := embedded(logged), dict):
        by_name = all(
            isinstance(each, dict) and first_of(each, "parameters", *_PARAMETERS) is not None
            for each in tools.values()
        ) and not tools.keys() & {"function", "toolSpec"}
        tools = [{"name": name} | each for name, each in tools.items()] if by_name else [tools]
    return [tool for each in expect(tools or [], "'tools'", list) for tool in _tools_in(each)]


def properties_by_tool(tools: list[Record]) -> dict[str, Record]:
    """Each argument's schema, for the tools that list their arguments."""
    return {
        str(first_of(tool, "function.name")): properties
        for tool in tools
        if isinstance(properties := first_of(tool, "function.parameters.properties"), dict)
    }


def _arguments_as_json(arguments: str, found: Findings) -> str:
    """Arguments that spell an object in some other way than JSON, as JSON. Others stay as is."""
    text = arguments
    while text.lstrip().startswith('"'):
        try:
            text = json.loads(text)
        except json.JSONDecodeError:
            return arguments
    if isinstance(embedded(text), dict):
        found.rewrites["calls had arguments that were encoded twice"] += text != arguments
        return text
    if isinstance(literal := python_literal(text), dict):
        found.rewrites["calls had arguments in Python's notation"] += 1
        return dumps(literal)
    found.notes["calls have arguments that are no JSON object, and stay text"] += bool(text.strip())
    return arguments


def flat_call(call: Any, found: Findings) -> Any:
    """A call's name, arguments and id in one object. What is no call is left to the parser."""
    if not isinstance(call := embedded(call), dict):
        return call
    if (custom := get(call, "custom", dict)) is not None:
        function: Any = {"name": custom.get("name"), "arguments": {"input": custom.get("input")}}
    elif not isinstance(function := call.get("function", call), dict):
        return call
    namespace = first_of(call | function, "namespace")
    flat = without(function, "namespace") | {"id": call.get("id")}
    if namespace is not None:
        flat["name"] = qualified(flat.get("name"), namespace)
    if isinstance(arguments := flat.get("arguments"), str):
        flat["arguments"] = _arguments_as_json(arguments, found)
    return flat


def _is_padded(calls: list[Record], messages: list[Record]) -> bool:
    """Arrow gives every object in a column the same keys, and fills those it lacks with null."""
    if len({frozenset(call["arguments"]) for call in calls}) > 1:
        return False
    if len({str(call.get("name")) for call in calls}) > 1:
        return True
    return len(set(map(frozenset, messages))) == 1 and any(m["role"] == "user" for m in messages)


def remove_padding(messages: list[Record], tools: list[Record], found: Findings) -> list[Record]:
    """Remove Arrow's nulls from the calls, in place, and return the tools without theirs.

    A null stays wherever the agent may have meant it.
    """
    lists = (m["tool_calls"] for m in messages if isinstance(m.get("tool_calls"), list))
    calls = [c for each in lists for c in each if isinstance(first_of(c, "arguments"), dict)]
    schemas = properties_by_tool(tools)
    has_padded_tools = any(None in properties.values() for properties in schemas.values())
    padded = has_padded_tools or _is_padded(calls, messages)
    changed = False
    for call in calls:
        logged, known = call["arguments"], schemas.get(str(call.get("name")))
        if padded:
            call["arguments"] = as_json(logged, drop_nulls=True)
        elif known is not None:
            call["arguments"] = {k: v for k, v in logged.items() if v is not None or k in known}
        found.rewrites["calls had arguments padded with nulls"] += call["arguments"] != logged
        changed |= call["arguments"] != logged
    return as_json(tools, drop_nulls=True) if has_padded_tools or (padded and changed) else tools
