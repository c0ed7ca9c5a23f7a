"""Progress, on stderr."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

from torchrl_actprm._errors import printable

console = Console(stderr=True, highlight=False, soft_wrap=True)
_SECONDS_BETWEEN_LINES = 20


def note(text: str) -> None:
    console.print(printable(text), markup=False)


def duration(seconds: float) -> str:
    minutes = seconds / 60
    if minutes < 2:
        return f"{seconds:.0f} s"
    return f"{minutes:.0f} min" if minutes < 120 else f"{minutes / 60:.1f} h"


@contextmanager
def progress_bar(
    title: str, total: int | None, *, show: bool, time_limit: float | None = None
) -> Iterator[Callable[[int], None]]:
    """Yields a function that advances a bar. Without a terminal, it writes a line now and then."""
    columns = (*Progress.get_default_columns(), MofNCompleteColumn(), TimeElapsedColumn())
    live = show and console.is_terminal
    start = spoke = time.monotonic()
    done = 0
    with Progress(*columns, console=console, disable=not live, redirect_stdout=False) as bar:
        task = bar.add_task(title, total=total)

        def advance(count: int) -> None:
            nonlocal done, spoke
            done += count
            bar.advance(task, count)
            now = time.monotonic()
            if not show or live or done in (0, total) or now - spoke <= _SECONDS_BETWEEN_LINES:
                return
            spoke = now
            left = math.inf if time_limit is None else max(0.0, time_limit - (now - start))
            if total is None:
                most = "" if time_limit is None else f", at most {duration(left)} left"
                note(f"{title}: {done} in {duration(now - start)}{most}")
            elif done < total:
                left = min(left, (now - start) * (total - done) / done)
                note(f"{title}: {done}/{total}, about {duration(left)} left")

        yield advance
