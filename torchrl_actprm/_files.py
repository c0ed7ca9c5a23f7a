"""Writing files and folders: one writer at a time, whole or not at all, and in private.

Almost everything that the package writes can hold text from a user's logs. So files are created
with mode 0600 and folders with 0700, unless the caller says that they hold none.
"""

import json
import os
import re
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from torchrl_actprm._errors import ActPRMError

PathLike = str | os.PathLike[str]


class BusyError(ActPRMError):
    """Another job holds the lock."""


class WriteError(OSError):
    """A failed write, whose message names the file."""


def check_writable(path: PathLike, *, overwrite: bool) -> None:
    """Refuse an output file that can't or mustn't be written, before the work that fills it."""
    if Path(path).is_dir():
        raise ActPRMError(f"{path} is a folder; name a file")
    if Path(path).exists() and not Path(path).is_file():
        raise ActPRMError(f"{path} is a device or a pipe; name a file")
    if Path(path).exists() and not overwrite:
        raise ActPRMError(f"{path} exists; name another file, or ask to overwrite it")


def check_unused(folder: PathLike) -> None:
    """Refuse an output folder that holds anything."""
    path = Path(folder)
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise ActPRMError(f"{folder} exists already; name a new or empty folder")


def check_unlocked(path: PathLike) -> None:
    """Refuse an output that is being written, or cannot be, before the work that fills it."""
    with locked(path):
        return


def _beside(path: PathLike, suffix: str) -> Path:
    """A hidden name next to the path, or next to what it links to."""
    target = Path(os.path.realpath(path))
    return target.with_name(f".{target.name}.{suffix}")


@contextmanager
def locked(path: PathLike, *, wait: bool = False) -> Iterator[None]:
    """Be the only writer of ``path``. The system frees the lock if the process dies.

    The lock is a hidden file beside the path. To lock a folder from within, lock a file in it.

    Raises:
        BusyError: if another job holds the lock, unless ``wait`` is set.
    """
    from filelock import FileLock, Timeout

    file = _beside(path, "lock")
    lock = FileLock(file, thread_local=False)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=wait)
    except Timeout as error:
        advice = "wait for it, or name another output"
        raise BusyError(f"another job is writing {path}; {advice}") from error
    except OSError as error:
        raise ActPRMError(f"cannot write {path}: {error.strerror}") from error
    try:
        yield
    finally:
        # A waiting job sees that the file has gone, and makes another. Windows leaves the file.
        with suppress(PermissionError):
            file.unlink(missing_ok=True)
        lock.release()


@contextmanager
def naming_failures(path: PathLike) -> Iterator[None]:
    """Name the file in the error of a failed write, as the system does not for a full disk."""
    try:
        yield
    except WriteError:
        raise
    except OSError as error:
        failure = WriteError(f"cannot write {path}: {error.strerror or error}")
        failure.errno = error.errno
        raise failure from error
    except Exception as error:
        if "(os error" in str(error):  # As safetensors and tokenizers report one.
            raise WriteError(f"cannot write {path}: {error}") from error
        raise


def cache_folder() -> Path:
    """Where the package keeps its files between runs. It need not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "torchrl_actprm")


def private_folder(path: PathLike) -> None:
    """Make a folder that only its owner can enter, or close an existing one to everyone else."""
    folder = Path(path)
    with naming_failures(path):
        folder.mkdir(0o700, parents=True, exist_ok=True)
        with suppress(PermissionError):  # It is another user's, who chose whom to let in.
            folder.chmod(folder.stat().st_mode & ~0o077)


def open_private(path: PathLike, mode: str, **options: Any) -> IO[Any]:
    """Like ``open``, but a file that it creates can be read only by its owner."""
    return open(path, mode, opener=lambda name, flags: os.open(name, flags, 0o600), **options)


def keep_stricter_mode(old: Path, new: Path) -> None:
    """Take from ``new`` every permission that ``old``, which it will replace, does not give."""
    with suppress(FileNotFoundError):
        new.chmod(new.stat().st_mode & (old.stat().st_mode | ~0o777))


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def recover(path: PathLike) -> None:
    """Undo what killed writers left of this file or folder. Only its lock's holder may do that."""
    target, old = Path(os.path.realpath(path)), _beside(path, "old")
    if old.is_dir() and not target.exists():
        old.rename(target)
    for each in target.parent.iterdir():
        if re.fullmatch(rf"\.{re.escape(target.name)}\.(\d+\.partial|old)", each.name):
            _remove(each)


@contextmanager
def _replacing(path: PathLike) -> Iterator[Path]:
    """An unused name. What is written there replaces ``path`` if the block ends without error."""
    target, old = Path(os.path.realpath(path)), _beside(path, "old")
    new = _beside(path, f"{secrets.randbits(48)}.partial")
    with naming_failures(path):
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield new
            keep_stricter_mode(target, new)
            if new.is_dir() and target.is_dir():  # No system swaps two folders in one step.
                _remove(old)
                target.rename(old)
                new.rename(target)
                _remove(old)
            else:
                new.replace(target)
        finally:
            _remove(new)


@contextmanager
def write_whole(path: PathLike, *, private: bool = True) -> Iterator[IO[str]]:
    """A text file that takes the place of ``path``, or of what it links to, once it is complete."""
    opener = open_private if private else open
    with (
        _replacing(path) as new,
        # A lone surrogate, which JSON allows and UTF-8 does not, goes back to its JSON escape.
        opener(new, "x", encoding="utf-8", errors="backslashreplace", newline="\n") as file,
    ):
        yield file
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def write_folder(path: PathLike, *, private: bool = True) -> Iterator[Path]:
    """An empty folder that takes the place of ``path``, and all in it, once it is complete."""
    with _replacing(path) as new:
        new.mkdir(0o700 if private else 0o777)
        yield new


def write_versioned(
    path: PathLike, version: int, fields: Mapping[str, Any], *, private: bool = True
) -> None:
    """Store a JSON object with its format's version."""
    with write_whole(path, private=private) as file:
        file.write(json.dumps({"format_version": version, **fields}, indent=2) + "\n")
