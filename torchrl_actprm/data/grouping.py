"""The format of each record of a file, and the episodes that are spread over several records."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

from torchrl_actprm._errors import ActPRMError, at
from torchrl_actprm.data.conversation import Episode
from torchrl_actprm.data.formats.base import GroupedFormat, LogFile, LogFormat
from torchrl_actprm.data.formats.chat import ChatLog
from torchrl_actprm.data.formats.message_rows import MessageRows
from torchrl_actprm.data.formats.registry import Format
from torchrl_actprm.data.formats.tables import Table
from torchrl_actprm.data.parsing.layouts import holds_episode
from torchrl_actprm.data.sources import Placed

_WRAPPERS = ("episodes", "data", "results", "rows")
_SHARED = ("system", "tools")
Key = tuple[str, str | int]  # A format's name, and an episode's.
Detected = tuple[str, LogFormat, Any]  # A record's place, its format, and the record.


class FormatDetector:
    """Finds the format of each record of one file, out of whatever list or wrapper holds it."""

    def __init__(self, formats: list[Format], file: LogFile) -> None:
        self._file, self._chat = file, ChatLog(file)
        self._required = None if ChatLog in formats else formats[0].name
        self._formats = [format(self._file_for(format)) for format in formats]
        self._by_keys: dict[tuple[str, ...], LogFormat] = {}

    def _file_for(self, format: Format) -> LogFile:
        options = self._file.options
        markup = format.markup if options.markup is None else options.markup
        return replace(self._file, options=replace(options, markup=markup))

    def _format_of(self, value: Any) -> LogFormat | None:
        keys = tuple(value) if isinstance(value, dict) else ()
        if keys in self._by_keys and self._by_keys[keys].matches(value):
            return self._by_keys[keys]
        whole = self._required is None and holds_episode(value)
        if whole and value.get("format_version") is not None:
            return self._chat  # A canonical record keeps fields of the format that it came from.
        tried = (each for each in self._formats if each.lists_messages or not whole)
        format = next((format for format in tried if format.matches(value)), None)
        if keys and isinstance(format, GroupedFormat) and not format.repeats_history:
            self._by_keys[keys] = format  # Rows are many, so the next such row tries this first.
        return format

    def detect(self, records: Placed) -> Iterator[Detected]:
        """A record that cannot be read comes as its error."""
        for where, value in records:
            place = f"{self._file.name}, {where}".removesuffix(", ")
            if isinstance(value, tuple):  # A table's header, which alone shows a repeated name.
                with at(where):
                    if isinstance(table := self._format_of(dict.fromkeys(value)), Table):
                        table.columns_of(value)
            else:
                yield from self._unpacked(place, value, outermost=True)

    def _unpacked(self, place: str, value: Any, *, outermost: bool) -> Iterator[Detected]:
        if isinstance(value, ActPRMError | Episode):
            yield place, self._chat, value
            return
        try:
            format = self._format_of(value)
            inner = None if format is None else format.contents(value)
            wrapped = self._unwrapped(value) if format is None and outermost else None
        except ActPRMError as error:
            yield place, self._chat, error
            return
        if format is not None:
            items = [(place, value)] if inner is None else numbered(place, inner)
            yield from ((where, format, each) for where, each in items)
        elif outermost and isinstance(value, list):
            for where, each in numbered(place, value):
                yield from self._unpacked(where, each, outermost=False)
        elif wrapped is not None:
            yield from self._unpacked(place, wrapped, outermost=True)
        elif self._required is not None:
            yield place, self._chat, ActPRMError(f"it is not in the format {self._required!r}")
        elif self._file.columns.role is not None and self._file.columns.messages is None:
            self._file.notes["records have no role or no text, and were left out"] += 1
        else:
            yield place, self._chat, value

    def _lists_episodes(self, items: Any) -> bool:
        first = items[0] if isinstance(items, list) and items else None
        format = self._format_of(first) if isinstance(first, dict) else None
        return format is not None and not isinstance(format, Table | MessageRows)

    def _unwrapped(self, value: Any) -> list[Any] | None:
        """The records that an object lists under one key, or holds by their ids."""
        if not isinstance(value, dict):
            return None
        keys = [key for key in _WRAPPERS if isinstance(value.get(key), list)]
        if not (keys := keys or [key for key in value if self._lists_episodes(value[key])]):
            by_id = len(value) > 1 and all(self._lists_episodes([each]) for each in value.values())
            return [{"id": key} | each for key, each in value.items()] if by_id else None
        if len(keys) > 1 and keys[0] not in _WRAPPERS:
            raise ActPRMError(f"it lists episodes under each of {keys[:5]}; keep one list a file")
        shared = {each: value[each] for each in _SHARED if each in value}
        if unread := sorted(value.keys() - {keys[0], *shared}):
            self._file.notes[f"lists have fields beside them that were not read: {unread}"] += 1
        return [shared | each if holds_episode(each) else each for each in value[keys[0]]]


def numbered(place: str, items: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    return ((f"{place}, item {number}", each) for number, each in enumerate(items, 1))


def count_records(files: Iterable[Iterator[Detected]], *, requests: bool) -> Counter[Key]:
    """Each episode's number of records, so that none is held beyond its last one.

    Errors are left to the pass that reads the episodes. Any episode of rows may lack a row that
    could not be read, so after an error there are no counts, and all are held to the file's end.

    Args:
        files: the records of each file.
        requests: whether to count the formats that repeat the history, or the others.
    """
    sizes, failed = Counter[Key](), False
    for records in files:
        try:
            for _, format, value in records:
                failed |= isinstance(value, ActPRMError)
                if isinstance(format, GroupedFormat) and format.repeats_history == requests:
                    try:
                        if (part := format.piece(value)) is not None:
                            sizes[format.name, part[0]] += 1
                    except ActPRMError:
                        failed = True
        except ActPRMError:
            failed = True
    return Counter() if failed and not requests else sizes


@dataclass
class OpenEpisode:
    """An episode whose records are still coming. Its group is ``None`` once one of them is bad."""

    start: str
    format: GroupedFormat
    name: str | int
    group: Any

    @property
    def title(self) -> str:
        """Empty for an episode that has only a number."""
        return f"episode {self.name!r}" if isinstance(self.name, str) and self.name else ""

    def add(self, piece: Any) -> None:
        group, self.group = self.group, None
        if group is not None:
            with at(self.title) if self.title else nullcontext():
                group.add(piece)
            self.group = group


class OpenEpisodes:
    """Episodes that come out in the order of their first records, once they have all of theirs."""

    def __init__(self, sizes: Counter[Key]) -> None:
        self._left, self._open = sizes, OrderedDict[Key, OpenEpisode]()

    def add(self, place: str, format: GroupedFormat, name: str | int, piece: Any) -> None:
        if (key := (format.name, name)) not in self._open:
            self._open[key] = OpenEpisode(place, format, name, format.group(name))
        self._left[key] -= 1
        self._open[key].add(piece)

    def complete(self) -> Iterator[OpenEpisode]:
        while self._open and self._left[first := next(iter(self._open))] == 0:
            del self._left[first]
            yield self._open.pop(first)

    def rest(self) -> list[OpenEpisode]:
        return list(self._open.values())
