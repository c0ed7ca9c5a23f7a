"""A streamed reply, logged as server-sent events or as a list of chunks, joined into a response."""

import re
from typing import Any

from torchrl_actprm.data.values import Record, embedded, first_of, get, listed, objects, type_of

_EVENTS = re.compile(r"\s*(?:(?:event|id|retry)?:.*\s+)*data: ?(?:\{|\[DONE)|\{.*\}\r?\n\{")
_DATA = re.compile(r"^(?:data: ?)?(\{.*)", re.M)
_CHUNK = ("choices.0.delta", "candidates", "done", "sequence_number", "prompt_filter_results")
_TEXTS = ("content", "reasoning_content", "reasoning", "refusal", "arguments", "text", "thinking")
_BROKEN = "error"  # The reason that a stream gets if it has no end.


def _add(total: Record, delta: Record) -> None:
    """Texts grow, calls grow by their index, and other fields keep their first value."""
    for key, value in delta.items():
        if key == "tool_calls":
            calls = total.setdefault(key, [])
            for call in objects(delta, key):
                same = [c for c in calls if "index" in call and c.get("index") == call["index"]]
                if not same:
                    calls.append({})
                _add((same or calls)[-1], call)
        elif isinstance(value, dict) and isinstance(total.get(key), dict | None):
            _add(total.setdefault(key, {}), value)
        elif key in (*_TEXTS, "partial_json") and isinstance(value, str):
            total[key] = (get(total, key, str) or "") + value
        elif value is not None:
            total.setdefault(key, value)


def _last(chunks: list[Record], *paths: str) -> Any:
    return next(filter(None, (first_of(chunk, *paths) for chunk in reversed(chunks))), None)


def _anthropic(events: list[Record]) -> Record:
    blocks: dict[str, Record] = {}
    for event in events:
        if delta := ("index" in event and get(event, "content_block", dict)) or get(
            event, "delta", dict
        ):
            _add(blocks.setdefault(str(event.get("index")), {}), delta)
    blocks.pop("None", None)
    content = [b | {"input": b.get("partial_json") or b.get("input")} for b in blocks.values()]
    reason = _last(events, "delta.stop_reason") or _BROKEN
    return {"role": "assistant", "content": content, "stop_reason": reason}


def joined(response: Any) -> Any:
    """The response that a stream amounts to. Anything else is returned as it is."""
    is_text = isinstance(response, str) and _EVENTS.match(response) is not None
    logged = map(embedded, _DATA.findall(response)) if is_text else listed(response)
    chunks = [chunk for chunk in logged if isinstance(chunk, dict)]
    kinds = set(map(type_of, chunks))
    if "message_start" in kinds:
        return _anthropic(chunks)
    if kinds & {"response.created", "response.completed"}:  # The last event holds all of it.
        done = [c.get("item") for c in chunks if type_of(c) == "response.output_item.done"]
        whole = get({"response": _last(chunks, "response")}, "response", dict) or {}
        ended = {} if "response.completed" in kinds else {"finish_reason": _BROKEN}
        return whole | {"output": whole.get("output") or done} | ended
    if isinstance(response, dict) or all(first_of(chunk, *_CHUNK) is None for chunk in chunks):
        return {"choices": []} if is_text and not response.startswith("{") else response
    if parts := [p for c in chunks for p in listed(first_of(c, "candidates.0.content.parts"))]:
        reason = _last(chunks, "candidates.0.finishReason") or _BROKEN
        return {"content": {"role": "model", "parts": parts}, "finish_reason": reason}
    message: Record = {}
    chunks = [chunk for chunk in chunks if not first_of(chunk, "choices.0.index")]
    for delta in (first_of(chunk, "choices.0.delta", "message") for chunk in chunks):
        _add(message, delta if isinstance(delta, dict) else {})
    reason = _last(chunks, "choices.0.finish_reason", "done_reason", "done") or _BROKEN
    return {"choices": [{"message": {"role": "assistant"} | message, "finish_reason": reason}]}
