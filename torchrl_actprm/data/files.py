"""JSON files in and out. Every error names its place, and a failed write leaves no file."""

import codecs
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO, TypeVar

from torchrl_actprm._errors import ActPRMError

T = TypeVar("T")
PathLike = str | os.PathLike[str]


def _encoding(path: Path) -> str:
    with path.open("rb") as file:
        return "utf-16" if file.read(2) in (codecs.BOM_LE, codecs.BOM_BE) else "utf-8-sig"


def _loads(text: str, line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        where = f"line {line + error.lineno - 1}, column {error.colno}"
        raise ActPRMError(f"{where}: not valid JSON ({error.msg})") from error
    except (RecursionError, ValueError) as error:
        raise ActPRMError(f"line {line}: the JSON is too deep or too large ({error})") from error


def _records(file: TextIO) -> Iterator[tuple[str, Any]]:
    lines = ((number, line) for number, line in enumerate(file, 1) if line.strip())
    for index, (number, line) in enumerate(lines):
        if index == 0 and (line.lstrip().startswith("[") or line.strip() == "{"):
            document = _loads(line + file.read(), number)
            items = document if isinstance(document, list) else [document]
            yield from ((f"item {i}", item) for i, item in enumerate(items, 1))
            return
        yield f"line {number}", _loads(line.rstrip(), number)


def read_records(path: PathLike, parse: Callable[[Any], T]) -> list[T]:
    """``parse`` of each record in a JSONL file or a JSON list."""
    parsed = []
    try:
        with Path(path).open(encoding=_encoding(Path(path))) as file:
            for where, record in _records(file):
                try:
                    parsed.append(parse(record))
                except ActPRMError as error:
                    raise ActPRMError(f"{where}: {error}") from error
    except OSError as error:
        raise ActPRMError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeError as error:
        raise ActPRMError(f"{path} is not UTF-8 text ({error}); save it as UTF-8") from error
    except ActPRMError as error:
        raise ActPRMError(f"{path}, {error}") from error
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
