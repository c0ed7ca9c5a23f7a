"""JSON files in and out. Every error names its place, and a failed write leaves no file."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO, TypeVar

from torchrl_actprm._errors import ActPRMError, at
from torchrl_actprm.data.sources import file_records

T = TypeVar("T")
PathLike = str | os.PathLike[str]
RUN_FORMAT = 1
RUN_RECORD, RUN_EXAMPLES, RUN_LOCK = "run.json", "examples.jsonl", ".lock"
RUN_REPORT = "report.html"


def read_records(path: PathLike, parse: Callable[[Any], T]) -> list[T]:
    """``parse`` of each record in a JSONL file or a JSON list."""
    parsed = []
    with at(str(path)):
        for where, value in file_records(Path(path)):
            listed = isinstance(value, list)
            for number, record in enumerate(value if listed else [value], 1):
                with at(f"item {number}" if listed else where or "its record"):
                    if isinstance(record, ActPRMError):
                        raise record
                    parsed.append(parse(record))
    if not parsed:
        raise ActPRMError(f"{path} holds no records")
    return parsed


def check_writable(path: PathLike, *, overwrite: bool) -> None:
    """Refuse an output file that can't or mustn't be written, before the work that fills it."""
    if Path(path).is_dir():
        raise ActPRMError(f"{path} is a folder; name a file")
    if Path(path).exists() and not overwrite:
        raise ActPRMError(f"{path} exists; name another file, or ask to overwrite it")


def check_unused(folder: PathLike) -> None:
    """Refuse an output folder that holds anything."""
    path = Path(folder)
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise ActPRMError(f"{folder} exists already; name a new or empty folder")


def check_new_run(folder: PathLike) -> None:
    """The same, but for what a run leaves if it is killed before it has a record."""
    path = Path(folder)
    if (path / RUN_RECORD).is_file():
        raise ActPRMError(f"{folder} exists already; name a new or empty folder, or --resume it")
    traces = (RUN_LOCK, RUN_EXAMPLES, f".{RUN_RECORD}.")
    if not (path / RUN_LOCK).exists() or any(not p.name.startswith(traces) for p in path.iterdir()):
        check_unused(folder)


@contextmanager
def write_whole(path: PathLike) -> Iterator[TextIO]:
    """A text file that takes ``path``'s place only once it is complete."""
    path = Path(path)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        # A lone surrogate, which JSON allows and UTF-8 does not, goes back to its JSON escape.
        with partial.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_versioned(path: Path, version: int, fields: dict[str, Any]) -> None:
    """Store a JSON object with its format's version."""
    with write_whole(path) as file:
        file.write(json.dumps({"format_version": version, **fields}, indent=2) + "\n")


def read_versioned(path: Path, version: int) -> dict[str, Any]:
    """What :func:`write_versioned` stored, unless its format is newer than ``version``."""

    def parse(record: Any) -> dict[str, Any]:
        found = record.get("format_version") if isinstance(record, dict) else None
        if not isinstance(found, int):
            raise ActPRMError("it has no 'format_version', so torchrl_actprm did not write it")
        if found > version:
            raise ActPRMError(f"it has format {found}; upgrade torchrl_actprm to read it")
        return record

    return read_records(path, parse)[0]
