"""From a source's records to episodes, whatever their format."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torchrl_actprm._errors import ActPRMError, at
from torchrl_actprm.data import sources
from torchrl_actprm.data.conversation import Episode
from torchrl_actprm.data.formats import tables
from torchrl_actprm.data.formats.episodes import holds_episode, read_episode, tau2_records
from torchrl_actprm.data.formats.messages import Findings, is_message
from torchrl_actprm.data.formats.steps import Steps, is_step
from torchrl_actprm.data.formats.tables import Columns, Rows
from torchrl_actprm.data.grouping import Messages, Sorter
from torchrl_actprm.data.values import Record, check_size

_WRAPPERS = ("episodes", "data", "results", "rows")
_SHARED = ("system", "tools")
_PROBLEMS_KEPT = 20

_Group = Steps | Rows | Messages
_Open = dict[str, tuple[str, _Group | None]]  # By name: where it began, and None if it is lost.


def _add(groups: _Open, name: str, piece: Any) -> None:
    """A bad record costs its whole episode."""
    start, group = groups[name]
    if group is not None:
        groups[name] = (start, None)
        with at(f"episode {name!r}"):
            if isinstance(piece, ActPRMError):
                raise piece
            group.add(piece)
        groups[name] = (start, group)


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
        self._steps: _Open = {}  # A data set's shards may divide an episode.
        self._finished, self._earlier = set[str](), set[str]()
        count_columns = partial(tables.required_columns, columns=self._columns)
        for name, read in sources.parts(self._source, count_columns):
            if read is None:
                self.notes["files in the folder have no log's suffix, and were not read"] += 1
                continue
            with self._guard(name):
                yield from self._part(name, read)
        yield from self._close(self._steps, list(self._steps))
        self.notes = +self.notes
        if not self.formats:
            whole = self._source if isinstance(self._source, sources.PathTypes) else "the source"
            raise ActPRMError(self.problems[0] if self.problems else f"{whole} holds no records")

    def _unpacked(
        self, name: str, records: sources.Placed, notes: Counter[str]
    ) -> Iterator[tuple[str, Any, str | None]]:
        """Records, out of whatever list or wrapper holds them, and a format if that tells it."""
        sorter = Sorter(self._columns, Counter())
        for where, value in records:
            place, kind, shared = f"{name}, {where}".removesuffix(", "), None, {}
            if isinstance(value, dict) and not (holds_episode(value) or is_message(value)):
                key = next((k for k in _WRAPPERS if isinstance(value.get(k), list)), None)
                if "simulations" in value:
                    value, kind = tau2_records(value, Findings(notes=notes)), "tau2"
                elif key is not None and not (is_step(value) or sorter.is_row(value)):
                    shared = {each: value[each] for each in _SHARED if each in value}
                    if unread := sorted(value.keys() - {key, *shared}):
                        notes[f"lists have fields beside them that were not read: {unread}"] += 1
                    value = value[key]
            if isinstance(value, list) and not any(map(sorter.is_loose, value[:1])):
                for number, each in enumerate(value, 1):
                    each = shared | each if holds_episode(each) else each
                    yield f"{place}, item {number}", each, kind
            else:
                yield place, value, kind

    def _sizes(self, name: str, read: Callable[[], sources.Placed]) -> Counter[str]:
        """Each episode's number of records, so that none is held beyond its last one.

        Nothing is counted if the source can be read only once, or has a record of no known episode.
        """
        sorter, sizes = Sorter(self._columns, Counter()), Counter[str]()
        if not isinstance(self._source, sources.PathTypes):
            return sizes
        try:
            for _, value, _ in self._unpacked(name, read(), Counter()):
                if isinstance(value, ActPRMError):
                    return Counter()
                sizes.update((sorter.sort(value) or ())[:1])
        except ActPRMError:  # The pass that counts will meet it again, and report it.
            return Counter()
        return sizes

    def _part(self, name: str, read: Callable[[], sources.Placed]) -> Iterator[Episode]:
        sorter, groups, names = Sorter(self._columns, self.notes), _Open(), set[str]()
        left: Counter[str] | None = None
        waiting, strays = deque[str](), 0
        for place, value, kind in self._unpacked(name, read(), self.notes):
            if isinstance(value, tuple):
                sorter.columns_of(value)
                continue
            part, before = None, self.skipped
            with self._guard(place):
                if isinstance(value, ActPRMError):
                    raise value
                if isinstance(value, Episode):
                    self.formats["canonical"] += 1
                    yield value
                elif is_step(value):
                    yield from self._add_step(place, value)
                elif (part := sorter.sort(value)) is None:
                    yield self._episode(value, Findings(), kind)
            strays += self.skipped - before
            if part is not None:
                left = self._sizes(name, read) if left is None else left
                if (episode := part[0]) not in names:
                    group = (
                        Rows(episode, self._columns) if sorter.is_row(value) else Messages(episode)
                    )
                    groups[episode] = (place, group)
                    names.add(episode)
                    waiting.append(episode)
                with self._guard(place):
                    _add(groups, episode, part[1])
                left[episode] -= 1
                while waiting and left[waiting[0]] == 0 and not strays:
                    yield from self._close(groups, [waiting.popleft()])
        if strays and groups:
            raise ActPRMError("any of its episodes may lack a skipped step, so mend it first")
        yield from self._close(groups, waiting)
        again = len(self._earlier & names - {""})
        self.notes["episodes have a name from an earlier file, and stay apart"] += again
        self._earlier |= names

    def _add_step(self, place: str, row: Record) -> Iterator[Episode]:
        if (name := Steps.name_of(row)) in self._finished:
            raise ActPRMError(f"episode {name!r} has a step after the one that was done")
        _, steps = self._steps.setdefault(name, (place, Steps(name)))
        _add(self._steps, name, row)
        if isinstance(steps, Steps) and steps.complete:
            self._finished.add(name)
            yield from self._close(self._steps, [name])

    def _close(self, groups: _Open, names: Iterable[str]) -> Iterator[Episode]:
        for name in names:
            start, group = groups.pop(name)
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
