"""What to tell a user whose log was refused: its shape, and the flags that would likely read it."""

import shlex
from collections import defaultdict
from itertools import pairwise
from typing import Any

from torchrl_actprm.data.formats.tables import SOUNDS_LATER
from torchrl_actprm.data.parsing.columns import (
    cell_text,
    episode_names,
    last_key,
    may_name_episode,
    snake_case,
)
from torchrl_actprm.data.parsing.dialects import is_message
from torchrl_actprm.data.parsing.messages import ROLES
from torchrl_actprm.data.parsing.speakers import ROLE_NAMES, SPEAKERS, TEXT_NAMES
from torchrl_actprm.data.values import as_rows, embedded, first_of, walk_fields

Flags = dict[str, Any]
Fields = dict[str, list[Any]]  # The values that a list's items have at each path.
_SEEN = "observation obs state user human question query prompt instruction input problem"
_ACTED = "action act command move assistant gpt bot response answer reply completion output"
_NAMES = {
    "text": [*TEXT_NAMES, "parts", "msg"],
    "calls": ["tool_calls", "toolcalls", "calls", "function_calls", "tool_uses"],
    "observation": [*_SEEN.split(), "result", "feedback", "output"],
    "action": _ACTED.split(),
    "thought": ["thought", "reasoning", "thinking", "rationale"],
    "task": ["task", "goal", "instruction", "question", "query", "prompt", "problem", "objective"],
}
_KNOWN = ROLES | SPEAKERS


def shape(value: Any, depth: int = 3) -> str:
    """The keys of a value, and of the values in it."""
    if isinstance(value, list):
        return f"[{shape(value[0], depth) if value else ''}]"
    if not isinstance(value, dict) or not depth:
        return "{...}" if isinstance(value, dict) else "..."
    inner = ((k, shape(v, depth - 1)) for k, v in list(value.items())[:12])
    keys = [key[:30] if text == "..." else f"{key[:30]}: {text}" for key, text in inner]
    return "{" + ", ".join(keys if len(value) <= 12 else [*keys, "..."]) + "}"


def _fields(items: list[Any]) -> Fields:
    fields: Fields = defaultdict(list)
    for path, value in (field for item in items[:500] for field in walk_fields(item)):
        if value not in (None, "", []):
            fields[path].append(value)
    return dict(fields)


def _likely_path(fields: Fields, column: str, *taken: str | None) -> str | None:
    """The commonest path that has one of the column's likely names."""
    names = [name + plural for plural in ("", "s") for name in _NAMES[column]]
    last = {path: last_key(path) for path in fields if path not in taken}
    paths = [path for path, name in last.items() if name in names]
    paths = [p for p in paths if column != "text" or not isinstance(fields[p][0], dict)]
    return min(paths, key=lambda p: (-len(fields[p]), names.index(last[p])), default=None)


def _message_flags(fields: Fields) -> Flags | None:
    """The role is the field that looks most like a few speakers who take turns."""
    texts = {p: values for p, values in fields.items() if all(isinstance(v, str) for v in values)}

    def likeness(path: str) -> tuple[int, bool, float]:
        roles = {_KNOWN.get(snake_case(value[:30])) for value in texts[path]} & {
            "user",
            "assistant",
        }
        changes = sum(a != b for a, b in pairwise(texts[path])) / max(map(len, texts.values()))
        return len(roles), last_key(path) in ROLE_NAMES, changes

    few = (p for p, v in texts.items() if 1 < len(set(v)) < 12 and max(map(len, v)) < 50)
    role = max(few, key=likeness, default=None)
    if role is None or not (
        any(likeness(role)[:2]) or (likeness(role)[2] > 0.7 and len(set(texts[role])) == 2)
    ):
        return None
    longest = max(texts, key=lambda path: (path != role, sum(map(len, texts[path]))))
    flags: Flags = {"role": role, "text": _likely_path(fields, "text", role) or longest}
    roles = {name: _KNOWN.get(snake_case(name)) for name in texts[role]}
    if None in roles.values() or "assistant" not in roles.values():
        known = [name for name, role in roles.items() if role == "assistant"]
        others = [name for name, role in roles.items() if role not in ("user", "tool")]
        others = others[1:] if others == list(roles) else others  # A user speaks first.
        guess = max(others, key=texts[role].count, default="")
        flags |= {"agents": ",".join(known) or guess, "speakers": list(roles)}
    return flags | {
        "calls": _likely_path(fields, "calls"),
        "thought": _likely_path(fields, "thought"),
    }


def _step_flags(fields: Fields) -> Flags | None:
    fields = {path: values for path, values in fields.items() if isinstance(values[0], str | dict)}
    action = _likely_path(fields, "action")
    if action is None or (seen := _likely_path(fields, "observation", action)) is None:
        return None
    follows = list(fields).index(seen) > list(fields).index(action) or SOUNDS_LATER.search(seen)
    order = "observation-follows" if follows else "no-observation-follows"
    thought = _likely_path(fields, "thought")
    return {"observation": seen, "action": action, "thought": thought, order: True}


def _list_flags(path: str, items: list[Any], record: Fields) -> Flags | None:
    """The flags for a record's list of messages or steps."""
    if isinstance(items[0], list) and items[-1]:  # Each request's history, or the like.
        return _list_flags(f"{path}.-1", items[-1], record)
    fields = _fields(items)
    for inner, values in ({"": items} | fields).items():
        if all(is_message(v) and v.keys() & {"content", "parts", "value"} for v in values):
            roles = {snake_case(cell_text(first_of(value, "role", "from"))) for value in values}
            if roles <= {"", *_KNOWN} and len(values) > 1:
                return {"messages": f"{path}.{inner}".rstrip(".")}
    if (flags := _message_flags(fields)) is None and (flags := _step_flags(fields)) is not None:
        texts = {key: v for key, v in record.items() if isinstance(v[0], str) and " " in v[0]}
        path = ",".join(filter(None, (_likely_path(texts, "task"), path)))
    return None if flags is None else {"messages": path} | flags


def _items_in(values: list[Any]) -> list[Any]:
    lists = (embedded(as_rows(value)) for value in values)
    return [item for each in lists if isinstance(each, list) for item in each]


def _guess_flags(records: list[Any]) -> Flags | None:
    values = list(records[0].values()) if isinstance(records[0], dict) else []
    if len(values) > 1 and {shape(v, 1) for v in values} == {shape(values[0], 1)} != {"..."}:
        return _guess_flags(values)  # It holds the episodes by their ids.
    fields = _fields(records)
    lists = {path: _items_in(values) for path, values in fields.items()}
    if (flags := _message_flags(fields)) is None:
        for path in sorted(filter(lists.get, lists), key=lambda p: -len(str(lists[p][:500]))):
            wrapped = isinstance(lists[path][0], dict) and len(records) == 1 and "." not in path
            flags = _list_flags(path, lists[path], fields)
            if flags is None and wrapped:
                flags = _guess_flags(lists[path])
            if flags is not None and "messages" in flags:
                return flags
    if (flags := flags or _step_flags(fields)) is None:
        return None
    ids = [p for p in fields if may_name_episode(p) or episode_names([last_key(p)])]
    ids = [path for path in ids if len(set(map(str, fields[path]))) < len(fields[path])]
    if "no-observation-follows" in flags and not ids:  # Each record is a question and its answer.
        asked = [path for path in fields if snake_case(path) in _SEEN.split()]
        return {"messages": ",".join([*(asked or [flags["observation"]]), flags["action"]])}
    return flags | {"episode": next(iter(episode_names(ids) or ids), None)}


def advice(refused: Any, records: list[Any]) -> str:
    """What to add to the refusal of a record, given the first records of its file."""
    flags, words = _guess_flags(records) or {}, list[str]()
    if flags == {"messages": "messages"}:  # It was looked for there, so the fault is another.
        return ""
    speakers = flags.pop("speakers", None)
    for name, value in flags.items():
        flag = name if name == "agents" or value is True else f"{name}-column"
        if value:
            words += [f"--{flag}"] if value is True else [f"--{flag}", value]
    remedy = f"try {shlex.join(words)}" if words else "name its fields with --messages-column"
    choice = f"; its speakers are {speakers}, of which --agents picks yours" if speakers else ""
    return f"its shape is {shape(refused)[:400]}{choice}; {remedy}"
