"""Reward shaping, as TorchRL transforms.

Everything that learns from an env's rewards reads ``("next", "reward")``, so these and TorchRL's
own, such as ``RewardScaling``, reach every estimator alike.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torchrl.envs import Transform

from torchrl_actprm._errors import ActPRMError, check_range
from torchrl_actprm._tensordicts import get_objects, stack_objects
from torchrl_actprm.data.conversation import Conversation
from torchrl_actprm.data.reply import Reply, Thought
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
        >>> from torchrl_actprm.envs import EpisodeReturn, make_env
        >>> env = make_env("babyai:GoToObj").append_transform(RewardScaling(loc=-0.5, scale=1.0))
        >>> env.append_transform(EpisodeReturn()).rollout(2)["next", "episode_return"].flatten()
        tensor([-0.5000, -1.0000])
    """

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        return _add_to_return(tensordict, next_tensordict)


def _with_thought(
    state: Conversation, reply: Reply, thought: Thought
) -> tuple[Conversation, Reply]:
    """The state that a reply led to, and that reply, as they would be with another thought."""
    messages, text = list(state.messages), reply.message.thought
    if places := [place for place, message in enumerate(messages) if message.thought == text]:
        messages[places[-1]] = replace(messages[places[-1]], thought=thought.text)
    reply = replace(reply, message=replace(reply.message, thought=thought.text), thought=thought)
    return replace(state, messages=tuple(messages)), reply


class CandidateRewards(Transform):
    """Applies the transforms before it to the reward of every candidate thought.

    A replay env pays for the chosen thought alone, while ``BanditWeights`` compares all of a step's
    candidates. This runs copies of the earlier transforms on the step that each other candidate
    would have made, and writes ``("next", "candidate_reward")``. ``make_collector`` adds it to a
    transformed env. With a collector of your own, put it after the reward transforms.

    Examples:
        >>> from tensordict.nn import TensorDictSequential
        >>> from torchrl_actprm.data import Episode, Message
        >>> from torchrl_actprm.envs import CandidateRewards, LengthPenalty, LogReplayEnv
        >>> from torchrl_actprm.lm import LanguageModel
        >>> from torchrl_actprm.modules import ActionScorer, ThoughtSampler
        >>> lm = LanguageModel.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> policy = TensorDictSequential(ThoughtSampler(lm, num_thoughts=2), ActionScorer(lm))
        >>> env = LogReplayEnv([Episode((Message("user", "Hello?"), Message("assistant", "Hi.")))])
        >>> env = env.append_transform(LengthPenalty(0.01)).append_transform(CandidateRewards())
        >>> env.rollout(1, policy)["next", "candidate_reward"].shape
        torch.Size([1, 1, 2])
    """

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        if (unshaped := tensordict.get("candidate_reward", None)) is None:
            return next_tensordict
        self.empty_cache()  # So that the copies in ``parent`` are up to date.
        chosen, size = tensordict["chosen"], unshaped.shape[-1]
        shaped = unshaped.scatter(-1, chosen, next_tensordict["reward"])
        states, replies = (
            get_objects(next_tensordict, "observation"),
            get_objects(tensordict, "action"),
        )
        for offset in range(1, size):
            index = (chosen + offset) % size
            groups = zip(
                get_objects(tensordict, "candidates"), index.flatten().tolist(), strict=True
            )
            thoughts = [group.thoughts[number] for group, number in groups]
            outcomes, actions = zip(*map(_with_thought, states, replies, thoughts), strict=True)
            before = tensordict.copy().set("action", stack_objects(actions, tensordict.shape))
            after = next_tensordict.copy().set("reward", unshaped.gather(-1, index))
            after["observation"] = stack_objects(outcomes, tensordict.shape)
            shaped.scatter_(-1, index, self.parent.transform._step(before, after)["reward"])
        return next_tensordict.set("candidate_reward", shaped * (next_tensordict["turn"] > 0))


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

    Args:
        penalty: the cost of one token.

    Examples:
        >>> from torchrl_actprm.envs import LengthPenalty, make_env
        >>> from torchrl_actprm.lm import LanguageModel
        >>> from torchrl_actprm.modules import Agent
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

    Args:
        penalty: the cost of one refused action.

    Examples:
        >>> from torchrl_actprm.envs import InvalidActionPenalty, make_env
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
        >>> from torchrl_actprm.data import Episode, Message
        >>> from torchrl_actprm.envs import ConversationReward, LogReplayEnv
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
