"""Reading and writing logs."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from torchrl_actprm._errors import ActPRMWarning
from torchrl_actprm._files import PathLike, check_writable, locked, recover, write_whole
from torchrl_actprm.data.conversation import Episode
from torchrl_actprm.data.formats.base import LogFormat
from torchrl_actprm.data.parsing.columns import Columns
from torchrl_actprm.data.reader import LogReader
from torchrl_actprm.data.reply import View
from torchrl_actprm.data.traces import lines_of


def warn_of(reader: LogReader) -> None:
    reader.check_names()
    for remark in reader.remarks():
        warnings.warn(remark, ActPRMWarning, stacklevel=3)


def read_logs(
    source: Any,
    *,
    skip_bad: bool = False,
    columns: Columns | None = None,
    format: str | type[LogFormat] | None = None,
    tools: Iterable[Any] = (),
    system: str | None = None,
    outcomes: Mapping[Any, Any] | None = None,
) -> list[Episode]:
    """Every episode of a log, in any known format. The arguments are those of :class:`LogReader`.

    Whatever is skipped, or not taken as it stands, gets a warning.

    Raises:
        ActPRMError: with the file, the line or episode, and the cause.
    """
    reader = LogReader(
        source,
        skip_bad=skip_bad,
        columns=columns,
        format=format,
        tools=tools,
        system=system,
        outcomes=outcomes,
    )
    episodes = list(reader)
    warn_of(reader)
    return episodes


def write_logs(
    episodes: Iterable[Episode],
    path: PathLike,
    *,
    view: View = "state",
    inline: bool = False,
    overwrite: bool = False,
) -> int:
    """Write JSONL, whole or not at all, and return the number of episodes.

    Only its owner can read the file. Credentials and IP addresses in the metadata are removed.

    Args:
        episodes: what to write.
        path: the file.
        view: ``"state"`` is an episode a line. ``"hindsight"`` is a line for each step that has a
            thought, whose prompt shows the action.
        inline: whether thoughts, calls and tools become text, for trainers and chat templates that
            know only roles and content. Otherwise the format is the canonical one.
        overwrite: whether to replace a file.
    """
    check_writable(path, overwrite=overwrite)
    count = 0
    with locked(path):
        check_writable(path, overwrite=overwrite)  # Another job may just have finished it.
        recover(path)
        with write_whole(path) as file:
            for episode in episodes:
                file.write(lines_of(episode, view=view, inline=inline))
                count += 1
    return count
