"""Thoughts and calls that are written into an assistant's text, moved into the message's fields.

Only an assistant's text is searched, so a tag or a label inside an observation stays text.
"""

import re

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm.data.formats import code_blocks, react
from torchrl_actprm.data.formats.dialects import ANSWER
from torchrl_actprm.data.formats.findings import Findings
from torchrl_actprm.data.formats.masks import MASKS
from torchrl_actprm.data.formats.tags import Schemas, tagged_calls
from torchrl_actprm.data.values import Record

_THINK = re.compile(r"\s*<think>(.*?)</think>|(.*?)^</think>$", re.I | re.S | re.M)
_RESULTS = re.compile(r"\s*<tool_response>\n?(.*?)\n?</tool_response>\s*", re.I | re.S)
_NEXT_RESULT = re.compile(r"\n?</tool_response>\s*<tool_response>\n?", re.I)
_RESULT_LABEL = re.compile(r"(?:OBSERVATION|EXECUTION RESULT of \[.*?\]|FUNCTION RESPONSE):\s?")
_IF_PROSE = "if that is prose, name the format, as in --format openai"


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
            self._labels and any(map(code_blocks.is_thought_and_block, texts))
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

    def _rewrote(self, label: str, what: str) -> None:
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
        self._rewrote("inline tags", "thoughts were taken out of <think> tags")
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
            self._rewrote("inline tags", "turns had calls between tags in their text")
            text, self._calls_were_text = around, True
            message = message | {"content": text or None, "tool_calls": calls}
        elif (split := self._thought_and_action(text)) is not None:
            self._rewrote("marked actions", "turns were split into a thought and an action")
            thought = {"reasoning_content": split[0]} if split[0] else {}
            return [_merged(message, thought | {"content": split[1]})]
        text = react.with_long_labels(text) if self._short else text
        if not self._labels or not (
            react.is_react(text) or (self._react and react.is_transcript(text))
        ):
            return [message]
        self._rewrote("ReAct", "turns had ReAct's labels, which were removed")
        first, *rest = react.turns_in(text)
        if self._found.options.markup is None:
            self._doubt(first, rest)
        marks = {key: message[key] for key in MASKS if key in message}
        later = (turn | marks if turn["role"] == "assistant" else turn for turn in rest)
        return [_merged(message, first), *later]

    def _thought_and_action(self, text: str) -> tuple[str, str] | None:
        if (tag := self._found.options.columns.action_tag) is not None:
            if (split := code_blocks.split_at_tag(text, tag)) is not None:
                self._found.options.used.add("action_tag")
                return split
            self._found.notes[f"turns have no <{tag}>, so all their text is the action"] += 1
        if not self._blocks or (self._labels and code_blocks.has_action_label(text)):
            return None
        return code_blocks.split_at_block(text)

    def _doubt(self, first: Record, rest: list[Record]) -> None:
        if rest:
            note = f"assistant messages were split into turns at 'Observation:'; {_IF_PROSE}"
            self._found.notes[note] += 1
        elif not self._thinks and not first.get("tool_calls"):
            self._found.notes[f"replies lost a label such as 'Action:'; {_IF_PROSE}"] += 1

    def _results(self, message: Record, calls: list[Record]) -> list[Record]:
        """A message that only passes on what the action before it returned, as that result."""
        text = message.get("content") or ""
        answers = calls or message["role"] == "tool"
        if self._tags and answers and (tagged := _RESULTS.fullmatch(text)):
            texts = _NEXT_RESULT.split(tagged[1], len(calls) - 1) if len(calls) > 1 else [tagged[1]]
            return [message | {"role": "tool", "content": each} for each in texts]
        if message["role"] == "tool":
            return [message]
        seen = react.observation_in(text) if self._react or self.label == "ReAct" else None
        if (
            seen is None
            and calls
            and self._calls_were_text
            and (label := _RESULT_LABEL.match(text))
        ):
            seen = text[label.end() :]
        if seen is None:
            return [message]
        return [message | {"role": "tool" if calls else "user", "content": seen}]


def _merged(message: Record, turn: Record) -> Record:
    """The message with the action that its text stated, and the thoughts of both."""
    thoughts = [m["reasoning_content"] for m in (message, turn) if m.get("reasoning_content")]
    merged = message | {"content": None} | turn
    return merged | {"reasoning_content": "\n".join(thoughts)} if thoughts else merged
