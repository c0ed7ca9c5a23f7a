"""Progress, on stderr."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

console = Console(stderr=True, highlight=False, soft_wrap=True)
_SECONDS_BETWEEN_LINES = 20


def note(text: str) -> None:
    console.print(text, markup=False)


def duration(seconds: float) -> str:
    minutes = seconds / 60
    if minutes < 2:
        return f"{seconds:.0f} s"
    return f"{minutes:.0f} min" if minutes < 120 else f"{minutes / 60:.1f} h"


@contextmanager
def progress_bar(
    title: str, total: int, *, show: bool, time_limit: float | None = None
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
            if show and not live and 0 < done < total and now - spoke > _SECONDS_BETWEEN_LINES:
                spoke, left = now, (now - start) * (total - done) / done
                if time_limit is not None:
                    left = min(left, max(0.0, time_limit - (now - start)))
                note(f"{title}: {done}/{total}, about {duration(left)} left")

        yield advance
