"""From rewards to weights or advantages, and from those to a loss."""

from torchrl_actprm.objectives.actprm import ActPRMLoss
from torchrl_actprm.objectives.advantages import TurnGAE, TurnVTrace
from torchrl_actprm.objectives.groups import GroupAdvantage
from torchrl_actprm.objectives.policy import PolicyLoss
from torchrl_actprm.objectives.rollouts import AdvantageWeights, RolloutWeights
from torchrl_actprm.objectives.sft import SFTLoss
from torchrl_actprm.objectives.tokens import ReplyTokens
from torchrl_actprm.objectives.weights import BanditWeights

__all__ = [
    "ActPRMLoss",
    "AdvantageWeights",
    "BanditWeights",
    "GroupAdvantage",
    "PolicyLoss",
    "ReplyTokens",
    "RolloutWeights",
    "SFTLoss",
    "TurnGAE",
    "TurnVTrace",
]
