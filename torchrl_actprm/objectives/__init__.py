"""From rewards to weights, and from weights to a loss."""

from torchrl_actprm.objectives.actprm import ActPRMLoss
from torchrl_actprm.objectives.rollouts import RolloutWeights
from torchrl_actprm.objectives.weights import BanditWeights

__all__ = ["ActPRMLoss", "BanditWeights", "RolloutWeights"]
