"""Reading and writing logs."""

from collections.abc import Iterable

from torchrl_actprm.data.conversation import Episode
from torchrl_actprm.data.files import PathLike, check_writable, read_records, write_whole
from torchrl_actprm.data.records import dumps, episode_record, parse_episode


def read_logs(path: PathLike) -> list[Episode]:
    """Every episode in a file of canonical JSONL or of tau-bench results.

    Raises:
        ActPRMError: with the file, the line or item, and the cause.
    """
    return read_records(path, parse_episode)


def write_logs(episodes: Iterable[Episode], path: PathLike, *, overwrite: bool = False) -> int:
    """Write canonical JSONL, whole or not at all, and return the number of episodes."""
    check_writable(path, overwrite=overwrite)
    count = 0
    with write_whole(path) as file:
        for episode in episodes:
            file.write(dumps(episode_record(episode)) + "\n")
            count += 1
    return count
