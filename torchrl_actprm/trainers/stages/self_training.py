"""What keeps a model that learns from its own thoughts from drifting."""

import math
from collections import Counter
from collections.abc import Sequence

import torch
from tensordict import TensorDictBase

from torchrl_actprm._tensordicts import get_objects
from torchrl_actprm.data import Candidates, Conversation, Message
from torchrl_actprm.modules import Proposer
from torchrl_actprm.objectives import BanditWeights


def _undrawn_mass(group: Candidates) -> float:
    """The chance that one more draw gives a new thought: Good-Turing's estimate, kept above 0."""
    counts = Counter(thought.text for thought in group.thoughts)
    return (list(counts.values()).count(1) + 1) / (len(group.thoughts) + 1)


def posterior_weights(batch: TensorDictBase) -> TensorDictBase:
    """EM weights for thoughts that the model drew itself, made safe against drift.

    The mean weight is taken off each thought. In expectation that changes nothing, but a reward
    that is flat then moves no thought, where the model would otherwise wander by cloning its own
    samples.

    The right thought may not have been drawn, and training the action after wrong ones teaches the
    model to ignore its thoughts. So a step counts only by the share of the posterior that the drawn
    thoughts hold. The others are taken to explain the action as well as no thought does.
    """
    batch = BanditWeights(rule="em")(batch.reshape(-1))
    log_rewards = batch["candidate_log_reward"]
    drawn = log_rewards.logsumexp(-1, keepdim=True) - math.log(log_rewards.shape[-1])
    mass = drawn.new_tensor([[_undrawn_mass(group)] for group in get_objects(batch, "candidates")])
    posterior = torch.sigmoid(drawn - mass.log() - batch["no_thought_log_reward"])
    batch["thought_weight"] = (batch["thought_weight"] - batch["share"]) * posterior
    batch["action_weight"] = batch["action_weight"] * posterior
    return batch


class LoggedThoughts(Proposer):
    """The thought that each logged action already has, for rehearsing labelled steps."""

    def propose(
        self,
        states: Sequence[Conversation],
        actions: Sequence[Message | None],
        seeds: Sequence[int],
    ) -> list[list[str]]:
        return [[action.thought or ""] for action in actions if action is not None]
