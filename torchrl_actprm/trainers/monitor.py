"""All that a run does beside learning: it logs, warns, validates and saves."""

import time
import warnings
from collections import deque
from collections.abc import Sequence
from dataclasses import asdict
from statistics import fmean
from typing import Any

from torchrl_actprm._errors import ActPRMWarning
from torchrl_actprm.data.conversation import Episode
from torchrl_actprm.lm.model import LanguageModel
from torchrl_actprm.settings import ActPRMSettings
from torchrl_actprm.trainers.progress import note
from torchrl_actprm.trainers.run import Run
from torchrl_actprm.trainers.validation import held_out_metrics, live_metrics, validation_env

_FLAT_UPDATES = 5
_FLAT_SHARE = 0.98
_SHOWN = {
    "likelihood_state": "held-out action likelihood {:.3f} with state thoughts",
    "likelihood_no_thought": "{:.3f} with none",
    "likelihood_hindsight": "{:.3f} with hindsight",
    "success_rate": "validation success {:.0%}",
}
# The first of these that a run has picks its best model. The next breaks ties.
_CRITERIA = ("success_rate", "likelihood_state")


class Monitor:
    """Keeps the run folder up to date."""

    def __init__(
        self,
        run: Run,
        lm: LanguageModel,
        settings: ActPRMSettings,
        held_out: Sequence[Episode],
        *,
        show: bool,
    ) -> None:
        self._run, self._lm, self._settings, self._held_out = run, lm, settings, held_out
        self._show, self._start = show, time.monotonic()
        self._best: list[float] = []
        self._sizes: deque[float] | None = deque(maxlen=_FLAT_UPDATES)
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

    def trained(self, update: int, metrics: dict[str, float]) -> None:
        tokens = self._usage()["tokens"].values()
        totals = {
            f"tokens_{k}": sum(phase[k] for phase in tokens) for k in ("computed", "unshared")
        }
        self._run.log("train", metrics | totals | {"seconds": self.elapsed}, update)
        if self._sizes is None or self._settings.num_thoughts == 1:
            return
        self._sizes.append(metrics["effective_size"] / self._settings.num_thoughts)
        if len(self._sizes) == _FLAT_UPDATES and fmean(self._sizes) > _FLAT_SHARE:
            self._sizes = None
            message = (
                f"by update {update} the thoughts of a step earn all but equal rewards, so the "
                "reward barely tells them apart; try the exact reward, or tool calls only"
            )
            warnings.warn(message, ActPRMWarning, stacklevel=2)

    def validate(self, update: int, *, finished: bool = False) -> None:
        """Measure the model and, once it has been trained, save it."""
        lm, settings, run = self._lm, self._settings, self._run
        if update > 0:  # First, so that a failed validation loses no training.
            run.save(lm, "final")
        metrics = held_out_metrics(lm, self._held_out, settings) if self._held_out else {}
        if settings.env is not None and update > 0:
            env = validation_env(settings.env, settings, tools=run.record["data"]["tools"])
            metrics |= live_metrics(lm, env)
        run.log("validation", metrics, update)
        if self._show and metrics:
            shown = (text.format(metrics[key]) for key, text in _SHOWN.items() if key in metrics)
            note(f"Update {update}: {', '.join(shown)}")
        criteria = [key for key in _CRITERIA if key in metrics]
        if update > 0 and (merit := [metrics[key] for key in criteria]) >= self._best:
            self._best = merit
            run.save(lm, "best")
            run.note(best={"update": update, "picked_by": [*criteria, "latest"][0], **metrics})
        run.note(updates=update, finished=finished, seconds=self.elapsed, **self._usage())
