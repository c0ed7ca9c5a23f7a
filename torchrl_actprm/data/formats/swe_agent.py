"""The trajectories of SWE-agent and mini-swe-agent, whose actions are calls or code blocks."""

from typing import Any

from torchrl_actprm.data.conversation import PREAMBLE
from torchrl_actprm.data.formats.base import LogFormat
from torchrl_actprm.data.parsing.masks import cut_mark
from torchrl_actprm.data.parsing.outcomes import looks_like_outcome
from torchrl_actprm.data.parsing.turns import with_preamble
from torchrl_actprm.data.values import Record, first_of, get, objects, type_of, without

_BULKY = ("history", "trajectory", "messages", "replay_config", "info")
_BOOKKEEPING = ("thought", "action", "agent", "message_type", "tool_call_ids", "cache_control")


def _episode(record: Record, messages: list[Record], name: str) -> Record:
    """Of ``info``, which holds whole patches and settings, only the outcome is kept."""
    info = {k: v for k, v in (get(record, "info", dict) or {}).items() if looks_like_outcome(k)}
    instance = record.get("instance_id")
    names = {"id": name if instance is None else instance, "task_id": instance}
    return names | without(record, *_BULKY) | {"info": info, "messages": with_preamble(messages)}


def _history_item(item: Record) -> Record:
    message, text, thought = without(item, *_BOOKKEEPING), item.get("content"), item.get("thought")
    if ids := get(item, "tool_call_ids", list):
        message["tool_call_id"] = ids[0]
    if item.get("is_demo"):
        message |= {"weight": 0} if item.get("role") == "assistant" else {PREAMBLE: True}
    # The logged thought is the reply without its action, as SWE-agent's own parser divided them.
    if item.get("tool_calls") or not (isinstance(text, str) and isinstance(thought, str)):
        return message
    if text.startswith(thought) and (action := text.removeprefix(thought).strip()):
        message |= {"content": action, "reasoning_content": thought.strip() or None}
    return message


def _published_item(item: Record) -> Record:
    """In Nebius's data sets, ``mask`` is true for the turns to train on."""
    weight = {"weight": 0} if item.get("mask") is False else {}
    message = {"role": item.get("role"), "content": first_of(item, "text", "system_prompt")}
    return message | (weight if item.get("role") == "ai" else {})


class SWEAgent(LogFormat):
    name, label, markup = "swe-agent", "SWE-agent", frozenset({"code", "tags"})
    lists_messages = False

    def matches(self, record: Any) -> bool:
        match record:
            case {"history": [{"role": _, "agent": _}, *_]}:
                return True
            case {"history": [{"role": _}, *_], "trajectory": _}:
                return True
            case {"trajectory": [{"role": _, "text": _, "mask": _}, *_]}:
                return True
        return False

    def episodes(self, record: Record) -> list[Record]:
        if "history" in record:
            messages = list(map(_history_item, objects(record, "history")))
        else:
            messages = list(map(_published_item, objects(record, "trajectory")))
            record = {"resolved": get(record, "target", bool)} | record
        return [_episode(record, messages, self.file.stem)]


class MiniSWEAgent(LogFormat):
    name, markup = "mini-swe-agent", frozenset({"code", "tags"})

    def matches(self, record: Any) -> bool:
        messages = record.get("messages") if isinstance(record, dict) else record
        last = messages[-1] if isinstance(messages, list) and messages else None
        exits = type_of(last, "role") == "exit"
        return exits or type_of(record, "trajectory_format").startswith("mini-swe-agent")

    def episodes(self, record: Any) -> list[Record]:
        record = {"messages": record} if isinstance(record, list) else record
        messages = []
        for message in objects(record, "messages"):
            if message.get("object") == "response":
                messages += objects(message, "output")
            elif message.get("role") != "exit":  # The harness's last word, which no model saw.
                response = first_of(message, "extra.response")
                messages.append(without(message, "extra") | cut_mark(response))
        return [_episode(record, messages, self.file.stem)]
