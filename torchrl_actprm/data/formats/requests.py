"""A gateway's log: a record for each call of a model, with its request and its response."""

from typing import Any

from torchrl_actprm.data.formats.base import GroupedFormat
from torchrl_actprm.data.formats.chat import parse_record
from torchrl_actprm.data.parsing.columns import episode_names, id_text, snake_case, value_at
from torchrl_actprm.data.parsing.dialects import is_message
from torchrl_actprm.data.parsing.findings import Findings
from torchrl_actprm.data.parsing.folding import Request, Thread
from torchrl_actprm.data.parsing.replies import decoded, has_failed, replies_in
from torchrl_actprm.data.values import Record, as_list, embedded, first_of, type_of, without

_REQUESTS = ("request", "request_body", "requestBody", "proxy_server_request", "input", "inputs")
_RESPONSES = ("response", "response_body", "responseBody", "output", "outputs")
_HISTORIES = ("messages", "contents", "input", "prompt")
_SETTINGS = ["system", "instructions", "systemInstruction", "system_instruction", "config"]
_SETTINGS += ["tools", "functions", "toolConfig", "previous_response_id"]
NO_REPLY = "requests failed, were blocked, or have no logged messages, and were left out"


def chat_record(request: Any, replies: list[Any], response: Any = None) -> Record | None:
    """A request and its replies as one conversation, or ``None`` if either is missing."""
    body = decoded(request)
    if not isinstance(body, dict) or is_message(body):
        body = {"messages": [body] if isinstance(body, dict) else body}
    if not (history := first_of(body, *_HISTORIES)) or not replies:
        return None
    history = history if isinstance(history, list) else [{"role": "user", "content": history}]
    # The Responses API echoes the instructions and the tools.
    echo = response if type_of(response, "object") == "response" else {}
    fields = {key: value for key in _SETTINGS if (value := body.get(key) or echo.get(key))}
    fields |= {"response_id": echo["id"]} if "id" in echo else {}
    return fields | {"contents" if "contents" in body else "messages": history + replies}


def _has_history(value: Any) -> bool:
    return bool(first_of(value, *_HISTORIES[:3]))


class RequestFormat(GroupedFormat):
    """A format whose records are calls of a model. Each holds its history, so one may be lost."""

    repeats_history = True

    def place(
        self, record: Record, chat: Record, replies: list[Any], session: Any, trace: Any
    ) -> tuple[int, Request]:
        """The thread of the conversation that was made from this record, and its request."""
        options, columns = self.file.options, self.file.columns
        named = options.named(record, "episode", "task", "system", "reward")
        lost = (role for role in named if value_at(chat, getattr(columns, role)) is None)
        chat = chat | {getattr(columns, role): named[role] for role in lost}
        episode, turns = parse_record(chat, found := Findings(options)), 1
        if len(replies) > 1 or isinstance(first_of(replies, "0.content", "0.parts"), list):
            alone = parse_record({"messages": replies}, Findings(options))
            turns = max(1, len(alone.action_indices))
        reply_id = id_text(first_of(chat, "response_id", "id"))
        request = Request(
            episode=episode,
            found=found,
            replies=turns,
            traced=not isinstance(self, Requests),
            session=id_text(named.get("episode", session)) or None,
            trace=id_text(trace) or None,
            reply_id=reply_id if reply_id.startswith("resp") else None,
            follows=id_text(chat.get("previous_response_id")) or None,
        )
        return self.file.threads.place(request)

    def group(self, name: int) -> Thread:
        return Thread(name, self.file.threads.survey)


class Requests(RequestFormat):
    name, label = "requests", ""

    def _exchange_keys(self, record: Record) -> tuple[str, str] | None:
        """The keys of the request and the response, where the record is not itself a chat."""
        answer = next((key for key in _RESPONSES if key in record), None)
        if asked := next((k for k in _REQUESTS if _has_history(decoded(record.get(k)))), None):
            return (asked, answer or "response") if answer or has_failed(record) else None
        if answer is None or "messages" not in record:
            return None
        response = decoded(record[answer])
        is_reply = is_message(response) or first_of(response, "choices") is not None
        return ("messages", answer) if is_reply or "call_type" in record else None

    def matches(self, record: Any) -> bool:
        if not isinstance(record, dict):
            return False
        replied = first_of(record, "choices", "candidates") is not None and _has_history(record)
        paired = any(isinstance(record.get(key), list) for key in ("input", "output"))
        paired &= "input" in record and "output" in record and "messages" not in record
        # When the user names this format, a record's last message is its reply.
        named = self.file.options.format == self.name and _has_history(record)
        return replied or paired or named or self._exchange_keys(record) is not None

    def piece(self, record: Record) -> tuple[int, Request] | None:
        chat: Record | None = record
        holders, replies = [record], as_list(record.get("output"))
        if (keys := self._exchange_keys(record)) is not None:
            body, response = decoded(record[keys[0]]), record.get(keys[1])
            replies = replies_in(response, self.file.notes, raw=keys[1].startswith("response"))
            failed = has_failed(record) or has_failed(embedded(response))
            chat = None if failed else chat_record(body, replies, decoded(response))
            chat = None if chat is None else without(record, *keys, "messages") | chat
            holders += [body] if isinstance(body, dict) else []
        if chat is None or record.get("choices") == []:
            self.note(NO_REPLY)
            return None
        holders += [m for each in holders if isinstance(m := embedded(each.get("metadata")), dict)]
        fields = {key: value for each in reversed(holders) for key, value in each.items() if value}
        traces = [name for name in episode_names(fields) if snake_case(name).startswith("trace")]
        session = first_of(fields, *(name for name in episode_names(fields) if name not in traces))
        session = self.file.options.named(fields, "episode").get("episode", session)
        return self.place(record, chat, replies, session, first_of(fields, *traces))
