"""The settings of Act-PRM."""

from typing import Any, Literal, Self

from torchrl_actprm._choices import Rule
from torchrl_actprm._errors import ActPRMError
from torchrl_actprm.settings import thoughts
from torchrl_actprm.settings.base import Choice, group, option
from torchrl_actprm.settings.common import GAE, LogSettings, Name, VTrace, WithCritic, Workers
from torchrl_actprm.settings.presets import read_preset
from torchrl_actprm.settings.sft import THOUGHT_DROPOUT

_WEIGHTING = "How rewards become weights. By default em, or centered in rollouts mode."


class AllThoughts(Choice):
    value: Literal["em", "raw", "centered", "uniform"]


class TopK(Choice):
    value: Literal["top-k"] = "top-k"
    top_k: int = option(1, "The k of top-k.", ge=1)


class StateView(Choice):
    value: Literal["state", "both"] = "state"
    thought_dropout: float = option(0.0, THOUGHT_DROPOUT, ge=0, le=1)


class HindsightView(Choice):
    value: Literal["hindsight"] = "hindsight"


class WithinGroup(Choice):
    value: Literal["group"] = "group"
    weighting: AllThoughts | TopK = option("centered", _WEIGHTING)


class PaperMode(Choice):
    """What the paper's two modes have in common."""

    proposal: thoughts.HindsightProposal | thoughts.StateProposal = option(
        "hindsight", thoughts.PROPOSAL
    )
    temperature: float = option(1.0, "The temperature of the proposals.", ge=0)
    scoring: thoughts.Scoring = group()
    view: StateView | HindsightView = option(
        "state", "Train thought and action on the state, the thought on state and action, or both."
    )
    max_ratio: float | None = option(
        None, "Weigh on-policy thoughts by importance ratios, capped here.", ge=1
    )


class Bandit(PaperMode):
    """One trajectory, which keeps each step's best thought.

    Examples:
        >>> from torchrl_actprm.settings import Bandit
        >>> from torchrl_actprm.trainers import ActPRMSettings
        >>> ActPRMSettings(mode=Bandit(weighting="top-k", top_k=2)).options()["top_k"]
        2
    """

    value: Literal["bandit"] = "bandit"
    weighting: AllThoughts | TopK = option("em", _WEIGHTING)


class Rollouts(PaperMode):
    """One trajectory for each thought, so that a thought is credited for later actions too.

    Examples:
        >>> from torchrl_actprm.settings import Rollouts
        >>> from torchrl_actprm.trainers import ActPRMSettings
        >>> ActPRMSettings(mode=Rollouts(gamma=0.9)) == ActPRMSettings(mode="rollouts", gamma=0.9)
        True
    """

    value: Literal["rollouts"] = "rollouts"
    gamma: float = option(1.0, "The discount.", ge=0, le=1)
    estimator: WithinGroup | GAE | VTrace = option(
        "group", "Weigh returns within the group, or take advantages from a critic."
    )

    def check(self) -> None:
        sampled = (self.proposal.value, self.view.value, self.temperature, self.max_ratio)
        if isinstance(self.estimator, VTrace) and sampled != ("state", "state", 1, None):
            raise ActPRMError(
                "vtrace needs thoughts drawn from the very distribution that is trained: state "
                "proposals, the state view, temperature 1, and no max_ratio"
            )


class SelfTraining(Choice):
    """The model's own state thoughts, weighed by their posterior given the logged action.

    The thoughts come from the model's prior at temperature 1, so the action's whole likelihood is
    their exact EM weight. That leaves no proposal, reward or scorer to choose.

    Examples:
        >>> from torchrl_actprm.settings import SelfTraining
        >>> from torchrl_actprm.trainers import ActPRMSettings
        >>> ActPRMSettings(mode=SelfTraining(rehearsal=0)).options()["mode"]
        'self-training'
    """

    value: Literal["self-training"] = "self-training"
    weighting: Literal["em", "uniform"] = option("em", _WEIGHTING)
    thought_dropout: float = option(0.0, THOUGHT_DROPOUT, ge=0, le=1)
    rehearsal: float = option(
        0.25, "Labelled steps that are repeated for each of the model's own.", ge=0
    )


class ActPRMSettings(LogSettings):
    """A stage of Act-PRM, which proposes and weighs thoughts as it trains.

    Each flag of ``actprm train`` that bears on this stage is a keyword.

    Examples:
        >>> from torchrl_actprm.trainers import ActPRMSettings
        >>> ActPRMSettings.from_preset("nobandit", num_thoughts=8).mode.gamma
        1.0
    """

    kind = "actprm"
    title = "Training"
    mode: Bandit | Rollouts | SelfTraining = option(
        "bandit",
        "Keep each step's best thought, follow one trajectory a thought, or refine the thoughts of "
        "a model that has learned some already.",
    )
    num_thoughts: int = option(4, "Thoughts a step (G).", ge=1)
    examples: Name = option("generic", thoughts.EXAMPLES)
    kl_coeff: float = option(0.0, "The weight of the thoughts' KL to the base model.", ge=0)
    num_envs: int | None = option(
        None, "Episodes that are worked on at once. By default 4, or 1 for rollouts.", ge=1
    )
    workers: Workers | None = option(0, "Processes that collect. With 0, the learner does.")

    @classmethod
    def from_preset(cls, name: str, **changes: Any) -> Self:
        """A preset that is one stage of Act-PRM: the paper's two, or ``babyai``."""
        first, *others = read_preset(name)["stages"]
        if others:
            raise ActPRMError(f"{name} has several stages; use Recipe.from_preset and run_recipe")
        del first["stage"]
        return cls(**first).replace(**changes)

    @property
    def critic(self) -> WithCritic | None:
        estimator = self.mode.estimator if isinstance(self.mode, Rollouts) else None
        return estimator if isinstance(estimator, WithCritic) else None

    @property
    def rule(self) -> Rule:
        """The weighting. A critic's advantages are centred already."""
        return self.options().get("weighting", "centered")

    @property
    def rollouts(self) -> int:
        """How many trajectories follow each logged episode."""
        return self.num_thoughts if isinstance(self.mode, Rollouts) else 1

    def check(self) -> None:
        super().check()
        if self.rule == "centered" and self.num_thoughts == 1 and self.critic is None:
            raise ActPRMError("centered weights need at least 2 thoughts, or no thought is trained")
        if self.workers and isinstance(self.mode, PaperMode) and self.mode.scoring.other_model:
            raise ActPRMError("workers score with the policy or the base; leave them out")
