"""JSON values: their types, and the limits on their size."""

import ast
import datetime
import decimal
import json
import math
import warnings
from collections.abc import Collection, Iterator, Mapping
from itertools import zip_longest
from typing import Any

from torchrl_actprm._errors import ActPRMError

Record = dict[str, Any]
MOST_CHARACTERS = 50_000_000
MOST_MESSAGES = 100_000
DEEPEST = 100
TOO_LARGE = f"the episode has more than {MOST_CHARACTERS:,} characters; split or shorten it"
_TOO_DEEP = f"the JSON is too deep: at most {DEEPEST} levels are read"
_JSON_TYPES = {
    dict: "an object",
    list: "a list",
    str: "a string",
    int: "a number",
    float: "a number",
    bool: "true or false",
    type(None): "null",
}
_DECODER = json.JSONDecoder()
dumps = json.JSONEncoder(ensure_ascii=False).encode


class Ragged(dict[str, str]):
    """A table's row that has too many cells, or too few."""

    cause: str


def expect(value: Any, what: str, *types: type) -> Any:
    """``value``, if it has one of these JSON types."""
    if (kind := dict if isinstance(value, dict) else type(value)) not in types:
        wanted = " or ".join(dict.fromkeys(_JSON_TYPES[t] for t in types if t is not type(None)))
        found = "missing" if value is None else _JSON_TYPES[kind]
        raise ActPRMError(f"{what} should be {wanted}, but is {found}")
    return value


def take(record: Record, key: str, *types: type) -> Any:
    """Remove an optional field from the record, and return it or ``None``."""
    value = record.pop(key, None)
    if isinstance(value, float) and int in types and float not in types:
        if not value.is_integer():
            raise ActPRMError(f"{key!r} should be a whole number, but is {value}")
        value = int(value)  # Data frames write 7 as 7.0 once a column has a gap.
    return None if value is None else expect(value, repr(key), *types)


def lower_keys(record: Any, what: str, known: Collection[str]) -> Record:
    """A copy of an object, with these keys in lower case however they were written."""
    result: Record = {}
    for key, value in expect(record, what, dict).items():
        name = lower if (lower := key.strip().lower()) in known else key
        if name in result:
            raise ActPRMError(f"{what} has {name!r} twice, in different letter case")
        result[name] = value
    return result


def check_size(value: Any) -> None:
    level, characters = [value], 0
    for _ in range(DEEPEST + 1):
        inner: list[Any] = []
        for each in level:
            if type(each) is str:
                characters += len(each)
            elif type(each) is dict:
                inner += each.values()
            elif type(each) is list:
                inner += each
        if characters > MOST_CHARACTERS:
            raise ActPRMError(TOO_LARGE)
        if not (level := inner):
            return
    raise ActPRMError(_TOO_DEEP)


def decode(text: str, start: int = 0) -> tuple[Any, int]:
    """The JSON value at ``start``, and its end. Only malformed JSON raises ``JSONDecodeError``."""
    try:
        return _DECODER.raw_decode(text, start)
    except RecursionError as error:
        raise ActPRMError(_TOO_DEEP) from error
    except json.JSONDecodeError:
        raise
    except ValueError as error:
        raise ActPRMError("a number in the JSON has too many digits") from error


def embedded(value: Any) -> Any:
    """The list or object that a string spells out whole, as in a table's cell, or the value."""
    if not isinstance(value, str) or not (text := value.strip()).startswith(("[", "{")):
        return value
    try:
        found, end = decode(text)
    except json.JSONDecodeError:
        return value
    if len(text) > DEEPEST:  # Shorter text can be neither too deep nor too large.
        check_size(found)
    return found if end == len(text) else value


def as_json(value: Any, *, drop_nulls: bool, depth: int = 0) -> Any:
    """A Python or Arrow value in JSON's types. Arrow fills the fields a record lacks with nulls."""
    if depth > DEEPEST:
        raise ActPRMError(_TOO_DEEP)
    if isinstance(value, Mapping):
        kept = ((str(k), v) for k, v in value.items() if v is not None or not drop_nulls)
        return {k: as_json(v, drop_nulls=drop_nulls, depth=depth + 1) for k, v in kept}
    if isinstance(value, list | tuple):
        return [as_json(each, drop_nulls=drop_nulls, depth=depth + 1) for each in value]
    if isinstance(value, float | decimal.Decimal):
        return None if math.isnan(value) else float(value)  # A data frame's gap.
    if type(value) in _JSON_TYPES:
        return value
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return str(value)
    if hasattr(value, "tolist"):
        return as_json(value.tolist(), drop_nulls=drop_nulls, depth=depth + 1)
    raise ActPRMError(f"a value of type {type(value).__name__} is not supported; logs are text")


def get(record: Any, key: str, *types: type) -> Any:
    """An optional field of an object, which has one of these JSON types, or ``None``."""
    value = expect(record, f"what holds {key!r}", dict).get(key)
    return None if value is None else expect(value, repr(key), *types)


def objects(record: Any, key: str) -> list[Record]:
    """An optional field that lists objects, perhaps as JSON text."""
    value = embedded(expect(record, f"what holds {key!r}", dict).get(key))
    items = expect(None if value == "" else value, repr(key), list, type(None)) or ()
    return [expect(each, f"an item of {key!r}", dict) for each in items]


def first_of(record: Any, *paths: str) -> Any:
    """The value at the first of these paths that has one. A path is a key, or like ``a.0.b``."""
    for path in paths:
        if isinstance(record, dict) and (value := record.get(path)) is not None:
            return value
        if "." in path:
            value = record
            for key in path.split("."):
                if isinstance(value, list) and key.isdecimal():
                    value = value[int(key)] if int(key) < len(value) else None
                else:
                    value = value.get(key) if isinstance(value, dict) else None
            if value is not None:
                return value
    return None


def as_list(value: Any) -> list[Any]:
    """A list as it is, nothing for ``None``, and any other value as the only item."""
    return value if isinstance(value, list) else [] if value is None else [value]


def as_rows(value: Any) -> Any:
    """An object of lists, such as actions and their results, as a list of objects. Or the value."""
    lists = value.values() if isinstance(value, dict) else ()
    if len(lists) < 2 or not all(isinstance(each, list) for each in lists):
        return value
    return [dict(zip(value, row, strict=True)) for row in zip_longest(*lists)]


def walk_fields(record: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The path and value of each field of an object, and of the objects in it, to four levels."""
    fields = record.items() if isinstance(record, dict) and prefix.count(".") < 4 else ()
    yield from ((prefix + key, value) for key, value in fields)
    for key, value in fields:
        yield from walk_fields(embedded(value), f"{prefix}{key}.")


def without(record: Record, *keys: str) -> Record:
    return {key: value for key, value in record.items() if key not in keys}


def type_of(record: Any, key: str = "type") -> str:
    """The string that says what kind of object this is, or ``""``."""
    kind = record.get(key) if isinstance(record, dict) else None
    return kind if isinstance(kind, str) else ""


def python_literal(text: str) -> Any:
    """The list or object that Python's ``repr`` wrote as this text, or ``None``."""
    if not (text := text.strip()).startswith(("[", "{")):
        return None
    try:
        with warnings.catch_warnings(action="ignore"):  # Of unknown escapes, which stay as written.
            return as_json(ast.literal_eval(text), drop_nulls=False)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return None


def embedded_or_literal(value: Any) -> Any:
    """As :func:`embedded`, but the string may be in Python's notation too."""
    found = embedded(value)
    literal = python_literal(found) if isinstance(found, str) else None
    return found if literal is None else literal
