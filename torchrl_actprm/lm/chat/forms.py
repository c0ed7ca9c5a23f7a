"""The forms of thought and tool call that go with a chat template, found by probing it.

Saved models depend on what the probes find. To change that, add a version to ``versions.py``.
"""

import json
import re
from dataclasses import dataclass, replace
from os.path import commonprefix
from typing import Any

from transformers import PreTrainedTokenizerBase

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm.data import tool_calls
from torchrl_actprm.data.conversation import ToolCall
from torchrl_actprm.data.traces import THOUGHT_CLOSING, THOUGHT_OPENING
from torchrl_actprm.data.values import Record, dumps
from torchrl_actprm.lm.chat.call_syntax import CALL_SYNTAXES, read_calls
from torchrl_actprm.lm.chat.stock import StockTemplate, call_record, result_record

_THOUGHT, _ACTION, _RESULT = "probed-thought", "probed-action", "probed-result"
USER = {"role": "user", "content": "probed-question"}
_REPLY = {"role": "assistant", "content": _ACTION}
_PROPERTIES = {"x": {"type": "string", "description": "An input."}}
_FUNCTION = {"name": "probed_tool", "description": "A tool."}
TOOL = {
    "type": "function",
    "function": _FUNCTION | {"parameters": {"type": "object", "properties": _PROPERTIES}},
}
_CALL = ("probed_tool", {"x": "y"})
_ANSWER = result_record(_RESULT, _CALL[0])


@dataclass(frozen=True, kw_only=True)
class ThoughtForm:
    """How a thought is written. The default is the fallback.

    Args:
        native: whether it is the template's own form.
        kept: whether the template by itself leaves past thoughts in the context.
        opening: what a reply starts with, after the prompt and before its thought.
        closing: what lies between a thought and its action.
        marker: the part of ``closing`` with which a model ends its thought.
        past_opening: what comes before the thought of a past turn.
        fillers: what the template may put there for a turn that has no thought.
    """

    native: bool = False
    kept: bool = True
    opening: str = THOUGHT_OPENING
    closing: str = THOUGHT_CLOSING
    marker: str = "\n"
    past_opening: str = THOUGHT_OPENING
    fillers: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class CallForm:
    """How tool calls are written. The default is the fallback.

    Args:
        native: whether the template lists the tools and shows their results.
        head: what precedes the calls, and ``tail`` what follows them, when the template renders a
            question and a call. It is ``None`` if the template does not write the calls.
        opener: what precedes the JSON of a call that the template is not shown as a call.
        syntax: for reading calls that the template is shown as calls.
        end: what follows the calls, if that is not the end of any other turn.
        joint: what lies between two calls, if the template renders only one a turn.
        reply_lead: what precedes a plain reply and not a call.
        user_follows: whether the template accepts a user's message after a result.
    """

    native: bool = False
    head: str | None = None
    tail: str = ""
    opener: str = tool_calls.FALLBACK_OPENER
    syntax: Record | None = None
    end: str | None = None
    joint: str | None = "\n"
    reply_lead: str = ""
    user_follows: bool = True

    def write(self, stock: StockTemplate, *calls: tuple[str, Any]) -> str:
        """The calls as the template writes them, or "" if it cannot."""
        text = stock.probe([USER, call_record(*calls)])
        if self.head is None or not (text.startswith(self.head) and text.endswith(self.tail)):
            return ""
        return text[len(self.head) : len(text) - len(self.tail)]


@dataclass(frozen=True, kw_only=True)
class Forms:
    """What a template can do.

    Args:
        thoughts: their form.
        calls: their form.
        turn_end: what follows an action.
        has_system: whether the template shows a system message at the start.
        has_later_system: whether it shows a later one too, in its place.
        user_opens: whether a user's message must come first.
        alternates: whether two assistant turns need a user's message between them.
    """

    thoughts: ThoughtForm
    calls: CallForm
    turn_end: str
    has_system: bool
    has_later_system: bool
    user_opens: bool
    alternates: bool


def _shared(*texts: str) -> int:
    return len(commonprefix(texts))  # noqa: RUF071 (these are not paths)


class Probes:
    """Finds a template's forms, by rendering short conversations with it."""

    sets_thinking = escapes_strings = True
    thought_fields: tuple[str, ...] = ("reasoning_content", "thinking")

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.stock = StockTemplate(
            tokenizer, sets_thinking=self.sets_thinking, escapes_strings=self.escapes_strings
        )
        self.probe = self.stock.probe
        self.before, found, self.after = self.probe([USER, _REPLY]).partition(_ACTION)
        if not found:
            raise ActPRMError("the model's chat template cannot render a question and its answer")
        self.asked = self.probe([USER], prompt=True)
        later = self.probe([USER, _REPLY, USER], prompt=True)
        self.past, _, self.following = later.partition(_ACTION)

    def end(self, written: str, following: str) -> str:
        """Where the template ends no turn, as GLM's, the next speaker's header does."""
        opens = any(not following[:at].strip() for at, _ in self.stock.controls_in(following))
        return following if not written.strip() and opens else written

    def json_calls(self) -> CallForm | None:
        """Calls whose JSON can be read back, and put in the place of a plain reply."""
        form = CallForm(native=True, head=self.before, tail=self.after)
        call = form.write(self.stock, _CALL)
        opener = call.partition("{")[0].strip()
        result = {"role": "tool", "content": _RESULT}
        native, slotted = (
            self.probe([USER, turn, result, USER], tools=[TOOL], prompt=True)
            for turn in (call_record(_CALL), _REPLY)
        )
        serves = (
            tool_calls.read_calls(call, opener)[1] == (ToolCall(_CALL[0], dumps(_CALL[1])),)
            and all(text in native for text in ("A tool.", _RESULT))
            and slotted.replace(_ACTION, call) == native
        )
        return replace(form, opener=opener) if serves else None

    def _syntax(self, call: str) -> Record | None:
        shipped = getattr(self.stock.tokenizer, "response_template", None) or {"fields": {}}
        expected = "", (ToolCall(_CALL[0], dumps(_CALL[1])),)
        known = filter(None, [*CALL_SYNTAXES.values(), shipped["fields"].get("tool_calls")])
        return next((s for s in known if read_calls(call, s, [json.dumps(TOOL)]) == expected), None)

    def _structured_calls(self) -> CallForm | None:
        """Calls in any syntax that can be read back. The template must be shown them as calls."""
        turn = call_record(_CALL)
        called = self.probe([USER, turn])
        head = self.before[: _shared(self.before, called)]
        reply_lead = self.before[len(head) :]
        # Nemotron's template starts a call on a new line, unless a thought has done so.
        blank = "</think>\n\n" in self.probe([USER, turn | {"reasoning_content": _THOUGHT}])
        if called.startswith(head + "\n") and head.endswith("</think>") and not blank:
            head += "\n"
        rest, tail = called[len(head) :], self.after
        if not rest.endswith(tail):  # A call has an end of its own.
            tail = rest[max((at for at, _ in self.stock.controls_in(rest)), default=len(rest)) :]
        call = rest[: len(rest) - len(tail)]
        answered = self.probe([USER, turn, _ANSWER], tools=[TOOL], prompt=True)
        shown = all(text in answered for text in ("A tool.", call, _RESULT))
        if not shown or (syntax := self._syntax(call)) is None:
            return None
        end = self.end(tail, answered.rpartition(call)[2])
        several = "another_tool" in self.probe([USER, call_record(_CALL, ("another_tool", {}))])
        return CallForm(
            native=True,
            head=head,
            tail=tail,
            syntax=syntax,
            end=end,
            joint=None if several else end + self.asked.removeprefix(self.probe([USER])),
            reply_lead=reply_lead,
            user_follows=bool(self.probe([USER, turn, _ANSWER, USER], prompt=True)),
        )

    def _described_calls(self) -> CallForm | None:
        """SmolLM3's template asks for calls in our fallback's form, but does not write them."""
        text = self.probe([USER, _REPLY, _ANSWER], tools=[TOOL], prompt=True)
        serves = all(part in text for part in ("A tool.", '<tool_call>\n{"name"', _RESULT))
        return CallForm(native=True) if serves else None

    def calls(self) -> CallForm:
        own = self.json_calls() or self._structured_calls() or self._described_calls()
        return own or CallForm()

    def _thoughts(self, calls: CallForm) -> ThoughtForm:
        fields = dict.fromkeys(self.thought_fields, _THOUGHT)
        kept = _THOUGHT in self.probe([USER, _REPLY | fields, USER], prompt=True)
        turns = [(_REPLY | fields, calls.reply_lead + _ACTION)]
        if calls.syntax is not None:  # One of Gemma 4's templates shows a thought only at a call.
            turns.append((call_record(_CALL) | fields, calls.write(self.stock, _CALL)))
        for turn, action in turns:
            before, found, after = self.probe([USER, turn]).partition(_THOUGHT)
            closing, acted, _ = after.partition(action)
            if found and acted and closing.strip() and before.startswith(self.asked):
                return self._native_thoughts(before, closing, calls, kept=kept)
        if self.asked.rstrip().endswith("<think>"):
            # The template opens a thought for the model, but has no field for a finished one.
            return self._native_thoughts(self.asked, "\n</think>\n\n", calls, kept=kept)
        return self.unwritten_thoughts(calls)

    def unwritten_thoughts(self, calls: CallForm) -> ThoughtForm:
        """The form that a template shows it knows, although it writes no thought."""
        unthinking = self.probe([USER], prompt=True, enable_thinking=False)
        if empty := re.search(r"<think>\n(\n</think>\n*)\Z", unthinking):
            # The template knows a thought only as the empty one that turns thinking off.
            before = self.asked + "<think>\n"
            return self._native_thoughts(before, empty[1], calls, kept=False)
        if {"<|channel>", "<channel|>"} <= self.stock.controls:
            # Gemma 4's first templates only remove thoughts.
            before = self.asked + "<|channel>thought\n"
            return self._native_thoughts(before, "\n<channel|>", calls, kept=False)
        return ThoughtForm()

    def marker(self, closing: str) -> str:
        return next((word for _, word in self.stock.controls_in(closing)), closing.strip())

    def _native_thoughts(
        self, before: str, closing: str, calls: CallForm, *, kept: bool
    ) -> ThoughtForm:
        past, last = (text.removesuffix(calls.reply_lead) for text in (self.past, self.before))
        shared = _shared(past, before)
        # Some templates put an empty thought into the last turn, or all. Ours takes its place.
        fillers = {text[shared:] for text in (last, past, calls.head or last)} - {""}
        return ThoughtForm(
            native=True,
            kept=kept,
            opening=before[len(self.asked) :],
            closing=closing,
            marker=self.marker(closing),
            past_opening=before[shared:],
            fillers=tuple(sorted(sorted(fillers), key=len, reverse=True)),
        )

    def has_later_system(self) -> bool:
        """Templates drop such a message, move it to the start, or refuse it."""
        first, later = ({"role": "system", "content": text} for text in (_THOUGHT, _RESULT))
        order = re.compile(f"{_THOUGHT}.*{USER['content']}.*{_RESULT}", re.DOTALL)
        talks = [first, USER, later], [first, USER, _REPLY, later, USER]
        return all(order.search(self.probe(talk, prompt=True)) for talk in talks)

    def forms(self) -> Forms:
        calls = self.calls()
        header = self.past.partition(USER["content"])[2].removeprefix(self.after)
        if calls.syntax is not None:  # In gpt-oss's, the user's turn ends in another token.
            header = header[-len(self.asked.removeprefix(self.probe([USER])) + calls.reply_lead) :]
        greeting = self.probe([_REPLY, USER], tools=[TOOL] if calls.native else [])
        return Forms(
            thoughts=self._thoughts(calls),
            calls=calls,
            turn_end=self.end(self.after, self.following),
            has_system=_THOUGHT in self.probe([{"role": "system", "content": _THOUGHT}, USER]),
            has_later_system=self.has_later_system(),
            user_opens=header + _ACTION not in greeting,
            alternates=not self.probe([USER, _REPLY, _REPLY, USER]),
        )
