"""Conversations as text, through the model's own chat template.

The template lays out the turns, but sees no thoughts, and only a placeholder for a reply. Each turn
is then filled with the very text that it would have as a reply. So history and replies render
alike, and no template drops a thought or a call unnoticed.
"""

import json
import re
from collections.abc import Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm.data import tool_calls
from torchrl_actprm.data.conversation import Message
from torchrl_actprm.data.traces import BREAK, one_line
from torchrl_actprm.data.values import Record, dumps
from torchrl_actprm.lm.chat import call_syntax
from torchrl_actprm.lm.chat.stock import REFUSALS, call_record, result_record
from torchrl_actprm.lm.chat.versions import PROBES

SLOT = "ACTPRM_TURN_"
_REMEMBERED_CALLS = 4096
_Call = tuple[str, Any]


def _completed(tool: Record) -> Record:
    """Some templates need a description and parameters, which OpenAI's API lets a tool omit."""
    function = tool.get("function", tool)
    if "description" in function and "parameters" in function:
        return tool
    usual = {"name": "", "description": "", "parameters": {"type": "object", "properties": {}}}
    return {"type": "function", "function": {key: function.get(key, usual[key]) for key in usual}}


class Template:
    """A tokenizer's chat template, with the forms of thought and call that go with it.

    Attributes:
        stock: the template as it came.
        forms: what probing it found, by the rules of ``version``.
        reserved: the strings that log text must not be able to spell.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, version: int) -> None:
        probes = PROBES[version](tokenizer)
        self.stock, self.forms = probes.stock, probes.forms()
        reserved = self.stock.controls | {SLOT, *tool_calls.FALLBACK_TAGS}
        if self.forms.thoughts.native:
            reserved |= {self.forms.thoughts.marker}
        self.reserved = sorted(reserved)
        self._reserved = re.compile("|".join(map(re.escape, self.reserved)))
        self._written: dict[str, str] = {}

    def escape(self, text: str) -> str:
        """Text that no longer spells a control token: a zero-width space breaks each one."""
        text = text.encode(errors="replace").decode()  # Tokenizers refuse lone surrogates.
        return self._reserved.sub(lambda match: match[0][0] + BREAK + match[0][1:], text)

    def _calls(self, action: Message) -> list[_Call]:
        return [
            (self.escape(call.name), json.loads(self.escape(dumps(tool_calls.arguments_of(call)))))
            for call in action.tool_calls
        ]

    def _write(self, *calls: _Call) -> str:
        """Every prompt holds all the calls before it, so their text is remembered."""
        if (key := dumps(calls)) not in self._written:
            if len(self._written) >= _REMEMBERED_CALLS:
                self._written.clear()
            self._written[key] = self.forms.calls.write(self.stock, *calls)
        return self._written[key]

    def _is_structured(self, calls: Sequence[_Call]) -> bool:
        """Whether the template can be shown these as calls. A log may hold malformed arguments."""
        well_formed = all(isinstance(arguments, dict) for _, arguments in calls)
        return self.forms.calls.syntax is not None and bool(calls) and well_formed

    def action_text(self, action: Message) -> str:
        """An action as the model writes it."""
        form, calls = self.forms.calls, self._calls(action)
        if not calls:
            return form.reply_lead + self.escape(action.content or "")
        if form.head is None or (form.syntax is not None and not self._is_structured(calls)):
            return form.reply_lead + "\n".join(tool_calls.fallback_call(*call) for call in calls)
        texts = [self._write(*calls)] if form.joint is None else list(map(self._write, calls))
        if not all(texts):
            raise ActPRMError(f"the model's chat template cannot render {action.tool_calls}")
        return (form.joint or "").join(texts)

    def read_action(self, text: str, tools: Sequence[str] = ()) -> Message:
        """The inverse of :meth:`action_text`. Whatever holds no well-formed call is a reply."""
        form = self.forms.calls
        if form.syntax is not None:
            content, calls = call_syntax.read_calls(text, form.syntax, tools)
            content = content.removeprefix(form.reply_lead.strip()).strip()
        else:
            content, calls = tool_calls.read_calls(text, form.opener)
            if not calls and (lead := self._reserved.match(text)):  # Such as <|python_tag|>.
                calls = tool_calls.read_calls(text[lead.end() :], form.opener)[1]
                content = "" if calls else text
        return Message("assistant", (content or None) if calls else content, tool_calls=calls)

    def reads_back(self, action: Message) -> bool:
        """Whether the action's text reads as the same calls, with the same text in them.

        Other values are not compared, since some forms write them as text and need their schemas.
        """
        written = self._calls(action)
        read = self.read_action(self.action_text(action).strip()).tool_calls if written else ()
        if [call.name for call in read] != [name for name, _ in written]:
            return False
        return all(
            json.loads(call.arguments).get(key) == value
            for call, (_, arguments) in zip(read, written, strict=True)
            for key, value in arguments.items()
            if isinstance(value, str)
        )

    def thought_text(self, thought: str) -> str:
        """A thought as the model writes it, between its delimiters."""
        escaped = self.escape(thought)
        return escaped.strip() if self.forms.thoughts.native else one_line(escaped)

    def _turns(self, messages: Sequence[Message]) -> tuple[list[Record], dict[int, str | None]]:
        """What the template is shown, and for each assistant's turn the text of its calls there.

        A turn that is shown as a placeholder has ``None``.
        """
        form, records, shown = self.forms.calls, list[Record](), dict[int, str | None]()
        calls, answered, awaits_result = list[_Call](), 0, False
        for index, message in enumerate(messages):
            content = self.escape(message.content or "")
            if message.role == "assistant":
                calls, answered = self._calls(message), 0
                awaits_result = bool(calls) and form.native and form.syntax is None
                answers = [m.role for m in messages[index + 1 : index + 2]] == ["tool"]
                if answers and self._is_structured(calls):
                    together = calls if form.joint is None else calls[:1]
                    records.append(call_record(*together))
                    shown[index] = self._write(*together)
                else:
                    records.append({"role": "assistant", "content": f"{SLOT}{index}_"})
                    calls, shown[index] = [], None
            elif message.role == "tool" and answered < len(calls):
                if answered and form.joint is not None:
                    records.append(call_record(calls[answered], first=answered))
                records.append(result_record(content, calls[answered][0], answered))
                answered += 1
            elif message.role == "tool" and not awaits_result:
                records.append({"role": "user", "content": tool_calls.fallback_result(content)})
            else:
                records.append({"role": message.role, "content": content})
                calls = []
        return records, shown

    def _laid_out(self, records: list[Record], tools: Sequence[str]) -> list[Record]:
        """The records in an order and with roles that the template accepts."""
        forms = self.forms
        if tools and not forms.calls.native:
            listing = {"role": "system", "content": tool_calls.fallback_tools(tools)}
            records.insert(int(records[0]["role"] == "system"), listing)
        first = next((i for i, r in enumerate(records) if r["role"] != "system"), len(records))
        if forms.user_opens and [r["role"] for r in records[first : first + 1]] != ["user"]:
            records.insert(first, {"role": "user", "content": ""})
        merged: list[Record] = []
        for index, record in enumerate(records):
            shows_system = forms.has_system and (forms.has_later_system or index < first)
            if record["role"] == "system" and not shows_system:
                record["role"] = "user"
            last, role = merged[-1]["role"] if merged else None, record["role"]
            joins_result = (last, role) == ("tool", "user") and not forms.calls.user_follows
            if joins_result or last == role in ("system", "user"):
                merged[-1]["content"] += "\n\n" + record["content"]
                continue
            if forms.alternates and last == role == "assistant":
                merged.append({"role": "user", "content": ""})
            merged.append(record)
        return merged

    def prompt(self, messages: Sequence[Message], tools: Sequence[str] = ()) -> str:
        """The text after which the model replies."""
        thoughts, calls = self.forms.thoughts, self.forms.calls
        tools = [self.escape(tool) for tool in tools]
        schemas = [json.loads(tool) for tool in tools] if calls.native else []
        schemas = schemas if calls.syntax is None else list(map(_completed, schemas))
        records, shown = self._turns(messages)
        try:
            text = self.stock.render(self._laid_out(records, tools), tools=schemas, prompt=True)
        except REFUSALS as error:
            raise ActPRMError(f"the chat template refuses the conversation: {error}") from error
        pieces, position = [], 0
        for index, written in shown.items():
            message, stand_in = messages[index], written or f"{calls.reply_lead}{SLOT}{index}_"
            if (found := text.find(stand_in, position)) < 0:
                raise ActPRMError("the chat template drops assistant turns")
            before, position = text[position:found], found + len(stand_in)
            if message.thought is not None:
                before = before.removesuffix(next(filter(before.endswith, thoughts.fillers), ""))
                before += thoughts.past_opening + self.thought_text(message.thought)
                before += thoughts.closing
            pieces += [before, written or self.action_text(message)]
        text = "".join(pieces) + text[position:]
        if SLOT in text:
            raise ActPRMError("the chat template repeats assistant turns")
        # Some templates open the thought after a tool's result only. A reply always opens its own.
        return text.removesuffix(thoughts.opening) if calls.syntax and thoughts.native else text
