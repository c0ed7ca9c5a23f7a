"""Thoughts and calls that are written into an assistant's text, moved into the message's fields.

Only an assistant's text is searched, so a tag or a label inside an observation stays text.
"""

import re

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm.data.parsing import react
from torchrl_actprm.data.parsing.dialects import ANSWER
from torchrl_actprm.data.parsing.findings import Findings
from torchrl_actprm.data.parsing.masks import MASKS
from torchrl_actprm.data.parsing.tags import Schemas, tagged_calls
from torchrl_actprm.data.values import Record

_THOUGHT = re.compile(r"\s*\**(?:thought|think|discussion)(?: ?\d+)?\**(?::(?:\*\*)?|\n)", re.I)
_TAGS = r"execute\w*|command|solution|mswea_bash_command|code(?=>\r?\n)"
_BLOCK = re.compile(rf"(```+)([\w+-]*)[ \t]*\r?\n.*?\n[ \t]*\1|<({_TAGS})>.*?</\3>", re.S)
_ACTION_LABEL = re.compile(r"(?:^|\s)\**(?:action|act|final[ _]answer)(?: ?\d+)?\**:", re.I)
_SHELLS = ("bash", "sh", "shell", "mswea_bash_command")
_THINK = re.compile(r"\s*<think>(.*?)</think>|(.*?)^</think>$", re.I | re.S | re.M)
_TAGGED_RESULTS = re.compile(r"\s*<tool_response>\n?(.*?)\n?</tool_response>\s*", re.I | re.S)
_NEXT_RESULT = re.compile(r"\n?</tool_response>\s*<tool_response>\n?", re.I)
_RESULT = re.compile(r"(?:OBSERVATION|EXECUTION RESULT of \[.*?\]|FUNCTION RESPONSE):\s?")
_IF_PROSE = "if that is prose, name the format, as in --format openai"


def _split_at_block(text: str) -> tuple[str, str] | None:
    """The thought, and the action: the first shell block, or else the last block, and the rest."""
    if not (blocks := list(_BLOCK.finditer(text))):
        return None
    start = next((block for block in blocks if block[2] in _SHELLS), blocks[-1]).start()
    label = _THOUGHT.match(text)
    return text[label.end() if label else 0 : start].strip(), text[start:].strip()


def _has_action_label(text: str) -> bool:
    """Whether ReAct's label says where the action starts. Lines of code are no labels."""
    return _ACTION_LABEL.search(_BLOCK.sub("", text)) is not None


def _is_thought_and_block(text: str) -> bool:
    marked = _THOUGHT.match(text) is not None or "```mswea_bash_command" in text
    return marked and _BLOCK.search(text) is not None and not _has_action_label(text)


def _split_at_tag(text: str, tag: str) -> tuple[str, str] | None:
    """The thought, and the action: the last pair of these tags, with what is between them."""
    name = re.escape(tag.strip("<>/ "))
    if (found := re.fullmatch(rf"(.*)(<{name}>.*?</{name}>)(.*)", text, re.S | re.I)) is None:
        return None
    return "\n".join(filter(None, (found[1].strip(), found[3].strip()))), found[2]


class TextReader:
    """Reads the messages of one episode in order. Its whole text says which labels are in use.

    Attributes:
        label: the name of the markup that was found, or ``""``.
    """

    def __init__(self, messages: list[Record], schemas: Schemas, found: Findings) -> None:
        self._schemas, self._found, self.label = schemas, found, ""
        texts = [m.get("content") or "" for m in messages if m["role"] == "assistant"]
        named = found.options.markup
        self._tags = named is None or "tags" in named
        self._labels = named is None or "react" in named
        self._short = self._labels and any(map(react.has_short_labels, texts))
        self._react = self._labels and (
            named is not None or self._short or any(map(react.is_react, texts))
        )
        self._blocks = "code" in (named or ()) or (
            self._labels and any(map(_is_thought_and_block, texts))
        )
        self._thinks = self._react and (self._short or any(map(react.has_thought, texts)))
        self._previous: list[Record] = []
        self._calls_were_text = False

    def read(self, message: Record) -> list[Record]:
        """The messages that this one amounts to."""
        role, text = message["role"], message.get("content") or ""
        was_split = len(self._previous) > 1 and self._previous[0]["role"] == "assistant"
        if was_split and (role == "tool" or react.observation_in(text) is not None):
            raise ActPRMError("the turn before it states an observation too, maybe a made-up one")
        if message.pop(ANSWER, False):
            called = any(each.get("tool_calls") for each in self._previous)
            self._previous = [message | {"role": "tool" if called else role}]
        elif role == "assistant":
            self._previous = self._turns(self._without_think(message))
        elif role in ("user", "tool") and self._previous:
            self._previous = self._results(message, self._previous[-1].get("tool_calls") or [])
        else:
            self._previous = [message]
        return self._previous

    def _record_rewrite(self, label: str, what: str) -> None:
        self.label = label
        self._found.rewrites[what] += 1

    def _without_think(self, message: Record) -> Record:
        text = message.get("content") or ""
        if not self._tags or message.get("reasoning_content") or "think>" not in text.lower():
            return message
        if (thought := _THINK.match(text)) is None:
            if text.lstrip().lower().startswith("<think>"):
                raise ActPRMError("its <think> is never closed")
            return message
        self._record_rewrite("inline tags", "thoughts were taken out of <think> tags")
        return message | {
            "reasoning_content": (thought[1] or thought[2] or "").strip(),
            "content": text[thought.end() :].strip() or None,
        }

    def _turns(self, message: Record) -> list[Record]:
        text, self._calls_were_text = message.get("content") or "", False
        if message.get("tool_calls"):
            return [message]
        around, calls = tagged_calls(text, self._schemas) if self._tags else (text, [])
        if calls:
            self._record_rewrite("inline tags", "turns had calls between tags in their text")
            text, self._calls_were_text = around, True
            message = message | {"content": text or None, "tool_calls": calls}
        elif (split := self._thought_and_action(text)) is not None:
            self._record_rewrite("marked actions", "turns were split into a thought and an action")
            thought = {"reasoning_content": split[0]} if split[0] else {}
            return [_merged(message, thought | {"content": split[1]})]
        text = react.with_long_labels(text) if self._short else text
        is_react = react.is_react(text) or (self._react and react.is_transcript(text))
        if not (self._labels and is_react):
            return [message]
        self._record_rewrite("ReAct", "turns had ReAct's labels, which were removed")
        first, *rest = react.turns_in(text)
        if self._found.options.markup is None:
            self._warn_if_prose(first, rest)
        marks = {key: message[key] for key in MASKS if key in message}
        later = (turn | marks if turn["role"] == "assistant" else turn for turn in rest)
        return [_merged(message, first), *later]

    def _thought_and_action(self, text: str) -> tuple[str, str] | None:
        if (tag := self._found.options.columns.action_tag) is not None:
            if (split := _split_at_tag(text, tag)) is not None:
                self._found.options.used.add("action_tag")
                return split
            self._found.notes[f"turns have no <{tag}>, so all their text is the action"] += 1
        if not self._blocks or (self._labels and _has_action_label(text)):
            return None
        return _split_at_block(text)

    def _warn_if_prose(self, first: Record, rest: list[Record]) -> None:
        if rest:
            note = f"assistant messages were split into turns at 'Observation:'; {_IF_PROSE}"
            self._found.notes[note] += 1
        elif not self._thinks and not first.get("tool_calls"):
            self._found.notes[f"replies lost a label such as 'Action:'; {_IF_PROSE}"] += 1

    def _results(self, message: Record, calls: list[Record]) -> list[Record]:
        """A message that only passes on what the action before it returned, as that result."""
        text = message.get("content") or ""
        answers = calls or message["role"] == "tool"
        if self._tags and answers and (tagged := _TAGGED_RESULTS.fullmatch(text)):
            texts = _NEXT_RESULT.split(tagged[1], len(calls) - 1) if len(calls) > 1 else [tagged[1]]
            return [message | {"role": "tool", "content": each} for each in texts]
        if message["role"] == "tool":
            return [message]
        seen = react.observation_in(text) if self._react or self.label == "ReAct" else None
        if seen is None and calls and self._calls_were_text and (label := _RESULT.match(text)):
            seen = text[label.end() :]
        if seen is None:
            return [message]
        return [message | {"role": "tool" if calls else "user", "content": seen}]


def _merged(message: Record, turn: Record) -> Record:
    """The message with the action that its text stated, and the thoughts of both."""
    thoughts = [m["reasoning_content"] for m in (message, turn) if m.get("reasoning_content")]
    merged = message | {"content": None} | turn
    return merged | {"reasoning_content": "\n".join(thoughts)} if thoughts else merged
