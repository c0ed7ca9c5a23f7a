"""Process logs: a row a step, with an observation and an action in text.

Only those two columns and the task reach the conversation, so no outcome column can leak into it.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm.data.formats.base import LogFile
from torchrl_actprm.data.formats.rows import NAME_THE_EPISODES, RowFormat
from torchrl_actprm.data.parsing.columns import (
    Columns,
    cell_number,
    cell_text,
    episode_names,
    find,
    may_name_episode,
    snake_case,
)
from torchrl_actprm.data.parsing.findings import Findings
from torchrl_actprm.data.parsing.ordering import check_step
from torchrl_actprm.data.parsing.outcomes import reward_of
from torchrl_actprm.data.parsing.speakers import UNCLEAR, step_messages
from torchrl_actprm.data.values import Record

_USUAL = {
    "episode": ("episode", "episode_id", "case_id"),
    "step": ("step", "step_id", "timestep", "turn", "timestamp"),
    "observation": ("observation", "obs"),
    "action": ("action",),
    "thought": ("thought", "reasoning", "thinking", "rationale"),
    "task": ("task",),
    "system": (),
    "reward": ("reward",),
    "success": ("success", "resolved", "is_success", "is_resolved"),
    "train": ("train", "training", "loss_weight"),
}
_REQUIRED = ("episode", "observation", "action")
SOUNDS_LATER = re.compile("result|outcome|next|after|response|output|feedback")


def required_columns(names: Iterable[str], columns: Columns) -> int:
    """How many of the columns that a table needs have one of these names."""
    return sum(find(names, getattr(columns, role), _USUAL[role]) is not None for role in _REQUIRED)


def _find_columns(header: Sequence[str], columns: Columns, whole: bool) -> dict[str, str]:
    """The header's name for each role that it has a column for."""
    names = {}
    for role, usual in _USUAL.items():
        given = getattr(columns, role, None)
        name = find(header, given, usual)
        if role == "episode" and name is None and given is None:
            name = next(iter(episode_names(header)), None)
        if name is not None and list(map(snake_case, header)).count(snake_case(name)) > 1:
            raise ActPRMError(f"two columns are called {snake_case(name)!r}")
        if name is not None:
            names[role] = name
        elif whole and role in _REQUIRED and (role != "episode" or given is not None):
            wanted = given or usual[0]
            raise ActPRMError(f"no column of {list(header)} is {wanted!r}; see --{role}-column")
    if columns.reward is not None and names.get("success") != names.get("reward"):
        names.pop("success", None)
    if columns.one_episode:
        names.pop("episode", None)
    seen = names.get("observation", "")
    if columns.observation_follows is None and SOUNDS_LATER.search(seen.lower()):
        raise ActPRMError(f"{seen!r} {UNCLEAR}")
    return names


class Table(RowFormat):
    """Without a column for the episode, a file is one episode, or one up to each ``done`` row."""

    name = "table"

    def __init__(self, file: LogFile) -> None:
        super().__init__(file)
        self._names: dict[tuple[str, ...], dict[str, str]] = {}
        self._finished = 0

    def matches(self, record: Any) -> bool:
        is_row = isinstance(record, dict)
        return is_row and required_columns(self.with_named_fields(record), self.file.columns) >= 2

    def columns_of(self, header: tuple[str, ...]) -> dict[str, str]:
        """JSON rows may each have their own keys. Only the first must have all that are needed."""
        if header in self._names:
            return self._names[header]
        columns, first = self.file.columns, next(iter(self._names.values()), None)
        names = _find_columns(header, columns, first is None)
        read = {part for name in names.values() for part in (name, name.partition(".")[0])}
        unread = [name for name in header if name.strip() and name not in read]
        if first is not None and ("episode" in first) != ("episode" in names):
            raise ActPRMError("only some of the rows name their episode")
        if "episode" not in names and not columns.one_episode:
            if name := next(filter(may_name_episode, unread), None):
                raise ActPRMError(f"the column {name!r} may name the episode; {NAME_THE_EPISODES}")
            unread = [name for name in unread if snake_case(name) != "done"]
            self.note("tables have no column for the episode, so one ends with its file or 'done'")
        if unread:
            self.note(f"tables have columns that were not read: {', '.join(unread)}")
        return self._names.setdefault(header, names)

    def piece(self, record: Record) -> tuple[str, Record] | None:
        names = self.columns_of(tuple(row := self.with_named_fields(record)))
        if self.is_total(row, names.get("observation"), names.get("action")):
            return None
        name = self.episode_of(row, names.get("episode"))
        if "step" in names:
            self.file.order.see(cell_text(row[names["step"]]))
        if "episode" not in names:
            name = self.file.stem + (f"/{self._finished + 1}" if self._finished else "")
            done = cell_text(row.get(find(row, None, ["done"]) or "done")).lower()
            self._finished += done in ("true", "yes", "1") and not self.file.columns.one_episode
        elif not name:
            raise ActPRMError(f"its {names['episode']!r} is empty")
        return name, row

    def parse(self, row: Record) -> dict[str, str]:
        cells = {role: cell_text(row[name]) for role, name in self.columns_of(tuple(row)).items()}
        check_step(cells.get("step", ""))
        _reward([cells])  # So that a bad one is reported with its line.
        return cells

    def assemble(self, name: str, rows: list[dict[str, str]], found: Findings) -> Record:
        steps = [row.get("step", "") for row in rows]
        if any(steps) and not all(steps):
            raise ActPRMError("only some of its rows have a step")
        numbers = Counter(number for step in steps if (number := cell_number(step)) is not None)
        if twice := [number for number, count in numbers.items() if count > 1]:
            advice = "" if "episode" in rows[0] else "; pass --episode-column if there are several"
            raise ActPRMError(f"step {twice[0]:.15g} comes twice, so the order is unclear{advice}")
        reward = _reward(rows)
        rows = [rows[index] for index in self.file.order.sort(steps)] if any(steps) else rows
        tasks = list(dict.fromkeys(filter(None, (row.get("task") for row in rows))))
        if len(tasks) > 1:
            raise ActPRMError(f"its rows state different tasks: {tasks[0]!r} and {tasks[1]!r}")
        opening = [{"role": "user", "content": task} for task in tasks]
        messages = step_messages(opening, rows, follows=self.file.columns.observation_follows)
        found.notes["episodes have no observation"] += not any(r.get("observation") for r in rows)
        record = {"id": name, "task_id": tasks[0] if tasks else name, "messages": messages}
        self.forget_columns(found)
        return record | {"reward": reward, "system": rows[0].get("system")}


def _reward(rows: list[dict[str, str]]) -> float | None:
    """Numbers are summed. A success, or a reward that is true or false, counts once."""
    for kind in ("success", "reward"):
        cells = [row[kind] for row in rows if row.get(kind)]
        if values := [reward_of(cell, kind) or 0.0 for cell in cells]:
            summed = kind == "reward" and any(cell_number(cell) is not None for cell in cells)
            return sum(values) if summed else max(values)
    return None
