"""From a source's records to episodes, whatever their format."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

from torchrl_actprm._errors import ActPRMError, printable
from torchrl_actprm.data import sources
from torchrl_actprm.data.audit import Audit
from torchrl_actprm.data.conversation import Episode, Message
from torchrl_actprm.data.formats import registry
from torchrl_actprm.data.formats.advice import advice
from torchrl_actprm.data.formats.base import GroupedFormat, LogFile, LogFormat
from torchrl_actprm.data.formats.columns import COLUMNS, Columns, find, id_text
from torchrl_actprm.data.formats.episodes import ChatLog, parse_record
from torchrl_actprm.data.formats.findings import Findings, Options
from torchrl_actprm.data.formats.folding import Survey, ThreadFinder
from torchrl_actprm.data.formats.message_rows import MessageRows
from torchrl_actprm.data.formats.ordering import RowOrder
from torchrl_actprm.data.formats.outcomes import reward_of, succeeded, with_reward
from torchrl_actprm.data.formats.schemas import read_tools
from torchrl_actprm.data.formats.speakers import speaks
from torchrl_actprm.data.formats.steps import StepRows, Steps
from torchrl_actprm.data.formats.tables import required_columns
from torchrl_actprm.data.grouping import (
    OpenEpisode,
    OpenEpisodes,
    Sorted,
    Sorter,
    count_records,
    numbered,
)
from torchrl_actprm.data.preambles import Read, with_preambles
from torchrl_actprm.data.values import as_json, dumps, expect, without

Records = Callable[[], sources.Placed]
_PROBLEMS_KEPT = 20
_PARTIAL = "episodes have a reward between 0 and 1, which is no win; see --success-above"


class LogReader:
    """The episodes of a log, one at a time. Each pass over it reads the source again.

    Args:
        source: a file, a folder, a hub data set's ``owner/name`` or ``owner/name:split``, a
            ``datasets.Dataset``, or a list of records.
        skip_bad: whether to count what cannot be read and go on, and not raise.
        columns: where the log keeps what, if not under the usual names.
        format: a format's name or a :class:`LogFormat` subclass, which turns guessing off.
        tools: JSON schemas, in any vendor's form, for the episodes that have none.
        system: a system prompt for the episodes that have none.
        outcomes: a checker's results, by the id of an episode, its session, its trace or its task.
        success_above: for :meth:`succeeded`, a reward above this is a win, and not only 1 or more.

    Attributes:
        formats: how many episodes each format had, in the latest pass.
        skipped: how many episodes, lines or files were skipped.
        unfinished: those of the skips that cost the rest of a file, of unknown length.
        problems: why, for the first 20.
        notes: how often something was left out, or may have been misread.
        rewrites: how often something was turned into its canonical form.

    Examples:
        >>> from torchrl_actprm.data import LogReader
        >>> turns = [{"from": "human", "value": "Hi?"}, {"from": "gpt", "value": "Hello."}]
        >>> reader = LogReader([{"conversations": turns}, {"messages": 7}], skip_bad=True)
        >>> len(list(reader)), dict(reader.formats), reader.skipped
        (1, {'ShareGPT': 1}, 1)
    """

    def __init__(
        self,
        source: Any,
        *,
        skip_bad: bool = False,
        columns: Columns | None = None,
        format: str | type[LogFormat] | None = None,
        tools: Iterable[Any] = (),
        system: str | None = None,
        outcomes: Mapping[Any, Any] | None = None,
        success_above: float | None = None,
    ) -> None:
        self._source, self._skip_bad, self._above = source, skip_bad, success_above
        self._columns = Columns() if columns is None else columns
        self._system = expect(
            as_json(system, drop_nulls=False), "the system prompt", str, type(None)
        )
        results = as_json({id_text(k): v for k, v in (outcomes or {}).items()}, drop_nulls=False)
        self._outcomes = {name: reward_of(value, name) for name, value in results.items()}
        listed = tools if isinstance(tools, dict | str) else list(tools)
        schemas = tuple(read_tools(as_json(listed, drop_nulls=False)))
        options = Options(tools=schemas, columns=self._columns)
        self._formats, self._options = registry.choose(format, options)
        self._start()

    def _start(self) -> None:
        self.formats, self.notes, self.rewrites = Counter[str](), Counter[str](), Counter[str]()
        self.skipped, self.problems, self.unfinished = 0, list[str](), list[str]()

    @contextmanager
    def _guard(
        self, place: str, *, whole_file: bool = False, advise: Callable[[], str] = str
    ) -> Iterator[None]:
        try:
            yield
        except _Placed:
            raise
        except ActPRMError as error:
            # A log that fails at once may just have other names for its fields.
            more = "" if self.formats or self.skipped else advise()
            problem = printable("; ".join(filter(None, (f"{place}: {error}", more))))
            if not self._skip_bad:
                raise _Placed(problem) from error
            self.skipped += 1
            self.problems += [problem][: _PROBLEMS_KEPT - len(self.problems)]
            self.unfinished += [problem] if whole_file else []

    def __iter__(self) -> Iterator[Episode]:
        self._start()
        audit, judged = Audit(), 0
        for episode, found in with_preambles(self._reads()):
            audit.check(episode, found)
            self.formats[found.format] += 1
            self.notes.update(+found.notes)
            self.rewrites.update(+found.rewrites)
            judged += (won := self.succeeded(episode)) is not None
            is_partial = 0 < (episode.reward or 0) < 1 and episode.success is None
            self.notes[_PARTIAL] += is_partial and not won and self._above is None
            yield episode
        if judged:
            unknown = self.formats.total() - judged
            self.notes["episodes record no outcome, and count as successful"] += unknown
        self.notes = +self.notes
        if self.problems and not self.formats:
            raise ActPRMError(self.problems[0])
        if self.formats or self.notes:
            self.check_names()
        if not self.formats:
            whole = self._source if isinstance(self._source, sources.PathTypes) else "the source"
            raise ActPRMError("; ".join([f"{whole} holds no records", *self.remarks()]))

    def succeeded(self, episode: Episode) -> bool | None:
        """Whether an episode was won, or ``None`` if its log does not say."""
        return succeeded(episode, self._above)

    def check_names(self) -> None:
        """Refuse a column, a tag or a checker's ids that none of the records read so far has."""
        columns, used = self._columns, self._options.used
        paths = [path.strip() for path in (columns.messages or "").split(",") if path]
        absent: list[tuple[str | None, str]] = [
            (path, "messages-column") for path in paths if path not in used
        ]
        absent += [(getattr(columns, r), f"{r}-column") for r in COLUMNS if r not in used]
        absent += [] if "action_tag" in used else [(columns.action_tag, "action-tag")]
        if names := [
            f"{name!r}, which --{flag} names" for name, flag in absent if name is not None
        ]:
            raise ActPRMError(f"no record of the logs has {', or '.join(names)}")
        if self._outcomes and "outcomes" not in used:
            first = next(iter(self._outcomes))
            raise ActPRMError(f"no episode has an id of the outcomes, such as {first!r}")

    def _count_columns(self, header: list[str]) -> int:
        """How many of the columns that a log needs are in a table's header."""
        lists = (self._columns.messages or "messages,conversations").split(",")
        has_list = len(header) > 1 and any(find(header, name, ()) for name in lists)
        is_chat = has_list or speaks(header, self._columns)
        return max(required_columns(header, self._columns), 2 if is_chat else 0)

    def _reads(self) -> Iterator[Read]:
        self._steps: dict[str, OpenEpisode] = {}  # A data set's shards may divide an episode.
        self._finished, self._earlier = set[str](), set[int]()
        self._threads = ThreadFinder(Survey())
        self._open: dict[bool, OpenEpisodes] = {}  # By whether they may span files.
        for name, read in sources.parts(self._source, self._count_columns):
            if read is None:
                self.notes["files in the folder have no log's suffix, and were not read"] += 1
                continue
            self._open.pop(False, None)
            self._order = RowOrder(self._columns.day_first)
            with self._guard(name, whole_file=True):
                yield from self._file(name, read)
        yield from self._close(self._steps.values())
        yield from self._close(self._open[True].rest() if True in self._open else ())

    def _sorted(self, name: str, read: Records, threads: ThreadFinder) -> Iterator[Sorted]:
        """A file's records. Only the pass that reads the episodes takes notes."""
        notes = self.notes if threads is self._threads else Counter[str]()
        return Sorter(
            self._formats, LogFile(name, self._options, threads, self._order, notes)
        ).sort(read())

    def _counted(self, name: str, read: Records, *, spanning: bool) -> OpenEpisodes:
        """Nothing is counted if the source can be read only once."""
        if not isinstance(self._source, sources.PathTypes | Sized):
            return OpenEpisodes(Counter())
        survey = self._threads.survey
        for _ in range(2):  # A span may have been counted before it was known to be a wrapper.
            survey.first_thread, survey.branched, threads = {}, set(), ThreadFinder(survey)
            parts = sources.parts(self._source, self._count_columns) if spanning else [(name, read)]
            files = (self._sorted(name, read, threads) for name, read in parts if read)
            sizes = count_records(files, spanning=spanning)
            if not (spanning and survey.calls & survey.parents):
                break
        return OpenEpisodes(sizes)

    def _advice(self, name: str, read: Records, format: LogFormat, value: Any) -> str:
        if not isinstance(format, ChatLog | MessageRows) or not isinstance(value, dict | list):
            return ""
        records = [value]
        if isinstance(self._source, sources.PathTypes | Sized):
            with suppress(ActPRMError):  # The reading itself reports what else is wrong.
                first = islice(self._sorted(name, read, ThreadFinder(Survey())), 50)
                records = [record for _, _, record in first]
        return advice(value, records)

    def _file(self, name: str, read: Records) -> Iterator[Read]:
        strays, names = 0, set[int]()
        for place, format, value in self._sorted(name, read, self._threads):
            part, before = None, self.skipped
            advise = partial(self._advice, name, read, format, value)
            with self._guard(place, advise=advise):
                if isinstance(value, ActPRMError):
                    raise value
                if isinstance(format, StepRows):
                    yield from self._add_step(place, format, value)
                elif isinstance(format, GroupedFormat):
                    if (spanning := format.spans_files) not in self._open:
                        self._open[spanning] = self._counted(name, read, spanning=spanning)
                    part = format.piece(value)
                else:
                    yield from self._whole(place, format, value, advise)
            strays += self.skipped - before
            if part is not None and isinstance(format, GroupedFormat):
                with self._guard(place, advise=advise):
                    self._open[spanning].of(place, format, part[0]).add(part[1])
                if part[0] and isinstance(part[0], str):
                    names.add(hash((format.name, part[0])))
                yield from self._close(self._open[spanning].complete())
        rest = self._open[False].rest() if False in self._open else []
        if strays and rest:
            raise ActPRMError("any of its episodes may lack a skipped step, so mend it first")
        yield from self._close(rest)
        again = len(self._earlier & names)
        self.notes["episodes have a name from an earlier file, and stay apart"] += again
        self._earlier |= names

    def _whole(
        self, place: str, format: LogFormat, value: Any, advise: Callable[[], str]
    ) -> Iterator[Read]:
        records = list(format.episodes(value))
        for where, record in numbered(place, records) if len(records) != 1 else [(place, *records)]:
            with self._guard(where, advise=advise):
                found = Findings(format.file.options)
                found.format = "canonical" if isinstance(record, Episode) else found.format
                yield self._read(record, format, found)

    def _add_step(self, place: str, format: StepRows, row: Any) -> Iterator[Read]:
        name, row = format.piece(row)
        if name in self._finished:
            raise ActPRMError(f"episode {name!r} has a step after the one that was done")
        episode = self._steps.setdefault(name, OpenEpisode(place, format, name, Steps(name)))
        episode.add(row)
        if isinstance(episode.group, Steps) and episode.group.complete:
            self._finished.add(name)
            yield from self._close([self._steps.pop(name)])

    def _close(self, episodes: Iterable[OpenEpisode]) -> Iterator[Read]:
        for episode in episodes:
            with self._guard(episode.place):
                found = Findings(episode.format.file.options)
                if episode.group and (record := episode.group.record(found)) is not None:
                    yield self._read(record, episode.format, found)

    def _read(self, record: Any, format: LogFormat, found: Findings) -> Read:
        """The record's episode, with the tools, system prompt and outcome that the user gave."""
        episode = record if isinstance(record, Episode) else parse_record(record, found)
        found.format = format.name if format.label is None else format.label or found.format
        if self._options.tools and episode.tools:
            found.notes["episodes have tools of their own, and keep them"] += 1
        elif self._options.tools:
            episode = replace(episode, tools=tuple(map(dumps, self._options.tools)))
        if self._system is not None and episode.has_system_prompt:
            found.notes["episodes have a system prompt of their own, and keep it"] += 1
        elif self._system is not None:
            episode = replace(
                episode, messages=(Message("system", self._system), *episode.messages)
            )
        if self._outcomes:
            fields = json.loads(episode.extra)
            ids = map(id_text, (episode.id, *found.names, episode.task_id))
            reward = next((self._outcomes[name] for name in ids if name in self._outcomes), None)
            found.notes["episodes are not among the outcomes"] += reward is None
            if reward is not None:
                self._options.used.add("outcomes")
                extra = dumps(without(with_reward(fields, reward), "reward"))
                episode = replace(episode, reward=float(reward), extra=extra)
        return episode, found

    def losses(self) -> list[str]:
        """What the latest pass skipped, as sentences."""
        lines = []
        if records := self.skipped - len(self.unfinished):
            first = next((p for p in self.problems if p not in self.unfinished), self.problems[0])
            lines.append(f"skipped {records} bad records; the first: {first}")
        if self.unfinished:
            lines.append(
                f"{len(self.unfinished)} files could not be read to the end, so an unknown number "
                f"of episodes is lost; the first: {self.unfinished[0]}"
            )
        return lines

    def remarks(self) -> list[str]:
        """The notes and the skips of the latest pass, as sentences."""
        notes = [printable(f"{count} {note}") for note, count in self.notes.items() if count]
        return notes + self.losses()


class _Placed(ActPRMError):
    """An error that names its place already."""
