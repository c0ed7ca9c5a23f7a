"""The commands put together, and how their errors and warnings read."""

import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any, NoReturn

import typer

from torchrl_actprm import __version__
from torchrl_actprm._errors import ActPRMError, ActPRMWarning, ErrorHint
from torchrl_actprm._progress import note
from torchrl_actprm.cli import (
    chat,
    collect,
    compare,
    demo,
    evaluate,
    examples,
    learn,
    logs,
    relabel,
)
from torchrl_actprm.cli.flags import Command, grouped_help

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"torchrl_actprm {__version__}")
        raise typer.Exit


@app.callback()
def _program(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Learn the thoughts behind action-only logs, and go on with online RL."""


_TRAINING = (
    "out",
    "model",
    "from_run",
    "updates",
    "time_limit",
    "learning_rate",
    "resume",
    "config",
)
_THINKING = (*_TRAINING, "preset", "teacher", "examples", "env")
# Each command, with the options that its help shows first.
_COMMANDS: list[tuple[str, Command, tuple[str, ...]]] = [
    ("demo", demo.demo, ()),
    ("collect", collect.collect, ()),
    ("inspect", logs.inspect, ()),
    ("convert", logs.convert, ()),
    ("examples", examples.examples, ()),
    ("train", learn.train, (*(name for name in _THINKING if name != "learning_rate"), "think")),
    (
        "relabel",
        relabel.relabel,
        ("out", "from_run", "model", "teacher", "examples", "keep", "resume"),
    ),
    ("sft", learn.sft, (*_TRAINING, "think", "env")),
    ("rl", learn.rl, (*_TRAINING, "estimator", "max_turns", "workers")),
    ("eval", evaluate.evaluate, ("from_run", "model", "logs", "episodes", "max_turns", "as_json")),
    ("chat", chat.chat, ()),
    ("compare", compare.compare, (*_THINKING, "arms", "seeds")),
    ("report", compare.report, ()),
    ("export", learn.export, ()),
]
for _name, _command, _main in _COMMANDS:
    app.command(_name, cls=grouped_help(*_main))(_command)


def _refuse(cause: str, status: int = 2) -> NoReturn:
    note(f"Error: {' '.join(cause.split())}")
    sys.exit(status)


def _with_notes(error: Exception) -> str:
    cause, notes = str(error).strip() or type(error).__name__, getattr(error, "__notes__", ())
    return " ".join([cause.removesuffix(".") + ".", *notes]) if notes else cause


class _Terminated(BaseException):
    """Not a SystemExit, which an env would take for a fault of the world that it passes."""


@contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """Leave by an exception, as Ctrl-C does, so that half-written files are removed."""
    own, usual = os.getpid(), signal.getsignal(signal.SIGTERM)

    def leave(number: int, frame: Any) -> None:
        if os.getpid() != own:  # A forked worker has no files of ours to remove.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        raise _Terminated

    handles = usual == signal.SIG_DFL and threading.current_thread() is threading.main_thread()
    if handles:
        signal.signal(signal.SIGTERM, leave)
    try:
        yield
    except _Terminated:
        sys.exit(128 + signal.SIGTERM)
    finally:
        if handles:
            signal.signal(signal.SIGTERM, usual)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command and exit: with status 2, and one line, after a user's mistake.

    Args:
        arguments: the command and its flags. By default, those of ``sys.argv``.
    """
    words = sys.argv[1:] if arguments is None else list(arguments)
    usual = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *rest: Any, **named: Any) -> None:
        if issubclass(category, ActPRMWarning):
            note(f"Warning: {message}")
        else:
            usual(message, category, *rest, **named)

    with warnings.catch_warnings(), _unwinding_on_sigterm():
        warnings.showwarning = show
        try:
            status = app(words or ["--help"], prog_name="actprm", standalone_mode=False)
        except typer.TyperException as error:
            _refuse(f"{error.format_message()} See --help.")
        except (ActPRMError, OSError) as error:
            _refuse(_with_notes(error))
        except Exception as error:
            if not ErrorHint.given(error):
                raise
            _refuse(_with_notes(error), status=1)
    sys.exit(0 if status is None else status)
