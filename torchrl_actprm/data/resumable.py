"""An output file that a later process can go on with.

Lines go to ``NAME.partial``. ``NAME.progress`` says how much of that is whole, of what job, and
what has been done of the episodes that are not written yet.
"""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm._files import (
    PathLike,
    keep_stricter_mode,
    naming_failures,
    open_private,
    write_versioned,
)
from torchrl_actprm.data.files import read_versioned

FORMAT_VERSION = 2
_PROGRESS_FIELDS = {"job": dict, "episodes": int, "bytes": int}


def side_files(path: Path) -> tuple[Path, Path]:
    return path.with_name(f"{path.name}.partial"), path.with_name(f"{path.name}.progress")


def changed_keys(was: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    """How two jobs differ, in words. What only one of them records cannot be compared."""
    return " and ".join(key for key in now if key in was and was[key] != now[key])


class ResumableFile:
    """Holds each episode's lines once, however often the job is interrupted.

    The caller holds the file's lock.

    Args:
        path: where the file is to be, once it is whole.
        resume: whether to go on with unfinished work.
        overwrite: whether to start again otherwise.

    Attributes:
        progress: the ``job``, how many ``episodes`` and ``bytes`` are written, and the ``steps``
            that are done of later episodes.
    """

    def __init__(self, path: PathLike, *, resume: bool, overwrite: bool) -> None:
        self._path, self._target = Path(path), Path(os.path.realpath(path))
        self.partial, self._progress_file = side_files(self._path)
        self.progress: dict[str, Any] = {"job": {}, "episodes": 0, "bytes": 0, "steps": []}
        saved = None
        if self._progress_file.exists():
            try:
                saved = read_versioned(self._progress_file, FORMAT_VERSION, fields=_PROGRESS_FIELDS)
            except ActPRMError as error:
                raise ActPRMError(f"{error}; move it away, or name another output") from error
        if self.partial.exists() and resume and saved is not None:
            self.progress |= saved
        elif self.partial.exists() and not overwrite:
            raise ActPRMError(
                f"{self.partial} holds unfinished work; pass --resume, or --overwrite it"
            )

    def begin(self, job: dict[str, Any]) -> None:
        """Go on with this job, which must be the one that was begun. It holds JSON values."""
        if changed := changed_keys(self.progress["job"], job):
            raise ActPRMError(
                f"{self.partial} was begun with other {changed}; give the same, or start again "
                "with --overwrite and without --resume"
            )
        if (size := self.progress["bytes"]) and self.partial.stat().st_size < size:
            raise ActPRMError(f"{self.partial} was cut short; start again with --overwrite")
        self._save(job=job)
        with naming_failures(self.partial), open_private(self.partial, "ab") as file:
            keep_stricter_mode(self._target, self.partial)
            file.truncate(size)

    def _save(self, **changes: Any) -> None:
        self.progress = {key: self.progress[key] for key in (*_PROGRESS_FIELDS, "steps")} | changes
        write_versioned(self._progress_file, FORMAT_VERSION, self.progress)

    def add(self, episodes: list[str], steps: list[Any]) -> None:
        """Append these episodes' lines, and store the ``steps`` that are done of later ones."""
        with naming_failures(self.partial), open_private(self.partial, "ab") as file:
            file.write("".join(episodes).encode(errors="backslashreplace"))
            file.flush()
            os.fsync(file.fileno())
            size = file.tell()
        self._save(episodes=self.progress["episodes"] + len(episodes), bytes=size, steps=steps)

    def finish(self) -> None:
        with naming_failures(self._path):
            shutil.move(self.partial, self._target)  # A link may lead to another file system.
        self._progress_file.unlink()
