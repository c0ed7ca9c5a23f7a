"""What a run writes down as it goes: its metrics, its record, and its models."""

from typing import Any

from torchrl.record.loggers import Logger

from torchrl_actprm._progress import note
from torchrl_actprm.lm.model import LanguageModel
from torchrl_actprm.modules.critic import Critic
from torchrl_actprm.runs.folder import Run
from torchrl_actprm.runs.ranking import competes, main_criterion, takes_place_of
from torchrl_actprm.runs.samples import MetricsAndSamples

Metrics = dict[str, float]
_SHOWN = {
    "accuracy": "{:.0%} of held-out actions right",
    "likelihood_state": "likelihood {:.3f} with state thoughts",
    "likelihood_no_thought": "{:.3f} with none",
    "likelihood_hindsight": "{:.3f} with hindsight",
    "likelihood_swapped": "{:.3f} with another step's",
    "likelihood_logged": "likelihood {:.3f}",
    "success_rate": "validation success {:.0%}",
    "mean_return": "return {:.3g}",
    "score": "score {:.1f}",
    "thought_true": "true thoughts {:.0%}",
}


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
        self._thinks = [stage.options().get("think") is not False for stage in run.recipe().stages]
        self._has_both_kinds = len(set(self._thinks)) == 2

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
        if competes(update, metrics):
            picked_by = main_criterion(metrics, offline=self._trust_held_out) or "latest"
            place = {"update": update, "stage": stage, "thinks": self._thinks[stage]}
            self._compete(place | {"picked_by": picked_by, **metrics}, critic)

    def _compete(self, own: dict[str, Any], critic: Critic | None) -> None:
        """Keep the best model and, where a run has both kinds of agent, the best of each kind."""
        kinds = ["thinking" if own["thinks"] else "thoughtless"] if self._has_both_kinds else []
        for name in (*kinds, "best"):
            if takes_place_of(own, self.run.record.get(name), offline=self._trust_held_out):
                self.run.save(self._lm, name, critic=critic)
                self.run.note(**{name: own})

    def stage_ended(self, stage: int, summary: dict[str, Any]) -> None:
        """Put what a stage did into the record, in place of any earlier attempt's."""
        self.run.note(stages=[*self.run.record.get("stages", [])[:stage], summary])
