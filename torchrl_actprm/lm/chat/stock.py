"""A tokenizer's own chat template, called with message records."""

import json
import re
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm.data.values import Record
from torchrl_actprm.lm.chat import portable

# A template that prints today's date would change every prompt at midnight.
_DATE = datetime(2026, 1, 1)
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_FALLBACK_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}"
    "{{ message.role | capitalize + ':\n' + message.content + eos_token + '\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ 'Assistant:\n' }}{% endif %}"
)
REFUSALS = (TemplateError, TypeError, ValueError)
# The first templates of LFM2.5 put a string between quotes as it is, so that C:\new reads back with
# a line end in it. Its later ones escape the string.
_QUOTED = re.compile(r"""("'"|'"') \+ arg_value \+ \1""")


def _escaped(quoted: re.Match[str]) -> str:
    mark = quoted[1][1]
    escapes = {"\\": "\\\\", mark: "\\" + mark, "\n": "\\n", "\r": "\\r"}
    calls = "".join(f".replace({old!r}, {new!r})" for old, new in escapes.items())
    return quoted[0].replace("arg_value", "arg_value" + calls)


def call_id(position: int) -> str:
    """Nine letters and digits, as Mistral's templates demand."""
    return f"call{position:05}"


def call_record(*calls: tuple[str, Any], first: int = 0) -> Record:
    """An assistant's turn that makes these calls, each a name and its arguments."""
    listed = [
        {"id": call_id(at), "type": "function", "function": {"name": name, "arguments": arguments}}
        for at, (name, arguments) in enumerate(calls, first)
    ]
    return {"role": "assistant", "content": "", "tool_calls": listed}


def result_record(content: str, name: str, position: int = 0) -> Record:
    return {"role": "tool", "content": content, "name": name, "tool_call_id": call_id(position)}


class StockTemplate:
    """The template that a model came with, or a plain one if it has none.

    Args:
        tokenizer: its template may be one that we exported, which is then unwrapped.
        sets_thinking: whether the template is given ``enable_thinking=True``.
        escapes_strings: whether to mend a template that quotes arguments without escaping them.

    Attributes:
        source: the template's Jinja.
        controls: the tokens that structure a conversation, which log text must not spell.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, *, sets_thinking: bool, escapes_strings: bool
    ) -> None:
        if tokenizer.chat_template is None and tokenizer.eos_token is None:
            raise ActPRMError("the tokenizer has neither a chat template nor an end token")
        self.tokenizer, self._escapes_strings = tokenizer, escapes_strings
        self._options = {"enable_thinking": True} if sets_thinking else {}
        own = tokenizer.chat_template or _FALLBACK_TEMPLATE
        # A tokenizer may hold several templates, and then picks one for each call.
        self._only = (portable.unwrap(own) or own) if isinstance(own, str) else None
        text = str(self._only or own)
        self.controls = {
            token.content
            for token in tokenizer.added_tokens_decoder.values()
            if len(token.content.strip()) > 1 and (token.special or token.content in text)
        }

    @property
    def source(self) -> str:
        return self._only or self.tokenizer.get_chat_template()

    def mended(self, source: str) -> str:
        """A template's Jinja with a fixed date, and with escaped arguments."""
        if self._escapes_strings:
            source = _QUOTED.sub(_escaped, source)
        source = re.sub(r"\bdate_string\b", "fixed_date", source)  # llama-server sets that one.
        return _TODAY.sub(lambda match: json.dumps(_DATE.strftime(match[2])), source)

    def render(
        self,
        records: Sequence[Record],
        *,
        tools: Sequence[Record] = (),
        prompt: bool = False,
        **options: bool,
    ) -> str:
        source = self._only or self.tokenizer.get_chat_template(tools=list(tools) or None)
        return self.tokenizer.apply_chat_template(
            list(records),
            tools=list(tools) or None,
            chat_template=self.mended(source),
            add_generation_prompt=prompt,
            tokenize=False,
            **self._options | options,
        )

    def probe(self, records: Sequence[Record], **options: Any) -> str:
        """The rendering, or "" where the template's answer is that it has no such form."""
        try:
            return self.render(records, **options)
        except REFUSALS:
            return ""

    def controls_in(self, text: str) -> list[tuple[int, str]]:
        """Where each control token starts in a short text, in order."""
        starts = range(len(text))
        return [(at, word) for at in starts for word in self.controls if text.startswith(word, at)]
