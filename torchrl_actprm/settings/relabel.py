"""The settings of relabelling."""

from typing import Literal

from pydantic import Field

from torchrl_actprm._choices import RewardKind
from torchrl_actprm._errors import ActPRMError
from torchrl_actprm.data.scores import ThoughtFilter
from torchrl_actprm.endpoint.urls import check_url
from torchrl_actprm.settings import thoughts
from torchrl_actprm.settings.base import Choice, group, option
from torchrl_actprm.settings.common import Name, StageSettings, Steps


class ServedTeacher(Choice):
    value: str = Field(pattern="://")
    meaning = "a URL"
    teacher_model: Name | None = option(None, "The teacher's name at that URL.")
    teacher_requests: int = option(8, "Requests to that URL in flight at once.", ge=1)
    teacher_size: float | None = option(
        None, "Its billions of parameters, which weigh its tokens. By default, the model's.", ge=0
    )
    teacher_cache: bool = option(True, "Reuse the answers that it has given before.")

    def check(self) -> None:
        check_url(self.value)
        if self.teacher_model is None:
            raise ActPRMError("a teacher at a URL needs teacher_model, its name there")


class LocalTeacher(Choice):
    value: Name
    meaning = "a local model"
    teacher_history: int | None = option(
        None, "Show it at most this many past turns. By default, what the student sees.", ge=0
    )


class LabelScoring(thoughts.Scoring):
    reward: RewardKind = option("joint", thoughts.REWARD)
    scorer: Name = option("teacher", thoughts.SCORER)


class BestThought(Choice):
    value: Literal["top-k"] = "top-k"
    num_thoughts: int = option(4, "Thoughts a step (G).", ge=1)
    scoring: LabelScoring = group()
    keep: float = option(
        1.0, "Keep this share of each kind of action's thoughts: the best explained.", gt=0, le=1
    )
    min_score: float | None = option(None, "Keep only thoughts whose log-reward is this high.")
    min_gain: float | None = option(None, "Keep only thoughts that beat no thought by this much.")
    unkept: Literal["skip", "action"] = option(
        "skip", "Whether the other steps become context, or train their action alone."
    )


class AnyThought(Choice):
    value: Literal["uniform"] = "uniform"


class Generated(Choice):
    """Thoughts that a language model writes."""

    teacher: ServedTeacher | LocalTeacher | None = option(
        None, "Proposes the thoughts: a hub name, a folder, or an OpenAI-compatible URL."
    )
    examples: Name = option("generic", thoughts.EXAMPLES)
    temperature: float = option(1.0, "The temperature of the proposals.", ge=0)
    weighting: BestThought | AnyThought = option(
        "top-k", "Take each step's best thought, or as a control one that no reward has seen."
    )


class InHindsight(thoughts.HindsightProposal, Generated):
    """The writer sees the logged action."""


class FromTheState(thoughts.StateProposal, Generated):
    """The writer sees what a deployed agent does."""


class Quotes(Choice):
    """The chain of quotations from the context that best explains the logged action."""

    value: Literal["quotes"] = "quotes"


class Ray(Choice):
    value: Name
    meaning = "given"
    title = "Workers"
    workers: int = option(1, "Ray workers that share the episodes.", ge=1)


class RelabelSettings(StageSettings):
    """A stage that gives each logged step a thought, for later stages to learn from.

    Each flag of ``actprm relabel`` that says how thoughts are made is a keyword.

    Examples:
        >>> from torchrl_actprm.trainers import RelabelSettings
        >>> RelabelSettings(teacher="Qwen/Qwen3-14B", keep=0.5).best.keep
        0.5
    """

    kind = "relabel"
    title = "Labelling"
    proposal: InHindsight | FromTheState | Quotes = option("hindsight", thoughts.PROPOSAL)
    teacher_steps: int | None = option(
        None, "Label episodes until they have this many steps. By default, all.", ge=1
    )
    share: float = option(0.5, "Spend at most this share of the recipe's limits.", gt=0, le=1)
    num_envs: int = option(4, "Episodes that are worked on at once.", ge=1)
    steps: Steps = group()
    ray: Ray | None = option(None, "Run the workers on Ray: local, or a cluster's address.")

    @property
    def teacher(self) -> ServedTeacher | LocalTeacher | None:
        return self.proposal.teacher if isinstance(self.proposal, Generated) else None

    @property
    def best(self) -> BestThought | None:
        """How each step's best thought is picked, if thoughts are scored."""
        weighting = self.proposal.weighting if isinstance(self.proposal, Generated) else None
        return weighting if isinstance(weighting, BestThought) else None

    @property
    def examples(self) -> str:
        return self.proposal.examples if isinstance(self.proposal, Generated) else "generic"

    @property
    def thought_filter(self) -> ThoughtFilter:
        """Which labelled steps keep their thought."""
        if (best := self.best) is None:
            return ThoughtFilter(skip=True)
        bounds = {"min_score": best.min_score, "min_gain": best.min_gain}
        return ThoughtFilter(keep=best.keep, skip=best.unkept == "skip", **bounds)
