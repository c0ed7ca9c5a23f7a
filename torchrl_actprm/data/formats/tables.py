"""Process logs: a row a step, with an observation and an action in text.

Only those two columns and the task reach the conversation, so no outcome column can leak into it.
"""

import math
import re
from collections.abc import Iterable, Sequence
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
    "reward": ("success", "reward"),
}
_REQUIRED = ("episode", "observation", "action")
_SOUNDS_LATER = re.compile("result|outcome|next|after|response|output|feedback")
_TRUTHS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_UNCLEAR = (
    "may hold the result of its row's action; say whether it does, with --observation-follows or "
    "--no-observation-follows"
)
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


def required_columns(names: Iterable[str], columns: Columns) -> int:
    """How many of the columns that a table needs have one of these names."""
    plain = set(map(_plain, names))
    return sum(not plain.isdisjoint(_wanted(columns, role)) for role in _REQUIRED)


def find_columns(
    header: Sequence[str], columns: Columns, found: Findings, whole: bool
) -> dict[str, str]:
    """The header's name for each role that it has a column for."""
    plain, names = list(map(_plain, header)), {}
    for role in _USUAL:
        name = next((name for name in _wanted(columns, role) if name in plain), None)
        if name is not None and plain.count(name) > 1:
            raise ActPRMError(f"two columns are called {name!r}")
        if name is not None:
            names[role] = header[plain.index(name)]
        elif role == "episode" or (whole and (role in _REQUIRED or getattr(columns, role))):
            raise ActPRMError(
                f"no column of {list(header)} is {_wanted(columns, role)[0]!r}; name it with "
                f"--{role}-column"
            )
    seen = names.get("observation", "")
    if columns.observation_follows is None and _SOUNDS_LATER.search(seen.lower()):
        raise ActPRMError(f"{seen!r} {_UNCLEAR}")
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


def cells_of(row: Record, names: dict[str, str]) -> dict[str, str]:
    """A row's text, by role."""
    cells = {role: _text(row[name]) for role, name in names.items()}
    if not cells["episode"]:
        raise ActPRMError(f"its {names['episode']!r} is empty")
    cells["episode"] = re.sub(r"^(\d+)\.0$", r"\1", cells["episode"])
    if _plain(names.get("reward", "")) == "success":
        cells["success"] = cells.pop("reward")
    return cells


class Rows:
    """The rows of one episode, which may lie anywhere in their table."""

    format = "table"

    def __init__(self, name: str, columns: Columns) -> None:
        self._name, self._follows = name, columns.observation_follows
        self._rows: dict[tuple[float, int], dict[str, str]] = {}
        self._rewards, self._summed = list[float](), False
        self._ordered: bool | None = None

    def add(self, cells: dict[str, str]) -> None:
        if self._ordered not in (None, ordered := "step" in cells):
            raise ActPRMError("only some of its rows have a step")
        self._ordered, step = ordered, cells.get("step", "")
        # Rows of the same time keep their order.
        key = (_order(step) if ordered else 0, len(self._rows) if _number(step) is None else 0)
        if key in self._rows:
            raise ActPRMError(f"step {step} comes twice, so the order is unclear")
        self._rows[key] = cells
        if reward := cells.get("success") or cells.get("reward"):
            self._rewards.append(_reward(reward))
            self._summed |= "reward" in cells and reward.lower() not in _TRUTHS

    def record(self, found: Findings) -> Record:
        rows = [self._rows[key] for key in sorted(self._rows)]
        tasks = list(dict.fromkeys(filter(None, (row.get("task") for row in rows))))
        if len(tasks) > 1:
            raise ActPRMError(f"its rows state different tasks: {tasks[0]!r} and {tasks[1]!r}")
        if self._follows is None and not rows[0].get("action") and rows[-1].get("action"):
            raise ActPRMError(f"its first row has no action, so an observation {_UNCLEAR}")
        messages: list[Record] = [{"role": "user", "content": task} for task in tasks]
        for row in rows:
            steps = [(kind, row.get(kind, "")) for kind in ("observation", "action")]
            for kind, cell in reversed(steps) if self._follows else steps:
                if kind == "action" and cell:
                    messages = messages or [{"role": "user", "content": _START}]
                    thought = {"reasoning_content": row.get("thought") or None}
                    messages.append({"role": "assistant"} | thought | action_of(cell))
                elif kind == "observation" and (cell or (messages and row.get("action"))):
                    called = bool(messages) and "tool_calls" in messages[-1]
                    messages.append({"role": "tool" if called else "user", "content": cell})
        reward = (sum if self._summed else max)(self._rewards) if self._rewards else None
        task = tasks[0] if tasks else self._name
        return {"id": self._name, "task_id": task, "reward": reward, "messages": messages}
