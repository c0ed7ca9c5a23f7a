"""What a run writes down as it goes: its metrics, its record, and its best and final models."""

import math
from typing import Any

from torchrl_actprm._progress import note
from torchrl_actprm.lm.model import LanguageModel
from torchrl_actprm.modules.critic import Critic
from torchrl_actprm.runs.folder import Run
from torchrl_actprm.runs.samples import MetricsAndSamples

Metrics = dict[str, float]
_SHOWN = {
    "likelihood_state": "held-out action likelihood {:.3f} with state thoughts",
    "likelihood_no_thought": "{:.3f} with none",
    "likelihood_hindsight": "{:.3f} with hindsight",
    "likelihood_swapped": "{:.3f} with another step's",
    "likelihood_logged": "held-out likelihood {:.3f}",
    "success_rate": "validation success {:.0%}",
    "mean_return": "return {:.3g}",
    "score": "score {:.1f}",
    "thought_true": "true thoughts {:.0%}",
}
# The first of these that a run has picks its best model. The next breaks ties.
_CRITERIA = (
    "return_with_reward",
    "score",
    "success_rate",
    "mean_return",
    "likelihood_state",
    "likelihood_logged",
)


def merit(metrics: Metrics) -> list[float]:
    return [metrics.get(key, -math.inf) for key in _CRITERIA]


def competes(update: int, metrics: Metrics) -> bool:
    """Whether a validation can be the best. The untrained model's needs a live figure."""
    return update > 0 or "mean_return" in metrics


class RunMonitor:
    """Keeps the run folder up to date.

    Args:
        run: the folder.
        lm: the model in training.
        critic: saved beside the model.
        show: whether to show validations.
    """

    def __init__(self, run: Run, lm: LanguageModel, critic: Critic | None, *, show: bool) -> None:
        self.run, self._lm, self._critic, self._show = run, lm, critic, show

    def save_final(self, **record: Any) -> None:
        self.run.save(self._lm, "final", critic=self._critic)
        self.run.note(**record)

    def validated(self, update: int, found: MetricsAndSamples) -> None:
        metrics = found.metrics
        self.run.keep_samples("validation", found.samples, update)
        self.run.log("validation", metrics, update)
        if self._show and metrics:
            shown = (text.format(metrics[key]) for key, text in _SHOWN.items() if key in metrics)
            note(f"Update {update}: {', '.join(shown)}")
        if competes(update, metrics) and merit(metrics) >= merit(self.run.record.get("best", {})):
            picked_by = next((key for key in _CRITERIA if key in metrics), "latest")
            self.run.save(self._lm, "best", critic=self._critic)
            self.run.note(best={"update": update, "picked_by": picked_by, **metrics})
