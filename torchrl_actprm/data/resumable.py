"""An output file that a later process can go on with.

Lines go to ``NAME.partial``. ``NAME.progress`` says how much of that is whole, and of what job.
"""

import os
import shutil
import weakref
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm._files import (
    PathLike,
    keep_stricter_mode,
    locked,
    naming_failures,
    open_private,
    write_versioned,
)
from torchrl_actprm.data.files import read_versioned

FORMAT_VERSION = 1
_PROGRESS_FIELDS = {"job": dict, "episodes": int, "bytes": int}
_OPEN = weakref.WeakValueDictionary[Path, "ResumableFile"]()


def side_files(path: Path) -> tuple[Path, Path]:
    return path.with_name(f"{path.name}.partial"), path.with_name(f"{path.name}.progress")


def close_all() -> None:
    """Give up the unfinished files of this process, which stay for a later one to go on with."""
    for file in list(_OPEN.values()):
        file.close()


class ResumableFile:
    """Holds each episode's lines once, however often the job is interrupted.

    No other process can write it until :meth:`finish` or :meth:`close`. Opening it again in this
    process closes the earlier object, which a failed attempt may have left behind.

    Attributes:
        done: how many episodes it holds.
    """

    def __init__(self, path: PathLike, *, resume: bool, overwrite: bool) -> None:
        self._path, self._target = Path(path), Path(os.path.realpath(path))
        self._partial, self._progress = side_files(self._path)
        if (earlier := _OPEN.get(self._target)) is not None:
            earlier.close()
        with ExitStack() as held:
            held.enter_context(locked(path))
            self._saved = self._unfinished(resume=resume, overwrite=overwrite)
            self._unlock = weakref.finalize(self, held.pop_all().close)
        _OPEN[self._target] = self

    def _unfinished(self, *, resume: bool, overwrite: bool) -> dict[str, Any] | None:
        saved = None
        if self._progress.exists():
            try:
                saved = read_versioned(self._progress, FORMAT_VERSION, fields=_PROGRESS_FIELDS)
            except ActPRMError as error:
                raise ActPRMError(f"{error}; move it away, or name another output") from error
        if not self._partial.exists():
            return None
        if resume and saved is not None:
            return saved
        if not overwrite:
            raise ActPRMError(
                f"{self._partial} holds unfinished work; pass --resume, or --overwrite it"
            )
        return None

    def begin(self, job: dict[str, Any], *, weights: str | None = None) -> None:
        """Go on with this job, which must be the one that was begun.

        Args:
            job: what decides the lines, as JSON values.
            weights: a digest of the model's files. Older progress files have none to compare.
        """
        self._check_open()
        saved = self._saved or {"job": job, "episodes": 0, "bytes": 0}
        changed = [key for key in job if saved["job"].get(key) != job[key]]
        changed += ["weights"] * (saved.get("weights") not in (None, weights))
        if changed:
            raise ActPRMError(
                f"{self._partial} was begun with other {' and '.join(dict.fromkeys(changed))}; "
                "give the same, or start again with --overwrite and without --resume"
            )
        self._job, self._weights, self.done, size = job, weights, saved["episodes"], saved["bytes"]
        if size and self._partial.stat().st_size < size:
            raise ActPRMError(f"{self._partial} was cut short; start again with --overwrite")
        self._note(size)
        with naming_failures(self._partial), open_private(self._partial, "ab") as file:
            keep_stricter_mode(self._target, self._partial)
            file.truncate(size)

    def _check_open(self) -> None:
        if not self._unlock.alive:
            raise ActPRMError(f"{self._path} was closed, or another job has taken it over")

    def _note(self, size: int) -> None:
        fields = {"job": self._job, "episodes": self.done, "bytes": size, "weights": self._weights}
        write_versioned(self._progress, FORMAT_VERSION, fields)

    def add(self, lines: str) -> None:
        """Append one episode's lines."""
        self._check_open()
        with naming_failures(self._partial), open_private(self._partial, "ab") as file:
            file.write(lines.encode(errors="backslashreplace"))
            file.flush()
            os.fsync(file.fileno())
            size = file.tell()
        self.done += 1
        self._note(size)

    def finish(self) -> None:
        self._check_open()
        with naming_failures(self._path):
            shutil.move(self._partial, self._target)  # A link may lead to another file system.
        self._progress.unlink()
        self.close()

    def close(self) -> None:
        """Let another job have the file."""
        self._unlock()
