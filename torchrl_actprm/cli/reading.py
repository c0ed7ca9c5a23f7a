"""The flags that say how to read logs, and the checks on where their results go."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Annotated

import typer

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm._progress import note
from torchrl_actprm.cli.options import Given
from torchrl_actprm.data import Columns, Episode, LogReader, successful
from torchrl_actprm.data.files import check_writable
from torchrl_actprm.data.logs import warn_of
from torchrl_actprm.data.reply import View
from torchrl_actprm.data.resumable import side_files

Logs = Annotated[
    str, typer.Argument(help="A file, a folder, or a hub data set's owner/name[:split].")
]
AllEpisodes = Annotated[
    bool, typer.Option("--all-episodes", help="Use the episodes that failed, too.")
]
KeepFailed = Annotated[
    bool, typer.Option("--all-episodes/--successful-only", help="Whether to keep failed episodes.")
]
ViewFlag = Annotated[
    View, typer.Option(help="An episode a line, or a step a line whose prompt shows the action.")
]
Inline = Annotated[
    bool,
    typer.Option(
        "--inline", help="Write thoughts, calls and tools as text, for any chat template."
    ),
]


@dataclass(frozen=True)
class LogFlags:
    skip_bad: Annotated[bool, "Count what cannot be read, and go on."] = False
    episode_column: Annotated[str | None, "The column of a table that names the episode."] = None
    step_column: Annotated[str | None, "The one that orders its rows."] = None
    observation_column: Annotated[str | None, "The one with what the agent saw."] = None
    action_column: Annotated[str | None, "The one with what it did."] = None
    thought_column: Annotated[str | None, "The one with its thoughts."] = None
    task_column: Annotated[str | None, "The one with what it was asked to do."] = None
    reward_column: Annotated[str | None, "The one with its rewards, or its success."] = None
    observation_follows: Annotated[
        bool | None, "A row's observation is the result of that row's action."
    ] = None


def open_logs(logs: str, given: Given) -> LogReader:
    columns = {key.removesuffix("_column"): value for key, value in given.items()}
    return LogReader(logs, skip_bad=columns.pop("skip_bad", False), columns=Columns(**columns))


def check_output(logs: str, out: Path, *, overwrite: bool) -> None:
    source = Path(logs)
    for written in (out, *side_files(out)):
        if source.exists() and written.exists() and written.samefile(source):
            raise ActPRMError(f"{written} is the input; name another output")
    if out.suffix.lower() in (".gz", ".parquet", ".csv", ".tsv"):
        raise ActPRMError(f"the output is plain JSONL, so do not call it {out.name}")
    if source.is_dir() and out.resolve().is_relative_to(source.resolve()):
        raise ActPRMError(f"{out} is inside the input folder; name a file outside it")
    check_writable(out, overwrite=overwrite)


def no_success(logs: str) -> ActPRMError:
    return ActPRMError(f"no episode in {logs} has a reward above 0; pass --all-episodes")


def wanted(reader: LogReader, *, all_episodes: bool) -> Iterator[Episode]:
    return (episode for episode in reader if all_episodes or successful([episode]))


def read_episodes(
    logs: str, given: Given, *, all_episodes: bool, limit: int | None
) -> list[Episode]:
    """The first ``limit`` that qualify. The rest of the log is not read."""
    reader = open_logs(logs, given)
    kept = list(islice(wanted(reader, all_episodes=all_episodes), limit))
    failed = reader.formats.total() - len(kept)
    warn_of(reader)
    if not kept:
        raise no_success(logs)
    why = f"; {failed} failed, and --all-episodes would keep them" if failed else ""
    note(f"Using {len(kept)} episodes{why}.")
    return kept
