"""Traces, in which some spans are calls of a model: Langfuse's and the OpenAI Agents SDK's."""

from typing import Any

from torchrl_actprm.data.formats.requests import NO_REPLY, RequestFormat, chat_record
from torchrl_actprm.data.parsing.folding import Request
from torchrl_actprm.data.parsing.replies import decoded, has_failed, replies_in
from torchrl_actprm.data.values import Record, as_list, embedded, first_of, get, objects, type_of

TRACE = ("traceId", "traceID", "trace_id", "context.trace_id")
_SPAN = ("spanId", "spanID", "span_id", "context.span_id", "id")
_PARENT = ["parentSpanId", "parent_span_id", "parent_id", "references.0.spanID"]
_PARENT += ["parentObservationId", "parent_observation_id"]
_START = ("startTimeUnixNano", "start_time_unix_nano", "startTime", "start_time")
_SESSION = ("sessionId", "session_id")


def start_of(span: Record) -> tuple[int, str]:
    """Sorts ISO times, and numbers of any length."""
    text = str(first_of(span, *_START))
    return len(text) if text.isdecimal() else 0, text


class SpanFormat(RequestFormat):
    """Only an innermost call is a request. The span around it repeats its messages."""

    lists_messages = False

    def place_span(
        self, span: Record, chat: Record | None, replies: list[Any], session: Any
    ) -> tuple[int, Request] | None:
        if chat is None or has_failed(span):
            self.note(NO_REPLY)
            return None
        trace, survey = first_of(span, *TRACE), self.file.threads.survey
        if (parent := first_of(span, *_PARENT)) is not None:
            survey.parents.add(f"{trace}/{parent}")
        survey.calls.add(own := f"{trace}/{first_of(span, *_SPAN)}")
        if own in survey.parents:
            self.note("spans only wrap other calls of a model, and were left out")
            return None
        named = chat | {"id": trace if session is None else session}
        return self.place(span, named, replies, session, trace)


def _with_tools(chat: Record) -> Record:
    """Langfuse's LangChain handler logs schemas as tool messages, and a tool's name as a role."""
    tools, messages, called = [], [], set[str]()
    for message in objects(chat, "messages"):
        role, content = type_of(message, "role"), message.get("content")
        if role == "tool" and type_of(content) == "function" and "tool_call_id" not in message:
            tools.append(content)
            continue
        messages.append(message | {"role": "tool", "name": role} if role in called else message)
        called |= {type_of(c.get("function", c), "name") for c in objects(message, "tool_calls")}
        called -= {"", "user", "assistant", "system"}
    return chat | {"messages": messages, "tools": chat.get("tools") or tools}


class Langfuse(SpanFormat):
    name, label = "langfuse", "Langfuse"

    def matches(self, record: Any) -> bool:
        first = next(iter(as_list(embedded(first_of(record, "observations")))), record)
        timed = isinstance(first, dict) and first.keys() & {"startTime", "start_time"}
        return bool(timed) and type_of(first).isupper() and first_of(first, *TRACE) is not None

    def contents(self, record: Record) -> list[Any] | None:
        if "observations" not in record:
            return None
        trace = get(record, "trace", dict) or record
        scores = [score for score in get(trace, "scores", list) or () if isinstance(score, dict)]
        shared = {
            "sessionId": first_of(trace, *_SESSION),
            "scores": {str(score.get("name")): score.get("value") for score in scores},
        }
        return sorted((each | shared for each in objects(record, "observations")), key=start_of)

    def piece(self, record: Record) -> tuple[int, Request] | None:
        if record.get("type") != "GENERATION":
            return None
        replies = replies_in(output := record.get("output"), self.file.notes)
        if (chat := chat_record(record.get("input"), replies, decoded(output))) is not None:
            chat = _with_tools(chat) if "messages" in chat else chat
            chat |= {"scores": record["scores"]} if record.get("scores") else {}
        return self.place_span(record, chat, replies, first_of(record, *_SESSION))


class OpenAIAgents(SpanFormat):
    name, label = "openai-agents", "OpenAI Agents SDK"

    def matches(self, record: Any) -> bool:
        return type_of(record, "object") in ("trace", "trace.span")

    def piece(self, record: Record) -> tuple[int, Request] | None:
        if first_of(record, "span_data.type") not in ("generation", "response"):
            return None
        output = first_of(record, "span_data.output", "span_data.response")
        replies = replies_in(output, self.file.notes)
        chat = chat_record(first_of(record, "span_data.input"), replies, output)
        return self.place_span(record, chat, replies, None)
