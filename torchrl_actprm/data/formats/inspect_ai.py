"""The evaluation logs of Inspect, in which each epoch of a sample is an episode."""

from collections.abc import Iterator
from typing import Any

from torchrl_actprm.data.formats.base import LogFormat
from torchrl_actprm.data.parsing.columns import number_of
from torchrl_actprm.data.parsing.masks import cut_mark
from torchrl_actprm.data.parsing.parts import Part, call_record, result_record
from torchrl_actprm.data.values import Record, expect, first_of, get, objects, type_of

_GRADES = {"C": 1.0, "P": 0.5, "I": 0.0, "N": 0.0}
_TOOL_FIELDS = ("name", "description", "parameters")
_ATTACHMENT = "attachment://"


def _resolved(value: Any, attachments: Record) -> Any:
    """Inspect stores a long text once, and refers to it."""
    if isinstance(value, dict):
        return {key: _resolved(each, attachments) for key, each in value.items()}
    if isinstance(value, list):
        return [_resolved(each, attachments) for each in value]
    if isinstance(value, str) and value.startswith(_ATTACHMENT):
        return attachments.get(value.removeprefix(_ATTACHMENT), value)
    return value


class Inspect(LogFormat):
    name, label = "inspect", "Inspect"

    def matches(self, record: Any) -> bool:
        if not isinstance(record, dict):
            return False
        return _is_log(record) or {"epoch", "target", "input", "messages"} <= record.keys()

    def contents(self, record: Record) -> list[Any] | None:
        if not _is_log(record):
            return None
        self.note("Inspect logs hold no samples", not record.get("samples"))
        return objects(record, "samples")

    def episodes(self, record: Record) -> Iterator[Record]:
        attachments = get(record, "attachments", dict) or {}
        offers = [objects(event, "tools") for event in objects(record, "events")]
        tools = _resolved(next(filter(None, reversed(offers)), []), attachments)
        logged = get(record, "scores", dict) or {}
        scores = {name: expect(s, "a score", dict).get("value") for name, s in logged.items()}
        scores = {name: _GRADES.get(str(value), value) for name, value in scores.items()}
        messages = _resolved(objects(record, "messages"), attachments)
        outputs = (event.get("output") for event in (record, *objects(record, "events")))
        cut = {str(first_of(o, "choices.0.message.id")): cut_mark(o) for o in outputs}
        yield {
            "id": f"{record.get('id')}/{record.get('epoch')}",
            "reward": self._reward(scores, failed=bool(record.get("error"))),
            "scores": scores,
            "tools": [{key: tool[key] for key in _TOOL_FIELDS if key in tool} for tool in tools],
            "messages": [self._message(m) | cut.get(type_of(m, "id"), {}) for m in messages],
        }

    def _reward(self, scores: Record, *, failed: bool) -> float | None:
        if not scores:
            return 0.0 if failed else None
        first, *others = scores
        if others and self.file.columns.reward is None:
            self.note(f"samples took the score {first!r}; for another, --reward-column scores.NAME")
        return number_of(scores[first])

    def _parts(self, part: Any) -> list[Any]:
        if type_of(part) == "reasoning":
            thought = part.get("summary") if part.get("redacted") else part.get("reasoning")
            self.note("encrypted thoughts were left out", not thought)
            return [Part("thought", str(thought))] if thought else []
        if type_of(part) == "tool_use":
            call = call_record(part.get("name"), part.get("arguments"), part.get("id"))
            result = result_record(first_of(part, "error", "result"), part.get("id"))
            return [Part("call", call), Part("result", result)]
        return [part]

    def _message(self, logged: Record) -> Record:
        content, role = logged.get("content"), logged.get("role")
        if role == "tool":
            error = get(logged, "error", dict)
            content = content if error is None else f"Error: {error.get('message')}"
            name = logged.get("function")
            return result_record(content, logged.get("tool_call_id"), name=name, failed=error)
        if isinstance(content, list):
            content = [each for part in content for each in self._parts(part)]
        calls = [
            call_record(call.get("function"), call.get("arguments"), call.get("id"))
            for call in objects(logged, "tool_calls")
        ]
        # A reply that came with the data set is an example, and not the model's own.
        given = {"weight": 0} if role == "assistant" and logged.get("source") == "input" else {}
        return {"role": role, "content": content, "tool_calls": calls} | given


def _is_log(record: Record) -> bool:
    return isinstance(record.get("eval"), dict) and {"version", "status"} <= record.keys()
