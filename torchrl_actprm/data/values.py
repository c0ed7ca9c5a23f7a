"""JSON values: their types, and the limits on their size."""

import datetime
import decimal
import json
import math
from collections.abc import Collection, Mapping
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


def dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def expect(value: Any, what: str, *types: type) -> Any:
    """``value``, if it has one of these JSON types."""
    if type(value) not in types:
        wanted = " or ".join(dict.fromkeys(_JSON_TYPES[t] for t in types if t is not type(None)))
        found = "missing" if value is None else _JSON_TYPES[type(value)]
        raise ActPRMError(f"{what} should be {wanted}, but is {found}")
    return value


def take(record: Record, key: str, *types: type) -> Any:
    """Remove an optional field from the record, and return it or ``None``."""
    value = record.pop(key, None)
    if isinstance(value, float) and int in types and float not in types:
        if not value.is_integer():
            raise ActPRMError(f"{key!r} should be a whole number, but is {value}")
        value = int(value)  # Data frames write 7 as 7.0 once a column has a gap.
    return expect(value, repr(key), *types, type(None))


def folded(record: Any, what: str, known: Collection[str]) -> Record:
    """A copy of an object, with these keys in lower case however they were written."""
    result: Record = {}
    for key, value in expect(record, what, dict).items():
        name = plain if (plain := key.strip().lower()) in known else key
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
        return json.JSONDecoder().raw_decode(text, start)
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
