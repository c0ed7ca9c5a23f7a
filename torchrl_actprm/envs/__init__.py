"""Batched TorchRL envs whose observations are conversations. They know no model."""

from torchrl_actprm._tensordicts import get_objects, stack_objects
from torchrl_actprm.envs.program import ProgramEnv
from torchrl_actprm.envs.registry import make_env
from torchrl_actprm.envs.replay import LogReplayEnv
from torchrl_actprm.envs.transforms import (
    CandidateRewards,
    ConversationReward,
    EpisodeReturn,
    InvalidActionPenalty,
    LengthPenalty,
)
from torchrl_actprm.envs.world import WorldEnv

__all__ = [
    "CandidateRewards",
    "ConversationReward",
    "EpisodeReturn",
    "InvalidActionPenalty",
    "LengthPenalty",
    "LogReplayEnv",
    "ProgramEnv",
    "WorldEnv",
    "get_objects",
    "make_env",
    "stack_objects",
]
