"""A run's progress: its stage, its updates, its validations, and its computed tokens."""

import math
from copy import deepcopy
from dataclasses import asdict, dataclass, field
from typing import Any

from torchrl_actprm.lm.model import LanguageModel
from torchrl_actprm.runs.checkpoints import check_claimed

Usage = dict[str, dict[str, int]]
_LEAST_GAIN = 1e-3
# The keys in a checkpoint. Each fills the field of its name.
_STORED = (
    *("update", "validated", "seconds", "usage", "stage", "stage_update", "stage_tokens"),
    *("highest", "stale", "halvings", "reached", "labels", "labelled_steps", "label_tokens"),
)


@dataclass
class TrainerState:
    """A run's progress, which each checkpoint stores beside the weights."""

    update: int = 0
    validated: int = -1
    seconds: float = 0.0
    usage: Usage = field(default_factory=dict)
    stage: int = 0
    stage_update: int = 0  # The updates that were done when the stage began,
    stage_tokens: float = 0  # and the tokens.
    highest: list[float] = field(default_factory=list)  # The stage's best of each criterion.
    stale: int = 0  # Validations in a row that bettered none of those.
    halvings: int = 0  # Of the learning rate, by the plateau schedule.
    reached: bool = False  # Whether a validation has reached the stage's target.
    labels: str | None = None  # The folder of the latest relabel stage.
    labelled_steps: int = 0
    label_tokens: float = 0  # Those of all labelling, weighted by each model's size.

    def to_stored(self) -> dict[str, Any]:
        return {name: deepcopy(getattr(self, name)) for name in _STORED}

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "TrainerState":
        check_claimed(stored, _STORED)
        return cls(**stored)

    @property
    def tokens(self) -> float:
        return self.label_tokens + sum(each.get("computed", 0) for each in self.usage.values())

    def begin_stage(self, stage: int) -> None:
        self.stage, self.stage_update, self.stage_tokens = stage, self.update, self.tokens
        self.highest, self.stale, self.halvings, self.reached = [], 0, 0, False

    def record_validation(self, criteria: list[float], patience: int | None) -> None:
        """A gain in any criterion counts, as success on a few tasks is noisy."""
        highest = self.highest or [-math.inf] * len(criteria)
        gained = any(new > old + _LEAST_GAIN for new, old in zip(criteria, highest, strict=True))
        self.stale = 0 if gained else self.stale + 1
        self.highest = list(map(max, criteria, highest))
        if patience is not None and self.stale == math.ceil(patience / 2):
            self.halvings += 1


def usage_of(lm: LanguageModel) -> Usage:
    rendered = {key: lm.chat.counts[key] for key in ("prompts", "windowed", "shortened")}
    return {phase: asdict(count) for phase, count in lm.tokens.items()} | {"context": rendered}


def add_usage(total: Usage, more: Usage, sign: int = 1) -> Usage:
    return {
        group: {key: total.get(group, {}).get(key, 0) + sign * n for key, n in numbers.items()}
        for group, numbers in more.items()
    }
