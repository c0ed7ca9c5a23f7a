"""What makes two episodes the same task: for splits, for counts, and for "seen in training".

Episodes share a task if they have the same ``task_id`` or, without one, open with the same
messages. Copies of one conversation always do, whatever their ids. The date and the time in a
system prompt never tell tasks apart.
"""

import calendar
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import dropwhile, takewhile

from torchrl_actprm._errors import ActPRMWarning
from torchrl_actprm._seeds import derive_seed
from torchrl_actprm.data.conversation import Episode, as_text, is_preamble

_CALENDAR = {*calendar.month_name, *calendar.month_abbr, *calendar.day_name, *calendar.day_abbr}
_CLOCK = re.compile(
    r"\d+(?:[-/.]\d+){2}\S*|\d+:\d\d\S*(?: [AaPp][Mm])?|\b\d{10,13}\b"
    rf"|(?:\d+\w* )?\b(?:{'|'.join(sorted(_CALENDAR - {''}))})\b[ ,.]*(?:\d+\w*\b(?!:)[ ,]*){{0,2}}"
)
_LONGEST_GREETING = 120  # Characters.


@dataclass(frozen=True, order=True)
class Task:
    """A task's identity, as far as one episode can tell it.

    Args:
        name: the episode's ``task_id`` or, without one, its opening.
        domain: tells apart the ids of two sources, which may both count from 0. It is the system
            prompt without numbers and dates.
    """

    name: str
    domain: str = ""


def opening_of(episode: Episode, *, replies: int = 0, clock: bool = False) -> str:
    """What was said before the first action that answers a user, past any preamble.

    Args:
        episode: the log.
        replies: go past this many such actions, which are left out.
        clock: whether to keep the dates and times in the system prompt.
    """
    opening: list[tuple[str, str | None]] = []
    asked = False
    for message in episode.messages:
        if message.role == "assistant" and asked:
            if (replies := replies - 1) < 0:
                break
            continue
        asked |= message.role == "user" and not is_preamble(message)
        text = message.content
        if message.role == "system" and text and not clock:
            text = _CLOCK.sub("", text)
        opening.append((message.role, text))
    return repr(opening)


def _domain(episode: Episode) -> str:
    system = takewhile(lambda message: message.role == "system", episode.messages)
    words = re.findall(r"[^\W\d]+", " ".join(message.content or "" for message in system))
    return " ".join(word for word in words if word not in _CALENDAR)


def task_of(episode: Episode) -> Task:
    if episode.task_id is None:
        return Task(opening_of(episode))
    return Task(str(episode.task_id), _domain(episode))


def _request(episode: Episode) -> str:
    """What the user said first."""
    said = dropwhile(lambda m: m.role != "user" or is_preamble(m), episode.messages)
    lead = takewhile(lambda message: message.role != "assistant", said)
    return "\n\n".join(message.content or "" for message in lead)


def _openings(episodes: Sequence[Episode]) -> list[str]:
    """A short request that most of the episodes open with is a greeting. The task comes next."""
    requests = list(map(_request, episodes))
    greetings = {
        text
        for text, count in Counter(requests).items()
        if count > max(1, len(episodes) / 2) and len(text) <= _LONGEST_GREETING
    }
    return [
        opening_of(episode, replies=int(request in greetings))
        for episode, request in zip(episodes, requests, strict=True)
    ]


def _hash(*parts: str) -> str:
    return f"{derive_seed(*parts):016x}"


def _conversation_hash(episode: Episode) -> str:
    said = (as_text(message) for message in episode.messages if message.role != "system")
    return _hash("conversation", _domain(episode), *said)


def task_names(episodes: Sequence[Episode]) -> list[str]:
    """A name for each episode's task, whatever their order.

    An id names one task even if its system prompt varies, so that no split can divide it.
    """
    names = [
        opening if episode.task_id is None else str(episode.task_id)
        for episode, opening in zip(episodes, _openings(episodes), strict=True)
    ]
    merged = {name: name for name in names}

    def root(name: str) -> str:
        while merged[name] != name:
            merged[name] = merged[merged[name]]
            name = merged[name]
        return name

    first_copies: dict[str, str] = {}
    for episode, name in zip(episodes, names, strict=True):
        if episode.messages:
            pair = root(name), root(first_copies.setdefault(_conversation_hash(episode), name))
            merged[max(pair)] = min(pair)
    return list(map(root, names))


def task_ids(episodes: Iterable[Episode]) -> set[str]:
    return {str(episode.task_id) for episode in episodes if episode.task_id is not None}


def _label(episode: Episode) -> tuple[str, str]:
    """The id or, without one, what the user said first. Neither says which domain it is of."""
    if episode.task_id is None:
        return "opening", _request(episode)
    return "id", str(episode.task_id)


class SeenTasks:
    """A set of tasks, as the hashes that a run stores in ``tasks.json``."""

    def __init__(self, hashes: Iterable[str] = ()) -> None:
        self.hashes = set(hashes)

    def add(self, episodes: Sequence[Episode]) -> "SeenTasks":
        for episode, opening in zip(episodes, _openings(episodes), strict=True):
            # The opening is kept even beside an id, as other logs may lack the id.
            self.hashes |= {_conversation_hash(episode), _hash("task", opening, "")}
            if opening == opening_of(episode):
                self.hashes.add(_hash("some domain", "opening", _request(episode)))
            if episode.task_id is not None:
                self.hashes.add(_hash("task", str(episode.task_id), _domain(episode)))
                self.hashes.add(_hash("some domain", *_label(episode)))
        return self

    def __contains__(self, episode: Episode) -> bool:
        tasks = [task_of(episode)]
        if episode.task_id is None:
            tasks += Task(opening_of(episode, replies=1)), Task(opening_of(episode, clock=True))
        hashes = {_hash("task", task.name, task.domain) for task in tasks}
        # Some stored runs have only the labels, which then stand for the task in every domain.
        return bool({*hashes, _conversation_hash(episode), _hash(*_label(episode))} & self.hashes)

    def has_id(self, task_id: str) -> bool:
        """Whether a task has this id, in any domain."""
        return bool({_hash("some domain", "id", task_id), _hash("id", task_id)} & self.hashes)

    def unseen(self, episodes: Iterable[Episode]) -> list[Episode]:
        """The episodes of other tasks, with a warning if some differ only in their domain."""
        unseen = [episode for episode in episodes if episode not in self]
        if alike := sum(_hash("some domain", *_label(e)) in self.hashes for e in unseen):
            message = (
                f"{alike} episodes have the id or the request of a trained task under another "
                "system prompt, and count as new tasks; leave them out if they are not"
            )
            warnings.warn(message, ActPRMWarning, stacklevel=3)
        return unseen
