"""What a server needs to prompt a model as it was trained, and to parse its replies."""

import re
from collections.abc import Sequence

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm.data import tool_calls
from torchrl_actprm.data.context import HIDDEN, Context
from torchrl_actprm.data.conversation import Message, ToolCall
from torchrl_actprm.data.traces import BREAK
from torchrl_actprm.data.values import Record
from torchrl_actprm.lm.chat import portable
from torchrl_actprm.lm.chat.call_syntax import CALL_SYNTAXES
from torchrl_actprm.lm.chat.forms import USER
from torchrl_actprm.lm.chat.template import SLOT, Template


def _json_call(template: Template) -> list[str] | None:
    """The text around a call's name and arguments, unless the stock template writes the calls."""
    if template.forms.calls.syntax is not None:
        return None
    call = template.action_text(Message("assistant", tool_calls=(ToolCall("NAME", '{"x": 0}'),)))
    if len(pieces := re.split(r'"NAME"|\{"x": 0\}', call)) != 3:
        raise ActPRMError("the chat template's form of a call cannot be exported")
    return pieces


def chat_template(template: Template, context: Context, *, think: bool = True) -> str:
    """A Jinja template that renders as :meth:`Template.prompt` does, after ``context``.

    Where a server sets ``enable_thinking``, the prompt goes on to open the thought, or to skip it.
    """
    forms, stock = template.forms, template.stock
    thoughts, calls = forms.thoughts, forms.calls
    empty = thoughts.opening + thoughts.closing if think or thoughts.native else ""
    asked = stock.probe([USER], prompt=True)
    variables = {
        "history": context.history,
        "observations": context.observations,
        "keep_thoughts": context.keep_thoughts,
        "enable_thinking": asked == stock.probe([USER], prompt=True, enable_thinking=True),
        "native_thoughts": thoughts.native,
        "native_tools": calls.native,
        "has_system": forms.has_system,
        "has_later_system": forms.has_later_system,
        "user_opens": forms.user_opens,
        "alternates": forms.alternates,
        "user_follows": calls.user_follows,
        "thinking": thoughts.opening if think else empty,
        "unthinking": empty,
        "end_label": thoughts.closing.strip() if think and not thoughts.native else "",
        "opened": thoughts.opening if calls.syntax and thoughts.native else "",
        "opening": thoughts.past_opening,
        "closing": thoughts.closing,
        "fillers": thoughts.fillers,
        "call": _json_call(template),
        "question": USER,
        "call_tail": calls.tail,
        "joint": calls.joint,
        "reply_lead": calls.reply_lead,
        "call_lead": (calls.head or "").partition(USER["content"])[2],
        "result": tool_calls.fallback_result(SLOT).split(SLOT),
        "listing": tool_calls.fallback_tools([SLOT]).split(SLOT),
        "hidden": HIDDEN,
        "slot": SLOT,
        "breaker": BREAK,
        "reserved": template.reserved,
    }
    return portable.wrap(stock.mended(stock.source), variables)


def response_template(template: Template, end_tokens: Sequence[str]) -> Record:
    """For transformers' response parser: a reply as a thought, and then calls or content."""
    thoughts, calls = template.forms.thoughts, template.forms.calls
    opening, closing = (re.escape(text.strip()) for text in (thoughts.opening, thoughts.closing))
    if not thoughts.native:
        closing = r"\n" + closing
    content = {"close_pattern": rf"\s*(?:{'|'.join(map(re.escape, end_tokens))})"}
    if calls.reply_lead.strip():
        content["open"] = calls.reply_lead.strip()
    json_syntax = "tagged_json" if calls.opener == tool_calls.FALLBACK_OPENER else "llama"
    return {
        "defaults": {"role": "assistant"},
        # Of the prompt, only a thought that it opens or skips is part of the reply.
        "start_anchor_pattern": rf"\A.*?(?=(?:{opening}\s*(?:{closing}\s*)?)?\Z)",
        "fields": {
            "reasoning_content": {"open_pattern": rf"\A\s*{opening}", "close_pattern": closing},
            "tool_calls": calls.syntax or CALL_SYNTAXES[json_syntax],
            "content": content,
        },
    }
