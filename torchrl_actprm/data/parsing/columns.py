"""The names of a table's columns, and the text and numbers in its cells."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from torchrl_actprm.data.values import Record, dumps, embedded

# The fields of Columns that name a column.
STEP_COLUMNS = ("observation", "action", "thought")
MESSAGE_COLUMNS = ("role", "text", "calls", "thought")
COLUMNS = ("episode", "step", "task", "system", "reward", *STEP_COLUMNS, *MESSAGE_COLUMNS[:-1])
TRUTHS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_SUFFIX = "_?(id|uuid|no|nr|num|number|key|ref|idx|index)"
# In order of preference.
_EPISODE_NAMES = [
    re.compile(pattern)
    for pattern in (
        "(episode|conversation|session|thread|chat|dialog|dialogue|case|trace)_?(id)?",
        rf"(\w+_)?(episode|conversation|conv|convo|session|thread|chat|dialog|dialogue){_SUFFIX}",
        rf"(\w+_)?(ticket|case|incident|interaction|transcript|trajectory|traj|rollout){_SUFFIX}",
        "ticket|conv|convo",
    )
]
_ID = re.compile(r"(\w+_)?(u?u?id|no|nr|num|number|key|ref|reference)|run|game|trial|customer")
_OF_A_ROW = re.compile(
    r"(\w+_)?(turn|step|message|msg|event|request|response|parent|tool_call|tool_use|row)_\w+"
)
_TOTAL = re.compile(r"(\w+ )?((sub)?totals?|sum|summe|gesamt(ergebnis)?|totale?)( \w+)?:?", re.I)
_FIGURE = re.compile(r"[\d\s.,%+$€£-]*")


@dataclass(frozen=True, kw_only=True)
class Columns:
    """Where a log keeps what. A column that is not named here is looked for under its usual names.

    A column is a table's, or a field of any JSON record, with dots between nested keys.

    Args:
        episode: names the episode.
        step: a number or a time that orders an episode's rows. Without it, the file's order.
        observation: what the agent saw.
        action: what it did.
        thought: why, if that was logged.
        task: names the task. In a table of steps, its text also opens the episode.
        reward: the outcome: a number, true or false, or a word such as "pass". The numbers in an
            episode's rows are summed.
        observation_follows: whether a row's observation is the result of that row's action, and
            not what the action was taken on.
        messages: the list of an episode's messages or steps. Several, separated by commas, are
            joined in order. A plain text is the user's, unless it is the last column.
        system: the system prompt.
        role: who speaks, in a message.
        text: what was said.
        calls: the message's tool calls.
        agents: the speakers, separated by commas, whose messages are the actions.
        action_tag: the name of the tag around a reply's action. The rest is its thought.
        one_episode: whether all the rows of a file are one episode, whatever ids they have.
        day_first: whether 3/4/2026 is in April, for a file whose own dates leave that open.

    Examples:
        >>> from torchrl_actprm.data import Columns, read_logs
        >>> rows = [{"seen": "A door.", "did": "open"}]
        >>> columns = Columns(observation="seen", action="did", one_episode=True)
        >>> read_logs(rows, columns=columns)[0].messages[1].content
        'open'
    """

    episode: str | None = None
    step: str | None = None
    observation: str | None = None
    action: str | None = None
    thought: str | None = None
    task: str | None = None
    reward: str | None = None
    observation_follows: bool | None = None
    messages: str | None = None
    system: str | None = None
    role: str | None = None
    text: str | None = None
    calls: str | None = None
    agents: str | None = None
    action_tag: str | None = None
    one_episode: bool = False
    day_first: bool | None = None


def message_paths(columns: Columns) -> list[str]:
    """The paths that ``--messages-column`` lists."""
    return [] if columns.messages is None else [p.strip() for p in columns.messages.split(",")]


@lru_cache(maxsize=1024)
def snake_case(name: str) -> str:
    """One spelling for ``Ticket ID``, ``ticket-id``, ``ticketId`` and ``Ticket #``."""
    name = re.sub(r"(?<=[a-z])(?=I[dD]$|At$|Type$|Number$)", "_", name.strip()).replace("#", " no")
    return re.sub(r"[\s_.-]+", "_", name.lower()).strip("_")


def last_key(path: str) -> str:
    """The last key of a dotted path, in snake case."""
    return snake_case(path.rpartition(".")[2])


def find(header: Iterable[str], given: str | None, usual: Iterable[str]) -> str | None:
    """The header's spelling of the given name, or else of the first usual name that it has."""
    spelt = {snake_case(name): name for name in header}
    wanted = usual if given is None else [snake_case(given)]
    return next((spelt[name] for name in wanted if name in spelt), None)


def value_at(record: Any, path: str) -> Any:
    """The value at a path that a user typed. A list on the way gives that of each item."""
    head, _, rest = path.partition(".")
    if isinstance(record := embedded(record), dict):
        if (key := path if path in record else find(record, path, ())) is not None:
            return record[key]
        record = record.get(find(record, head, ())) if rest else None
    elif isinstance(record, list) and re.fullmatch(r"-1|\d{1,9}", head):
        record = next(iter(record[int(head) :]), None)
    elif isinstance(record, list):
        return [value for each in record if (value := value_at(each, path)) is not None] or None
    else:
        return None
    return value_at(record, rest) if rest else record


@lru_cache(maxsize=1024)
def _rank(name: str) -> int:
    matches = (pattern.fullmatch(snake_case(name)) for pattern in _EPISODE_NAMES)
    return next((rank for rank, match in enumerate(matches, 1) if match), 0)


def episode_names(header: Iterable[str]) -> list[str]:
    """The columns whose names say that they name a conversation, the likeliest first."""
    return sorted((name for name in header if _rank(name)), key=_rank)


def may_name_episode(name: str) -> bool:
    """Whether it is an id, and not that of a single row."""
    return bool(_ID.fullmatch(snake_case(name))) and not _OF_A_ROW.fullmatch(snake_case(name))


def cell_text(cell: Any) -> str:
    if isinstance(cell, float) and cell.is_integer():
        cell = int(cell)
    return "" if cell is None else cell.strip() if isinstance(cell, str) else dumps(cell)


def id_text(cell: Any) -> str:
    """A data frame writes 7 as 7.0 once its column has a gap."""
    whole = (text := cell_text(cell)).removesuffix(".0")
    return whole if whole.isdecimal() else text


def cell_number(text: str) -> float | None:
    """A comma is a decimal point, unless it could as well separate thousands."""
    try:
        value = float(text if re.search(r"[1-9]\d*,\d{3}$", text) else text.replace(",", "."))
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def number_of(value: Any) -> float | None:
    """A number, or true or false, quoted or not. ``None`` for anything else."""
    if isinstance(value, str):
        return TRUTHS.get(value.strip().lower(), cell_number(value))
    return value if isinstance(value, int | float) else None


def is_total(row: Record, text_columns: Iterable[str | None]) -> bool:
    """Whether it is a spreadsheet's total: a label, then only figures, and no step or message."""
    if not any(
        isinstance(c, str) and len(c) < 40 and _TOTAL.match(c.strip()) for c in row.values()
    ):
        return False
    filled = [(name, text) for name, cell in row.items() if (text := cell_text(cell))]
    if not filled or not _TOTAL.fullmatch(filled[0][1]):
        return False
    texts = [name for name, _ in filled if name in text_columns]
    counted = len(texts) < 2 or (filled[0][0] not in texts and filled[0][1].lower() == "total")
    return counted and all(_FIGURE.fullmatch(text) for _, text in filled[1:])
