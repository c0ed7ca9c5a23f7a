"""What a log format provides."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm.data.parsing.columns import Columns
from torchrl_actprm.data.parsing.findings import Findings, Options
from torchrl_actprm.data.parsing.folding import ThreadFinder
from torchrl_actprm.data.parsing.ordering import RowOrder
from torchrl_actprm.data.values import Ragged


@dataclass(frozen=True)
class LogFile:
    """One file of a log: what the user said about it, and the notes on reading it."""

    name: str
    options: Options
    threads: ThreadFinder
    order: RowOrder
    notes: Counter[str]

    @property
    def columns(self) -> Columns:
        return self.options.columns

    @property
    def stem(self) -> str:
        return Path(self.name.removesuffix(".gz")).stem.removesuffix(".traj")


class LogFormat(ABC):
    """A kind of log record. Subclass it, and pass the class to :func:`register_format`.

    Args:
        file: the file that it reads. The reader makes one instance for each.

    Attributes:
        name: what ``--format`` and ``inspect`` call it.

    Examples:
        >>> from torchrl_actprm.data import LogFormat, read_logs
        >>> class Quiz(LogFormat):
        ...     name = "quiz"
        ...
        ...     def matches(self, record):
        ...         return isinstance(record, dict) and "asked" in record
        ...
        ...     def episodes(self, record):
        ...         said = [("user", record["asked"]), ("assistant", record["told"])]
        ...         yield {"messages": [{"role": r, "content": text} for r, text in said]}
        >>> read_logs([{"asked": "2 + 2?", "told": "4"}], format=Quiz)[0].messages[1].content
        '4'
    """

    name: ClassVar[str]
    # What ``inspect`` prints: by default the name, and with ``""`` the messages' dialect.
    label: ClassVar[str | None] = None
    # What an assistant's text holds by definition, or ``None`` if that must be recognised.
    markup: ClassVar[frozenset[str] | None] = None
    # Whether its records may have a list of ``messages``. If not, one that does is plain chat.
    lists_messages: ClassVar[bool] = True

    def __init__(self, file: LogFile) -> None:
        self.file = file

    @abstractmethod
    def matches(self, record: Any) -> bool:
        """Whether a JSON value, or a table's row as a ``dict``, has this format."""

    @abstractmethod
    def episodes(self, record: Any) -> Iterable[Any]:
        """The record's episodes, each an :class:`Episode` or a ``dict`` with ``messages``.

        Raises:
            ActPRMError: for a bad record. The reader adds its file and line.
        """

    def contents(self, record: Any) -> list[Any] | None:
        """The records inside one that is only a container. Each may be skipped on its own."""
        return None

    def note(self, text: str, count: int = 1) -> None:
        """Warn the user. ``text`` follows the count, as in "3 turns were left out"."""
        self.file.notes[text] += count


class GroupedFormat(LogFormat):
    """A format whose episodes are spread over several records.

    The reader adds each record's piece to its episode's group. Once the group is complete, its
    ``record`` method gives the episode.
    """

    # Whether each record is a call of a model that repeats the history. Then an episode survives
    # the loss of a record, and its records may lie in several files.
    repeats_history: ClassVar[bool] = False

    def episodes(self, record: Any) -> Iterable[Any]:
        return ()

    @abstractmethod
    def piece(self, record: Any) -> tuple[str | int, Any] | None:
        """The name or number of the record's episode, and what to add to that episode's group.

        It is ``None`` for a record of no episode. An error means that the episode is unknown.
        """

    def parse(self, piece: Any) -> Any:
        """What the group keeps of a piece. An error here costs only the piece's episode."""
        return piece

    def assemble(self, name: Any, pieces: list[Any], found: Findings) -> Any:
        """The episode, as :meth:`LogFormat.episodes` gives one, or ``None`` if it is empty."""
        raise NotImplementedError

    def group(self, name: Any) -> Any:
        """An empty :class:`Group`, or an object with its methods that need not keep every piece."""
        return Group(self, name)


class Group:
    """The pieces of one episode, which are held until all have been read."""

    def __init__(self, format: GroupedFormat, name: Any) -> None:
        self._format, self._name, self._pieces = format, name, list[Any]()

    def add(self, piece: Any) -> None:
        if isinstance(piece, Ragged):
            raise ActPRMError(piece.cause)
        self._pieces.append(self._format.parse(piece))

    def record(self, found: Findings) -> Any:
        return self._format.assemble(self._name, self._pieces, found)
