"""The run folder."""

import csv
import shutil
from collections.abc import Iterable
from dataclasses import asdict, replace
from itertools import dropwhile, takewhile
from pathlib import Path
from typing import Any, Self

from torchrl.record.loggers import CSVLogger

from torchrl_actprm import __version__
from torchrl_actprm._errors import ActPRMError
from torchrl_actprm._seeds import derive_seed
from torchrl_actprm.data.conversation import Episode, Message
from torchrl_actprm.data.files import PathLike, check_unused, read_versioned, write_versioned
from torchrl_actprm.data.worked_examples import BUILT_IN
from torchrl_actprm.lm.model import LanguageModel
from torchrl_actprm.modules.critic import Critic
from torchrl_actprm.settings import ActPRMSettings, LogSettings, RLSettings, SFTSettings

FORMAT_VERSION = 1
_RECORD = "run.json"
_METRICS = "metrics"
_TASKS = "tasks.json"
_EXAMPLES = "examples.jsonl"


def _marks(episode: Episode) -> list[str]:
    """Hashes of what the user said first and, if there is one, of the task's id."""
    lead = takewhile(lambda message: message.role != "assistant", _from_first_user(episode))
    marks = [("opening", "\n\n".join(message.content or "" for message in lead))]
    marks += [] if episode.task_id is None else [("id", str(episode.task_id))]
    return [f"{derive_seed(*mark):016x}" for mark in marks]


def _from_first_user(episode: Episode) -> Iterable[Message]:
    return dropwhile(lambda message: message.role != "user", episode.messages)


def _trained_tasks(folder: Path) -> list[str]:
    path = folder / _TASKS
    return read_versioned(path, FORMAT_VERSION)["trained"] if path.is_file() else []


class Run:
    """A run's folder: ``run.json``, ``metrics/``, and the models ``best/`` and ``final/``.

    Attributes:
        folder: where it is.
        record: what ``run.json`` holds: the settings, the model, the data and the results so far.
    """

    def __init__(self, folder: PathLike) -> None:
        self.folder = Path(folder)
        if not (self.folder / _RECORD).is_file():
            raise ActPRMError(f"{folder} is not a run folder: it has no {_RECORD}")
        self.record = read_versioned(self.folder / _RECORD, FORMAT_VERSION)
        self._logger: CSVLogger | None = None

    @classmethod
    def create(cls, folder: PathLike, settings: LogSettings | RLSettings, **record: Any) -> Self:
        """Start a run in a new or empty folder."""
        check_unused(folder)
        record = {"package": __version__, **record, "settings": asdict(settings)}
        write_versioned(Path(folder) / _RECORD, FORMAT_VERSION, record)
        if isinstance(settings, ActPRMSettings) and settings.examples not in BUILT_IN:
            shutil.copyfile(settings.examples, Path(folder) / _EXAMPLES)
        return cls(folder)

    def discard(self) -> None:
        """Remove what a run wrote before its first update, so that its folder can be used again."""
        self._logger = None
        for name in (_METRICS, "best"):
            if (self.folder / name).exists():
                shutil.rmtree(self.folder / name)
        for name in (_EXAMPLES, _TASKS, _RECORD):
            (self.folder / name).unlink(missing_ok=True)

    @property
    def best(self) -> Path:
        """The folder of the best model, or of the final one if none was validated."""
        for name in ("best", "final"):
            if (self.folder / name).is_dir():
                return self.folder / name
        raise ActPRMError(f"{self.folder} has no model yet: its first validation saves one")

    def has_critic_for(self, env: str) -> bool:
        """Whether the run's models come with a critic of this env's rewards."""
        in_env = self.record["kind"] == "rl" and self.record["data"]["env"] == env
        return in_env and self.record["settings"]["estimator"] != "group"

    def settings(self) -> ActPRMSettings | RLSettings | SFTSettings:
        """The run's settings. A user's worked examples are read from the run's own copy."""
        if self.record["kind"] == "rl":
            return RLSettings(**self.record["settings"])
        if self.record["kind"] == "sft":
            return SFTSettings(**self.record["settings"])
        settings = ActPRMSettings(**self.record["settings"])
        if settings.examples in BUILT_IN:
            return settings
        return replace(settings, examples=str(self.folder / _EXAMPLES))

    def note_tasks(self, lm: LanguageModel, episodes: Iterable[Episode]) -> None:
        """Remember the tasks that the run trains on, and those of the run that its model is of."""
        tasks = {mark for episode in episodes for mark in _marks(episode)}
        tasks.update([] if lm.folder is None else _trained_tasks(lm.folder.parent))
        write_versioned(self.folder / _TASKS, FORMAT_VERSION, {"trained": sorted(tasks)})

    def unseen(self, episodes: Iterable[Episode]) -> list[Episode]:
        """The episodes whose tasks were not trained on: by their id, or else by their opening."""
        trained = set(_trained_tasks(self.folder))
        return [episode for episode in episodes if _marks(episode)[-1] not in trained]

    def metrics(self) -> dict[str, list[tuple[int, float]]]:
        """Each metric's updates and values, by a name such as ``"train/loss_actprm"``."""
        root, curves = self.folder / _METRICS / "scalars", {}
        for path in sorted(root.rglob("*.csv")):
            rows = csv.reader(path.read_text().splitlines())
            name = path.relative_to(root).with_suffix("").as_posix()
            curves[name] = [(int(update), float(value)) for update, value in rows]
        return curves

    def note(self, **fields: Any) -> None:
        """Add to the record, or replace some of it."""
        self.record |= fields
        write_versioned(self.folder / _RECORD, FORMAT_VERSION, self.record)

    def log(self, group: str, metrics: dict[str, float], update: int) -> None:
        """Append to the metrics ``group/name``."""
        if self._logger is None:
            self._logger = CSVLogger(_METRICS, log_dir=str(self.folder))
        for name, value in metrics.items():
            self._logger.log_scalar(f"{group}/{name}", value, step=update)

    def save(self, lm: LanguageModel, name: str, *, critic: Critic | None = None) -> None:
        """Write a model folder. The one that it replaces goes only once it is whole."""
        target, new, old = (self.folder / f for f in (name, f".{name}.new", f".{name}.old"))
        lm.save(new)
        if critic is not None:
            critic.save(new)
        if target.exists():
            target.rename(old)
        new.rename(target)
        if old.exists():
            shutil.rmtree(old)
