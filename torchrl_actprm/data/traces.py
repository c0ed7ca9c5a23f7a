"""Episodes as lines for a trainer: in either view, with fields or with everything inline."""

import re
import warnings
from collections.abc import Iterator
from dataclasses import replace

from torchrl_actprm._errors import ActPRMWarning, check_choice
from torchrl_actprm.data import tool_calls
from torchrl_actprm.data.conversation import Episode, Message, ToolCall
from torchrl_actprm.data.credentials import without_credentials
from torchrl_actprm.data.formats.canonical import episode_record
from torchrl_actprm.data.hindsight import with_hindsight
from torchrl_actprm.data.reply import View
from torchrl_actprm.data.tasks import task_of
from torchrl_actprm.data.values import Record, dumps

THOUGHT_OPENING, THOUGHT_CLOSING = "Thought:", "\nAction:\n"
BREAK = "\u200b"
# No tokenizer is at hand here, so these are the shapes that control tokens have.
_CONTROL = re.compile(
    r"<(?=\|\w+\|>|\uff5c|/?(?:s|think|tool_call|tool_response)>|(?:start|end)_of_turn>)|\[(?=/?INST\])"
)


def one_line(thought: str) -> str:
    """A thought as it follows its label. A line end would close it."""
    return "".join(f" {line}" for line in thought.strip().split("\n") if line)


def _escape(text: str) -> str:
    return _CONTROL.sub(rf"\g<0>{BREAK}", text)


def _call_text(call: ToolCall) -> str:
    escaped = replace(call, arguments=_escape(dumps(tool_calls.arguments_of(call))))
    return tool_calls.fallback_call(_escape(call.name), tool_calls.arguments_of(escaped))


def _content(message: Message) -> str:
    text = _escape(message.content or "")
    if message.role == "tool":
        return tool_calls.fallback_result(text)
    if message.tool_calls:
        text = "\n".join(map(_call_text, message.tool_calls))
    if message.role != "assistant" or (thought := message.logged_thought) is None:
        return text
    return THOUGHT_OPENING + one_line(_escape(thought)) + THOUGHT_CLOSING + text


def inline_messages(episode: Episode) -> list[Record]:
    turns = [("user" if m.role == "tool" else m.role, _content(m)) for m in episode.messages]
    if episode.tools:
        listing = tool_calls.fallback_tools([_escape(tool) for tool in episode.tools])
        turns.insert(int(bool(turns) and turns[0][0] == "system"), ("system", listing))
    records: list[Record] = []
    for role, content in turns:
        if records and records[-1]["role"] == role != "assistant":
            records[-1]["content"] += "\n\n" + content
        else:
            records.append({"role": role, "content": content})
    return records


def read_inline_reply(text: str) -> Message:
    """A reply in the inline form, or one that opens with a ``<think>`` block."""
    text, thought = text.strip(), None
    for opening, closing in ((THOUGHT_OPENING, THOUGHT_CLOSING.rstrip()), ("<think>", "</think>")):
        if text.startswith(opening) and closing in text:
            thought, text = map(str.strip, text.removeprefix(opening).split(closing, 1))
            break
    content, calls = tool_calls.read_calls(text, tool_calls.FALLBACK_OPENER)
    said = (content or None) if calls else content
    return Message("assistant", said, thought=thought, tool_calls=calls)


def _hindsight_steps(episode: Episode) -> Iterator[Episode]:
    past = [replace(m, trained=m.role != "assistant") for m in episode.messages]
    for index in episode.step_indices:
        if (action := episode.messages[index]).logged_thought:
            messages = (*with_hindsight(past[:index], action, ()), action)
            name = None if episode.id is None else f"{episode.id}/{index}"
            task = task_of(episode).name if episode.task_id is None else episode.task_id
            yield replace(episode, messages=messages, id=name, task_id=task)


def lines_of(episode: Episode, *, view: View, inline: bool) -> str:
    check_choice("view", view, View)
    episodes = [episode] if view == "state" else list(_hindsight_steps(episode))
    if not inline:
        records = [episode_record(without_credentials(each)) for each in episodes]
    elif view == "state":
        if not all(message.trained or message.is_blank for message in episode.messages):
            message = "inline traces cannot mark turns as context, so a trainer will learn them too"
            warnings.warn(message, ActPRMWarning, stacklevel=2)
        records = [{"messages": inline_messages(episode)}]
    else:
        records = [{"prompt": m[:-1], "completion": m[-1:]} for m in map(inline_messages, episodes)]
    return "".join(dumps(record) + "\n" for record in records)
