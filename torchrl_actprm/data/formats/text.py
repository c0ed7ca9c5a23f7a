"""Thoughts and calls written into an assistant's text: inline tags, and ReAct's labels.

Only an assistant's text is searched, and a call's JSON is parsed and not matched. So a tag or a
label inside an observation or an argument stays text.
"""

import json
import re

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm.data.formats.messages import Findings, call_of
from torchrl_actprm.data.values import Record, check_size, decode, embedded

_NAMES = "thought|action[ _]input|action|observation|final[ _]answer"
_LABEL = re.compile(rf"^[ \t]*\**({_NAMES})(?: ?\d+)?\**:(?:\*\*)?", re.I | re.M)
_LATE_ACTION = re.compile(r"[ \t](?=(?:action|final answer):)", re.I)
_THINK = re.compile(r"\s*<think>(.*?)</think>|(.*?)^</think>$", re.I | re.S | re.M)
_CALL = re.compile(r"<tool_call>\s*(?=\{)|^<tool_call>\s*", re.I | re.M)
_CALL_END = re.compile(r"\s*(?:</tool_call>|\Z)", re.I)
_RESULTS = re.compile(r"\s*<tool_response>\n?(.*?)\n?</tool_response>\s*", re.I | re.S)
_NEXT_RESULT = re.compile(r"\n?</tool_response>\s*<tool_response>\n?", re.I)


def _name(label: re.Match[str]) -> str:
    return label[1].lower().replace("_", " ")


def is_react(text: str) -> bool:
    """Whether it opens with a label, or has two that prose does not have together."""
    names = set(map(_name, _LABEL.finditer(text)))
    opening = _LABEL.match(text.lstrip())
    return ("action" in names and bool(names & {"thought", "action input"})) or (
        opening is not None and _name(opening) in ("thought", "action", "final answer")
    )


def is_transcript(text: str) -> bool:
    return bool({"action", "final answer"} & set(map(_name, _LABEL.finditer(text))))


def _tagged_calls(text: str) -> tuple[str, list[Record]]:
    """The text around the calls, and the calls."""
    around, calls, position = [], [], 0
    while (opened := _CALL.search(text, position)) is not None:
        try:
            value, end = decode(text, opened.end())
        except json.JSONDecodeError as error:
            raise ActPRMError(f"a <tool_call> does not hold valid JSON ({error.msg})") from error
        check_size(value)
        if (call := call_of(value)) is None or (closed := _CALL_END.match(text, end)) is None:
            raise ActPRMError("a <tool_call> should hold one object, with 'name' and 'arguments'")
        around.append(text[position : opened.start()].strip())
        calls.append(call)
        position = closed.end()
    later = "\n".join([*around[1:], text[position:]]) if calls else ""
    if "<tool_response>" in later.lower() or "observation" in map(_name, _LABEL.finditer(later)):
        raise ActPRMError("it holds a call's result as well; give the result a message of its own")
    return "\n".join(filter(None, [*around, text[position:].strip()])), calls


def _json(text: str) -> object:
    fenced = text.startswith("```") and text.endswith("```")
    value = embedded(text[3:-3].removeprefix("json") if fenced else text)
    return text if isinstance(value, str) else value


def _call(name: object, given: object) -> Record:
    arguments = given if isinstance(given, dict) else {} if given == "" else {"input": given}
    return {"tool_calls": [{"name": name, "arguments": arguments}]}


def action_of(text: str) -> Record:
    """The fields of an action that is stated as a call in JSON, or else as plain text."""
    value = _json(text)
    if isinstance(value, dict) and value.keys() == {"action", "action_input"}:
        if str(value["action"]).lower() == "final answer":
            return {"content": value["action_input"]}
        return _call(value["action"], value["action_input"])
    call = call_of(value) if isinstance(value, dict) and len(value) > 1 else None
    return {"content": text} if call is None else {"tool_calls": [call]}


def _sections(text: str) -> list[tuple[str, str]]:
    """Each label's name and text. What comes before the first has the name ""."""
    sections, name, start = [], "", 0
    for label in _LABEL.finditer(text):
        if name == "final answer":
            break
        sections.append((name, text[start : label.start()].strip()))
        name, start = _name(label), label.end()
    return [*sections, (name, text[start:].strip())]


def _react_turns(sections: list[tuple[str, str]]) -> list[Record]:
    turns: list[Record] = []
    thoughts: list[str] = []
    for index, (name, text) in enumerate(sections):
        if name in ("", "thought"):
            thoughts += [text] * bool(text or name)
        elif name == "observation":
            if not text and index == len(sections) - 1:  # A stop sequence that was logged.
                continue
            role = "tool" if turns and "tool_calls" in turns[-1] else "user"
            turns.append({"role": role, "content": text})
        elif name == "action input":
            if sections[index - 1][0] != "action":
                raise ActPRMError("'Action Input:' does not follow 'Action:'")
        else:
            if turns and turns[-1]["role"] == "assistant":
                raise ActPRMError(
                    "two actions have no 'Observation:' between them, so one may be part of a text"
                )
            following, given = sections[index + 1] if index + 1 < len(sections) else ("", "")
            action = {"content": text} if name == "final answer" else action_of(text)
            if following == "action input":
                action = _call(text, _json(given))
            thought = {"reasoning_content": "\n".join(thoughts).strip()} if thoughts else {}
            turns.append({"role": "assistant"} | thought | action)
            thoughts = []
    if thoughts:
        turns.append({"role": "assistant", "reasoning_content": "\n".join(thoughts)})
    return turns


def transcript(text: str) -> list[Record]:
    """A whole ReAct episode. What comes before its first label is the task."""
    (_, task), *sections = _sections(text)
    questions = any(re.search(r"^(question|task):", part, re.I | re.M) for _, part in sections)
    if not task or not sections or questions or is_transcript(sections[-1][1]):
        raise ActPRMError("a ReAct text should hold one task, and then its labelled steps")
    return [{"role": "user", "content": task}, *_react_turns(sections)]


def untag(message: Record, found: Findings, *, react: bool) -> list[Record]:
    """An assistant's message, with whatever its text states moved into fields."""
    text = message.get("content") or ""
    if not message.get("reasoning_content") and "think>" in text.lower():
        if (thought := _THINK.match(text)) is not None:
            found.format, text = "inline tags", text[thought.end() :].strip()
            message = message | {"reasoning_content": (thought[1] or thought[2] or "").strip()}
            message["content"] = text or None
        elif text.lstrip().lower().startswith("<think>"):
            raise ActPRMError("its <think> is never closed")
    if message.get("tool_calls"):
        return [message]
    around, calls = _tagged_calls(text)
    if calls:
        found.format, text = "inline tags", around
        message = message | {"content": text or None, "tool_calls": calls}
    if not (is_react(text) or (react and is_transcript(text))):
        return [message]
    found.format = "ReAct"
    if not is_transcript(text):
        text = _LATE_ACTION.sub("\n", text, count=1)
    first, *rest = _react_turns(_sections(text))
    marks = {key: message[key] for key in ("loss", "weight") if key in message}
    thoughts = [
        each["reasoning_content"] for each in (message, first) if each.get("reasoning_content")
    ]
    first = message | {"content": None} | first
    if thoughts:
        first["reasoning_content"] = "\n".join(thoughts)
    return [first, *(turn | marks if turn["role"] == "assistant" else turn for turn in rest)]


def is_result(message: Record) -> bool:
    label = _LABEL.match(message.get("content") or "")
    return message["role"] == "tool" or (label is not None and _name(label) == "observation")


def results_in(message: Record, action: Record, *, react: bool) -> list[Record]:
    """A user's message that only passes on what the action before it returned, as that."""
    text, calls = message.get("content") or "", action.get("tool_calls") or ()
    if calls and (tagged := _RESULTS.fullmatch(text)):
        texts = _NEXT_RESULT.split(tagged[1], len(calls) - 1) if len(calls) > 1 else [tagged[1]]
        return [message | {"role": "tool", "content": each} for each in texts]
    if react and (label := _LABEL.match(text)) and _name(label) == "observation":
        role = "tool" if calls else message["role"]
        return [message | {"role": role, "content": text[label.end() :].strip()}]
    return [message]
