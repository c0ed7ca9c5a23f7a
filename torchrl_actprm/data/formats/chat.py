"""A record that holds a whole episode, in any chat dialect."""

from dataclasses import replace
from itertools import takewhile
from typing import Any

from torchrl_actprm._errors import at
from torchrl_actprm.data.conversation import Episode, Message
from torchrl_actprm.data.formats.base import LogFormat
from torchrl_actprm.data.formats.canonical import check_count, parse_episode, parse_message
from torchrl_actprm.data.parsing import layouts
from torchrl_actprm.data.parsing.columns import id_text, message_paths, value_at
from torchrl_actprm.data.parsing.dialects import SAME_TURN, is_message
from torchrl_actprm.data.parsing.findings import Findings
from torchrl_actprm.data.parsing.masks import CUT_SHORT, is_cut_short, looks_like_mask, note_masks
from torchrl_actprm.data.parsing.messages import translate
from torchrl_actprm.data.parsing.outcomes import with_outcome
from torchrl_actprm.data.parsing.parts import text_of
from torchrl_actprm.data.parsing.text import TextReader
from torchrl_actprm.data.parsing.tools import (
    flat_call,
    properties_by_tool,
    read_tools,
    remove_padding,
)
from torchrl_actprm.data.parsing.turns import as_turns
from torchrl_actprm.data.values import Record, as_list, check_size, embedded, lower_keys

_SYSTEM = ("system", "system_prompt", "instructions")
_KEYS = {*layouts.LISTS, *_SYSTEM, *layouts.TRANSCRIPTS, *sum(layouts.PAIRS, ())}
_KEYS |= {"tools", "functions", "id", "task_id", "reward", "success", "format_version"}
_CUT = "\0was cut short"


class ChatLog(LogFormat):
    """A record, or a bare list of messages, that is one episode."""

    name, label = "chat", ""

    def matches(self, record: Any) -> bool:
        if isinstance(record, list):
            return any(is_message(each) and not layouts.holds_episode(each) for each in record[:1])
        if paths := message_paths(self.file.columns):
            return any(value_at(record, path) is not None for path in paths)
        if not isinstance(record, dict):
            return False
        paired = any(isinstance(record.get(key), list) for key in sum(layouts.PAIRS, ()))
        return paired or layouts.holds_episode(record) or layouts.mapping_of(record) is not None

    def episodes(self, record: Any) -> list[Any]:
        return [record]


def _translate_messages(record: Record, found: Findings) -> list[tuple[str, Record]]:
    """Take the messages out of the record, and return each in OpenAI's form, with its place."""
    ends_early = is_cut_short(record)
    check_count(logged := layouts.take_messages(record, found))
    numbered: list[tuple[str, Record]] = []
    for number, each in enumerate(logged, 1):
        with at(place := f"message {number}"):
            for message in translate(each, found):
                if isinstance(calls := message.get("tool_calls"), list):
                    message["tool_calls"] = [flat_call(call, found) for call in calls]
                note_masks(message, found)
                if message["role"] == "assistant" and is_cut_short(each):
                    message[_CUT] = True
                numbered.append((place, message))
    if ends_early:
        for _, message in takewhile(lambda each: each[1]["role"] == "assistant", numbered[::-1]):
            message[_CUT] = True
    return numbered


def _parse_turns(
    numbered: list[tuple[str, Record]], tools: list[Record], found: Findings
) -> tuple[Message, ...]:
    reader = TextReader([record for _, record in numbered], properties_by_tool(tools), found)
    messages, continuing, was_cut = list[Message](), set[int](), False
    for place, record in numbered:
        with at(place):
            if record.pop(SAME_TURN, False):
                continuing.add(len(messages))
            is_cut = record.pop(_CUT, False)  # Then its tags may be open, so its text is not read.
            found.notes[CUT_SHORT] += is_cut and not was_cut
            for each in [dict(record, weight=0)] if is_cut else reader.read(record):
                if each.get("tool_calls") and not record.get("tool_calls"):
                    each["tool_calls"] = [flat_call(c, found) for c in as_list(each["tool_calls"])]
                messages.append(parse_message(each))
            was_cut = is_cut
    turns = as_turns(messages, continuing, found)
    if reader.label not in ("", found.format):
        found.format += f" with {reader.label}"
    return turns


def _parse_chat(record: Record, named_system: Any, found: Findings) -> Episode:
    record = layouts.with_usual_keys(record, found)
    numbered = _translate_messages(record, found)
    tools = [tool for key in ("tools", "functions") for tool in read_tools(record.pop(key, None))]
    tools = tools or read_tools(layouts.tools_elsewhere(record, found))
    tools = remove_padding([message for _, message in numbered], tools, found)
    messages = _parse_turns(numbered, tools or list(found.options.tools), found)
    prompts = [text_of(record.pop(key, None), repr(key)) for key in _SYSTEM]
    if named_system is not None:
        prompts = [text_of(named_system, "the system prompt")]
    elif not any(prompts) and not any(message.role == "system" for message in messages):
        prompts = [layouts.system_elsewhere(record, found)]
    for system in filter(None, prompts):
        if [(message.role, message.content) for message in messages[:1]] != [("system", system)]:
            messages = (Message("system", system), *messages)
    return replace(parse_episode(record | {"messages": [], "tools": tools}), messages=messages)


def parse_record(value: Any, found: Findings) -> Episode:
    """A record with a ``format_version`` is canonical, and so its text is not searched for tags."""
    check_size(value)
    value = {"messages": value} if isinstance(value, list) else value
    record = lower_keys(value, "an episode", _KEYS)
    named = found.options.named(record, "episode", "task", "system")
    record = with_outcome(record, found)
    for key in filter(looks_like_mask, record):
        found.notes[f"episodes have {key!r}, which may be a loss mask and was not used"] += 1
    for column, key in (("episode", "id"), ("task", "task_id")):
        if name := id_text(named.get(column)):
            record[key] = name
    if record.get("format_version") is None:
        return _parse_chat(record, named.get("system"), found)
    found.format = "canonical"
    return parse_episode(record | {"tools": embedded(record.get("tools"))})
