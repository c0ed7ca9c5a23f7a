"""Rules and acknowledgements that open many episodes alike, and so are not their task.

The user's messages in such a preamble are marked, so that splits and prompts take the next user
message as the task. Finding one needs several episodes, so the first few are held back.
"""

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm.data.conversation import PREAMBLE, Episode, Message, is_preamble
from torchrl_actprm.data.parsing.findings import Findings
from torchrl_actprm.data.values import dumps

Read = tuple[Episode, Findings]
_Transcript = tuple[tuple[str, str | None, str | None, bool], ...]
_Preambles = dict[_Transcript, _Transcript]  # By the opening of the episodes that have them.
_MOST_HELD = 64


def _transcript(messages: Iterable[Message]) -> _Transcript:
    return tuple((m.role, m.content, m.thought, m.trained) for m in messages)


def _opening(episode: Episode) -> _Transcript:
    """The messages up to the first reply to a user, if that is plain and a user speaks next."""
    messages = episode.messages
    for index, message in enumerate(messages[1:-1], 1):
        if message.tool_calls or is_preamble(messages[index - 1]):
            break
        if message.role == "assistant" and messages[index - 1].role == "user":
            return _transcript(messages[: index + 1]) if messages[index + 1].role == "user" else ()
    return ()


def _shared_start(episodes: list[Episode], *, masked: bool) -> _Transcript:
    """What the episodes have in common, if it ends where their users ask different things."""
    if len({episode.task_id for episode in episodes}) == 1 and episodes[0].task_id is not None:
        return ()
    for index, messages in enumerate(zip(*(e.messages for e in episodes), strict=False)):
        if len(set(_transcript(messages))) > 1:
            asks = all(message.role == "user" for message in messages)
            return _transcript(episodes[0].messages[:index]) if asks else ()
        common = messages[0]
        if common.tool_calls or (masked and common.role == "assistant" and common.trained):
            break
    return ()


def _mark_preamble(read: Read, known: _Preambles) -> Read:
    episode, found = read
    preamble = known.get(_opening(episode), ()) if known else ()
    head, rest = episode.messages[: len(preamble)], episode.messages[len(preamble) :]
    if not preamble or _transcript(head) != preamble or not rest:
        return read
    found.rewrites["episodes open with a shared preamble, and their task follows it"] += 1
    marked = (
        replace(m, extra=dumps(json.loads(m.extra) | {PREAMBLE: True})) if m.role == "user" else m
        for m in head
    )
    return replace(episode, messages=(*marked, *rest)), found


def _find_preambles(held: list[Read], known: _Preambles, *, all_alike: bool) -> None:
    groups: dict[_Transcript, list[Episode]] = {}
    for episode, _ in held:
        groups.setdefault(_opening(episode), []).append(episode)
    for opening, episodes in groups.items():
        masked = bool(opening) and not opening[-1][-1]
        is_new = opening and opening not in known and len(known) < _MOST_HELD
        if (
            (masked or all_alike)
            and is_new
            and (preamble := _shared_start(episodes, masked=masked))
        ):
            known[opening] = preamble


def with_preambles(reads: Iterable[Read]) -> Iterator[Read]:
    """A preamble's replies are masked, or else every episode from the log's start has it."""
    known: _Preambles = {}
    held: list[Read] = []
    first: _Transcript | None = None
    all_alike = True

    def release() -> Iterator[Read]:
        _find_preambles(held, known, all_alike=all_alike)
        yield from (_mark_preamble(read, known) for read in held)
        held.clear()

    try:
        for episode, found in reads:
            opening = _opening(episode)
            first = opening if first is None else first
            unnamed = episode.task_id is None and found.format != "canonical"
            all_alike &= bool(opening) and opening == first and unnamed
            held.append((episode, found))
            undecided = (oldest := _opening(held[0][0])) and oldest not in known
            if not (undecided and (all_alike or not oldest[-1][-1])) or len(held) == _MOST_HELD:
                yield from release()
                all_alike = False
    except ActPRMError:
        yield from release()
        raise
    yield from release()
