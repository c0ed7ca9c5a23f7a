"""What a trainer hands to a session, and how far the session has come with it."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Protocol

from torch import Tensor

from torchrl_actprm.data import Episode
from torchrl_actprm.lm.model import LanguageModel
from torchrl_actprm.modules.critic import Critic
from torchrl_actprm.settings import LogSettings, RLSettings
from torchrl_actprm.trainers.monitor import Metrics, merit
from torchrl_actprm.trainers.optimizer import Optimizer
from torchrl_actprm.trainers.samples import Measurement

Usage = dict[str, dict[str, int]]


class Stateful(Protocol):
    def state_dict(self) -> Any:
        """Cheap to take after every update, and unchanged by later ones."""

    def load_state_dict(self, state: Any) -> None: ...


@dataclass(frozen=True, kw_only=True)
class Job:
    """A run before its folder is opened.

    Args:
        kind: ``"actprm"``, ``"sft"`` or ``"rl"``.
        lm: the model in training.
        critic: trained and saved beside it.
        settings: with every default filled in.
        data: describes what it learns from. A resumed run must have the same.
        validate: given the number of updates done, measures the model.
        episodes: the logs that it trains on, if any.
    """

    kind: str
    lm: LanguageModel
    critic: Critic | None
    settings: LogSettings | RLSettings
    data: dict[str, Any]
    validate: Callable[[int], Measurement]
    episodes: Sequence[Episode] = ()


@dataclass(frozen=True, kw_only=True)
class Loop:
    """A training loop and all that it remembers.

    Args:
        updates: given the number done, makes the next ones, and measures each.
        optimizer: the one that it steps.
        parts: by name, what each rank must get back to go on from between two updates.
        constants: weights that a resumed run could not make again.
        repeatable: whether its env may be given the same actions again.
    """

    updates: Callable[[int], Generator[Measurement, None, None]]
    optimizer: Optimizer
    parts: dict[str, Stateful]
    constants: Sequence[Tensor] = ()
    repeatable: bool = True


@dataclass
class Standing:
    """The part of a checkpoint that is about the run and not the learning."""

    update: int = 0
    validated: int = -1
    seconds: float = 0.0
    usage: Usage = field(default_factory=dict)
    highest: list[float] = field(default_factory=list)
    stale: int = 0

    def judge(self, metrics: Metrics) -> None:
        """Count the validations in a row that have not bettered the best."""
        found = merit(metrics)
        self.stale = 0 if found > self.highest else self.stale + 1
        self.highest = max(found, self.highest)


def counts(lm: LanguageModel) -> Usage:
    rendered = {key: lm.chat.counts[key] for key in ("prompts", "windowed", "shortened")}
    return {phase: asdict(count) for phase, count in lm.tokens.items()} | {"context": rendered}


def added(total: Usage, more: Usage, sign: int = 1) -> Usage:
    return {
        group: {key: total.get(group, {}).get(key, 0) + sign * n for key, n in numbers.items()}
        for group, numbers in more.items()
    }
