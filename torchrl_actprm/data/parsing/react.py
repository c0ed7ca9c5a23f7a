"""ReAct's labels: ``Thought:``, ``Action:``, ``Action Input:``, ``Observation:`` and so on."""

import re

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm.data.parsing.parts import call_of
from torchrl_actprm.data.values import Record, embedded_or_literal

_NAMES = "thought|action[ _]input|action|observation|final[ _]answer"
_LABEL = re.compile(rf"^[ \t]*\**({_NAMES})(?: ?\d+)?\**:(?:\*\*)?", re.I | re.M)
_LATE_ACTION = re.compile(r"[ \t](?=(?:action|final answer):)", re.I)
_SHORT = re.compile(r"^[ \t]*\**(think|act|obs)(?: ?\d+)?\**:(?:\*\*)?", re.I | re.M)
_LONG = {"think": "Thought:", "act": "Action:", "obs": "Observation:"}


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


def has_thought(text: str) -> bool:
    return "thought" in map(_name, _LABEL.finditer(text))


def has_short_labels(text: str) -> bool:
    """Whether it has a thought and an action, either under a short label. Prose has each alone."""
    short = {label[1].lower() for label in _SHORT.finditer(text)}
    names = short | set(map(_name, _LABEL.finditer(text)))
    thinks = "think" in names or "thought" in names
    return thinks and ("act" in short or ("action" in names and "thought" not in names))


def with_long_labels(text: str) -> str:
    return _SHORT.sub(lambda label: _LONG[label[1].lower()], text)


def is_episode(text: str) -> bool:
    return is_transcript(text) or has_short_labels(text)


def observation_in(text: str) -> str | None:
    """What follows the label, if the text opens with ``Observation:``."""
    label = _LABEL.match(text)
    return text[label.end() :].strip() if label and _name(label) == "observation" else None


def _json(text: str) -> object:
    fenced = text.startswith("```") and text.endswith("```")
    value = embedded_or_literal(text[3:-3].removeprefix("json") if fenced else text)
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
            thoughts += [text] if text or name else []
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
    (_, task), *sections = _sections(with_long_labels(text) if has_short_labels(text) else text)
    questions = any(re.search(r"^(question|task):", part, re.I | re.M) for _, part in sections)
    if not task or not sections or questions or is_transcript(sections[-1][1]):
        raise ActPRMError("a ReAct text should hold one task, and then its labelled steps")
    return [{"role": "user", "content": task}, *_react_turns(sections)]


def turns_in(text: str) -> list[Record]:
    """The turns that an assistant's labelled text states."""
    if not is_transcript(text):
        text = _LATE_ACTION.sub("\n", text, count=1)
    return _react_turns(_sections(text))
