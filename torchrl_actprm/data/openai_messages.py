"""Conversations to and from the dicts of OpenAI's chat API."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from torchrl_actprm._errors import ActPRMError, at
from torchrl_actprm.data.conversation import Conversation, Message
from torchrl_actprm.data.formats.canonical import function_call, parse_message
from torchrl_actprm.data.parsing.findings import Findings
from torchrl_actprm.data.parsing.messages import translate
from torchrl_actprm.data.parsing.parts import PLACEHOLDER
from torchrl_actprm.data.parsing.tools import read_tools
from torchrl_actprm.data.tool_calls import fallback_result
from torchrl_actprm.data.values import Record, dumps


def read_conversation(
    messages: Sequence[Mapping[str, Any]], tools: Sequence[Mapping[str, Any]] | None
) -> Conversation:
    if not isinstance(messages, list | tuple) or not messages:
        raise ActPRMError('messages must be a list such as [{"role": "user", "content": "Hi."}]')
    read: list[Message] = []
    for number, record in enumerate(messages, 1):
        with at(f"message {number}"):
            read += map(parse_message, translate(record, Findings()))
            text = read[-1].content if read else None
            if PLACEHOLDER.search(text or "") and not PLACEHOLDER.search(str(record)):
                raise ActPRMError("an image or a file is not supported; the agent reads text")
    return Conversation(tuple(read), tools=tuple(map(dumps, read_tools(list(tools or ())))))


def assistant_record(
    message: Message, turn: int, thought_field: str = "reasoning_content"
) -> Record:
    """An assistant's message. A call without an id gets one from its turn and place."""
    calls = [
        {"id": f"call_{turn}_{place}"} | function_call(call)
        for place, call in enumerate(message.tool_calls)
    ]
    record: Record = {"role": "assistant", "content": message.content or (None if calls else "")}
    record |= {} if message.thought is None else {thought_field: message.thought}
    return record | ({"tool_calls": calls} if calls else {})


def request_of(state: Conversation, thought_field: str) -> Record:
    """The ``messages`` and ``tools`` of a request. Servers refuse a result that names no call."""
    records, waiting, turn = list[Record](), list[str](), 0
    for message in state.messages:
        content = message.content or ""
        if message.role == "assistant":
            records.append(assistant_record(message, turn, thought_field))
            waiting, turn = [call["id"] for call in records[-1].get("tool_calls", ())], turn + 1
        elif message.role != "tool":
            records.append({"role": message.role, "content": content})
        elif waiting:
            named = message.tool_call_id
            waiting.remove(answered := named if named and named in waiting else waiting[0])
            records.append({"role": "tool", "content": content, "tool_call_id": answered})
        else:
            records.append({"role": "user", "content": fallback_result(content)})
    tools = [json.loads(tool) for tool in state.tools]
    return {"messages": records} | ({"tools": tools} if tools else {})
