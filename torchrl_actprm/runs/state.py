"""A run's progress: its stage, its updates, its validations, and its computed tokens."""

import math
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import asdict, dataclass, field
from statistics import fmean
from typing import Any

from torchrl_actprm.lm.model import LanguageModel
from torchrl_actprm.runs.checkpoints import check_claimed
from torchrl_actprm.runs.ranking import bars, failing_share, ranking

Usage = dict[str, dict[str, int]]
# The keys in a checkpoint. Each fills the field of its name.
_STORED = (
    *("update", "validated", "seconds", "usage", "stage", "stage_update", "stage_tokens"),
    *("highest", "stale", "halvings", "reached", "labels", "labelled_steps", "label_tokens"),
    *("losses", "learned", "skipped", "compiled"),
)
_SETTLING = 2  # Halvings of the learning rate.
_LEAST_FAILING = 0.2  # Or a model that is nearly always right would never count as done.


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
    highest: list[float] = field(default_factory=list)  # What each criterion must exceed to gain.
    stale: int = 0  # Validations in a row that exceeded none of those.
    halvings: int = 0  # Of the learning rate, by the plateau schedule.
    reached: bool = False  # Whether a validation has reached the stage's target.
    losses: list[float] = field(default_factory=list)  # Of the updates since the last validation.
    learned: bool = False  # Whether the logs have nothing left to teach this stage.
    skipped: list[int] = field(default_factory=list)  # The optional stages that could not help.
    compiled: bool = False  # It changes rounding, so a resumed run must do the same.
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
        self.losses, self.learned = [], False

    def record_validation(
        self, metrics: Mapping[str, float], patience: int | None, min_loss: float | None
    ) -> None:
        """A gain in any criterion counts, as success on a few tasks is noisy.

        But once the model knows its logs by heart, a higher likelihood only shows that it grows
        surer of itself, so a gain must be in the main criterion. It knows them by heart when the
        training loss is below ``min_loss`` times the share of validation that still fails. A gain
        at that point earns another round, at a rate at which the weights can settle.
        """
        criteria, gains = ranking(metrics), []
        self.highest = self.highest or [-math.inf] * len(criteria)
        for index, (value, bar) in enumerate(zip(criteria, bars(metrics), strict=True)):
            if value > -math.inf:
                gains.append(value > self.highest[index])
                self.highest[index] = bar if gains[-1] else self.highest[index]
        self.stale = 0 if any(gains) else self.stale + 1
        if patience is not None and self.stale == math.ceil(patience / 2):
            self.halvings += 1
        failing = max(_LEAST_FAILING, failing_share(metrics))
        if min_loss is not None and self.losses and fmean(self.losses) < min_loss * failing:
            self.learned, self.halvings = not any(gains[:1]), max(self.halvings, _SETTLING)
        self.losses = []


def usage_of(lm: LanguageModel) -> Usage:
    rendered = {key: lm.chat.counts[key] for key in ("prompts", "windowed", "shortened")}
    return {phase: asdict(count) for phase, count in lm.tokens.items()} | {"context": rendered}


def add_usage(total: Usage, more: Usage, sign: int = 1) -> Usage:
    return {
        group: {key: total.get(group, {}).get(key, 0) + sign * n for key, n in numbers.items()}
        for group, numbers in more.items()
    }
