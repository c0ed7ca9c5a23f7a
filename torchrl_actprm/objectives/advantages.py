"""TorchRL's ``GAE`` and ``VTrace`` over turns, fed so that they compute what their papers say.

Both take precomputed values, because a transformer cannot run under their ``vmap``.
"""

from dataclasses import dataclass
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import InteractionType, set_interaction_type
from torch import Tensor
from torchrl.objectives.value import GAE, ValueEstimatorBase, VTrace

from torchrl_actprm._errors import check_range
from torchrl_actprm._keys import Renamable, renamable
from torchrl_actprm._tensordicts import get_objects
from torchrl_actprm._torchrl import ActorWithoutSamples
from torchrl_actprm.envs.flags import CHECKED_KEYS, check_batch, faults, learnable
from torchrl_actprm.modules import common
from torchrl_actprm.modules.critic import Critic
from torchrl_actprm.modules.draws import plan_draws

_READ = [("next", key) for key in ("reward", "done", "terminated")]
_VALUES: list[NestedKey] = ["state_value", ("next", "state_value")]
_ESTIMATES = ["advantage", "value_target"]


@dataclass(frozen=True)
class OldLogProbs:
    """One log-prob a draw of a reply, for the loss to clip against."""

    values: tuple[float, ...] = ()


def keep_behaviour_log_probs(batch: TensorDictBase) -> None:
    """Write as ``old_log_probs`` those that each reply was drawn with."""
    replies = enumerate(get_objects(batch, "action"))
    old = {row: OldLogProbs(reply.log_probs) for row, reply in replies if reply is not None}
    common.set_objects(batch, "old_log_probs", old, OldLogProbs())


def standardised(advantage: Tensor, weight: Tensor) -> Tensor:
    """Advantages that carry ``weight`` as a factor, centred inside it, and scaled to unit size.

    A baseline taken off outside an importance weight would bias the gradient. Frames of weight 0
    stay at 0. A lone frame, or equal ones, say nothing about a baseline and end up at 0 too.
    """
    advantage, weight = advantage.double(), weight.double()
    if not weight.any():
        return torch.zeros_like(advantage).float()
    centred = advantage - weight * advantage.sum() / weight.sum()
    size = (centred.square().sum() / weight.count_nonzero()).sqrt()
    return (centred / (size + 1e-6)).float()


def _stock_inputs(batch: TensorDictBase, *keys: str) -> TensorDictBase:
    """What a stock estimator reads. The turn before a world's fault is cut off from it."""
    done = batch["next", "done"].clone()
    done[..., :-1, :] |= faults(batch)[..., 1:, :]
    return batch.select(*keys, *_READ, *_VALUES).set(("next", "done"), done)


class TurnEstimator(Renamable, ValueEstimatorBase):
    """A value estimator over turns, with a :class:`Critic` as its ``value_network``."""

    # The base class derives these from the value network's, which would leave most of them out.
    in_keys: list[NestedKey] = []  # noqa: RUF012
    out_keys: list[NestedKey] = []  # noqa: RUF012

    def __init__(self, critic: Critic, *, normalize: bool) -> None:
        super().__init__(value_network=critic)
        self.in_keys = [*CHECKED_KEYS, "action", ("next", "observation"), ("next", "reward")]
        self.out_keys = [*_VALUES, *_ESTIMATES, "old_log_probs"]
        self.critic, self.normalize = critic, normalize

    def value_estimate(self, tensordict: TensorDictBase, *args: Any, **kwargs: Any) -> Tensor:
        """The ``value_target``, without a change to the batch."""
        return self(tensordict.copy())[self.tensor_keys.value_target]


class TurnGAE(TurnEstimator):
    """Generalised advantage estimation (Schulman et al., 2016), one step a turn.

    Checks the batch, has the critic value it, and runs TorchRL's ``GAE``. Writes the critic's
    entries, ``advantage``, ``value_target``, and as ``old_log_probs`` those of each reply's draws.

    Args:
        critic: the value head.
        gamma: the discount a turn.
        lmbda: from 0, one-step targets, to 1, returns.
        normalize: whether to standardise the advantages over the batch.

    Examples:
        >>> lm = LanguageModel.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> batch = make_env("babyai:GoToObj").rollout(2, Agent(lm, think=False))
        >>> TurnGAE(Critic(lm), gamma=0.9)(batch)["advantage"].shape
        torch.Size([1, 2, 1])
    """

    def __init__(
        self, critic: Critic, *, gamma: float = 0.99, lmbda: float = 0.95, normalize: bool = False
    ) -> None:
        super().__init__(critic, normalize=normalize)
        check_range("gamma", gamma, 0, 1)
        check_range("lmbda", lmbda, 0, 1)
        # The vectorised form raises when gamma times lambda is 0.
        self.estimator = GAE(
            gamma=float(gamma), lmbda=float(lmbda), value_network=None, vectorized=False
        )

    @renamable
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        check_batch(tensordict)
        if self.critic.has_default_keys:
            self.critic(tensordict)
        else:  # This estimator's own keys count here, and not the critic's.
            self.critic.assess(tensordict, {})
        found = self.estimator(_stock_inputs(tensordict))
        live = learnable(tensordict)
        advantage, target = (found[key] * live for key in _ESTIMATES)
        tensordict.exclude("rho", inplace=True)  # V-trace's, from an earlier call.
        keep_behaviour_log_probs(tensordict)
        tensordict.set("advantage", standardised(advantage, live) if self.normalize else advantage)
        return tensordict.set("value_target", target)


@dataclass(frozen=True)
class _Logged:
    """Stands in for a distribution: whatever it is asked about, it answers for the logged reply."""

    value: Tensor

    def log_prob(self, action: None) -> Tensor:
        return self.value


class _LoggedReplies(ActorWithoutSamples):
    """The actor for ``VTrace``, which would otherwise score a fresh action, not the logged one."""

    in_keys = ("current_log_prob",)

    def get_dist(self, tensordict: TensorDictBase) -> _Logged:
        return _Logged(tensordict["current_log_prob"])


class TurnVTrace(TurnEstimator):
    """V-trace (Espeholt et al., 2018), one step a turn, for replies that older weights drew.

    Checks the batch, values it and rescores its replies in one pass, and runs TorchRL's ``VTrace``.
    Writes the critic's entries, ``value_target``, and:

    - ``rho``: the importance ratio of the whole reply, before clipping. The reply is rescored at
      its own temperature, and over the same admissible actions.
    - ``advantage``: it already holds the clipped ``rho`` as a factor.
    - ``old_log_probs``: today's log-probs of the reply's draws. :class:`PolicyLoss` clips against
      them, so the behaviour policy is corrected for only once.

    Args:
        critic: the value head, on the policy's model.
        gamma: the discount a turn.
        rho_thresh: clips the ratio that weighs a turn's own residual.
        c_thresh: clips the ratio that passes later residuals back.
        normalize: whether to standardise the residuals over the batch, inside ``rho``.

    Examples:
        >>> lm = LanguageModel.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> batch = make_env("babyai:GoToObj").rollout(1, Agent(lm, think=False))
        >>> round(TurnVTrace(Critic(lm))(batch)["rho"].item(), 3)
        1.0
    """

    def __init__(
        self,
        critic: Critic,
        *,
        gamma: float = 0.99,
        rho_thresh: float = 1.0,
        c_thresh: float = 1.0,
        normalize: bool = False,
    ) -> None:
        super().__init__(critic, normalize=normalize)
        check_range("gamma", gamma, 0, 1)
        check_range("rho_thresh", rho_thresh, 0)
        check_range("c_thresh", c_thresh, 0)
        self.in_keys, self.out_keys = [*self.in_keys, "action_log_prob"], [*self.out_keys, "rho"]
        self.estimator = VTrace(
            gamma=float(gamma),
            actor_network=_LoggedReplies(),
            value_network=None,
            rho_thresh=float(rho_thresh),
            c_thresh=float(c_thresh),
        )
        self.estimator.set_keys(sample_log_prob="action_log_prob")

    @renamable
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        check_batch(tensordict)
        chat, replies = self.critic.lm.chat, get_objects(tensordict, "action")
        states = common.states_to_learn(tensordict)
        plans = {row: plan_draws(chat, state, replies[row]) for row, state in states.items()}
        rescored = self.critic.assess(tensordict, plans)
        old = {row: OldLogProbs(tuple(draws.tolist())) for row, draws in rescored.items()}
        common.set_objects(tensordict, "old_log_probs", old, OldLogProbs())

        inputs = _stock_inputs(tensordict, "action_log_prob")
        live = learnable(tensordict)
        inputs["action_log_prob"] = inputs["action_log_prob"] * live
        common.set_numbers(inputs, "current_log_prob", {r: [sum(o.values)] for r, o in old.items()})
        with set_interaction_type(InteractionType.DETERMINISTIC):
            found = self.estimator(inputs)
        advantage, target = (found[key] * live for key in _ESTIMATES)
        rho = (inputs["current_log_prob"] - inputs["action_log_prob"]).exp()
        if self.normalize:
            advantage = standardised(advantage, rho.clamp(max=self.estimator.rho_thresh) * live)
        return tensordict.update({"advantage": advantage, "value_target": target, "rho": rho})
