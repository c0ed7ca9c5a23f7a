"""Policies and their parts, as TensorDict modules. Each rewrites all its outputs on every step."""

from torchrl_actprm.modules.agent import Agent
from torchrl_actprm.modules.baselines import ExpertPolicy, LoggedPolicy, UniformPolicy
from torchrl_actprm.modules.critic import Critic
from torchrl_actprm.modules.history import HistoryPolicy
from torchrl_actprm.modules.sampler import ThoughtSampler
from torchrl_actprm.modules.scorer import ActionScorer

__all__ = [
    "ActionScorer",
    "Agent",
    "Critic",
    "ExpertPolicy",
    "HistoryPolicy",
    "LoggedPolicy",
    "ThoughtSampler",
    "UniformPolicy",
]
