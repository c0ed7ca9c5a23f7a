"""Records out of files, folders, data sets and lists, one at a time and each with its place.

A record that cannot be read is yielded as its error, so that the caller may go on.
"""

import csv
import gzip
import io
import json
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from torchrl_actprm._errors import ActPRMError, at, require
from torchrl_actprm.data.conversation import Episode
from torchrl_actprm.data.formats.openhands import is_event
from torchrl_actprm.data.parsing.react import is_episode
from torchrl_actprm.data.values import MOST_CHARACTERS, TOO_LARGE, Ragged, as_json, as_list, decode

Placed = Iterator[tuple[str, Any]]
Parts = Iterator[tuple[str, Callable[[], Placed] | None]]
PathTypes = str | os.PathLike
ColumnCount = Callable[[list[str]], int]  # How many columns of a log. A table has at least 2.
_SUFFIXES = (
    ".json",
    ".jsonl",
    ".ndjson",
    ".csv",
    ".tsv",
    ".parquet",
    ".txt",
    ".gz",
    ".traj",
    ".eval",
)
_HUB_NAME = re.compile(r"(?:hf://(?:datasets/)?)?(\w[\w.-]*/[\w.-]+)(?::([\w.-]+))?")
_EVENT = re.compile(r"(?:event-)?(\d+)(?:-.*)?")
_TITLE_LINES = 30
_JSON = re.compile(r'\{|\[\s*(?:[\[\]{"]|\Z)')  # A table's title may start with a bracket too.
_SPACE = re.compile(r"\s*")


@contextmanager
def _opened(path: Path) -> Iterator[IO[bytes]]:
    try:
        with path.open("rb") as file:
            yield gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file  # type: ignore[misc]
    except UnicodeError as error:
        raise ActPRMError(f"it is not UTF-8 text ({error}); save it as UTF-8") from error
    except (OSError, EOFError, zlib.error) as error:
        raise ActPRMError(f"cannot read it: {getattr(error, 'strerror', None) or error}") from error


def _lines(text: IO[str]) -> Iterator[tuple[int, str]]:
    """The lines that are not blank. Only the start of one that is too long is held."""
    for number, line in enumerate(iter(lambda: text.readline(MOST_CHARACTERS + 1), ""), 1):
        rest = line
        while len(rest) > MOST_CHARACTERS and not rest.endswith("\n"):
            rest = text.readline(MOST_CHARACTERS + 1)
        if line.strip():
            yield number, line


def _values(text: str, first_line: int) -> Iterator[Any]:
    position = 0
    while (position := _SPACE.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        try:
            value, position = decode(text, position)
        except json.JSONDecodeError as error:
            where = f"line {first_line + error.lineno - 1}, column {error.colno}"
            raise ActPRMError(f"not valid JSON at {where} ({error.msg})") from error
        yield value


def _line_value(number: int, line: str) -> Any:
    if len(line) > MOST_CHARACTERS:
        return ActPRMError(TOO_LARGE)
    try:
        values = list(_values(line.rstrip().lstrip("\ufeff"), number))
    except ActPRMError as error:
        return error
    return values[0] if len(values) == 1 else ActPRMError("it holds more than one JSON value")


def _json_records(text: IO[str]) -> Placed:
    """JSONL streams. A list, or anything that is spread over lines, is read whole."""
    head = list(islice(lines := _lines(text), 3))
    values = [_line_value(*line) for line in head]
    # In a spread document, the first line is no value, and no two objects fill adjacent lines.
    streams = not isinstance(values[0], ActPRMError) or (
        head[0][1].lstrip().startswith("{")
        and (len(head) == 1 or all(isinstance(value, dict) for value in values[1:]))
    )
    if streams:
        rest = ((number, _line_value(number, line)) for number, line in lines)
        known = zip((number for number, _ in head), values, strict=True)
        records = ((f"line {number}", value) for number, value in chain(known, rest))
        are_events = isinstance(values[0], dict) and is_event(values[0])
        yield from _as_one(records) if are_events else records
        return
    text.seek(0)
    for number, value in enumerate(_values(text.read(), 1), 1):
        yield "" if number == 1 else f"record {number}", value


def _cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip(' "\n') for cell in line.split(delimiter)]


def _table_records(text: IO[str], delimiter: str, header_line: int) -> Placed:
    csv.field_size_limit(max(csv.field_size_limit(), MOST_CHARACTERS))
    lines = islice(text, header_line - 1, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    start = header_line
    try:
        header = next(reader)
        yield f"line {start}", tuple(header)
        start = header_line + reader.line_num
        for cells in reader:
            width = len(header)
            if delimiter == "\t" and any("\n" in c and c.count("\t") >= width - 1 for c in cells):
                raise csv.Error("a quote that opens a cell runs on into the next row")
            if any(cell.strip() for cell in cells) and cells != header:
                missing = any(name.strip() for name in header[len(cells) :])
                row = dict(zip(header, cells + [""] * width, strict=False))
                if missing or any(cell.strip() for cell in cells[width:]):
                    row = Ragged(row)
                    row.cause = f"it has {len(cells)} cells, and the header has {width}"
                yield f"line {start}", row
            start = header_line + reader.line_num
    except csv.Error as error:  # Whose step this was is unknown, so no episode can be trusted.
        raise ActPRMError(f"line {start} is not a row of the table: {error}") from error


def _text_records(text: IO[str], count_columns: ColumnCount | None) -> Placed:
    head = list(islice(iter(lambda: text.readline(2**16), ""), _TITLE_LINES))
    text.seek(0)
    if not (start := "".join(head).lstrip() or text.read().lstrip()):
        return
    text.seek(0)
    if _JSON.match(start):
        yield from _json_records(text)
        return
    if count_columns is None:
        raise ActPRMError(f"it is not JSON; it begins {start[:60]!r}")
    headers = [
        (count_columns(_cells(line, d)), d, n) for n, line in enumerate(head, 1) for d in ",;\t|"
    ]
    count, delimiter, number = max(headers, key=lambda header: header[0])
    if count < 2 and is_episode(whole := text.read(MOST_CHARACTERS + 1)):
        yield "", {"text": whole}
        return
    if count < 2:  # Its first row will be refused, with advice on which columns to name.
        _, delimiter, number = max((head[0].count(d), d, 1) for d in ",;\t|")
        if delimiter not in head[0]:
            raise ActPRMError(f"it is not JSON, a table or ReAct text; it begins {start[:60]!r}")
    text.seek(0)
    yield from _table_records(text, delimiter, number)


def _rows(rows: Iterable[Any], word: str, *, arrow: bool) -> Placed:
    for number, row in enumerate(rows, 1):
        try:
            value = row if isinstance(row, Episode) else as_json(row, drop_nulls=arrow)
            if arrow:  # A table's empty cells are still its columns.
                value = dict.fromkeys(row) | value  # type: ignore[operator]
        except ActPRMError as error:
            value = error
        yield f"{word} {number}", value


def _parquet_rows(file: IO[bytes]) -> Iterator[Any]:
    require("pyarrow", extra="datasets")
    import pyarrow.parquet

    try:
        for batch in pyarrow.parquet.ParquetFile(file).iter_batches(batch_size=64):
            yield from batch.to_pylist()
    except pyarrow.ArrowException as error:
        raise ActPRMError(f"it is not a whole Parquet file ({error})") from error


def _inspect_samples(file: IO[bytes]) -> Placed:
    """An Inspect ``.eval`` log is a zip archive with a JSON file for each sample."""
    if find_spec("zipfile_zstd") is not None:  # Importing it teaches zipfile Zstandard.
        import_module("zipfile_zstd")
    try:
        with zipfile.ZipFile(file) as archive:
            names = dict.fromkeys(archive.namelist())  # A sample that was retried comes twice.
            if not names.keys() & {"header.json", "_journal/start.json"}:
                raise ActPRMError("it is a zip archive or a workbook; unpack it, or save it as CSV")
            for name in (name for name in names if re.fullmatch(r"samples/.+\.json", name)):
                with io.TextIOWrapper(archive.open(name), encoding="utf-8") as text:
                    yield name, _line_value(1, text.read(MOST_CHARACTERS + 1))
    except zipfile.BadZipFile as error:
        raise ActPRMError(f"it is not a whole zip archive ({error})") from error
    except NotImplementedError as error:
        raise ActPRMError(f"{error}; for Zstandard, run: pip install zipfile-zstd") from error


def file_records(path: Path, count_columns: ColumnCount | None = None) -> Placed:
    """By content. A delimited table's first record is its header, as a tuple."""
    with _opened(path) as file:
        start = file.read(1024)
        file.seek(0)
        encoding = json.detect_encoding(start)
        if start.startswith(b"PAR1"):
            yield from _rows(_parquet_rows(file), "row", arrow=True)
        elif start.startswith(b"PK\x03\x04"):
            yield from _inspect_samples(file)
        elif "\0" in start.decode(encoding, "ignore"):
            kind = "an SQLite database" if start.startswith(b"SQLite") else "binary, with NUL bytes"
            raise ActPRMError(f"it is {kind}; export its messages as JSON or CSV")
        else:
            with io.TextIOWrapper(file, encoding=encoding) as text:
                yield from _text_records(text, count_columns)


def _event_files(folder: Path) -> list[Path]:
    """In order, the files of a folder in which OpenHands keeps an event a file."""
    files = folder.glob("*.json") if folder.name == "events" else ()
    numbered = sorted((int(n[1]), file) for file in files if (n := _EVENT.fullmatch(file.stem)))
    with suppress(ActPRMError):  # Then it is read as any other file, which reports the error.
        if numbered and any(is_event(value) for _, value in file_records(numbered[0][1])):
            return [file for _, file in numbered]
    return []


def _as_one(events: Placed) -> Placed:
    """OpenHands' events as one list, which is wrong without any of them."""
    whole = []
    for where, event in events:
        if isinstance(event, ActPRMError):
            raise ActPRMError(f"{where}: {event}") from event
        whole.append(event)
    yield "", whole


def _event_records(files: list[Path]) -> Placed:
    for file in files:
        with at(file.name):
            yield from ((file.name, e) for _, value in file_records(file) for e in as_list(value))


def _object_records(source: Any) -> Placed:
    arrow = type(source).__module__.startswith("datasets.")
    if arrow and isinstance(source, Mapping):
        if len(source) != 1:
            raise ActPRMError(f"it has the splits {', '.join(map(str, source))}; choose one")
        (source,) = source.values()
    if hasattr(source, "to_dict") and hasattr(source, "iloc"):
        source = source.to_dict("records")
    if isinstance(source, Mapping):
        source = [source]
    if not isinstance(source, Iterable):
        raise ActPRMError(f"a {type(source).__name__} is not a path, a data set or a list")
    yield from _rows(source, "row" if arrow else "item", arrow=arrow)


def _dataset_records(name: str, split: str | None) -> Placed:
    require("datasets")
    import datasets

    try:
        saved = Path(name).is_dir()
        data = datasets.load_from_disk(name) if saved else datasets.load_dataset(name, split=split)
    except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise ActPRMError(f"it is no file, and does not load as a data set ({cause})") from error
    yield from _object_records(data)


def _folder_parts(folder: Path, count_columns: ColumnCount) -> Parts:
    if events := _event_files(folder / "events") or _event_files(folder):
        yield str(folder), lambda: _as_one(_event_records(events))
        return
    for path in sorted(each for each in folder.iterdir() if not each.name.startswith(".")):
        if path.is_dir() and not path.is_symlink():
            yield from _folder_parts(path, count_columns)
        elif path.is_file():
            is_log = path.suffix.lower() in _SUFFIXES
            yield str(path), partial(file_records, path, count_columns) if is_log else None


def parts(source: Any, count_columns: ColumnCount) -> Parts:
    """The name of each part of a source and what reads it, or None for a file that is no log."""
    if not isinstance(source, PathTypes):
        yield "the logs", partial(_object_records, source)
        return
    path, name = Path(source), os.fspath(source)
    hub = _HUB_NAME.fullmatch(name) if isinstance(source, str) else None
    if hub and not path.parent.exists() and not path.name.lower().endswith(_SUFFIXES):
        yield name, partial(_dataset_records, hub[1], hub[2])
    elif any((path / marker).is_file() for marker in ("dataset_info.json", "dataset_dict.json")):
        yield name, partial(_dataset_records, name, None)
    elif path.is_dir():
        yield from _folder_parts(path, count_columns)
    else:
        yield name, partial(file_records, path, count_columns)
