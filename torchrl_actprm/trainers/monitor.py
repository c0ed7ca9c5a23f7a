"""All that a run does beside learning: it logs, validates and saves."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any, Self, cast

from torchrl_actprm._progress import note, progress_bar
from torchrl_actprm.lm.model import LanguageModel
from torchrl_actprm.modules.critic import Critic
from torchrl_actprm.settings import LogSettings, RLSettings
from torchrl_actprm.trainers.run import Run

_SHOWN = {
    "likelihood_state": "held-out action likelihood {:.3f} with state thoughts",
    "likelihood_no_thought": "{:.3f} with none",
    "likelihood_hindsight": "{:.3f} with hindsight",
    "likelihood_logged": "held-out likelihood {:.3f}",
    "success_rate": "validation success {:.0%}",
    "score": "score {:.1f}",
}
# The first of these that a run has picks its best model. The next breaks ties.
_CRITERIA = ("score", "success_rate", "likelihood_state", "likelihood_logged")


class Monitor:
    """Keeps the run folder up to date.

    Args:
        run: the folder.
        lm: the model in training.
        settings: say when to validate and when to stop.
        validate: given the number of updates done, measures the model.
        critic: saved beside the model.
        show: whether to show progress.
    """

    def __init__(
        self,
        run: Run,
        lm: LanguageModel,
        settings: LogSettings | RLSettings,
        validate: Callable[[int], dict[str, float]],
        *,
        critic: Critic | None,
        show: bool,
    ) -> None:
        self._run, self._lm, self._settings, self._measure = run, lm, settings, validate
        self._critic, self._show, self._start = critic, show, time.monotonic()
        self._time_limit = math.inf if settings.time_limit is None else settings.time_limit
        self._update = self._saved = 0
        self.finished = False
        self._best: list[float] = []
        self._before = self._counts()

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start

    def _counts(self) -> dict[str, dict[str, int]]:
        rendered = {key: self._lm.chat.counts[key] for key in ("prompts", "windowed", "shortened")}
        return {phase: asdict(count) for phase, count in self._lm.tokens.items()} | {
            "context": rendered
        }

    def _usage(self) -> dict[str, Any]:
        """The counts since this run began."""
        used = {
            group: {key: value - self._before[group][key] for key, value in counts.items()}
            for group, counts in self._counts().items()
        }
        return {"context": used.pop("context"), "tokens": used}

    @contextmanager
    def watching(self) -> Iterator[Self]:
        """Measure the untrained model, show a bar, and lose no training if the run is cut short."""
        try:
            if "success_rate" in (metrics := self._validate()):  # It may never be bettered.
                self._keep_if_best(metrics)
            left = self._time_limit - self.elapsed
            total = cast(int, self._settings.updates)
            with progress_bar("Training", total, show=self._show, time_limit=left) as self._advance:
                yield self
        finally:
            if self._update == 0:
                self._run.discard()
            elif self._saved < self._update:
                self._save()

    def trained(self, metrics: dict[str, float]) -> None:
        """Record an update. Afterwards, ``finished`` says whether it was the last."""
        self._update += 1
        tokens = self._usage()["tokens"].values()
        totals = {f"tokens_{k}": sum(each[k] for each in tokens) for k in ("computed", "unshared")}
        self._run.log("train", metrics | totals | {"seconds": self.elapsed}, self._update)
        self._advance(1)
        self.finished = self._update == self._settings.updates or self.elapsed >= self._time_limit
        if self.finished or self._update % self._settings.eval_every == 0:
            self._save()
            self._keep_if_best(self._validate())
            self._run.note(finished=self.finished, seconds=self.elapsed, **self._usage())

    def _save(self) -> None:
        self._run.save(self._lm, "final", critic=self._critic)
        self._run.note(updates=self._update, finished=False, seconds=self.elapsed, **self._usage())
        self._saved = self._update

    def _validate(self) -> dict[str, float]:
        metrics = self._measure(self._update)
        self._run.log("validation", metrics, self._update)
        if self._show and metrics:
            shown = (text.format(metrics[key]) for key, text in _SHOWN.items() if key in metrics)
            note(f"Update {self._update}: {', '.join(shown)}")
        return metrics

    def _keep_if_best(self, metrics: dict[str, float]) -> None:
        criteria = [key for key in _CRITERIA if key in metrics]
        if (merit := [metrics[key] for key in criteria]) >= self._best:
            self._best, picked_by = merit, criteria[0] if criteria else "latest"
            self._run.save(self._lm, "best", critic=self._critic)
            self._run.note(best={"update": self._update, "picked_by": picked_by, **metrics})
