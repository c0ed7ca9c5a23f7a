"""The Agent Trajectory Interchange Format, which Harbor writes."""

from collections.abc import Iterator
from typing import Any

from torchrl_actprm.data.formats.base import LogFormat
from torchrl_actprm.data.parsing.parts import call_record, result_record, text_of
from torchrl_actprm.data.values import Record, first_of, get, objects, type_of, without


def _messages(step: Record) -> Iterator[Record]:
    source = type_of(step, "source").strip().lower()
    calls = [
        call_record(call.get("function_name"), call.get("arguments"), call.get("tool_call_id"))
        for call in objects(step, "tool_calls")
    ]
    message = {"role": "assistant" if source == "agent" else source, "content": step.get("message")}
    if source == "agent":
        # A copied step belongs to another trajectory, and one without a model call is scripted.
        is_context = step.get("is_copied_context") or step.get("llm_call_count") == 0
        message |= {"reasoning_content": step.get("reasoning_content"), "tool_calls": calls}
        message |= {"weight": 0} if is_context else {}
    yield message
    for result in objects(get(step, "observation", dict) or {}, "results"):
        if calls:
            yield result_record(result.get("content") or "", result.get("source_call_id"))
        elif result.get("content"):
            yield {"role": "user", "content": text_of(result["content"])}


class ATIF(LogFormat):
    """A subagent's embedded trajectory is an episode of its own."""

    name, label = "atif", "ATIF"
    lists_messages = False

    def matches(self, record: Any) -> bool:
        return type_of(record, "schema_version").upper().startswith("ATIF")

    def episodes(self, record: Record) -> Iterator[Record]:
        yield without(record, "steps", "agent", "subagent_trajectories") | {
            "id": first_of(record, "trajectory_id", "session_id"),
            "tools": first_of(record, "agent.tool_definitions"),
            "messages": [each for step in objects(record, "steps") for each in _messages(step)],
        }
        for inner in objects(record, "subagent_trajectories"):
            yield from self.episodes(inner)
