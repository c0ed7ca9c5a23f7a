"""Returns and weights over whole groups of rollouts.

A collector's cut sets ``done`` just as an episode's end does. Only the env's own ``episode_end``
says that a trajectory is whole. So without a critic, fragments wait until their whole group has it.
"""

import math
from collections import defaultdict
from typing import Any

import torch
from tensordict import TensorDictBase

from torchrl_actprm._choices import Rule
from torchrl_actprm._errors import ActPRMError, check_choice, check_range
from torchrl_actprm._keys import Renamable, renamable
from torchrl_actprm.objectives.advantages import TurnGAE, TurnVTrace
from torchrl_actprm.objectives.weights import (
    GROUP_KEYS,
    SCORE_KEYS,
    WEIGHT_KEYS,
    group_figures,
    group_weights,
    shaped_rewards,
)

_OF_GROUPS = ["episode_id", "rollouts", *SCORE_KEYS]


def _check_groups(batch: TensorDictBase, rollouts: int) -> None:
    if batch.ndim != 2 or batch.shape[0] % rollouts:
        raise ActPRMError(f"expected a [groups * {rollouts}, time] batch, not {batch.shape}")
    if batch["candidate_log_reward"].shape[-1] != 1:
        raise ActPRMError("a rollout has one thought a step: sample with num_thoughts=1")
    if (batch["rollouts"] != rollouts).any():
        raise ActPRMError(f"the env must replay each episode with rollouts={rollouts}")
    episodes = batch["episode_id"].unflatten(0, (-1, rollouts))
    if (episodes != episodes[:, :1]).any():
        raise ActPRMError("the rollouts of an episode must stay in adjacent rows")


def _by_rollout(steps: TensorDictBase, entries: dict[str, torch.Tensor]) -> TensorDictBase:
    return steps.update({k: v.expand(steps.shape)[..., None].clone() for k, v in entries.items()})


class RolloutWeights(Renamable):
    """Credits each thought with its rollout's later rewards: Act-PRM's ``rollouts`` mode.

    Call it on every batch, in order, from a ``LogReplayEnv`` with ``rollouts`` rows an episode and
    one candidate a row. It returns the steps of the groups that ended, as a ``[steps, rollouts]``
    batch, or ``None`` if none did. That batch has the entries of :class:`BanditWeights`, and each
    step's ``return``. The rewards are the env's, after any transform. An episode that
    ``max_turns`` ends has none beyond it.

    Args:
        rollouts: the size of a group.
        gamma: the discount. At 0, a step's return is its reward.
        rule: as in :class:`BanditWeights`, over returns. ``"centered"`` subtracts the mean of the
            *other* rollouts' returns at that step.
        top_k: the ``k`` of ``"top-k"``.

    Examples:
        >>> from tensordict.nn import TensorDictSequential
        >>> from torchrl_actprm.data import Episode, Message
        >>> from torchrl_actprm.envs import LogReplayEnv
        >>> from torchrl_actprm.lm import LanguageModel
        >>> from torchrl_actprm.modules import ActionScorer, ThoughtSampler
        >>> from torchrl_actprm.objectives import RolloutWeights
        >>> lm = LanguageModel.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> policy = TensorDictSequential(ThoughtSampler(lm, num_thoughts=1), ActionScorer(lm))
        >>> log = Episode((Message("user", "Hello?"), Message("assistant", "Hi.")))
        >>> RolloutWeights(rollouts=2)(LogReplayEnv([log], rollouts=2).rollout(1, policy)).shape
        torch.Size([1, 2])
    """

    def __init__(
        self, *, rollouts: int, gamma: float = 1.0, rule: Rule = "centered", top_k: int = 1
    ) -> None:
        check_range("rollouts", rollouts, 1)
        check_range("gamma", gamma, 0, 1)
        check_choice("rule", rule, Rule)
        check_range("top_k", top_k, 1)
        outcome = [("next", "reward"), ("next", "episode_end")]
        self.in_keys = [*_OF_GROUPS, "chosen_reward", "episode", "turn", *outcome]
        self.out_keys = [*WEIGHT_KEYS, *GROUP_KEYS, "return"]
        self.rollouts, self.gamma, self.rule, self.top_k = rollouts, gamma, rule, top_k
        self._waiting: defaultdict[int, list[TensorDictBase]] = defaultdict(list)

    def state_dict(self) -> dict[str, Any]:
        """The steps that are waiting."""
        return {"waiting": {episode: list(steps) for episode, steps in self._waiting.items()}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a :meth:`state_dict`."""
        self._waiting = defaultdict(list, {e: list(s) for e, s in state["waiting"].items()})
        for step in (step for steps in self._waiting.values() for step in steps):
            # Steps that earlier releases stored lack these entries.
            step.setdefault("candidate_reward", step["next", "reward"])
            for frame in (step, step["next"]):
                frame.setdefault("fault", torch.zeros_like(step["episode"], dtype=torch.bool))

    @renamable
    def __call__(self, batch: TensorDictBase) -> TensorDictBase | None:
        _check_groups(batch, self.rollouts)
        ended = []
        for first in range(0, batch.shape[0], self.rollouts):
            for step in batch[first : first + self.rollouts].unbind(1):
                if step["episode"][0] >= 0 and (group := self._add(step)) is not None:
                    ended.append(self._weigh(group))
        if len(self._waiting) > batch.shape[0] // self.rollouts:
            raise ActPRMError("an episode was reset before it ended; turn reset_at_each_iter off")
        return torch.cat(ended) if ended else None

    def _add(self, step: TensorDictBase) -> TensorDictBase | None:
        steps = self._waiting[episode_id := int(step["episode_id"][0])]
        if (step["turn"] != len(steps)).any():
            raise ActPRMError("a batch is missing or repeated: pass each one, once and in order")
        steps.append(step.clone())  # A collector may write the next batch over this one.
        if not step["next", "episode_end"].all():
            return None
        return torch.stack(self._waiting.pop(episode_id))

    def _weigh(self, group: TensorDictBase) -> TensorDictBase:
        log_reward, _, no_thought = (group[key][..., 0] for key in SCORE_KEYS)
        rewards = shaped_rewards(
            group, group["next", "reward"], group.get("chosen_reward", 0.0), self.rule
        )
        returns, log_returns = (each[..., 0] for each in rewards)
        if self.gamma > 0:
            for turn in reversed(range(len(returns) - 1)):
                returns[turn] += self.gamma * returns[turn + 1]
                later = math.log(self.gamma) + log_returns[turn + 1]
                log_returns[turn] = torch.logaddexp(log_returns[turn], later)
        entries = group_weights(
            returns, log_returns, rule=self.rule, top_k=self.top_k, leave_one_out=True
        )
        entries |= group_figures(log_returns, log_reward, no_thought)
        entries["return"] = (log_returns.exp() if self.rule == "em" else returns).float()
        return _by_rollout(group, entries)


class AdvantageWeights(Renamable):
    """Weighs each thought by its advantage: ``rollouts`` mode with a critic.

    It takes the same batches as :class:`RolloutWeights`, but updates need not wait for episodes to
    end, because the critic estimates the remaining return. It returns each batch as
    ``[steps, rollouts]``, with the estimator's entries and those of :class:`BanditWeights`. Give
    the loss the same critic.

    Args:
        estimator: V-trace needs state proposals, as no others come from the policy.
        rollouts: the size of a group.

    Examples:
        >>> from tensordict.nn import TensorDictSequential
        >>> from torchrl_actprm.data import Episode, Message
        >>> from torchrl_actprm.envs import LogReplayEnv
        >>> from torchrl_actprm.lm import LanguageModel
        >>> from torchrl_actprm.modules import ActionScorer, Critic, ThoughtSampler
        >>> from torchrl_actprm.objectives import AdvantageWeights, TurnGAE
        >>> lm = LanguageModel.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> policy = TensorDictSequential(ThoughtSampler(lm, num_thoughts=1), ActionScorer(lm))
        >>> log = Episode((Message("user", "Hello?"), Message("assistant", "Hi.")))
        >>> weigh = AdvantageWeights(TurnGAE(Critic(lm)), rollouts=2)
        >>> weigh(LogReplayEnv([log], rollouts=2).rollout(1, policy)).shape
        torch.Size([1, 2])
    """

    def __init__(self, estimator: TurnGAE | TurnVTrace, *, rollouts: int) -> None:
        check_range("rollouts", rollouts, 1)
        self.in_keys = list(dict.fromkeys([*estimator.in_keys, *_OF_GROUPS]))
        self.out_keys = [*estimator.out_keys, *WEIGHT_KEYS, *GROUP_KEYS]
        self.estimator, self.rollouts = estimator, rollouts

    @renamable
    def __call__(self, batch: TensorDictBase) -> TensorDictBase:
        _check_groups(batch, self.rollouts)
        groups = self.estimator(batch).split(self.rollouts)
        steps: TensorDictBase = torch.stack([step for group in groups for step in group.unbind(1)])
        log_reward, penalty, no_thought = (steps[key][..., 0] for key in SCORE_KEYS)
        _by_rollout(steps, group_figures(log_reward - penalty, log_reward, no_thought))
        advantage = steps[self.estimator.tensor_keys.advantage]
        share = torch.full_like(advantage, 1 / self.rollouts)
        weights = {"thought_weight": advantage, "action_weight": share, "share": share}
        return steps.update({key: value.clone() for key, value in weights.items()})
