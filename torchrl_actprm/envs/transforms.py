"""Reward shaping, as TorchRL transforms.

Everything that learns from an env's rewards reads ``("next", "reward")``, so these and TorchRL's
own, such as ``RewardScaling``, reach every estimator alike.
"""

import math
from collections.abc import Callable

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torchrl.envs import Transform

from torchrl_actprm._errors import ActPRMError, check_range
from torchrl_actprm._tensordicts import get_objects
from torchrl_actprm.data.conversation import Conversation
from torchrl_actprm.envs.base import IDLE


def _add_to_return(before: TensorDictBase, after: TensorDictBase) -> TensorDictBase:
    reward = after["reward"] * (after["turn"] > 0)  # An idle row earns nothing.
    return after.set("episode_return", before["episode_return"] + reward)


class EpisodeReturn(Transform):
    """Makes ``episode_return`` the sum of the rewards as the transforms before it leave them.

    ``make_collector`` and ``evaluate`` add it to a transformed env. With a collector of your own,
    put it after TorchRL's reward transforms.

    Examples:
        >>> from torchrl.envs import RewardScaling
        >>> env = make_env("babyai:GoToObj").append_transform(RewardScaling(loc=-0.5, scale=1.0))
        >>> env.append_transform(EpisodeReturn()).rollout(2)["next", "episode_return"].flatten()
        tensor([-0.5000, -1.0000])
    """

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        return _add_to_return(tensordict, next_tensordict)


class _RewardTerm(Transform):
    """Adds a term to each turn's reward, and to ``episode_return``."""

    def __init__(self, *reads: NestedKey) -> None:
        super().__init__(in_keys=["reward", *reads], out_keys=["reward", "episode_return"])

    def _term(self, before: TensorDictBase, after: TensorDictBase) -> Tensor:
        raise NotImplementedError

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        reward = next_tensordict["reward"]
        term = self._term(tensordict, next_tensordict).view_as(reward)
        next_tensordict.set("reward", reward + term * (next_tensordict["turn"] > 0))
        return _add_to_return(tensordict, next_tensordict)


class LengthPenalty(_RewardTerm):
    """Takes ``penalty`` off a turn's reward for each sampled token of its thought.

    Examples:
        >>> lm = LanguageModel.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> env = make_env("babyai:GoToObj").append_transform(LengthPenalty(0.01))
        >>> step = env.rollout(1, Agent(lm))
        >>> step["next", "reward"].item() < 0
        True
    """

    def __init__(self, penalty: float) -> None:
        super().__init__()
        check_range("penalty", penalty, 0)
        self.penalty, self._lengths = penalty, torch.zeros(())

    def _term(self, before: TensorDictBase, after: TensorDictBase) -> Tensor:
        thoughts = (reply.thought for reply in get_objects(before, "action"))
        lengths = torch.tensor([0.0 if z is None else len(z.sampled) for z in thoughts])
        # A slow world answers in a later frame, at which its row looks idle.
        self._lengths = lengths.where(before["episode"].flatten() != IDLE, self._lengths)
        return -self.penalty * self._lengths


class InvalidActionPenalty(_RewardTerm):
    """Takes ``penalty`` off the reward of each action that a world refuses.

    Examples:
        >>> env = make_env("babyai:GoToObj").append_transform(InvalidActionPenalty(0.5))
        >>> env.rollout(1)["next", "reward"].item()  # Without a policy, the action is empty.
        -0.5
    """

    def __init__(self, penalty: float) -> None:
        super().__init__("invalid")
        check_range("penalty", penalty, 0)
        self.penalty = penalty

    def _term(self, before: TensorDictBase, after: TensorDictBase) -> Tensor:
        return -self.penalty * after["invalid"].float()


class ConversationReward(_RewardTerm):
    """Adds a reward of your own.

    Args:
        function: is given the conversation, with the latest action and its outcome.
        every_turn: whether it is called after each turn, and not only when the episode ends.

    Examples:
        >>> brevity = ConversationReward(lambda conversation: -len(conversation.messages))
        >>> log = Episode((Message("user", "Hello?"), Message("assistant", "Hi.")))
        >>> LogReplayEnv([log]).append_transform(brevity).rollout(1)["next", "reward"].item()
        -2.0
    """

    def __init__(
        self, function: Callable[[Conversation], float], *, every_turn: bool = False
    ) -> None:
        super().__init__("observation")
        self.function, self.every_turn = function, every_turn

    def _term(self, before: TensorDictBase, after: TensorDictBase) -> Tensor:
        due = (after["turn"] > 0) & ~after["fault"] if self.every_turn else after["episode_end"]
        pairs = zip(get_objects(after, "observation"), due.flatten().tolist(), strict=True)
        rewards = [self.function(state) if is_due else 0.0 for state, is_due in pairs]
        for reward in rewards:
            if not hasattr(reward, "__float__") or not math.isfinite(reward):
                raise ActPRMError(f"a reward function must return a finite number, not {reward!r}")
        return torch.tensor(list(map(float, rewards)))
