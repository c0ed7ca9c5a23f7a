"""A record that holds a whole episode, in any chat dialect."""

import json
from dataclasses import replace
from itertools import groupby
from typing import Any

from torchrl_actprm._errors import ActPRMError, at
from torchrl_actprm.data.conversation import Episode, Message
from torchrl_actprm.data.formats import text
from torchrl_actprm.data.formats.canonical import check_count, parse_episode, parse_message
from torchrl_actprm.data.formats.messages import Findings, text_of, translate
from torchrl_actprm.data.values import Record, embedded, expect, folded

_UNSEEN = "calls and results of tau2's user, unseen by the agent, were left out"
_LISTS = ("messages", "traj", "conversations", "conversation", "items")
_PAIRS = (("input", "output"), ("prompt", "completion"))
_TRANSCRIPTS = ("text", "trajectory")
_SYSTEM = ("system", "system_prompt", "instructions")
_KEYS = {*_LISTS, *_SYSTEM, *_TRANSCRIPTS, *(key for pair in _PAIRS for key in pair)}
_KEYS |= {"tools", "functions", "id", "task_id", "reward", "success", "format_version"}


def holds_episode(record: Any) -> bool:
    return isinstance(record, dict) and any(key.strip().lower() in _LISTS for key in record)


def _logged(record: Record, found: Findings) -> list[Any]:
    """Take the messages out of the record."""
    lists = {key: value for key in _LISTS if (value := record.pop(key, None)) is not None}
    if len(lists) > 1:
        raise ActPRMError(f"it has both {' and '.join(map(repr, lists))}; keep one")
    if "traj" in lists:
        found.format = "tau-bench"
        if "task_id" in record and "trial" in record:
            record.setdefault("id", f"{record['task_id']}/{record['trial']}")
    for key, value in lists.items():
        messages = expect(embedded(value), repr(key), list)
        for name in filter(record.get, ("response", "completion", "output")):
            found.notes[f"episodes have a {name!r} beside their messages, which is no turn"] += 1
        if (choices := record.pop("choices", None)) is None:
            return messages
        if len(expect(choices, "'choices'", list)) != 1:
            raise ActPRMError("'choices' should hold the one reply that was taken")
        return [*messages, expect(choices[0], "a choice", dict).get("message")]
    for pair in _PAIRS:
        if any(isinstance(record.get(key), list) for key in pair):
            sides = zip(("user", "assistant"), (record.pop(key, None) for key in pair), strict=True)
            return [
                message
                for role, side in sides
                if side is not None
                for message in (
                    side if isinstance(side, list) else [{"role": role, "content": side}]
                )
            ]
    for key in _TRANSCRIPTS:
        if isinstance(value := record.get(key), str) and text.is_transcript(value):
            found.format = "ReAct"
            return text.transcript(record.pop(key))
    raise ActPRMError(f"an episode needs 'messages', but its keys are {sorted(record)}")


def _tool(tool: Any) -> Record:
    if "function" in expect(tool, "a tool", dict):
        return tool
    if tool.get("type", "function") not in ("function", "custom") or "name" not in tool:
        return tool  # A provider's own tool, which has no schema.
    names = {key: "parameters" if key == "input_schema" else key for key in tool if key != "type"}
    return {"type": "function", "function": {name: tool[key] for key, name in names.items()}}


def _tools(record: Record) -> list[Record]:
    listed = [record.pop(key, None) for key in ("tools", "functions")]
    tools = [tool for each in listed if each for tool in expect(embedded(each), "'tools'", list)]
    return [_tool(embedded(tool)) for tool in tools]


def _one_turn(first: Message, second: Message, *, itemised: bool) -> Message | None:
    """Two assistant messages as one, if the first is only the start of the second's turn."""
    started = itemised or first.is_blank or (first.tool_calls and second.tool_calls)
    if not started or first.trained != second.trained:
        return None

    def joined(*texts: str | None) -> str | None:
        return "\n".join(filter(None, texts)) or None

    return replace(
        second,
        content=joined(first.content, second.content),
        thought=joined(first.thought, second.thought),
        tool_calls=first.tool_calls + second.tool_calls,
    )


def _in_call_order(results: list[Message], action: Message, found: Findings) -> list[Message]:
    """Prompts show no ids, so only their order says which call a result answers."""
    calls = action.tool_calls
    by_id = ([call.id for call in calls], [result.tool_call_id for result in results])
    by_name = ([call.name for call in calls], [json.loads(r.extra).get("name") for r in results])
    for asked, answered in (by_id, by_name):
        places: dict[str, list[int]] = {}
        for place, key in reversed(list(enumerate(asked))):
            places.setdefault(str(key), []).append(place)
        order = [free.pop() for key in answered if key and (free := places.get(str(key)))]
        if len(order) == len(results) == len(calls):
            return [result for _, result in sorted(zip(order, results, strict=True))]
    if len(results) != len(calls) or (len(calls) > 1 and any(by_id[1] + by_name[1])):
        found.notes["runs of results do not match the calls before them, and keep their order"] += 1
    return results


def _tidied(messages: list[Message], found: Findings) -> tuple[Message, ...]:
    tidy: list[Message] = []
    for role, run in groupby(messages, key=lambda message: message.role):
        if role == "tool" and tidy:
            tidy += _in_call_order(list(run), tidy[-1], found)
            continue
        for index, message in enumerate(run):
            itemised = found.format in ("OpenAI Responses", "Anthropic")
            follows = index > 0 and role == "assistant"
            if follows and (turn := _one_turn(tidy[-1], message, itemised=itemised)) is not None:
                tidy[-1] = turn
            else:
                tidy.append(message)
    for index, message in enumerate(tidy):
        if message.role == "assistant" and message.trained and message.is_blank:
            found.notes["assistant turns have no text and no call, and are only context"] += 1
            tidy[index] = replace(message, trained=False)
    return tuple(tidy)


def _messages(logged: list[Any], found: Findings) -> tuple[Message, ...]:
    check_count(logged)
    numbered: list[tuple[str, Record]] = []
    for number, each in enumerate(logged, 1):
        with at(place := f"message {number}"):
            numbered += [(place, record) for record in translate(each, found)]
    react = any(
        r["role"] == "assistant" and text.is_react(r.get("content") or "") for _, r in numbered
    )
    messages, marked, parts = list[Message](), Findings(format=""), list[Record]()
    for place, record in numbered:
        with at(place):
            if len(parts) > 1 and parts[0]["role"] == "assistant" and text.is_result(record):
                raise ActPRMError(
                    "the turn before it states an observation too, maybe a made-up one"
                )
            if record["role"] == "assistant":
                parts = text.untag(record, marked, react=react)
            elif record["role"] == "user" and parts:
                parts = text.results_in(record, parts[-1], react=react or marked.format == "ReAct")
            else:
                parts = [record]
            messages += map(parse_message, parts)
    tidy = _tidied(messages, found)
    found.format += f" with {marked.format}" * (marked.format not in ("", found.format))
    return tidy


def read_episode(value: Any, found: Findings) -> Episode:
    """A record with a ``format_version`` is canonical, and so its text is not searched for tags."""
    record = folded({"messages": value} if isinstance(value, list) else value, "an episode", _KEYS)
    if record.get("format_version") is not None:
        found.format = "canonical"
        return parse_episode(record | {"tools": embedded(record.get("tools"))})
    messages = _messages(_logged(record, found), found)
    for key in _SYSTEM:
        if system := text_of(record.pop(key, None), repr(key)):
            stated = Message("system", system)
            opening = [(message.role, message.content) for message in messages[:1]]
            messages = messages if opening == [("system", system)] else (stated, *messages)
    tools = _tools(record)
    return replace(parse_episode(record | {"messages": [], "tools": tools}), messages=messages)


def tau2_records(document: Record, found: Findings) -> list[Any]:
    """The simulations of a tau2 results file, as the agent saw them."""
    info = expect(document.get("info") or {}, "'info'", dict)
    policy = expect(info.get("environment_info") or {}, "'environment_info'", dict).get("policy")
    records = []
    for simulation in expect(document["simulations"], "'simulations'", list):
        if isinstance(simulation, dict) and isinstance(logged := simulation.get("messages"), list):
            seen = [message for message in logged if not _is_users_own(message)]
            found.notes[_UNSEEN] += len(logged) - len(seen)
            reward = expect(simulation.get("reward_info") or {}, "'reward_info'", dict).get(
                "reward"
            )
            simulation = simulation | {"messages": seen, "system": policy, "reward": reward}
        records.append(simulation)
    return records


def _is_users_own(message: Any) -> bool:
    if not isinstance(message, dict):
        return False
    if message.get("role") == "user":
        return bool(message.get("tool_calls"))
    return message.get("requestor") == "user"
