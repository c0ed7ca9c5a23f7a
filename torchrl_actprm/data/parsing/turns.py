"""Messages put in the order and grouping of turns: an action, and then its results."""

import json
from dataclasses import replace
from itertools import groupby

from torchrl_actprm.data.conversation import PREAMBLE, Message
from torchrl_actprm.data.parsing.findings import Findings
from torchrl_actprm.data.values import Record

REWOUND = "turns that the user rewound were left out"


def _one_turn(first: Message, second: Message, *, itemised: bool) -> Message | None:
    """Two assistant messages as one, if the first is only the start of the second's turn."""
    parallel = first.tool_calls and second.tool_calls  # The first call's mask stands for all.
    if not parallel and not ((itemised or first.is_blank) and first.trained == second.trained):
        return None

    def joined(*texts: str | None) -> str | None:
        return "\n".join(filter(None, texts)) or None

    return replace(
        second,
        content=joined(first.content, second.content),
        thought=joined(first.thought, second.thought),
        tool_calls=first.tool_calls + second.tool_calls,
        trained=first.trained and second.trained,
    )


def _in_call_order(results: list[Message], action: Message, found: Findings) -> list[Message]:
    """Prompts show no ids, so only their order says which call a result answers."""
    if len(calls := action.tool_calls) == len(results) == 1:
        return results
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


def as_turns(messages: list[Message], continuing: set[int], found: Findings) -> tuple[Message, ...]:
    """``continuing`` has the indices of the messages that end the turn of the one before."""
    tidy: list[Message] = []
    for role, run in groupby(enumerate(messages), key=lambda each: each[1].role):
        if role == "tool" and tidy:
            tidy += _in_call_order([message for _, message in run], tidy[-1], found)
            continue
        for place, (index, message) in enumerate(run):
            itemised = found.itemised or index in continuing
            follows = place > 0 and role == "assistant"
            if follows and (turn := _one_turn(tidy[-1], message, itemised=itemised)) is not None:
                found.rewrites["assistant messages were joined to the turn that they end"] += 1
                tidy[-1] = turn
            else:
                tidy.append(message)
    for index, message in enumerate(tidy):
        if message.role == "assistant" and message.trained and message.is_blank:
            found.notes["assistant turns have no text and no call, and are only context"] += 1
            tidy[index] = replace(message, trained=False)
    return tuple(tidy)


def with_preamble(messages: list[Record]) -> list[Record]:
    """Of the user messages that open an episode, mark all but the last as its preamble.

    Coding agents send notes on the workspace, or a demonstration, ahead of the task.
    """
    roles = [message.get("role") for message in messages]
    end = next((i for i, r in enumerate(roles) if r not in ("user", "system", "developer")), None)
    users = [index for index, role in enumerate(roles[:end]) if role == "user"]
    return [m | {PREAMBLE: True} if i in users[:-1] else m for i, m in enumerate(messages)]
