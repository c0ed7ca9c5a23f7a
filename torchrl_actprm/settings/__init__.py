"""The settings of stages and recipes. Nothing here imports torch, so that help is instant.

The stages' own classes are exported beside the trainers that take them. These are their parts.
"""

from torchrl_actprm.settings.actprm import Bandit, Rollouts, SelfTraining
from torchrl_actprm.settings.common import Until

__all__ = ["Bandit", "Rollouts", "SelfTraining", "Until"]
