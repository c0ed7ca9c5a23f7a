"""Episodes that are spread over several records: a table's rows, or one message a record."""

import re
from collections import Counter
from typing import Any

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm.data.formats import tables
from torchrl_actprm.data.formats.episodes import holds_episode
from torchrl_actprm.data.formats.messages import Findings, is_message
from torchrl_actprm.data.formats.steps import is_step
from torchrl_actprm.data.sources import Ragged
from torchrl_actprm.data.values import Record

_NAMING = re.compile(
    r"(episode|conversation|session|thread|chat|dialog|dialogue|case|trace)_?(id)?", re.I
)


class Messages:
    """An episode whose messages are records of their own."""

    format = None

    def __init__(self, name: str) -> None:
        self._name, self._messages = name, list[Record]()

    def add(self, message: Record) -> None:
        self._messages.append(message)

    def record(self, found: Findings) -> Record:
        return {"id": self._name or None, "messages": self._messages}


class Sorter:
    """Says which episode a record of one file belongs to, if it is only a part of one."""

    def __init__(self, columns: tables.Columns, notes: Counter[str]) -> None:
        self._columns, self._found = columns, Findings(notes=notes)
        self._names: dict[tuple[str, ...], dict[str, str]] = {}

    def is_row(self, value: Any) -> bool:
        if not isinstance(value, dict) or is_step(value) or holds_episode(value):
            return False
        return tables.required_columns(value, self._columns) >= 2

    def is_loose(self, value: Any) -> bool:
        return is_message(value) and not holds_episode(value) and not self.is_row(value)

    def columns_of(self, header: tuple[str, ...]) -> dict[str, str]:
        """JSON rows may each have their own keys. Only the first must have all that are needed."""
        if header not in self._names:
            first = not self._names
            self._names[header] = tables.find_columns(header, self._columns, self._found, first)
        return self._names[header]

    def sort(self, value: Any) -> tuple[str, Any] | None:
        """The episode's name, and what to add to it. An error means that its episode is unknown."""
        if self.is_loose(value):
            named = (str(each) for key, each in value.items() if _NAMING.fullmatch(key))
            return next(named, ""), value
        if not self.is_row(value):
            return None
        names = self.columns_of(tuple(value))
        # Cells after a stray separator have moved, so only the first can say whose step it was.
        if isinstance(value, Ragged) and names["episode"] != next(iter(value)):
            raise ActPRMError(value.cause)
        cells = tables.cells_of(value, names)
        return cells["episode"], ActPRMError(value.cause) if isinstance(value, Ragged) else cells
