"""A message a record: chat messages in JSONL or a JSON list, and a help desk's table."""

from collections import defaultdict
from functools import lru_cache
from typing import Any, NamedTuple

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm.data.formats.base import LogFile
from torchrl_actprm.data.formats.rows import NAME_THE_EPISODES, RowFormat
from torchrl_actprm.data.parsing import speakers
from torchrl_actprm.data.parsing.columns import (
    Columns,
    cell_text,
    episode_names,
    find,
    id_text,
    may_name_episode,
)
from torchrl_actprm.data.parsing.dialects import is_message
from torchrl_actprm.data.parsing.findings import Findings
from torchrl_actprm.data.parsing.messages import ROLES
from torchrl_actprm.data.parsing.ordering import AmbiguousDates
from torchrl_actprm.data.parsing.outcomes import VERDICTS, looks_like_outcome, reward_of
from torchrl_actprm.data.values import Record, type_of

_STEP = ["message_index", "sequence", "seq", "position", "turn", "turn_id", "turn_index", "step"]
_STEP += ["created_at", "timestamp", "sent_at", "datetime", "date_time", "created", "sent"]


@lru_cache(maxsize=256)
def _keys(header: tuple[str, ...], columns: Columns) -> tuple[list[str], list[str], str | None]:
    """Those that may name a row's episode, those that order it, and the one with its reward."""
    named = find(header, columns.episode, ())
    episodes = episode_names(header) if columns.episode is None else [named]
    step = find(header, columns.step, _STEP)
    steps = [step] if step or columns.step else [find(header, None, [n]) for n in ("date", "time")]
    reward = find(header, columns.reward, ("reward", *VERDICTS, "kto_tag"))
    return [e for e in episodes if e and not columns.one_episode], [s for s in steps if s], reward


def _step_text(row: Record, steps: list[str]) -> str:
    return " ".join(cell_text(row[key]) for key in steps).strip()


class _Row(NamedTuple):
    message: Record
    step: str
    reward: float | None


def _splitting_key(messages: list[Record]) -> str | None:
    """An id under which these messages would fall into several whole conversations."""
    roles: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for message in messages:
        role = cell_text(message.get(find(message, None, speakers.ROLE_NAMES) or "type")).lower()
        for key in filter(may_name_episode, message):
            roles[key][cell_text(message[key])].add(ROLES.get(role, role))
    whole = {key: sum({"user", "assistant"} <= r for r in by.values()) for key, by in roles.items()}
    return next((key for key, count in whole.items() if count > 1), None)


class MessageRows(RowFormat):
    name, label = "messages", ""

    def __init__(self, file: LogFile) -> None:
        super().__init__(file)
        self._key: str | None = None
        self._noted: set[str] = set()

    def matches(self, record: Any) -> bool:
        if isinstance(record, list):
            return self._lists_rows(record)
        if not isinstance(record, dict):
            return False
        row = self.with_named_fields(record)
        return speakers.speaks(row, self.file.columns) or is_message(record)

    def _lists_rows(self, rows: list[Any]) -> bool:
        """Whether a list is a table, and not simply the messages of one episode."""
        if not rows or not all(isinstance(row, dict) for row in rows) or not self.matches(rows[0]):
            return False
        columns = self.file.columns
        episodes, steps, reward = _keys(tuple(rows[0]), columns)
        stated = columns.episode is not None or columns.agents is not None
        several = any(len({id_text(row.get(key)) for row in rows}) > 1 for key in episodes[:1])
        renamed = speakers.renamed(rows[0], self.file.options) != rows[0]
        tabular = bool(episodes and (steps or reward))
        return stated or several or renamed or tabular or _splitting_key(rows) is not None

    def contents(self, record: Any) -> list[Any] | None:
        return record if isinstance(record, list) else None

    def _note_once(self, text: str) -> None:
        self.note(text, text not in self._noted)
        self._noted.add(text)

    def _episode_name(self, row: Record, episodes: list[str]) -> str:
        key = self._key if self._key in episodes else next(iter(episodes), None)
        if not (name := self.episode_of(row, key)):
            if self._key is not None:
                raise ActPRMError(f"its {self._key!r} is empty")
            return name
        self._key = key
        for other in (other for other in episodes if other != key):
            self._note_once(f"files have rows that were grouped by {key!r}, and not by {other!r}")
        return name

    def piece(self, record: Record) -> tuple[str, Record] | None:
        row, columns = self.with_named_fields(record), self.file.columns
        episodes, steps, reward = _keys(tuple(row), columns)
        role = find(row, columns.role, speakers.ROLE_NAMES)
        if self.is_total(row, role, find(row, columns.text, speakers.TEXT_NAMES)):
            return None
        name = self._episode_name(row, episodes)
        if speakers.is_internal(row):
            self.note(speakers.INTERNAL)
            return None
        for key in (key for key in row if key != reward and looks_like_outcome(key)):
            self._note_once(f"files have {key!r}, which may be an outcome; see --reward-column")
        self.file.order.see(_step_text(row, steps))
        return name, row

    def parse(self, row: Record) -> _Row:
        _, steps, reward = _keys(tuple(row), self.file.columns)
        outcome = reward_of(cell_text(row[reward]), reward) if reward else None
        return _Row(speakers.chat_message(row, self.file.options), _step_text(row, steps), outcome)

    def _ordered(self, rows: list[_Row], found: Findings) -> list[_Row]:
        if not all(steps := [row.step for row in rows]):
            return rows
        try:
            order = self.file.order.sort(steps)
        except ActPRMError as error:
            if isinstance(error, AmbiguousDates) or self.file.columns.step is not None:
                raise
            found.notes["episodes have times that cannot be read, and keep the file's order"] += 1
            return rows
        said = [(row.step, text) for row in rows if (text := type_of(row.message, "content"))]
        found.notes["rows repeat another's time and text"] += len(said) - len(set(said))
        found.notes["episodes had rows out of order, which were sorted"] += order != sorted(order)
        return [rows[index] for index in order]

    def assemble(self, name: str, rows: list[_Row], found: Findings) -> Record:
        messages, columns = [row.message for row in self._ordered(rows, found)], self.file.columns
        is_named = name or columns.one_episode or columns.episode
        if not is_named and (key := _splitting_key(messages)):
            raise ActPRMError(f"the rows' {key!r} may name their conversation; {NAME_THE_EPISODES}")
        rewards = [row.reward for row in rows if row.reward is not None]
        # An export repeats a conversation's outcome on each of its rows.
        reward = sum(rewards) if len(set(rewards)) > 1 else next(iter(rewards), None)
        named = found.options.named(messages[0], "task", "system")
        task = id_text(named.get("task")) or None
        record = {"id": name or None, "reward": reward, "messages": messages}
        self.forget_columns(found)
        return record | {"task_id": task, "system": named.get("system")}
