"""A run's metrics: always in files, and on request in TensorBoard or Weights & Biases too."""

import csv
from pathlib import Path
from typing import Any

from torchrl.record import loggers

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm._files import write_whole

FOLDER = "metrics"
Curves = dict[str, list[tuple[int, float]]]


def _files(run: Path) -> dict[str, Path]:
    root = run / FOLDER / "scalars"
    return {p.relative_to(root).with_suffix("").as_posix(): p for p in sorted(root.rglob("*.csv"))}


def _rows(path: Path) -> list[tuple[int, float]]:
    try:
        whole = path.read_text().rpartition("\n")[0]  # A killed run may have left half a line.
        rows = filter(None, csv.reader(whole.splitlines()))
        return [(int(update), float(value)) for update, value in rows]
    except (ValueError, csv.Error) as error:
        raise ActPRMError(f"{path} is damaged ({error}); mend it, or remove it") from error


def read(run: Path) -> Curves:
    return {name: rows for name, path in _files(run).items() if (rows := _rows(path))}


def trim(run: Path, last: dict[str, int]) -> None:
    """Drop what each group logged after its ``last`` update."""
    for name, path in _files(run).items():
        if (group := name.partition("/")[0]) in last:
            with write_whole(path) as file:
                file.writelines(f"{u},{value}\n" for u, value in _rows(path) if u <= last[group])


class Loggers:
    """TorchRL's loggers for a run, whose record names the one that is wanted beside the files."""

    def __init__(self, run: Path, record: dict[str, Any]) -> None:
        self._files = loggers.CSVLogger(FOLDER, log_dir=str(run))
        named = (stage.get("logger", "csv") for stage in record["settings"]["stages"])
        self._kind, self._other = next((name for name in named if name != "csv"), "csv"), None
        if self._kind == "tensorboard":
            self._other = loggers.TensorboardLogger("tensorboard", log_dir=str(run))
        elif self._kind == "wandb":
            self._other = loggers.WandbLogger(
                run.resolve().name,
                save_dir=str(run),
                id=record["id"],
                config=record["settings"],
                log_env_packages=False,
            )

    def log(self, metrics: dict[str, float], update: int) -> None:
        for logger in filter(None, (self._files, self._other)):
            logger.log_metrics(metrics, step=update)
        self._files.experiment.scalars.clear()  # It would keep every value in memory too.

    def close(self) -> None:
        if self._other is not None:
            experiment = self._other.experiment
            (experiment.finish if self._kind == "wandb" else experiment.close)()
