"""Tool calls, with the damage undone that logging and data frames do to their arguments."""

import json
from typing import Any

from torchrl_actprm.data.formats.findings import Findings
from torchrl_actprm.data.formats.parts import qualified
from torchrl_actprm.data.formats.schemas import properties_by_tool
from torchrl_actprm.data.values import (
    Record,
    as_json,
    dumps,
    embedded,
    first_of,
    get,
    python_literal,
    without,
)


def _decoded(arguments: str, found: Findings) -> str:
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
        flat["arguments"] = _decoded(arguments, found)
    return flat


def _is_padded(calls: list[Record], messages: list[Record], tools: list[Record]) -> bool:
    """Arrow gives every object in a column the same keys, and fills those it lacks with null."""
    if any(None in properties.values() for properties in properties_by_tool(tools).values()):
        return True
    if len({frozenset(call["arguments"]) for call in calls}) > 1:
        return False
    if len({str(call.get("name")) for call in calls}) > 1:
        return True
    return len(set(map(frozenset, messages))) == 1 and any(m["role"] == "user" for m in messages)


def remove_padding(messages: list[Record], tools: list[Record], found: Findings) -> list[Record]:
    """Remove Arrow's nulls from the calls, in place, and return the tools without theirs.

    A null stays wherever the agent may have meant it.
    """
    listed = (m["tool_calls"] for m in messages if isinstance(m.get("tool_calls"), list))
    calls = [
        call
        for each in listed
        for call in each
        if isinstance(call, dict) and isinstance(call.get("arguments"), dict)
    ]
    padded = _is_padded(calls, messages, tools)
    schemas = properties_by_tool(tools)
    changed = False
    for call in calls:
        logged, known = call["arguments"], schemas.get(str(call.get("name")))
        if padded:
            call["arguments"] = as_json(logged, drop_nulls=True)
        elif known is not None:
            call["arguments"] = {k: v for k, v in logged.items() if v is not None or k in known}
        found.rewrites["calls had arguments padded with nulls"] += call["arguments"] != logged
        changed |= call["arguments"] != logged
    if any(None in properties.values() for properties in schemas.values()) or (padded and changed):
        return as_json(tools, drop_nulls=True)
    return tools
