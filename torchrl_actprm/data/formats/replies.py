"""What a model really replied, out of a logged response. An error or an envelope is no reply."""

import json
import re
from collections import Counter
from contextlib import suppress
from typing import Any

from torchrl_actprm.data.formats.dialects import is_message
from torchrl_actprm.data.formats.masks import cut_mark
from torchrl_actprm.data.formats.streams import joined
from torchrl_actprm.data.values import Record, dumps, embedded, first_of, listed, type_of, without

OTHER_CHOICES = "replies were further choices for one request, and were left out"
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
    notes[OTHER_CHOICES] += len(choices) - 1
    return choices[0]


def _messages(response: Record, notes: Counter[str]) -> list[Any] | None:
    for key, inner in (("choices", "message"), ("candidates", "content")):
        if choices := listed(response.get(key)):
            if isinstance(text := first_of(choices[0], "text"), str):  # The completions API.
                return [{"role": "assistant", "content": text}]
            return listed(first_of(first_choice(choices, notes), inner))
    if is_message(response):
        return [without(response, "usage", "model", "stop_reason", "stop_sequence")]
    for path in ("output.message", "output", "message.message", "message", "content"):
        if any(map(is_message, messages := listed(first_of(response, path)))):
            return messages
    if response.get("tool_calls") or response.keys() & {"content", "usage"} == {"content", "usage"}:
        return [
            {"role": "assistant"} | {key: response.get(key) for key in ("content", "tool_calls")}
        ]
    return None


def replies_in(logged: Any, notes: Counter[str], *, raw: bool = False) -> list[Any]:
    """The messages of a response, which is any vendor's, or only what the model wrote.

    Args:
        logged: the response.
        notes: counts what is left out.
        raw: whether it is a server's own answer. Then an unknown object is not the model's JSON.
    """
    response = joined(decoded(logged))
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
