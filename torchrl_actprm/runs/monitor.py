"""What a run writes down as it goes: its metrics, its record, and its models."""

import math
from typing import Any

from torchrl.record.loggers import Logger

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
# These rank validations. A row gives its first metric that there is. Later rows break ties.
_CRITERIA = (
    ("return_with_reward",),
    ("score",),
    ("success_rate",),
    ("mean_return",),
    ("likelihood_state", "likelihood_logged"),
)


def _criteria(metrics: Metrics, offline: bool) -> list[str | None]:
    known = metrics.keys() - ({"mean_return"} if "success_rate" in metrics else set())
    rows = _CRITERIA if offline else _CRITERIA[:-1]
    return [next((name for name in row if name in known), None) for row in rows]


def ranking(metrics: Metrics, *, offline: bool = True) -> list[float]:
    """A validation's figures, the most telling first. Without ``offline``, only the live ones."""
    return [-math.inf if name is None else metrics[name] for name in _criteria(metrics, offline)]


def competes(update: int, metrics: Metrics) -> bool:
    """Whether a validation can be the best. That of the initial model must be a live one."""
    return update > 0 or any(_criteria(metrics, offline=False))


class RunMonitor:
    """Keeps the run folder up to date.

    Args:
        run: the folder.
        lm: the model in training.
        logger: the user's own, which gets the metrics too.
        trust_held_out: whether there are enough held-out steps to pick the best model by them.
        show: whether to show validations.
    """

    def __init__(
        self,
        run: Run,
        lm: LanguageModel,
        *,
        logger: Logger | None,
        trust_held_out: bool,
        show: bool,
    ) -> None:
        self.run, self._lm, self._logger = run, lm, logger
        self._trust_held_out, self._show = trust_held_out, show

    def log(self, group: str, metrics: Metrics, update: int) -> None:
        self.run.log(group, metrics, update)
        if self._logger is not None:
            self._logger.log_metrics({f"{group}/{k}": v for k, v in metrics.items()}, step=update)

    def validated(
        self, found: MetricsAndSamples, *, update: int, stage: int, critic: Critic | None
    ) -> None:
        metrics = found.metrics
        self.run.keep_samples("validation", found.samples, update)
        self.log("validation", metrics, update)
        if self._show and metrics:
            shown = (text.format(metrics[key]) for key, text in _SHOWN.items() if key in metrics)
            note(f"Update {update}: {', '.join(shown)}")
        own, best = (
            ranking(each, offline=self._trust_held_out)
            for each in (metrics, self.run.record.get("best", {}))
        )
        if competes(update, metrics) and own >= best:
            self.run.save(self._lm, "best", critic=critic)
            picked_by = next(filter(None, _criteria(metrics, self._trust_held_out)), "latest")
            self.run.note(
                best={"update": update, "stage": stage, "picked_by": picked_by, **metrics}
            )

    def stage_ended(self, stage: int, summary: dict[str, Any]) -> None:
        """Put what a stage did into the record, in place of any earlier attempt's."""
        self.run.note(stages=[*self.run.record.get("stages", [])[:stage], summary])
