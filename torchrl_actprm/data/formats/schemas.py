"""Tools' schemas, in any vendor's form, as OpenAI's function tools."""

from typing import Any

from torchrl_actprm.data.formats.parts import qualified
from torchrl_actprm.data.values import (
    Record,
    embedded,
    expect,
    first_of,
    get,
    objects,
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
        return read_tools(
            [
                each | {"name": qualified(each.get("name"), tool.get("name"))}
                for each in objects(tool, "tools")
            ]
        )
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
    found = {}
    for tool in tools:
        function = tool.get("function")
        schema = function.get("parameters") if isinstance(function, dict) else None
        if isinstance(schema, dict) and isinstance(schema.get("properties"), dict):
            found[str(tool["function"].get("name"))] = schema["properties"]
    return found
