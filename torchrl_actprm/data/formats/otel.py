"""OpenTelemetry spans of model calls: OTLP JSON, Jaeger's export, or a span a record.

The messages may follow the GenAI conventions, as attributes or as events, or the numbered
attributes of OpenLLMetry and OpenInference.
"""

from collections.abc import Iterator
from typing import Any

from torchrl_actprm.data.formats.requests import chat_record
from torchrl_actprm.data.formats.spans import TRACE, SpanFormat, start_of
from torchrl_actprm.data.parsing.folding import Request
from torchrl_actprm.data.parsing.masks import cut_mark
from torchrl_actprm.data.parsing.replies import first_choice
from torchrl_actprm.data.values import Record, as_list, embedded, first_of, objects, type_of

_BATCHES = ("resourceSpans", "resource_spans", "batches")
_SCOPES = ("scopeSpans", "scope_spans", "instrumentationLibrarySpans")
# These spans repeat the messages of the model calls inside them, or have none.
_NO_CALLS = ("invoke_agent", "invoke_workflow", "create_agent", "execute_tool", "embeddings")
_REASONS = ("gen_ai.response.finish_reasons", "llm.finish_reason")
_MODEL = ("gen_ai.request.model", "llm.model_name")


def _value(value: Any) -> Any:
    """OTLP wraps each value in an object that names its type."""
    if not (isinstance(value, dict) and len(value) == 1):
        return value
    ((kind, inner),) = value.items()
    if kind == "arrayValue":
        return list(map(_value, objects(inner, "values")))
    if kind == "kvlistValue":
        return _attributes(objects(inner, "values"))
    if kind == "intValue" and str(inner).lstrip("-").isdecimal():
        return int(inner)
    return inner if kind in ("stringValue", "boolValue", "doubleValue") else value


def _attributes(logged: Any) -> Record:
    if isinstance(logged := embedded(logged), dict):
        return logged
    pairs = objects({"attributes": logged}, "attributes")
    return {str(pair.get("key")): _value(pair.get("value")) for pair in pairs}


def _numbered(attributes: Record, prefix: str) -> list[Record]:
    """The objects that attributes such as ``PREFIX.0.role`` spell out, in order."""
    items: dict[int, Record] = {}
    for key, value in attributes.items():
        number, _, rest = key.removeprefix(f"{prefix}.").partition(".")
        if key.startswith(f"{prefix}.") and number.isdecimal():
            for wrapper in ("message.", "message_content.", "tool_call.", "function.", "tool."):
                rest = rest.removeprefix(wrapper)
            items.setdefault(int(number), {})[rest] = value
    return [items[number] for number in sorted(items)]


def _numbered_messages(attributes: Record, *prefixes: str) -> Iterator[Record]:
    for fields in (each for prefix in prefixes for each in _numbered(attributes, prefix)):
        calls = _numbered(fields, "tool_calls")
        content = _numbered(fields, "contents") or fields.get("content")
        if isinstance(parts := embedded(content), list) and parts and all(map(type_of, parts)):
            content = parts
        message = {"role": fields.get("role", "assistant"), "content": content}
        message |= {"tool_calls": calls, "tool_call_id": fields.get("tool_call_id")}
        yield message | cut_mark(fields)


def _event_messages(events: list[Record]) -> tuple[list[Any], list[Any]]:
    """The history and the reply, in the conventions that had an event for each message."""
    history, replies = [], []
    for event in events:
        name, fields = type_of(event, "name"), _attributes(event.get("attributes"))
        body = embedded(first_of(fields, "gen_ai.event.content", "body"))
        body = body if isinstance(body, dict) else fields
        if name == "gen_ai.choice":
            reply = embedded(body.get("message"))
            replies.append({"role": "assistant"} | _event_message(reply) | cut_mark(body))
        elif name.startswith("gen_ai.") and name.endswith(".message"):
            history.append({"role": name.split(".")[1]} | _event_message(body))
    return history, replies


def _event_message(body: Any) -> Record:
    if not isinstance(body, dict):
        return {"content": body}
    content = embedded(body.get("content"))
    is_blocks = isinstance(content, list) and all(isinstance(each, dict) for each in content)
    fields = {"tool_calls": objects(body, "tool_calls"), "tool_call_id": body.get("id")}
    return fields | {"content": content if is_blocks else body.get("content")}


def _request(attributes: Record, events: list[Record]) -> tuple[Record, list[Any]]:
    """The body of the request that the span stands for, and the messages of the reply."""
    history, replies = _event_messages(events)
    history = (
        objects(attributes, "gen_ai.input.messages")
        or list(_numbered_messages(attributes, "gen_ai.prompt", "llm.input_messages"))
        or history
    )
    replies = (
        objects(attributes, "gen_ai.output.messages")
        or list(_numbered_messages(attributes, "gen_ai.completion", "llm.output_messages"))
        or replies
    )
    functions = _numbered(attributes, "llm.request.functions")
    tools = (
        attributes.get("gen_ai.tool.definitions")
        or [each | {"parameters": embedded(each.get("parameters"))} for each in functions]
        or [each.get("json_schema") for each in _numbered(attributes, "llm.tools")]
    )
    system = embedded(attributes.get("gen_ai.system_instructions"))
    return {"messages": history, "tools": tools, "system": system}, replies


class OpenTelemetry(SpanFormat):
    name, label = "otel", "OpenTelemetry"

    def matches(self, record: Any) -> bool:
        if not isinstance(record, dict) or "role" in record:
            return False
        batches = first_of(record, *_BATCHES)
        batched = isinstance(batches, list) and any(
            isinstance(each, dict) and each.keys() & {*_SCOPES} for each in batches[:1]
        )
        spans = record.keys() & {"spans", "attributes"} or {"tags", "spanID"} <= record.keys()
        return batched or (bool(spans) and first_of(record, *TRACE) is not None)

    def contents(self, record: Record) -> list[Any] | None:
        if not record.keys() & {*_BATCHES, "spans"}:
            return None
        batches = [each for key in _BATCHES for each in objects(record, key)]
        scopes = [each for batch in batches for key in _SCOPES for each in objects(batch, key)]
        spans = [span for holder in (record, *scopes) for span in objects(holder, "spans")]
        return sorted(spans, key=start_of)

    def piece(self, record: Record) -> tuple[int, Request] | None:
        attributes = _attributes(first_of(record, "attributes", "tags"))
        events = objects(record, "events")
        for event in events:
            if event.get("name") == "gen_ai.client.inference.operation.details":
                attributes = attributes | _attributes(event.get("attributes"))
        if attributes.get("gen_ai.operation.name") in _NO_CALLS:
            return None
        request, replies = _request(attributes, events)
        if not (request["messages"] and replies) and first_of(attributes, *_MODEL) is None:
            return None
        several = first_of(attributes, "gen_ai.request.choice.count", "gen_ai.request.n") or 1
        if replies and (several != 1 or all(each.get("finish_reason") for each in replies)):
            replies = [first_choice(replies, self.file.notes)]
        reason = next(iter(as_list(embedded(first_of(attributes, *_REASONS)))), None)
        replies = [each | cut_mark({"finish_reason": reason}) for each in replies]
        session = first_of(attributes, "gen_ai.conversation.id", "session.id")
        span = record | {"attributes": attributes}
        return self.place_span(span, chat_record(request, replies), replies, session)
