"""The run folder."""

import shutil
import warnings
from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Self

from torchrl_actprm import __version__
from torchrl_actprm._errors import ActPRMError, ActPRMWarning
from torchrl_actprm._files import PathLike, write_versioned
from torchrl_actprm.data.conversation import Episode
from torchrl_actprm.data.files import (
    RUN_EXAMPLES,
    RUN_FORMAT,
    RUN_RECORD,
    RUN_REPORT,
    check_new_run,
    read_run_record,
    read_versioned,
)
from torchrl_actprm.data.tasks import SeenTasks
from torchrl_actprm.data.worked_examples import BUILT_IN
from torchrl_actprm.lm.model import LanguageModel
from torchrl_actprm.modules.critic import Critic
from torchrl_actprm.runs import loggers
from torchrl_actprm.settings import ActPRMSettings, LogSettings, RLSettings, SFTSettings

_MODELS = ("best", "final")
_TASKS, _SAMPLES = "tasks.json", "samples"
LABELS = "labels"


def trained_tasks(folder: Path) -> SeenTasks:
    path = folder / _TASKS
    return SeenTasks(read_versioned(path, RUN_FORMAT)["trained"] if path.is_file() else ())


def read_record(folder: Path) -> dict[str, Any]:
    """The ``run.json`` of a run or a comparison."""
    if not (folder / RUN_RECORD).is_file():
        raise ActPRMError(f"{folder} is not a run folder: it has no {RUN_RECORD}")
    return read_run_record(folder / RUN_RECORD)


def write_record(folder: Path, settings: LogSettings | RLSettings, record: dict[str, Any]) -> None:
    """A new folder's ``run.json``, with a copy of the user's worked examples."""
    if isinstance(settings, ActPRMSettings) and settings.examples not in BUILT_IN:
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(settings.examples, folder / RUN_EXAMPLES)
    whole = {"package": __version__, **record, "settings": asdict(settings)}
    write_versioned(folder / RUN_RECORD, RUN_FORMAT, whole)


def unseen_by(run: Path, episodes: Iterable[Episode]) -> list[Episode]:
    """Those whose tasks a run's models were not trained on. Any other folder has seen none."""
    return trained_tasks(run).unseen(episodes)


class Run:
    """A run's folder: ``run.json``, ``metrics/``, ``samples/``, ``checkpoints/`` and models.

    Args:
        folder: the run's, or its ``best`` or ``final``, which is then its :attr:`model`.

    Attributes:
        folder: where the run is.
        record: what ``run.json`` holds: the settings, the model, the data and the results so far.

    Examples:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     run = Run.create(folder, SFTSettings(), kind="sft", model={}, data={})
        ...     run.log("train", {"loss_sft": 2.5}, 1)
        ...     run.close().metrics()
        {'train/loss_sft': [(1, 2.5)]}
    """

    def __init__(self, folder: PathLike) -> None:
        self.folder, self._named_model = Path(folder), None
        is_model = self.folder.name in _MODELS and not (self.folder / RUN_RECORD).exists()
        if is_model and (self.folder.parent / RUN_RECORD).is_file():
            self.folder, self._named_model = self.folder.parent, self.folder
        self.record = read_record(self.folder)
        if self.record.get("kind") == "compare":
            raise ActPRMError(f"{folder} is a comparison; name a run in one of its arms' folders")
        self._logger: loggers.Loggers | None = None

    @classmethod
    def create(cls, folder: PathLike, settings: LogSettings | RLSettings, **record: Any) -> Self:
        """Start a run in a new or empty folder."""
        check_new_run(folder)
        write_record(Path(folder), settings, record)
        return cls(folder)

    def discard(self) -> None:
        """Remove what a run wrote before its first update, so that its folder can be used again."""
        self.close()
        self._remove(loggers.FOLDER, _SAMPLES, "best", ".best.new", "tensorboard", "wandb", LABELS)
        for name in (RUN_EXAMPLES, RUN_REPORT, _TASKS, RUN_RECORD):
            (self.folder / name).unlink(missing_ok=True)

    @property
    def has_labels(self) -> bool:
        """Whether its folder holds steps that were labelled before training."""
        files = (self.folder / LABELS).glob("*.jsonl*")
        return any(p.suffix in (".jsonl", ".partial") and p.stat().st_size for p in files)

    def _remove(self, *folders: str) -> None:
        for name in folders:
            if (self.folder / name).exists():
                shutil.rmtree(self.folder / name)

    def rewind(self, trained: int, validated: int) -> None:
        """Undo what was logged after these updates, and clear up after a save that was cut off."""
        loggers.trim(self.folder, last := {"train": trained, "validation": validated})
        for group, update in last.items():
            for number, path in self._sample_files(group).items():
                if number > update:
                    path.unlink()
        for name in _MODELS:
            if (old := self.folder / f".{name}.old").exists() and not (self.folder / name).exists():
                old.rename(self.folder / name)
            self._remove(f".{name}.new", f".{name}.old")
        if trained == 0:
            self.record.pop("best", None)

    def set_aside(self, name: str) -> None:
        """Move the models, metrics and samples into a folder of this name, with a warning."""
        (aside := self.folder / name).mkdir(exist_ok=True)
        for each in (*_MODELS, loggers.FOLDER, _SAMPLES):
            if (self.folder / each).exists():
                (self.folder / each).rename(aside / each)
        self.note(updates=0)
        message = f"the run's checkpoints are gone, so it starts over; its models are in {aside}"
        warnings.warn(message, ActPRMWarning, stacklevel=2)

    def close(self) -> Self:
        """End the loggers. Logging starts them again."""
        if (logger := self._logger) is not None:
            self._logger = None
            logger.close()
        return self

    @property
    def best(self) -> Path:
        """The folder of the best model, or of the final one if none was validated."""
        for name in _MODELS:
            if (self.folder / name).is_dir():
                return self.folder / name
        raise ActPRMError(f"{self.folder} has no model yet: its first validation saves one")

    @property
    def model(self) -> Path:
        """The folder of the model that the run was opened by, or else of the best one."""
        if self._named_model is not None and not self._named_model.is_dir():
            raise ActPRMError(f"{self.folder} has no {self._named_model.name} model yet")
        return self._named_model or self.best

    def has_critic_for(self, env: str) -> bool:
        """Whether the run's models come with a critic of this env's rewards."""
        in_env = self.record["kind"] == "rl" and self.record["data"]["env"] == env
        return in_env and self.record["settings"]["estimator"] != "group"

    def settings(self) -> ActPRMSettings | RLSettings | SFTSettings:
        """The run's settings. A user's worked examples are read from the run's own copy."""
        try:
            return self._settings()
        except (TypeError, ActPRMError) as error:
            raise ActPRMError(f"{self.folder / RUN_RECORD} is damaged ({error})") from error

    def _settings(self) -> ActPRMSettings | RLSettings | SFTSettings:
        if self.record["kind"] == "rl":
            return RLSettings(**self.record["settings"])
        if self.record["kind"] == "sft":
            return SFTSettings(**self.record["settings"])
        settings = ActPRMSettings(**self.record["settings"])
        if settings.examples in BUILT_IN:
            return settings
        return replace(settings, examples=str(self.folder / RUN_EXAMPLES))

    def note_tasks(self, lm: LanguageModel, episodes: Iterable[Episode]) -> None:
        """Remember the tasks that the run trains on, and those of the run that its model is of."""
        earlier = SeenTasks() if lm.folder is None else trained_tasks(lm.folder.parent)
        tasks = earlier.add(episodes).hashes
        write_versioned(self.folder / _TASKS, RUN_FORMAT, {"trained": sorted(tasks)})

    def unseen(self, episodes: Iterable[Episode]) -> list[Episode]:
        """The episodes whose tasks were not trained on."""
        return unseen_by(self.folder, episodes)

    def trained_on(self, task_id: str) -> bool:
        """Whether the logs that were trained on had a task of this id."""
        return trained_tasks(self.folder).has_id(task_id)

    def metrics(self) -> dict[str, list[tuple[int, float]]]:
        """Each metric's updates and values, by a name such as ``"train/loss_actprm"``."""
        return loggers.read(self.folder)

    def _sample_files(self, group: str) -> dict[int, Path]:
        paths = (self.folder / _SAMPLES / group).glob("*.json")
        return dict(sorted((int(path.stem), path) for path in paths if path.stem.isdecimal()))

    def samples(self, group: str) -> dict[int, dict[str, Any]]:
        """The steps and episodes kept of ``"train"``, ``"validation"`` or ``"test"``, by update."""
        return {
            u: read_versioned(path, RUN_FORMAT) for u, path in self._sample_files(group).items()
        }

    def keep_samples(self, group: str, samples: dict[str, Any], update: int) -> None:
        """Store them for the report, if there are any."""
        if samples:
            write_versioned(self.folder / _SAMPLES / group / f"{update}.json", RUN_FORMAT, samples)

    def note(self, **fields: Any) -> None:
        """Add to the record, or replace some of it."""
        self.record |= fields
        write_versioned(self.folder / RUN_RECORD, RUN_FORMAT, self.record)

    def log(self, group: str, metrics: dict[str, float], update: int) -> None:
        """Append to the metrics ``group/name``."""
        if self._logger is None:
            self._logger = loggers.Loggers(self.folder, self.record)
        self._logger.log({f"{group}/{name}": value for name, value in metrics.items()}, update)

    def save(self, lm: LanguageModel, name: str, *, critic: Critic | None = None) -> None:
        """Write a model folder. The one that it replaces goes only once it is whole."""
        target, new, old = (self.folder / f for f in (name, f".{name}.new", f".{name}.old"))
        try:
            lm.save(new)
            if critic is not None:
                critic.save(new)
        except Exception as error:
            if "(os error" in str(error):  # As safetensors and tokenizers report a full disk.
                raise OSError(f"cannot write {target}: {error}") from error
            raise
        if target.exists():
            target.rename(old)
        new.rename(target)
        if old.exists():
            shutil.rmtree(old)
