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
from torchrl_actprm.data import grouping, sources
from torchrl_actprm.data.advice import advice
from torchrl_actprm.data.audit import Audit
from torchrl_actprm.data.conversation import Episode, Message
from torchrl_actprm.data.formats import registry
from torchrl_actprm.data.formats.base import GroupedFormat, LogFile, LogFormat
from torchrl_actprm.data.formats.chat import ChatLog, parse_record
from torchrl_actprm.data.formats.message_rows import MessageRows
from torchrl_actprm.data.formats.steps import StepRows, Steps
from torchrl_actprm.data.formats.tables import required_columns
from torchrl_actprm.data.grouping import Detected, OpenEpisode, OpenEpisodes
from torchrl_actprm.data.parsing.columns import COLUMNS, Columns, find, id_text, message_paths
from torchrl_actprm.data.parsing.findings import Findings, Options
from torchrl_actprm.data.parsing.folding import Survey, ThreadFinder
from torchrl_actprm.data.parsing.ordering import RowOrder
from torchrl_actprm.data.parsing.outcomes import reward_of, succeeded, with_reward
from torchrl_actprm.data.parsing.speakers import speaks
from torchrl_actprm.data.parsing.tools import read_tools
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
        prompt = as_json(system, drop_nulls=False)
        self._system = expect(prompt, "the system prompt", str, type(None))
        results = as_json({id_text(k): v for k, v in (outcomes or {}).items()}, drop_nulls=False)
        self._outcomes = {name: reward_of(value, name) for name, value in results.items()}
        tools = tools if isinstance(tools, dict | str) else list(tools)
        schemas = tuple(read_tools(as_json(tools, drop_nulls=False)))
        options = Options(tools=schemas, columns=self._columns)
        self._formats, self._options = registry.choose(format, options)
        self._reset_counts()

    def _reset_counts(self) -> None:
        self.formats, self.notes, self.rewrites = Counter[str](), Counter[str](), Counter[str]()
        self.skipped, self.problems, self.unfinished = 0, list[str](), list[str]()

    @contextmanager
    def _guard(
        self, place: str, *, whole_file: bool = False, advise: Callable[[], str] = str
    ) -> Iterator[None]:
        """Give an error its place, and then raise it or, with ``skip_bad``, count it."""
        try:
            yield
        except _LocatedError:
            raise
        except ActPRMError as error:
            # A log that fails at once may just have other names for its fields.
            more = "" if self.formats or self.skipped else advise()
            problem = printable("; ".join(filter(None, (f"{place}: {error}", more))))
            if not self._skip_bad:
                raise _LocatedError(problem) from error
            self.skipped += 1
            if len(self.problems) < _PROBLEMS_KEPT:
                self.problems.append(problem)
            if whole_file:
                self.unfinished.append(problem)

    def __iter__(self) -> Iterator[Episode]:
        self._reset_counts()
        audit, judged = Audit(), 0
        for episode, found in with_preambles(self._read_source()):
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
        flags = {role: f"{role}-column" for role in COLUMNS} | {"action_tag": "action-tag"}
        absent = [(path, "messages-column") for path in message_paths(columns) if path not in used]
        absent += [(getattr(columns, role), flags[role]) for role in flags if role not in used]
        names = [f"{name!r}, which --{flag} names" for name, flag in absent if name is not None]
        if names:
            raise ActPRMError(f"no record of the logs has {', or '.join(names)}")
        if self._outcomes and "outcomes" not in used:
            first = next(iter(self._outcomes))
            raise ActPRMError(f"no episode has an id of the outcomes, such as {first!r}")

    def _count_columns(self, header: list[str]) -> int:
        """How many of the columns that a log needs are in a table's header."""
        lists = message_paths(self._columns) or ["messages", "conversations"]
        has_list = len(header) > 1 and any(find(header, name, ()) for name in lists)
        is_chat = has_list or speaks(header, self._columns)
        return max(required_columns(header, self._columns), 2 if is_chat else 0)

    def _read_source(self) -> Iterator[Read]:
        self._steps: dict[str, OpenEpisode] = {}  # A data set's shards may divide an episode.
        self._finished, self._earlier_names = set[str](), set[int]()
        self._threads = ThreadFinder(Survey())
        self._open: dict[bool, OpenEpisodes] = {}  # By their format's ``repeats_history``.
        for name, read in sources.parts(self._source, self._count_columns):
            if read is None:
                self.notes["files in the folder have no log's suffix, and were not read"] += 1
                continue
            self._open.pop(False, None)
            self._order = RowOrder(self._columns.day_first)
            with self._guard(name, whole_file=True):
                yield from self._read_file(name, read)
        yield from self._assemble(self._steps.values())
        yield from self._assemble(self._open[True].rest() if True in self._open else ())

    def _detected(self, name: str, read: Records, threads: ThreadFinder) -> Iterator[Detected]:
        """A file's records. Only the pass that reads the episodes takes notes."""
        notes = self.notes if threads is self._threads else Counter[str]()
        file = LogFile(name, self._options, threads, self._order, notes)
        return grouping.FormatDetector(self._formats, file).detect(read())

    def _count_episodes(self, name: str, read: Records, *, requests: bool) -> OpenEpisodes:
        """A first pass over the file or, for requests, all files, if they can be read twice."""
        if not isinstance(self._source, sources.PathTypes | Sized):
            return OpenEpisodes(Counter())
        survey = self._threads.survey
        for _ in range(2):  # A span may have been counted before it was known to be a wrapper.
            survey.first_thread, survey.branched, threads = {}, set(), ThreadFinder(survey)
            parts = sources.parts(self._source, self._count_columns) if requests else [(name, read)]
            files = (self._detected(name, read, threads) for name, read in parts if read)
            sizes = grouping.count_records(files, requests=requests)
            if not (requests and survey.calls & survey.parents):
                break
        return OpenEpisodes(sizes)

    def _advice(self, name: str, read: Records, format: LogFormat, value: Any) -> str:
        if not isinstance(format, ChatLog | MessageRows) or not isinstance(value, dict | list):
            return ""
        records = [value]
        if isinstance(self._source, sources.PathTypes | Sized):
            with suppress(ActPRMError):  # The reading itself reports what else is wrong.
                first = islice(self._detected(name, read, ThreadFinder(Survey())), 50)
                records = [record for _, _, record in first]
        return advice(value, records)

    def _read_file(self, name: str, read: Records) -> Iterator[Read]:
        strays, names = 0, set[int]()
        for place, format, value in self._detected(name, read, self._threads):
            part, before = None, self.skipped
            advise = partial(self._advice, name, read, format, value)
            with self._guard(place, advise=advise):
                if isinstance(value, ActPRMError):
                    raise value
                if isinstance(format, StepRows):
                    yield from self._add_step(place, format, value)
                elif isinstance(format, GroupedFormat):
                    if (requests := format.repeats_history) not in self._open:
                        self._open[requests] = self._count_episodes(name, read, requests=requests)
                    part = format.piece(value)
                else:
                    yield from self._read_record(place, format, value, advise)
            strays += self.skipped - before
            if part is not None and isinstance(format, GroupedFormat):
                with self._guard(place, advise=advise):
                    self._open[requests].add(place, format, *part)
                if part[0] and isinstance(part[0], str):
                    names.add(hash((format.name, part[0])))
                yield from self._assemble(self._open[requests].complete())
        rest = self._open[False].rest() if False in self._open else []
        if strays and rest:
            raise ActPRMError("any of its episodes may lack a skipped step, so mend it first")
        yield from self._assemble(rest)
        again = len(self._earlier_names & names)
        self.notes["episodes have a name from an earlier file, and stay apart"] += again
        self._earlier_names |= names

    def _read_record(
        self, place: str, format: LogFormat, value: Any, advise: Callable[[], str]
    ) -> Iterator[Read]:
        records = list(format.episodes(value))
        placed = [(place, *records)] if len(records) == 1 else grouping.numbered(place, records)
        for where, record in placed:
            with self._guard(where, advise=advise):
                found = Findings(format.file.options)
                found.format = "canonical" if isinstance(record, Episode) else found.format
                yield self._finish(record, format, found)

    def _add_step(self, place: str, format: StepRows, row: Any) -> Iterator[Read]:
        name, row = format.piece(row)
        if name in self._finished:
            raise ActPRMError(f"episode {name!r} has a step after the one that was done")
        episode = self._steps.setdefault(name, OpenEpisode(place, format, name, Steps(name)))
        episode.add(row)
        if isinstance(episode.group, Steps) and episode.group.complete:
            self._finished.add(name)
            yield from self._assemble([self._steps.pop(name)])

    def _assemble(self, episodes: Iterable[OpenEpisode]) -> Iterator[Read]:
        for episode in episodes:
            with self._guard(f"{episode.start}, {episode.title}".removesuffix(", ")):
                found = Findings(episode.format.file.options)
                if episode.group and (record := episode.group.record(found)) is not None:
                    yield self._finish(record, episode.format, found)

    def _finish(self, record: Any, format: LogFormat, found: Findings) -> Read:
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
            system = Message("system", self._system)
            episode = replace(episode, messages=(system, *episode.messages))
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


class _LocatedError(ActPRMError):
    """An error that names its place already."""
