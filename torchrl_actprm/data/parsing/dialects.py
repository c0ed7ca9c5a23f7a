"""Messages that are not laid out as OpenAI's, given its keys. Their parts are read later."""

import re
from typing import Any

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm.data.parsing import parts
from torchrl_actprm.data.parsing.findings import Findings
from torchrl_actprm.data.parsing.parts import Part, call_record, read_part, stated_calls, text_of
from torchrl_actprm.data.parsing.tags import tagged_calls
from torchrl_actprm.data.values import (
    Record,
    as_list,
    embedded_or_literal,
    expect,
    first_of,
    get,
    objects,
    type_of,
    without,
)

# Keys that mark a message while its episode is read, and that no log has.
SAME_TURN = "\0ends the turn that the message before it began"
ANSWER = "\0is the result of the action before it, which may be a call or text"
_SKIPPED_ITEMS = ["mcp_list_tools", "mcp_approval_request", "mcp_approval_response"]
_SKIPPED_ITEMS += ["compaction", "compaction_summary", "compaction_trigger", "context_compaction"]
_ITEMS = ("reasoning", "agent_message", *parts.CALL_ITEMS, *parts.RESULT_ITEMS, *_SKIPPED_ITEMS)
_LANGCHAIN_TYPES = ("human", "ai", "system", "tool", "function", "chat")
_LANGCHAIN_ONLY = ("type", "id", "additional_kwargs", "response_metadata", "usage_metadata")
_LANGCHAIN_CALLS = ("tool_calls", "invalid_tool_calls", "tool_call_chunks", "artifact")
_THINK = re.compile(r"\s*<think>(.*?)</think>(.*)", re.S)


def _langchain_fields(record: Record) -> tuple[str, Record] | None:
    """The type and fields that ``model_dump``, ``messages_to_dict`` or ``dumpd`` wrote."""
    match record:
        case {"type": "constructor", "id": [*_, kind], "kwargs": {"content": _} as fields}:
            pass
        case {"type": kind, "data": {"content": _} as fields}:
            pass
        case _:
            kind, fields = record.get("type"), record
    kind = str(kind).lower().removesuffix("chunk").removesuffix("message")
    typed = kind in _LANGCHAIN_TYPES and "content" in fields
    return (kind, fields) if typed and (kind == "chat" or "role" not in record) else None


def is_message(record: Any) -> bool:
    if not isinstance(record, dict):
        return False
    keyed = bool({"role", "from", "parts"} & set(map(str.lower, record)))
    return keyed or type_of(record) in ("message", *_ITEMS) or bool(_langchain_fields(record))


def _langchain(kind: str, fields: Record) -> Record:
    raw = get(fields, "additional_kwargs", dict) or {}
    calls = [
        call_record(call.get("name"), call["args"], call.get("id")) if "args" in call else call
        for call in objects(fields, "tool_calls") + objects(fields, "invalid_tool_calls")
    ]
    kept = without(fields, *_LANGCHAIN_ONLY, *_LANGCHAIN_CALLS)
    message = {key: value for key, value in kept.items() if value is not None}
    message["role"] = fields.get("role") if kind == "chat" else kind
    if calls := calls or objects(raw, "tool_calls"):
        message |= {"tool_calls": calls, "content": message.get("content") or None}
    wanted = ("reasoning_content",) if calls else ("function_call", "reasoning_content")
    return message | {key: raw[key] for key in wanted if raw.get(key)}


def _call_turn(message: Record) -> Record:
    """A message whose role says that its text is calls, as in ShareGPT and ms-swift."""
    turn = message | {"role": "assistant", "content": None, SAME_TURN: True}
    stated = message.get("content")
    if isinstance(stated, str) and (thought := _THINK.match(stated)):
        turn["reasoning_content"], stated = thought[1].strip(), thought[2]
    if isinstance(stated, str) and embedded_or_literal(stated) is stated:
        narration, calls = tagged_calls(stated, {})
        if calls:
            return turn | {"content": narration or None, "tool_calls": calls}
    return turn | {"tool_calls": stated_calls(stated)}


def _smolagents_calls(message: Record, found: Findings) -> list[Record]:
    """The framework lists a turn's calls after it. For a block of code that is only an echo."""
    text = (text_of(message.get("content")) or "").removeprefix("Calling tools:")
    calls = objects({"content": embedded_or_literal(text)}, "content")
    if any(first_of(call, "function.name") == "python_interpreter" for call in calls):
        found.rewrites["echoes of code that had just been run were left out"] += 1
        return []
    return [{"role": "assistant", "tool_calls": calls, SAME_TURN: True}]


def _gemini_part(logged: Any, found: Findings) -> list[Part]:
    """Its keys are in the REST API's camel case or in the SDK's snake case."""
    if not isinstance(logged, dict):
        return read_part(logged, found)
    part = {re.sub("_(.)", lambda m: m[1].upper(), key): value for key, value in logged.items()}
    if (code := get(part, "executableCode", dict)) is not None:
        found.rewrites[parts.SERVER_CALLS] += 1
        return [Part("call", call_record("code_execution", code))]
    if (text := get(part, "text", str)) is not None:
        return [Part("thought" if part.get("thought") else "text", text, glued=True)]
    has_content = any(v is not None and not k.startswith("thought") for k, v in part.items())
    return read_part(part, found) if has_content else []


def _vercel_ui_parts(logged: list[Record], found: Findings) -> list[Any]:
    """A UI message of the Vercel AI SDK has many steps, whose calls each hold their result."""
    ordered, results, step = list[Any](), list[Record](), None
    for part in (each for each in logged if not type_of(each).startswith(parts.UNSEEN_PARTS)):
        kind = type_of(part)
        if kind == "tool-invocation":
            part = expect(part.get("toolInvocation"), "'toolInvocation'", dict)
        is_call = "toolCallId" in part and kind not in ("tool-call", "tool-result")
        if not is_call or part.get("step") != step:
            ordered, results, step = ordered + results, [], part.get("step")
        if is_call:
            ordered.append({"toolName": kind.removeprefix("tool-")} | part | {"type": "tool-call"})
            if part.get("state") == "output-denied":
                reason = first_of(part, "approval.reason")
                part = part | {"output": reason or "The call was denied."}
            if part.keys() & {"output", "result", "errorText"}:
                results.append(part | {"type": "tool-result"})
        elif kind == "reasoning":
            ordered += parts.thought_parts(first_of(part, "text", "reasoning"), found)
        elif kind != "step-start":
            ordered.append(part)
    return ordered + results


def _responses_item(item: Record, found: Findings) -> list[Record]:
    """An item of the Responses API. An agent's message comes from another agent."""
    if (kind := item["type"]) in _SKIPPED_ITEMS:
        found.notes[f"items of type {kind!r} were left out"] += 1
        return []
    if kind not in _ITEMS:
        raise ActPRMError(f"an item of type {kind!r} is not supported")
    if kind == "agent_message":
        return [{"role": "user", "content": first_of(item, "content", "message")}]
    marks = {key: item[key] for key in ("weight", "loss") if key in item}
    role = "tool" if kind in parts.RESULT_ITEMS else "assistant"
    return [{"role": role, "content": [without(item, *marks)]} | marks]


def _has_args(call: Any) -> bool:
    return isinstance(call, dict) and "args" in call and ("id" in call or "type" in call)


def read_dialect(message: Record, found: Findings) -> tuple[str, list[Record]]:
    """The name of the message's dialect, and the messages that it amounts to."""
    role, logged = type_of(message, "role").strip().lower(), as_list(message.get("parts"))
    if "from" in message and "role" not in message:
        names = {"from": "role", "value": "content"}
        return "sharegpt", read_dialect({names.get(k, k): v for k, v in message.items()}, found)[1]
    if role == "tool_response":
        return "swift", [message | {"role": "tool"}]
    if role in ("function_call", "tool_call"):
        return "swift", [_call_turn(message)]
    if role == "tool-response":
        return "smolagents", [message | {"role": "user", ANSWER: True}]
    if role == "tool-call":
        return "smolagents", _smolagents_calls(message, found)
    if (typed := _langchain_fields(message)) is not None:
        return "langchain", [_langchain(*typed)]
    has_args = any(map(_has_args, as_list(message.get("tool_calls"))))
    if role and (message.get("additional_kwargs") or has_args):
        return "langchain", [_langchain("chat", message)]
    if any(type_of(p) and ("content" in p or "tool_call" in p["type"]) for p in logged):
        found.recognise("otel-messages")
        content = [part for each in logged for part in read_part(each, found)]
        return "otel-messages", [without(message, "parts", "finish_reason") | {"content": content}]
    if any(map(type_of, logged)) or message.get("toolInvocations"):
        calls = objects(message, "toolInvocations")
        older = [{"type": "tool-invocation", "toolInvocation": call} for call in calls]
        older += [{"type": "text", "text": message["content"]}] if message.get("content") else []
        content = _vercel_ui_parts(objects(message, "parts") or older, found)
        rest = without(message, "parts", "toolInvocations", "reasoning")
        return "vercel", [rest | {"content": content}]
    if message.get("parts") is not None and message.get("content") is None:
        found.recognise("gemini")
        content = [part for each in logged for part in _gemini_part(each, found)]
        return "gemini", [without(message, "parts") | {"role": role or "user", "content": content}]
    if "role" not in message and "type" in message:
        return "responses", _responses_item(message, found)
    return "openai", [message]
