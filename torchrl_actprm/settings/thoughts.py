"""How thoughts are proposed and scored, in Act-PRM and in relabelling."""

from typing import Literal

from torchrl_actprm._choices import RewardKind
from torchrl_actprm._errors import ActPRMError
from torchrl_actprm.endpoint.urls import is_url
from torchrl_actprm.settings.base import Choice, Settings, option
from torchrl_actprm.settings.common import Name

EXAMPLES = "Worked examples: a file, or generic, lookup, babyai or babyai-goto."
PROPOSAL = "Whether a proposal sees the logged action. Labels may also be quotes of the context."
REWARD = (
    "The action's likelihood a token (mean) or in all (exact), or that of thought and action after "
    "the examples (joint)."
)
SCORER = "The model that gives the reward: policy, base, teacher, or a hub name or folder."


class HindsightProposal(Choice):
    value: Literal["hindsight"] = "hindsight"
    frozen_hindsight: bool = option(True, "Draw hindsight thoughts from the base model.")


class StateProposal(Choice):
    value: Literal["state"] = "state"


class Scoring(Settings):
    reward: RewardKind = option("mean", REWARD)
    scorer: Name = option("policy", SCORER)
    length_penalty: float = option(0.0, "What a thought of the greatest length loses.", ge=0)

    @property
    def other_model(self) -> str | None:
        """The scorer, unless it is the model in training, its base or its teacher."""
        return None if self.scorer in ("policy", "base", "teacher") else self.scorer

    def check(self) -> None:
        if is_url(self.scorer):
            raise ActPRMError("scorer must be a local model: a server gives no prompt's log-probs")
