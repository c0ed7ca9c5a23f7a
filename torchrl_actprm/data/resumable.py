"""An output file that a later process can go on with.

Lines go to ``NAME.partial``. ``NAME.progress`` says how much of that is whole, and of what job.
"""

import os
from pathlib import Path
from typing import Any

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm.data.files import PathLike, read_versioned, write_versioned

FORMAT_VERSION = 1


def side_files(path: Path) -> tuple[Path, Path]:
    return path.with_name(f"{path.name}.partial"), path.with_name(f"{path.name}.progress")


class ResumableFile:
    """Holds each episode's lines once, however often the job is interrupted.

    Attributes:
        done: how many episodes it holds.
    """

    def __init__(self, path: PathLike, *, resume: bool, overwrite: bool) -> None:
        self._path = path = Path(path)
        self._partial, self._progress = side_files(path)
        self._saved: dict[str, Any] | None = None
        if self._partial.exists():
            if resume and self._progress.exists():
                self._saved = read_versioned(self._progress, FORMAT_VERSION)
            elif not overwrite:
                raise ActPRMError(
                    f"{self._partial} holds unfinished work; pass --resume, or --overwrite it"
                )

    def begin(self, job: dict[str, Any]) -> None:
        """Go on with this job, which must be the one that was begun."""
        saved = self._saved or {"job": job, "episodes": 0, "bytes": 0}
        if changed := [key for key in job if saved["job"].get(key) != job[key]]:
            raise ActPRMError(
                f"{self._partial} was begun with other {' and '.join(changed)}; give the same, or "
                "start again with --overwrite and without --resume"
            )
        self._job, self.done, size = job, saved["episodes"], saved["bytes"]
        if size and self._partial.stat().st_size < size:
            raise ActPRMError(f"{self._partial} was cut short; start again with --overwrite")
        self._note(size)
        with self._partial.open("ab") as file:
            file.truncate(size)

    def _note(self, size: int) -> None:
        fields = {"job": self._job, "episodes": self.done, "bytes": size}
        write_versioned(self._progress, FORMAT_VERSION, fields)

    def add(self, lines: str) -> None:
        """Append one episode's lines."""
        with self._partial.open("ab") as file:
            file.write(lines.encode(errors="backslashreplace"))
            file.flush()
            os.fsync(file.fileno())
            self.done += 1
            self._note(file.tell())

    def finish(self) -> None:
        self._partial.replace(self._path)
        self._progress.unlink()
