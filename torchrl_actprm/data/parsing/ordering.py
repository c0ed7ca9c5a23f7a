"""The order of an episode's rows, by their step numbers or their times."""

import re
import warnings
from collections.abc import Sequence
from datetime import UTC, datetime

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm.data.parsing.columns import cell_number

_DAY_AND_MONTH = re.compile(r"(?<![\d/.:-])(\d{1,2})([/.-]) ?(\d{1,2})\2 ?\d{2,4}(?!\d)")
# The date parser takes almost any number for a day, so a time must have a year or a clock.
_TIME = re.compile(r"\d:\d\d|\d{4}|\d[/.-]\w+[/.-]\d")


def _position(text: str, *, day_first: bool) -> float:
    if (number := cell_number(text)) is not None:
        return number
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        time = _parsed(text, day_first=day_first and _DAY_AND_MONTH.search(text) is not None)
    return time.replace(tzinfo=time.tzinfo or UTC).timestamp()


def _parsed(text: str, *, day_first: bool) -> datetime:
    from dateutil import parser

    unknown = f"the step {text!r} is neither a number nor an ISO time, nor any other date"
    if not _TIME.search(text):
        raise ActPRMError(unknown)
    try:
        with warnings.catch_warnings(action="ignore"):  # Of a zone's name, such as EST.
            time = parser.parse(text, dayfirst=day_first, default=datetime(2000, 1, 1))
        time.utcoffset()
    except (ValueError, ArithmeticError) as error:
        raise ActPRMError(unknown) from error
    return time


def check_step(text: str) -> None:
    if text:
        _position(text, day_first=False)


class RowOrder:
    """Sorts the rows of one file. A date such as 3/14/2026 says how to read all the others."""

    def __init__(self, day_first: bool | None) -> None:
        self._given, self._proofs = day_first, dict[bool, str]()

    def see(self, text: str) -> None:
        if (date := _DAY_AND_MONTH.search(text)) is not None:
            first, second = int(date[1]), int(date[3])
            # Nobody writes the month first between full stops.
            if first > 12 or second > 12 or date[2] == ".":
                self._proofs.setdefault(second <= 12, text)

    def sort(self, steps: Sequence[str]) -> list[int]:
        """The indices of these steps in their order. Equal ones keep theirs."""

        def order(day_first: bool) -> list[int]:
            keys = [_position(text, day_first=day_first) for text in steps]
            return sorted(range(len(steps)), key=keys.__getitem__)

        if self._given is not None or len(self._proofs) == 1:
            return order(next(iter(self._proofs)) if self._given is None else self._given)
        month_first = order(False)
        unclear = next(filter(_DAY_AND_MONTH.search, steps), None)
        if unclear is not None and order(True) != month_first:
            raise AmbiguousDates(
                f"in dates such as {unclear!r} the day or the month may come first, and the order "
                "of the rows depends on it; pass --day-first or --no-day-first"
            )
        return month_first


class AmbiguousDates(ActPRMError):
    """The rows have one order if the day comes first, and another if the month does."""
