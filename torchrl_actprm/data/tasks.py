"""What makes two episodes the same task: for splits, for counts, and for "seen in training"."""

import calendar
import re
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import dropwhile, takewhile

from torchrl_actprm._errors import ActPRMWarning
from torchrl_actprm._seeds import derive_seed
from torchrl_actprm.data.conversation import Episode, is_preamble

_CALENDAR = {*calendar.month_name, *calendar.month_abbr, *calendar.day_name, *calendar.day_abbr}


@dataclass(frozen=True, order=True)
class Task:
    """A task's identity.

    Args:
        name: the episode's ``task_id`` or, without one, its opening.
        domain: tells apart the ids of two sources, which may both count from 0. It is the system
            prompt without numbers and dates.
    """

    name: str
    domain: str = ""


def opening_of(episode: Episode) -> str:
    """What was said before the first action that answers a user, past any preamble."""
    opening: list[tuple[str, str | None]] = []
    asked = False
    for message in episode.messages:
        if message.role == "assistant" and asked:
            break
        asked |= message.role == "user" and not is_preamble(message)
        opening.append((message.role, message.content))
    return repr(opening)


def task_of(episode: Episode) -> Task:
    if episode.task_id is None:
        return Task(opening_of(episode))
    system = takewhile(lambda message: message.role == "system", episode.messages)
    words = re.findall(r"[^\W\d]+", " ".join(message.content or "" for message in system))
    return Task(str(episode.task_id), " ".join(word for word in words if word not in _CALENDAR))


def task_ids(episodes: Iterable[Episode]) -> set[str]:
    return {str(episode.task_id) for episode in episodes if episode.task_id is not None}


def _hash(*parts: str) -> str:
    return f"{derive_seed(*parts):016x}"


def _task_hash(task: Task) -> str:
    return _hash("task", task.name, task.domain)


def _label(episode: Episode) -> tuple[str, str]:
    """The id or, without one, what the user said first. Neither says which domain it is of."""
    if episode.task_id is not None:
        return "id", str(episode.task_id)
    said = dropwhile(lambda m: m.role != "user" or is_preamble(m), episode.messages)
    lead = takewhile(lambda message: message.role != "assistant", said)
    return "opening", "\n\n".join(message.content or "" for message in lead)


class SeenTasks:
    """A set of tasks, as the hashes that a run stores in ``tasks.json``."""

    def __init__(self, hashes: Iterable[str] = ()) -> None:
        self.hashes = set(hashes)

    def add(self, episodes: Iterable[Episode]) -> "SeenTasks":
        for episode in episodes:
            for form in (episode, replace(episode, task_id=None)):  # Other logs may lack the id.
                self.hashes |= {_task_hash(task_of(form)), _hash("some domain", *_label(form))}
        return self

    def __contains__(self, episode: Episode) -> bool:
        # Some stored runs have only the labels, which then stand for the task in every domain.
        return bool({_task_hash(task_of(episode)), _hash(*_label(episode))} & self.hashes)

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
