"""Reading the package's own JSON files. Every error names its place."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from torchrl_actprm._errors import ActPRMError, at
from torchrl_actprm._files import PathLike
from torchrl_actprm.data.sources import ColumnCount, file_records
from torchrl_actprm.data.values import expect, first_of

T = TypeVar("T")


def read_records(
    path: PathLike, parse: Callable[[Any], T], count_columns: ColumnCount | None = None
) -> list[T]:
    """``parse`` of each record in a JSONL file or a JSON list.

    A table is accepted too if ``count_columns`` is given, which recognises its header.
    """
    parsed = []
    with at(str(path)):
        for where, value in file_records(Path(path), count_columns):
            if isinstance(value, tuple):  # The header.
                continue
            is_list = isinstance(value, list)
            for number, record in enumerate(value if is_list else [value], 1):
                with at(f"item {number}" if is_list else where or "its record"):
                    if isinstance(record, ActPRMError):
                        raise record
                    parsed.append(parse(record))
    if not parsed:
        raise ActPRMError(f"{path} holds no records")
    return parsed


def check_fields(record: dict[str, Any], fields: Mapping[str, type]) -> None:
    for path, kind in fields.items():
        expect(first_of(record, path), f"it is damaged: {path!r}", kind)


def read_versioned(
    path: Path, version: int, *, fields: Mapping[str, type] | None = None
) -> dict[str, Any]:
    """What :func:`write_versioned` stored, unless its format is newer than ``version``.

    Args:
        path: the file.
        version: the newest format that the caller knows.
        fields: the JSON types of those that it must have, with dots between nested keys.
    """

    def parse(record: Any) -> dict[str, Any]:
        found = record.get("format_version") if isinstance(record, dict) else None
        if not isinstance(found, int):
            raise ActPRMError("it has no 'format_version', so torchrl_actprm did not write it")
        if found > version:
            raise ActPRMError(f"it has format {found}; upgrade torchrl_actprm to read it")
        check_fields(record, fields or {})
        return record

    return read_records(path, parse)[0]
