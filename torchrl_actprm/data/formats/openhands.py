"""OpenHands' event streams: a saved trajectory, or the ``history`` in an evaluation's output."""

from collections.abc import Iterator
from typing import Any

from torchrl_actprm.data.formats.base import LogFormat
from torchrl_actprm.data.parsing.masks import cut_mark
from torchrl_actprm.data.parsing.parts import call_record, result_record, result_text
from torchrl_actprm.data.values import Record, as_list, first_of, get, objects, type_of, without

_LISTS = ("history", "trajectory", "events")
_SILENT = ("null", "agent_state_changed", "change_agent_state", "ConversationStateUpdateEvent")
_RESULTS = ("ObservationEvent", "AgentErrorEvent", "UserRejectObservation")
_SHOWN = {"working_dir": "Current working directory", "py_interpreter_path": "Python interpreter"}
_REPLY_FIELDS = ("content", "reasoning_content", "tool_calls")
_NOT_BY_THE_MODEL = ("recall", "condensation", "condensation_request")


def is_event(event: Any) -> bool:
    if isinstance(event, list):  # Early versions logged pairs of an action and its observation.
        event = next(iter(event), None)
    if not isinstance(event, dict) or "source" not in event:
        return False
    shapes = ({"action", "args"}, {"observation", "extras"})
    return type_of(event, "kind").endswith("Event") or any(s <= event.keys() for s in shapes)


def _events(record: Any) -> list[Any]:
    lists = [record.get(key) for key in _LISTS] if isinstance(record, dict) else [record]
    return next((e for e in lists if isinstance(e, list) and any(map(is_event, e[:1]))), [])


class OpenHands(LogFormat):
    name, label, markup = "openhands", "OpenHands", frozenset({"tags"})
    lists_messages = False

    def matches(self, record: Any) -> bool:
        return bool(_events(record))

    def episodes(self, record: Any) -> list[Record]:
        flat = [e for each in _events(record) for e in (each if isinstance(each, list) else [each])]
        self._tools: Any = None
        self._calls: set[str] = set()
        messages = [
            message
            for event in objects({"history": flat}, "history")
            for message in (self._sdk_event(event) if "kind" in event else self._event(event))
        ]
        fields = without(record, *_LISTS, "instance", "metrics") if isinstance(record, dict) else {}
        instance = fields.get("instance_id")
        names = {"id": self.file.stem if instance is None else instance, "task_id": instance}
        return [names | fields | {"tools": self._tools, "messages": messages}]

    def _leave_out(self, kind: Any) -> None:
        self.note(f"OpenHands events of the kind {kind!r} were left out", kind not in _SILENT)

    def _event(self, event: Record) -> Iterator[Record]:
        action, arguments = event.get("action"), get(event, "args", dict) or {}
        logged = get(event, "tool_call_metadata", dict) or {}
        identity = str(logged.get("tool_call_id", event.get("id" if action else "cause")))
        if action is None and identity in self._calls and event.get("observation") not in _SILENT:
            yield result_record(_as_shown(event.get("content"), event.get("extras")), identity)
        elif action == "system":
            self._tools = arguments.get("tools")
            yield {"role": "system", "content": arguments.get("content")}
        elif action == "message":
            role = "assistant" if event.get("source") == "agent" else "user"
            images = {"images": arguments["image_urls"]} if arguments.get("image_urls") else {}
            yield {"role": role, "content": arguments.get("content")} | images
        elif event.get("source") != "agent" or action in (None, *_SILENT, *_NOT_BY_THE_MODEL):
            self._leave_out(action or event.get("observation"))
        elif choices := objects(get(logged, "model_response", dict) or {}, "choices"):
            # Each call of one reply is an event, and each such event holds the whole reply.
            if identity not in self._calls:
                reply = get(choices[0], "message", dict) or {}
                self._calls |= {str(call.get("id")) for call in objects(reply, "tool_calls")}
                said = {key: reply.get(key) for key in _REPLY_FIELDS}
                yield {"role": "assistant"} | said | cut_mark(choices[0])
        else:
            self._calls.add(identity)
            call = call_record(action, without(arguments, "thought"), identity)
            yield {"role": "assistant", "content": arguments.get("thought"), "tool_calls": [call]}

    def _sdk_event(self, event: Record) -> Iterator[Record]:
        kind = event["kind"]
        if kind == "SystemPromptEvent":
            self._tools = [t for t in objects(event, "tools") if "function" in t] or None
            content = [event.get("system_prompt"), *as_list(event.get("dynamic_context"))]
            yield {"role": "system", "content": content}
        elif kind == "MessageEvent":
            message = get(event, "llm_message", dict) or {}
            content = as_list(message.get("content")) + objects(event, "extended_content")
            fields = {key: message.get(key) for key in ("role", "reasoning_content")}
            yield fields | {"content": content}
        elif kind == "ActionEvent":
            call = get(event, "tool_call", dict) or {}
            function = get(call, "function", dict) or call
            stated = call_record(function.get("name"), function.get("arguments"), call.get("id"))
            said = {"content": event.get("thought"), "tool_calls": [stated]}
            yield {"role": "assistant", "reasoning_content": event.get("reasoning_content")} | said
        elif kind in _RESULTS:
            seen = get(event, "observation", dict) or event
            text = first_of(seen, "content", "output", "error", "rejection_reason")
            yield result_record(_as_shown(text or "", seen), event.get("tool_call_id"))
        else:
            self._leave_out(kind)


def _as_shown(output: Any, fields: Any) -> Any:
    """A command's output, with what OpenHands adds to it before the model sees it."""
    if (code := first_of(fields, "metadata.exit_code", "exit_code")) is None:
        return output
    before, after = (type_of(fields.get("metadata"), key) for key in ("prefix", "suffix"))
    lines = [before + (result_text(output) or "") + after]
    for key, label in _SHOWN.items():
        if value := first_of(fields, f"metadata.{key}"):
            lines.append(f"[{label}: {value}]")
    return "\n".join(lines if code == -1 else [*lines, f"[Command finished with exit code {code}]"])
