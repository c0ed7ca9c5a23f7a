"""What a model really replied, out of a logged response or stream. An error is no reply."""

import json
import re
from collections import Counter
from contextlib import suppress
from typing import Any

from torchrl_actprm.data.parsing.dialects import is_message
from torchrl_actprm.data.parsing.masks import cut_mark
from torchrl_actprm.data.values import (
    Record,
    as_list,
    dumps,
    embedded,
    first_of,
    get,
    objects,
    type_of,
    without,
)

_EVENTS = re.compile(r"\s*(?:(?:event|id|retry)?:.*\s+)*data: ?(?:\{|\[DONE)|\{.*\}\r?\n\{")
_DATA = re.compile(r"^(?:data: ?)?(\{.*)", re.M)
_CHUNK = ("choices.0.delta", "candidates", "done", "sequence_number", "prompt_filter_results")
_GROWING = ("content", "reasoning_content", "reasoning", "refusal", "arguments", "text", "thinking")
_UNFINISHED = "error"  # The reason that a stream gets if it has no end.
_OTHER_CHOICES = "replies were further choices for one request, and were left out"
_BODIES = ("body", "inputBodyJson", "outputBodyJson")
_STATUS = ["status_code", "statusCode", "status", "http_status", "response_status", "level"]
_STATUS += ["status.code", "status.status_code"]
_ERROR = re.compile(r"[45]\d\d|(status_code_)?error|fail(ed|ure)?")
_ERROR_PAGE = re.compile(
    r"\s*(<!doctype html|<html|upstream (connect|request)|(?-i:\w+(Error|Exception)):|"
    r"(\d+ )?(bad gateway|internal server error|service unavailable|gateway time-?out)\W*$)",
    re.I,
)
_ENVELOPE = {"usage", "usageMetadata", "promptFeedback", "choices", "candidates", "headers"}


def _add_delta(total: Record, delta: Record) -> None:
    """Texts grow, calls grow by their index, and other fields keep their first value."""
    for key, value in delta.items():
        if key == "tool_calls":
            calls = total.setdefault(key, [])
            for call in objects(delta, key):
                same = [c for c in calls if "index" in call and c.get("index") == call["index"]]
                if not same:
                    calls.append({})
                _add_delta((same or calls)[-1], call)
        elif isinstance(value, dict) and isinstance(total.get(key), dict | None):
            _add_delta(total.setdefault(key, {}), value)
        elif key in (*_GROWING, "partial_json") and isinstance(value, str):
            total[key] = (get(total, key, str) or "") + value
        elif value is not None:
            total.setdefault(key, value)


def _last(chunks: list[Record], *paths: str) -> Any:
    return next(filter(None, (first_of(chunk, *paths) for chunk in reversed(chunks))), None)


def _join_anthropic(events: list[Record]) -> Record:
    blocks: dict[str, Record] = {}
    for event in events:
        start = get(event, "content_block", dict) if "index" in event else None
        if delta := start or get(event, "delta", dict):
            _add_delta(blocks.setdefault(str(event.get("index")), {}), delta)
    blocks.pop("None", None)
    content = [b | {"input": b.get("partial_json") or b.get("input")} for b in blocks.values()]
    reason = _last(events, "delta.stop_reason") or _UNFINISHED
    return {"role": "assistant", "content": content, "stop_reason": reason}


def _join_stream(response: Any) -> Any:
    """The response that a stream amounts to. Anything else is returned as it is."""
    is_text = isinstance(response, str) and _EVENTS.match(response) is not None
    logged = map(embedded, _DATA.findall(response)) if is_text else as_list(response)
    chunks = [chunk for chunk in logged if isinstance(chunk, dict)]
    kinds = set(map(type_of, chunks))
    if "message_start" in kinds:
        return _join_anthropic(chunks)
    if kinds & {"response.created", "response.completed"}:  # The last event holds all of it.
        done = [c.get("item") for c in chunks if type_of(c) == "response.output_item.done"]
        whole = get({"response": _last(chunks, "response")}, "response", dict) or {}
        ended = {} if "response.completed" in kinds else {"finish_reason": _UNFINISHED}
        return whole | {"output": whole.get("output") or done} | ended
    if isinstance(response, dict) or all(first_of(chunk, *_CHUNK) is None for chunk in chunks):
        return {"choices": []} if is_text and not response.startswith("{") else response
    if parts := [p for c in chunks for p in as_list(first_of(c, "candidates.0.content.parts"))]:
        reason = _last(chunks, "candidates.0.finishReason") or _UNFINISHED
        return {"content": {"role": "model", "parts": parts}, "finish_reason": reason}
    message: Record = {}
    chunks = [chunk for chunk in chunks if not first_of(chunk, "choices.0.index")]
    for delta in (first_of(chunk, "choices.0.delta", "message") for chunk in chunks):
        _add_delta(message, delta if isinstance(delta, dict) else {})
    reason = _last(chunks, "choices.0.finish_reason", "done_reason", "done") or _UNFINISHED
    return {"choices": [{"message": {"role": "assistant"} | message, "finish_reason": reason}]}


def decoded(value: Any) -> Any:
    """A body that was logged as JSON text, once or twice, or inside an HTTP envelope."""
    if isinstance(value, str) and value.startswith(('"[', '"{')):
        with suppress(json.JSONDecodeError):  # Then it is a reply that opens with a quotation.
            value = json.loads(value)
    if isinstance(value := embedded(value), dict) and (body := first_of(value, *_BODIES)):
        return embedded(body)
    return value


def has_failed(record: Any) -> bool:
    """Whether a request's record, its span or its response states an error."""
    statuses = (str(first_of(record, key)).lower() for key in _STATUS)
    return bool(first_of(record, "error")) or any(map(_ERROR.fullmatch, statuses))


def first_choice(choices: list[Any], notes: Counter[str]) -> Any:
    notes[_OTHER_CHOICES] += len(choices) - 1
    return choices[0]


def _messages(response: Record, notes: Counter[str]) -> list[Any] | None:
    for key, inner in (("choices", "message"), ("candidates", "content")):
        if choices := as_list(response.get(key)):
            if isinstance(text := first_of(choices[0], "text"), str):  # The completions API.
                return [{"role": "assistant", "content": text}]
            return as_list(first_of(first_choice(choices, notes), inner))
    if is_message(response):
        return [without(response, "usage", "model", "stop_reason", "stop_sequence")]
    for path in ("output.message", "output", "message.message", "message", "content"):
        if any(map(is_message, messages := as_list(first_of(response, path)))):
            return messages
    if response.get("tool_calls") or response.keys() & {"content", "usage"} == {"content", "usage"}:
        said = {key: response.get(key) for key in ("content", "tool_calls")}
        return [{"role": "assistant"} | said]
    return None


def replies_in(logged: Any, notes: Counter[str], *, raw: bool = False) -> list[Any]:
    """The messages of a response, which is any vendor's, or only what the model wrote.

    Args:
        logged: the response.
        notes: counts what is left out.
        raw: whether it is a server's own answer. Then an unknown object is not the model's JSON.
    """
    response = _join_stream(decoded(logged))
    if isinstance(response, list) and len(response) == 1 and first_of(response[0], "object"):
        response = response[0]
    if isinstance(response, dict) and (messages := _messages(response, notes)) is not None:
        failed = {"finish_reason": "error"} if has_failed(response) else cut_mark(response)
        return [each | failed if isinstance(each, dict) else each for each in messages]
    if isinstance(response, dict) and (raw or response.get("error") or response.keys() & _ENVELOPE):
        return []
    if isinstance(response, list) and all(map(is_message, response)):
        return response
    if isinstance(response, list) and all(type_of(p) or type_of(p, "toolName") for p in response):
        return [{"role": "assistant", "content": [{"type": "tool-call"} | p for p in response]}]
    text = response if raw else logged
    if text in (None, "", {}) or (raw and isinstance(text, str) and _ERROR_PAGE.match(text)):
        return []
    return [{"role": "assistant", "content": text if isinstance(text, str) else dumps(text)}]
