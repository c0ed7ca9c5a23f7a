"""From a source's records to episodes, whatever their format."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm.data import sources
from torchrl_actprm.data.conversation import Episode
from torchrl_actprm.data.formats import tables
from torchrl_actprm.data.formats.episodes import holds_episode, read_episode, tau2_records
from torchrl_actprm.data.formats.messages import Findings, is_message
from torchrl_actprm.data.formats.steps import Steps, is_step
from torchrl_actprm.data.formats.tables import Columns, Rows
from torchrl_actprm.data.values import Record, check_size

_WRAPPERS = ("episodes", "data", "results", "rows")
_NAMING = ("episode", "episode_id", "conversation_id", "session_id", "thread_id")
_PROBLEMS_KEPT = 20


class _Messages:
    """An episode whose messages are records of their own."""

    format = None
    complete = False

    def __init__(self, name: str) -> None:
        self._name, self._messages = name, list[Record]()

    def add(self, message: Record) -> None:
        self._messages.append(message)

    def record(self, found: Findings) -> Record:
        return {"id": self._name or None, "messages": self._messages}


_Group = Steps | Rows | _Messages
_Open = dict[str, tuple[str, _Group | None]]  # By name: where it began, and None once it is over.


class LogReader:
    """The episodes of a log, one at a time. Each pass over it reads the source again.

    Args:
        source: a file, a folder, a hub data set's ``owner/name`` or ``owner/name:split``, a
            ``datasets.Dataset``, or a list of records.
        skip_bad: whether to count what cannot be read and go on, and not raise.
        columns: how to read a table.

    Attributes:
        formats: how many episodes each format had, in the latest pass.
        skipped: how many episodes, lines or files were skipped.
        problems: why, for the first 20.
        notes: how often something was not taken as it stood.

    Examples:
        >>> turns = [{"from": "human", "value": "Hi?"}, {"from": "gpt", "value": "Hello."}]
        >>> reader = LogReader([{"conversations": turns}, {"messages": 7}], skip_bad=True)
        >>> len(list(reader)), dict(reader.formats), reader.skipped
        (1, {'ShareGPT': 1}, 1)
    """

    def __init__(
        self, source: Any, *, skip_bad: bool = False, columns: Columns | None = None
    ) -> None:
        self._source, self._skip_bad = source, skip_bad
        self._columns = Columns() if columns is None else columns
        self._start()

    def _start(self) -> None:
        self.formats, self.notes = Counter[str](), Counter[str]()
        self.skipped, self.problems = 0, list[str]()

    @contextmanager
    def _guard(self, place: str) -> Iterator[None]:
        try:
            yield
        except _Placed:
            raise
        except ActPRMError as error:
            if not self._skip_bad:
                raise _Placed(f"{place}: {error}") from error
            self.skipped += 1
            self.problems += [f"{place}: {error}"][: _PROBLEMS_KEPT - len(self.problems)]

    def __iter__(self) -> Iterator[Episode]:
        self._start()
        is_header = partial(tables.is_header, columns=self._columns)
        steps: _Open = {}  # A data set's shards may divide an episode.
        earlier: set[str] = set()
        for name, records in sources.parts(self._source, is_header):
            if records is None:
                self.notes[
                    "files in the folder are not logs by their suffix, and were not read"
                ] += 1
                continue
            with self._guard(name):
                own: _Open = {}
                yield from self._part(name, records, steps, own)
                again = len(earlier & own.keys() - {""})
                self.notes["episodes have a name from an earlier file, and stay apart"] += again
                earlier |= own.keys()
                yield from self._close(own)
        yield from self._close(steps)
        self.notes = +self.notes
        if not self.formats:
            whole = self._source if isinstance(self._source, sources.PathTypes) else "the source"
            raise ActPRMError(self.problems[0] if self.problems else f"{whole} holds no records")

    def _unpacked(
        self, name: str, records: sources.Placed
    ) -> Iterator[tuple[str, Any, str | None]]:
        """Records, out of whatever list or wrapper holds them, and a format if that tells it."""
        for where, value in records:
            place, kind = f"{name}, {where}".removesuffix(", "), None
            if isinstance(value, dict) and not holds_episode(value):
                if "simulations" in value:
                    value, kind = tau2_records(value, Findings(notes=self.notes)), "tau2"
                else:
                    lists = (value[key] for key in _WRAPPERS if isinstance(value.get(key), list))
                    value = (
                        next(lists, value) if len(value) < 4 and not is_message(value) else value
                    )
            if isinstance(value, list) and not any(self._is_loose(each) for each in value[:1]):
                for number, each in enumerate(value, 1):
                    yield f"{place}, item {number}", each, kind
            else:
                yield place, value, kind

    def _is_row(self, value: Any) -> bool:
        return isinstance(value, dict) and tables.is_header(value, self._columns)

    def _is_loose(self, value: Any) -> bool:
        return is_message(value) and not holds_episode(value) and not self._is_row(value)

    def _part(
        self, name: str, records: sources.Placed, steps: _Open, own: _Open
    ) -> Iterator[Episode]:
        names: dict[str, str] | None = None
        for place, value, kind in self._unpacked(name, records):
            is_row = self._is_row(value) and not is_step(value) and not holds_episode(value)
            if isinstance(value, tuple) or (is_row and names is None):
                names = tables.find_columns(list(value), self._columns, Findings(notes=self.notes))
            # Cells after a stray separator have moved, so only the first can say whose step it was.
            if (
                isinstance(value, sources.Ragged)
                and names
                and names["episode"] != next(iter(value))
            ):
                raise ActPRMError(f"{place.rpartition(', ')[2]}: {value.cause}")
            with self._guard(place):
                if isinstance(value, ActPRMError):
                    raise value
                if isinstance(value, Episode):
                    self.formats["canonical"] += 1
                    yield value
                elif is_step(value):
                    yield from self._add(steps, Steps.name_of(value), Steps, place, value)
                elif is_row and names is not None:
                    rows = partial(Rows, names=names, columns=self._columns)
                    yield from self._add(own, Rows.name_of(value, names), rows, place, value)
                elif self._is_loose(value):
                    episode = next((str(value[key]) for key in _NAMING if key in value), "")
                    yield from self._add(own, episode, _Messages, place, value)
                elif not isinstance(value, tuple):
                    yield self._episode(value, Findings(), kind)

    def _add(
        self, groups: _Open, name: str, new: Callable[[str], _Group], place: str, row: Record
    ) -> Iterator[Episode]:
        start, group = groups.get(name) or (place, new(name))
        groups[name] = (start, None)  # A bad row costs its whole episode.
        if group is None:
            if not start:
                raise ActPRMError(f"episode {name!r} has a step after the one that was done")
            return
        try:
            if isinstance(row, sources.Ragged):
                raise ActPRMError(row.cause)
            group.add(row)
        except ActPRMError as error:
            raise ActPRMError(f"episode {name!r}: {error}") from error
        groups[name] = ("", None) if group.complete else (start, group)
        if group.complete:
            yield from self._close({name: (start, group)})

    def _close(self, groups: _Open) -> Iterator[Episode]:
        for name, (start, group) in groups.items():
            if group is not None:
                with self._guard(f"{start}, episode {name!r}" if name else start):
                    found = Findings()
                    yield self._episode(group.record(found), found, group.format)

    def _episode(self, record: Any, found: Findings, kind: str | None) -> Episode:
        check_size(record)
        episode = read_episode(record, found)
        self.formats[kind or found.format] += 1
        self.notes.update(found.notes)
        return episode

    def remarks(self) -> list[str]:
        """The notes and the skips of the latest pass, as sentences."""
        lines = [f"{count} {note}" for note, count in self.notes.items() if count]
        if self.skipped:
            lines.append(f"skipped {self.skipped} bad records; the first: {self.problems[0]}")
        return lines


class _Placed(ActPRMError):
    """An error that names its place already."""
