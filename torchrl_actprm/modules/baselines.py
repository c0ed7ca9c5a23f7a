"""Policies without a model."""

import math
import random

from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm._keys import Renamable, renamable
from torchrl_actprm._tensordicts import get_objects
from torchrl_actprm.data.reply import Reply
from torchrl_actprm.envs.world import WorldEnv
from torchrl_actprm.modules import common


class ExpertPolicy(Renamable, TensorDictModuleBase):
    """Plays an env's own expert. It must run in the process that holds ``env``.

    Args:
        env: the env that it will play.

    Examples:
        >>> from torchrl_actprm.envs import make_env
        >>> from torchrl_actprm.modules import ExpertPolicy
        >>> env = make_env("babyai:GoToObj")
        >>> env.rollout(64, ExpertPolicy(env))["next", "reward"].sum().item()
        1.0
    """

    def __init__(self, env: WorldEnv) -> None:
        super().__init__()
        self.in_keys, self.out_keys = ["observation"], ["action", "action_log_prob"]
        self._expert_actions = env.expert_actions

    @renamable
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        common.set_replies(tensordict, dict(enumerate(map(Reply, self._expert_actions()))))
        return tensordict


class LoggedPolicy(Renamable, TensorDictModuleBase):
    """Repeats a replay env's ``logged_action``, with its thought if it has one.

    Examples:
        >>> from torchrl_actprm.data import Episode, Message
        >>> from torchrl_actprm.envs import LogReplayEnv, get_objects
        >>> from torchrl_actprm.modules import LoggedPolicy
        >>> log = Episode((Message("user", "Hello?"), Message("assistant", "Hi.")))
        >>> get_objects(LogReplayEnv([log]).rollout(1, LoggedPolicy()), "action")[0].message.content
        'Hi.'
    """

    def __init__(self) -> None:
        super().__init__()
        self.in_keys, self.out_keys = ["logged_action"], ["action", "action_log_prob"]

    @renamable
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        replies = map(Reply, get_objects(tensordict, "logged_action"))
        common.set_replies(tensordict, dict(enumerate(replies)))
        return tensordict


class UniformPolicy(Renamable, TensorDictModuleBase):
    """Takes each admissible action with equal probability, seeded by episode and turn.

    Args:
        seed: with the episode and the turn, decides the action.

    Examples:
        >>> from torchrl_actprm.envs import make_env
        >>> from torchrl_actprm.modules import UniformPolicy
        >>> step = make_env("babyai:GoToObj").rollout(1, UniformPolicy())
        >>> round(1 / step["action_log_prob"].exp().item())
        6
    """

    def __init__(self, *, seed: int = 0) -> None:
        super().__init__()
        self.in_keys = ["observation", *common.SEED_KEYS]
        self.out_keys = ["action", "action_log_prob"]
        self.seed = seed

    @renamable
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        seeds, replies = common.step_seeds(tensordict, self.seed), {}
        for row, state in common.states_in_play(tensordict).items():
            if not state.admissible:
                raise ActPRMError("the env lists no admissible actions to pick from")
            action = random.Random(seeds[row]).choice(state.admissible)
            replies[row] = Reply(
                action, action_log_probs=(-math.log(len(state.admissible)),), chosen=True
            )
        common.set_replies(tensordict, replies)
        return tensordict
