"""Policies and their parts, as TensorDict modules. Each rewrites all its outputs on every step."""

from torchrl_actprm.modules.agent import Agent
from torchrl_actprm.modules.baselines import ExpertPolicy, LoggedPolicy, UniformPolicy
from torchrl_actprm.modules.critic import Critic
from torchrl_actprm.modules.history import HistoryPolicy
from torchrl_actprm.modules.proposer import Proposer
from torchrl_actprm.modules.quotes import QuoteProposer
from torchrl_actprm.modules.rewards import ActionLikelihood, JointLikelihood, ThoughtReward
from torchrl_actprm.modules.sampler import ThoughtSampler
from torchrl_actprm.modules.scorer import ActionScorer
from torchrl_actprm.modules.served import EndpointPolicy
from torchrl_actprm.modules.simulated_user import SimulatedUser
from torchrl_actprm.modules.teachers import EndpointTeacher, ModelTeacher

__all__ = [
    "ActionLikelihood",
    "ActionScorer",
    "Agent",
    "Critic",
    "EndpointPolicy",
    "EndpointTeacher",
    "ExpertPolicy",
    "HistoryPolicy",
    "JointLikelihood",
    "LoggedPolicy",
    "ModelTeacher",
    "Proposer",
    "QuoteProposer",
    "SimulatedUser",
    "ThoughtReward",
    "ThoughtSampler",
    "UniformPolicy",
]
