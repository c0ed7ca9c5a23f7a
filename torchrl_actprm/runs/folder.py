"""The run folder."""

import shutil
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Self

from torchrl_actprm._errors import ActPRMError, ActPRMWarning
from torchrl_actprm._files import PathLike, recover, write_folder, write_versioned
from torchrl_actprm.data.conversation import Episode
from torchrl_actprm.data.files import read_versioned
from torchrl_actprm.data.tasks import SeenTasks
from torchrl_actprm.lm.model import LanguageModel
from torchrl_actprm.modules.critic import Critic
from torchrl_actprm.runs import checkpoints, loggers
from torchrl_actprm.runs.record import (
    EXAMPLES,
    RECORD,
    REPORT,
    RUN_FORMAT,
    check_new_run,
    create_record,
    has_record,
    read_record,
    stored_recipe,
    write_record,
)
from torchrl_actprm.settings.common import TrainingSettings
from torchrl_actprm.settings.recipe import Recipe

_PICKED = ("best", "thinking", "thoughtless")  # By validation. The record has an entry for each.
_MODELS = (*_PICKED, "final")
_TASKS, _SAMPLES = "tasks.json", "samples"
LABELS, STAGE_MODEL = "labels", "stage-"


def trained_tasks(model: Path | None) -> SeenTasks:
    """Those of the run that a model's folder lies in. Any other model has seen none."""
    if model is None or not (path := model.parent / _TASKS).is_file():
        return SeenTasks()
    return SeenTasks(read_versioned(path, RUN_FORMAT)["trained"])


class Run:
    """A run's folder: ``run.json``, ``metrics/``, ``samples/``, ``checkpoints/`` and models.

    Args:
        folder: the run's, or that of one of its models, which is then its :attr:`model`.

    Attributes:
        folder: where the run is.
        record: what ``run.json`` holds: the settings, the model, the data and the results so far.

    Examples:
        >>> import tempfile
        >>> from torchrl_actprm.trainers import Run, SFTSettings
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     run = Run.create(folder, SFTSettings(), kind="sft", model={}, data={})
        ...     run.log("train", {"loss_sft": 2.5}, 1)
        ...     run.close().metrics()
        {'train/loss_sft': [(1, 2.5)]}
    """

    def __init__(self, folder: PathLike) -> None:
        self.folder, self._named_model = Path(folder), None
        is_model = self.folder.name in _MODELS or self.folder.name.startswith(STAGE_MODEL)
        if is_model and not has_record(self.folder) and has_record(self.folder.parent):
            self.folder, self._named_model = self.folder.parent, self.folder
        self.record = read_record(self.folder)
        if self.record.get("kind") == "compare":
            raise ActPRMError(f"{folder} is a comparison; name a run in one of its arms' folders")
        self._logger: loggers.Loggers | None = None

    @classmethod
    def create(cls, folder: PathLike, settings: TrainingSettings | Recipe, **record: Any) -> Self:
        """Start a run in a new or empty folder."""
        check_new_run(folder)
        recipe = settings if isinstance(settings, Recipe) else Recipe([settings])
        create_record(Path(folder), recipe, record)
        return cls(folder)

    def discard(self) -> None:
        """Remove what a run wrote before its first update, so that its folder can be used again."""
        self.close()
        others = (*_PICKED, "tensorboard", "wandb", LABELS, _SAMPLES)
        for name in (loggers.FOLDER, checkpoints.FOLDER, *others):
            if (self.folder / name).exists():
                shutil.rmtree(self.folder / name)
        for name in (EXAMPLES, REPORT, _TASKS, RECORD):
            (self.folder / name).unlink(missing_ok=True)

    def rewind(self, trained: int, validated: int) -> None:
        """Undo what was logged after these updates, and clear up after a save that was cut off."""
        loggers.trim(self.folder, last := {"train": trained, "validation": validated})
        for group, update in last.items():
            for number, path in self._sample_files(group).items():
                if number > update:
                    path.unlink()
        for name in _MODELS:
            recover(self.folder / name)
        if trained == 0:
            self.record = {key: each for key, each in self.record.items() if key not in _PICKED}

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
        for name in ("best", "final"):
            if (self.folder / name).is_dir():
                return self.folder / name
        raise ActPRMError(f"{self.folder} has no model yet: its first validation saves one")

    @property
    def model(self) -> Path:
        """The folder of the model that the run was opened by, or else of the best one."""
        if self._named_model is not None and not self._named_model.is_dir():
            raise ActPRMError(f"{self.folder} has no {self._named_model.name} model yet")
        return self._named_model or self.best

    def recipe(self) -> Recipe:
        """The run's stages. A user's worked examples are read from the run's own copy."""
        return stored_recipe(self.folder, self.record)

    def settings(self) -> TrainingSettings:
        """The settings of the stage that trained :attr:`model`."""
        stages = dict(enumerate(self.recipe().stages))
        trained = {index: s for index, s in stages.items() if isinstance(s, TrainingSettings)}
        name = "best" if self._named_model is None else self._named_model.name
        source = self.record.get(name, self.record) if name in _PICKED else self.record
        named = (s for s in trained.values() if name == f"{STAGE_MODEL}{s.name}")
        return next(named, trained[source.get("stage", max(trained))])

    def has_critic_for(self, env: str) -> bool:
        """Whether :attr:`model` comes with a critic of this env's rewards."""
        stage = self.settings()
        return stage.kind == "rl" and stage.critic is not None and self.record["data"]["env"] == env

    def note_tasks(self, lm: LanguageModel, episodes: Sequence[Episode]) -> None:
        """Remember the tasks that the run trains on, and those of the run that its model is of."""
        tasks = trained_tasks(lm.folder).add(episodes).hashes
        tasks |= trained_tasks(self.folder / "final").hashes  # Those noted before a resume.
        write_versioned(self.folder / _TASKS, RUN_FORMAT, {"trained": sorted(tasks)})

    def unseen(self, episodes: Iterable[Episode]) -> list[Episode]:
        """The episodes whose tasks were not trained on."""
        return trained_tasks(self.folder / "final").unseen(episodes)

    def trained_on(self, task_id: str) -> bool:
        """Whether the logs that were trained on had a task of this id."""
        return trained_tasks(self.folder / "final").has_id(task_id)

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
        write_record(self.folder, self.record)

    def log(self, group: str, metrics: dict[str, float], update: int) -> None:
        """Append to the metrics ``group/name``."""
        if self._logger is None:
            self._logger = loggers.Loggers(self.folder, self.record)
        self._logger.log({f"{group}/{name}": value for name, value in metrics.items()}, update)

    def save(self, lm: LanguageModel, name: str, *, critic: Critic | None = None) -> None:
        """Write a model folder. The one that it replaces goes only once it is whole."""
        with write_folder(self.folder / name) as new:
            lm.save(new)
            if critic is not None:
                critic.save(new)
