"""Where a record keeps an episode's messages, system prompt and tools."""

from itertools import cycle
from typing import Any

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm.data.parsing import react, speakers
from torchrl_actprm.data.parsing.columns import (
    MESSAGE_COLUMNS,
    STEP_COLUMNS,
    cell_text,
    find,
    last_key,
    message_paths,
    value_at,
)
from torchrl_actprm.data.parsing.dialects import is_message
from torchrl_actprm.data.parsing.findings import Findings
from torchrl_actprm.data.parsing.replies import replies_in
from torchrl_actprm.data.values import (
    Record,
    as_list,
    as_rows,
    embedded,
    expect,
    first_of,
    objects,
    type_of,
    walk_fields,
    without,
)

LISTS = ("messages", "traj", "conversations", "conversation", "items")
PAIRS = (("input", "output"), ("prompt", "completion"))
TRANSCRIPTS = ("text", "trajectory")
# Formats that differ only in their keys. Each is what --messages-column would be given.
_MAPPINGS = {
    "history,query,response": "ms-swift",
    "query,response": "ms-swift",
    "events.content": "Google ADK",
    **dict.fromkeys(("history", "trajectory", "chat_history", "transcript", "dialogue", "turns")),
}
_BESIDE = ("response", "completion", "output", "chosen", "images", "videos", "audios")
_GEMINI_SYSTEM = ("systemInstruction", "system_instruction")
_SYSTEM_NAMES = ["system_prompt", "systemprompt", "system_message", "systemmessage"]
_SYSTEM_NAMES += ["system_instruction", "system_instructions", "systeminstruction"]
_TOOLS_NAMES = ["tools", "tool_defs", "oai_tools", "tool_definitions", "available_tools"]
_TOOLS_NAMES += ["function", "functions"]


def holds_episode(record: Any) -> bool:
    """Whether it lists messages. In a table's row, ``conversation`` may be an id instead."""
    return isinstance(record, dict) and any(
        (name := key.strip().lower()) in LISTS
        and (name != "conversation" or isinstance(value, list) or cell_text(value).startswith("["))
        for key, value in record.items()
    )


def mapping_of(record: Record) -> str | None:
    """The first of the known mappings that fits the record."""
    for mapping in _MAPPINGS:
        values = [value_at(record, path) for path in mapping.split(",")]
        if len(values) > 1 and None not in values and isinstance(values[-1], str):
            return mapping
        if isinstance(values[-1], list) and any(map(is_message, values[-1][:1])):
            return mapping
    return None


def with_usual_keys(record: Record, found: Findings) -> Record:
    """The record of LangGraph, Gemini or Bedrock, with OpenAI's keys."""
    for key in ("values", "channel_values"):
        if first_of(record, f"{key}.messages") is not None:
            found.recognise("langchain")
            record = without(record, key) | record[key]
    if record.get("contents") is not None:
        found.recognise("gemini")
        system = first_of(record, *_GEMINI_SYSTEM, *(f"config.{key}" for key in _GEMINI_SYSTEM))
        contents = as_list(embedded(record["contents"]))
        record = without(record, "contents", "config", *_GEMINI_SYSTEM) | {
            "messages": [{"parts": [each]} if isinstance(each, str) else each for each in contents],
            "system": as_list(system.get("parts", system)) if isinstance(system, dict) else system,
            "tools": first_of(record, "tools", "config.tools"),
        }
    if record.get("toolConfig") is not None:
        found.recognise("bedrock")
        tools = record.get("tools") or objects(record["toolConfig"], "tools")
        record = without(record, "toolConfig") | {"tools": tools}
    for key in (key for key in ("system", "tools") if isinstance(record.get(key), list)):
        record[key] = [each for each in record[key] if first_of(each, "cachePoint") is None]
    return record


def _extend_messages(items: list[Any], before: list[Any], found: Findings) -> list[Any]:
    """The messages so far, and those of a list of messages, of steps, or of texts in turn."""
    options, columns = found.options, found.options.columns
    items = [each for item in items for each in as_list(item)]  # ms-swift lists pairs of texts.
    if all(isinstance(item, str) for item in items):
        turns = zip(cycle(("user", "assistant")), items)
        return before + [{"role": role, "content": text} for role, text in turns]
    rows = [expect(item, "a message", dict) for item in items]
    if columns.action is not None:
        steps = [options.named(row, *STEP_COLUMNS) for row in rows]
        cells = [{role: cell_text(value) for role, value in step.items()} for step in steps]
        return speakers.step_messages(before, cells, follows=columns.observation_follows)
    spoken = [row for row in rows if columns.role is None or options.named(row, "role")]
    found.notes["items have no --role-column, and were left out"] += len(rows) - len(spoken)
    public = [row for row in spoken if not speakers.is_internal(row)]
    found.notes[speakers.INTERNAL] += len(spoken) - len(public)
    messages = [speakers.chat_message(row, options) for row in public]
    lists = {key for m in messages for key in m if isinstance(first_of(m, f"{key}.0"), dict)}
    for key in sorted(lists - {"content", "parts", "tool_calls"}):
        found.notes[f"episodes have {key!r} in their messages, unread; see --calls-column"] += 1
    return before + messages


def _lists_messages(value: Any, *, is_reply: bool) -> bool:
    """In a table's cell a list is JSON text. But so may be a reply, which stays text."""
    items = embedded(value)
    is_list = isinstance(items, list) and (items is value or not is_reply)
    return is_list or any(map(is_message, as_list(items)))


def _take_columns(record: Record, paths: list[str], found: Findings) -> list[Any]:
    messages: list[Any] = []
    for number, path in enumerate(paths, 1):
        value = as_rows(value_at(record, path))
        if _lists_messages(value, is_reply=1 < number == len(paths)):
            messages = _extend_messages(as_list(embedded(value)), messages, found)
        elif text := cell_text(value):
            role = "assistant" if number == len(paths) else "user"
            messages.append({"role": role, "content": text})
    for path in paths:
        record.pop(find(record, path, ()) or find(record, path.partition(".")[0], ()) or "", None)
    return messages


def _take_usual(record: Record, found: Findings) -> list[Any]:
    lists = {key: value for key in LISTS if (value := record.pop(key, None)) is not None}
    if len(lists) > 1:
        raise ActPRMError(f"it has both {' and '.join(map(repr, lists))}; keep one")
    if "traj" in lists:
        found.format = "tau-bench"
        if "task_id" in record and "trial" in record:
            record.setdefault("id", f"{record['task_id']}/{record['trial']}")
    if lists:
        key, value = lists.popitem()
        return expect(embedded(value), repr(key), list)
    for pair in PAIRS:
        if any(isinstance(record.get(key), list) for key in pair):
            sides = zip(("user", "assistant"), (record.pop(key, None) for key in pair), strict=True)
            texts = ({"role": r, "content": s} if isinstance(s, str) else s for r, s in sides)
            return [message for side in texts for message in as_list(side)]
    for key in TRANSCRIPTS:
        if isinstance(value := record.get(key), str) and react.is_episode(value):
            found.format = "ReAct"
            return react.transcript(record.pop(key))
    if (mapping := mapping_of(record)) is None:
        raise ActPRMError("an episode needs 'messages'")
    if (label := _MAPPINGS[mapping]) is None:
        return record.pop(find(record, mapping, ()) or mapping)
    found.format = label
    return _take_columns(record, mapping.split(","), found)


def take_messages(record: Record, found: Findings) -> list[Any]:
    """Take the messages, as they were logged, out of the record."""
    columns = found.options.columns
    if paths := message_paths(columns):
        if not (present := [path for path in paths if value_at(record, path) is not None]):
            raise ActPRMError(f"it has no {columns.messages!r}, which --messages-column names")
        found.options.used.update(present)
        return _take_columns(record, paths, found)
    messages = _take_usual(record, found)
    if any(getattr(columns, name) for name in (*MESSAGE_COLUMNS, "action", "agents")):
        messages = _extend_messages(messages, [], found)
    for name in filter(record.get, _BESIDE):
        found.notes[f"episodes have a {name!r} beside their messages, which is no turn"] += 1
    key = "candidates" if found.itemised and "choices" not in record else "choices"
    if record.get(key) is not None:
        choices = expect(record.pop(key), repr(key), list)
        messages = messages + replies_in({key: choices}, found.notes)
    return messages


def system_elsewhere(record: Record, found: Findings) -> str | None:
    """A system prompt in another field than the usual ones, such as ``session.system_prompt``."""
    for path, value in walk_fields(record):
        if last_key(path) in _SYSTEM_NAMES and isinstance(value, str) and value:
            found.rewrites[f"episodes took their system prompt from {path!r}"] += 1
            return value
    return None


def tools_elsewhere(record: Record, found: Findings) -> list[Any]:
    """Schemas in another field than the usual ones, such as ``model_parameters.tools``."""
    for path, value in walk_fields(record):
        tools = as_list(embedded(value)) if last_key(path) in _TOOLS_NAMES else []
        keys = ("function.parameters", "parameters", "input_schema", "inputSchema")
        if any(type_of(first_of(embedded(tool), *keys)) == "object" for tool in tools):
            found.rewrites[f"episodes took their tools from {path!r}"] += 1
            return tools
    return []
