"""Process logs: a row a step, with an observation and an action in text.

Only those two columns and the task reach the conversation, so no outcome column can leak into it.
"""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm.data.formats.messages import Findings
from torchrl_actprm.data.formats.text import action_of
from torchrl_actprm.data.values import Record, dumps

_USUAL = {
    "episode": ("episode", "episode_id", "case_id"),
    "step": ("step", "step_id", "timestep", "turn", "timestamp"),
    "observation": ("observation", "obs"),
    "action": ("action",),
    "thought": ("thought",),
    "task": ("task",),
    "reward": ("reward", "success"),
}
_REQUIRED = ("episode", "observation", "action")
_SOUNDS_LATER = re.compile("result|outcome|next|after|response|output|feedback")
_TRUTHS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_START = "Begin."


@dataclass(frozen=True, kw_only=True)
class Columns:
    """How to read a table. A column that is not named here is looked for under its usual names.

    Args:
        episode: names a row's episode.
        step: a number or an ISO time that orders an episode's rows. Without it, the file's order.
        observation: what the agent saw.
        action: what it did.
        thought: why, if that was logged.
        task: what it was asked to do.
        reward: numbers, which are summed over the episode, or true and false.
        observation_follows: whether a row's observation is the result of that row's action, and
            not what the action was taken on.
    """

    episode: str | None = None
    step: str | None = None
    observation: str | None = None
    action: str | None = None
    thought: str | None = None
    task: str | None = None
    reward: str | None = None
    observation_follows: bool | None = None


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def _wanted(columns: Columns, role: str) -> tuple[str, ...]:
    return _USUAL[role] if (given := getattr(columns, role)) is None else (_plain(given),)


def is_header(names: Iterable[str], columns: Columns) -> bool:
    plain = set(map(_plain, names))
    return sum(not plain.isdisjoint(_wanted(columns, role)) for role in _REQUIRED) >= 2


def find_columns(header: list[str], columns: Columns, found: Findings) -> dict[str, str]:
    """The header's name for each role that it has a column for."""
    plain, names = list(map(_plain, header)), {}
    for role in _USUAL:
        name = next((name for name in _wanted(columns, role) if name in plain), None)
        if name is not None and plain.count(name) > 1:
            raise ActPRMError(f"two columns are called {name!r}")
        if name is not None:
            names[role] = header[plain.index(name)]
        elif role in _REQUIRED or getattr(columns, role) is not None:
            raise ActPRMError(
                f"no column of {header} is {_wanted(columns, role)[0]!r}; name it with "
                f"--{role}-column"
            )
    if columns.observation_follows is None and _SOUNDS_LATER.search(names["observation"].lower()):
        raise ActPRMError(
            f"{names['observation']!r} may hold the result of its row's action; say whether it "
            "does, with --observation-follows or --no-observation-follows"
        )
    if unread := [name for name in header if name.strip() and name not in names.values()]:
        found.notes[f"tables have columns that were not read: {', '.join(unread)}"] += 1
    return names


def _text(cell: Any) -> str:
    if isinstance(cell, float) and cell.is_integer():
        cell = int(cell)
    return "" if cell is None else cell.strip() if isinstance(cell, str) else dumps(cell)


def _number(text: str) -> float | None:
    """A comma is a decimal point, unless it could as well separate thousands."""
    try:
        value = float(text if re.search(r"[1-9]\d*,\d{3}$", text) else text.replace(",", "."))
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def _order(text: str) -> float:
    if (number := _number(text)) is not None:
        return number
    try:
        time = datetime.fromisoformat(text)
    except ValueError as error:
        raise ActPRMError(f"the step {text!r} is neither a number nor an ISO time") from error
    return time.replace(tzinfo=time.tzinfo or UTC).timestamp()


def _reward(text: str) -> float:
    if (value := _TRUTHS.get(text.lower(), _number(text))) is None:
        raise ActPRMError(f"the reward {text!r} is neither a number nor true or false")
    return value


class Rows:
    """The rows of one episode, which may lie anywhere in their table."""

    format = "table"
    complete = False

    def __init__(self, name: str, names: dict[str, str], columns: Columns) -> None:
        self._name, self._names, self._follows = name, names, columns.observation_follows
        self._rows: dict[float, dict[str, str]] = {}
        self._rewards: list[float] = []

    @staticmethod
    def name_of(row: Record, names: dict[str, str]) -> str:
        if not (name := _text(row.get(names["episode"]))):
            raise ActPRMError(f"its {names['episode']!r} is empty")
        return name.removesuffix(".0") if re.fullmatch(r"\d+\.0", name) else name

    def add(self, row: Record) -> None:
        cells = {role: _text(row.get(name)) for role, name in self._names.items()}
        order = _order(cells["step"]) if "step" in cells else len(self._rows)
        if order in self._rows:
            raise ActPRMError(f"step {cells['step']} comes twice, so the order is unclear")
        self._rows[order] = cells
        if cells.get("reward"):
            self._rewards.append(_reward(cells["reward"]))

    def record(self, found: Findings) -> Record:
        rows = [self._rows[order] for order in sorted(self._rows)]
        tasks = list(dict.fromkeys(filter(None, (row.get("task") for row in rows))))
        if len(tasks) > 1:
            raise ActPRMError(f"its rows state different tasks: {tasks[0]!r} and {tasks[1]!r}")
        messages: list[Record] = [{"role": "user", "content": task} for task in tasks]
        for row in rows:
            steps = [("observation", row["observation"]), ("action", row["action"])]
            for kind, cell in reversed(steps) if self._follows else steps:
                if kind == "action" and cell:
                    messages = messages or [{"role": "user", "content": _START}]
                    thought = {"reasoning_content": row.get("thought") or None}
                    messages.append({"role": "assistant"} | thought | action_of(cell))
                elif kind == "observation" and (cell or (messages and row["action"])):
                    called = bool(messages) and "tool_calls" in messages[-1]
                    messages.append({"role": "tool" if called else "user", "content": cell})
        truths = all(row.get("reward", "").lower() in ("", *_TRUTHS) for row in rows)
        reward = (max if truths else sum)(self._rewards) if self._rewards else None
        return {"id": self._name, "reward": reward, "messages": messages}
