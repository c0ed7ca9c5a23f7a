"""TorchRL's ``GAE`` and ``VTrace``, with what a batch of turns needs around them.

The stock classes take a :class:`Critic` as they are. These also check the batch, leave out idle
frames and failed worlds, and write what :class:`PolicyLoss` takes its ratios to.
"""

from functools import partial
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torchrl.objectives.value import GAE, ValueEstimatorBase, VTrace

from torchrl_actprm._errors import check_range
from torchrl_actprm._keys import Renamable, renamable
from torchrl_actprm._tensordicts import stack_objects
from torchrl_actprm.envs.flags import CHECKED_KEYS, check_batch, faults, learnable
from torchrl_actprm.modules import ratios
from torchrl_actprm.modules.agent import Agent
from torchrl_actprm.modules.critic import Critic


def keep_behaviour_log_probs(batch: TensorDictBase) -> None:
    """Write as ``old_log_probs`` those that each reply was drawn with."""
    batch.exclude("old_log_probs", "rho", inplace=True)  # V-trace's, from an earlier call.
    batch["old_log_probs"] = stack_objects(ratios.old_log_probs(batch), batch.shape)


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


class TurnEstimator(Renamable, ValueEstimatorBase):
    """A value estimator over turns, with a :class:`Critic` as its ``value_network``."""

    # The base class derives these from the value network's, which would leave most of them out.
    in_keys: list[NestedKey] = []  # noqa: RUF012
    out_keys: list[NestedKey] = []  # noqa: RUF012

    def __init__(self, critic: Critic, stock: ValueEstimatorBase, *, normalize: bool) -> None:
        super().__init__(value_network=critic)
        self.in_keys = [*CHECKED_KEYS, "action", ("next", "observation"), ("next", "reward")]
        self.out_keys = ["state_value", ("next", "state_value"), "advantage", "value_target"]
        self.out_keys.append("old_log_probs")
        self.critic, self.estimator, self.normalize = critic, stock, normalize

    def _estimate(self, batch: TensorDictBase) -> TensorDictBase:
        """Run the stock estimator on a valued batch."""
        done = batch["next", "done"].clone()
        done[..., :-1, :] |= faults(batch)[..., 1:, :]  # A turn is cut off from a world's fault.
        found = self.estimator(batch.copy().set(("next", "done"), done))
        for key in ("advantage", "value_target"):
            batch[key] = found[key] * learnable(batch)
        return self.standardise(batch) if self.normalize else batch

    def standardise(self, batch: TensorDictBase) -> TensorDictBase:
        """What ``normalize`` does, for batches that were estimated apart and then joined."""
        weight = learnable(batch).float()
        if isinstance(self.estimator, VTrace):  # Its advantages hold the clipped ratio as a factor.
            weight *= batch["rho"].clamp(max=self.estimator.rho_thresh)
        return batch.set("advantage", standardised(batch["advantage"], weight))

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
        >>> from torchrl_actprm.envs import make_env
        >>> from torchrl_actprm.lm import LanguageModel
        >>> from torchrl_actprm.modules import Agent, Critic
        >>> from torchrl_actprm.objectives import TurnGAE
        >>> lm = LanguageModel.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> batch = make_env("babyai:GoToObj").rollout(2, Agent(lm, think=False))
        >>> TurnGAE(Critic(lm), gamma=0.9)(batch)["advantage"].shape
        torch.Size([1, 2, 1])
    """

    def __init__(
        self, critic: Critic, *, gamma: float = 0.99, lmbda: float = 0.95, normalize: bool = False
    ) -> None:
        check_range("gamma", gamma, 0, 1)
        check_range("lmbda", lmbda, 0, 1)
        # The vectorised form raises when gamma times lambda is 0.
        stock = GAE(gamma=float(gamma), lmbda=float(lmbda), value_network=None, vectorized=False)
        super().__init__(critic, stock, normalize=normalize)

    @renamable
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        check_batch(tensordict)
        self.critic.value_batch(tensordict)
        keep_behaviour_log_probs(tensordict)
        return self._estimate(tensordict)


class TurnVTrace(TurnEstimator):
    """V-trace (Espeholt et al., 2018), one step a turn, for replies that older weights drew.

    Checks the batch, values it and rescores its replies in one pass, and runs TorchRL's ``VTrace``.
    Writes the critic's entries, ``value_target``, and:

    - ``rho``: the importance ratio of the whole reply, before clipping. The reply is rescored at
      its own temperature, and over the same admissible actions. On-policy it is exactly 1.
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
        >>> from torchrl_actprm.envs import make_env
        >>> from torchrl_actprm.lm import LanguageModel
        >>> from torchrl_actprm.modules import Agent, Critic
        >>> from torchrl_actprm.objectives import TurnVTrace
        >>> lm = LanguageModel.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> batch = make_env("babyai:GoToObj").rollout(1, Agent(lm, think=False))
        >>> TurnVTrace(Critic(lm))(batch)["rho"].item()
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
        check_range("gamma", gamma, 0, 1)
        check_range("rho_thresh", rho_thresh, 0)
        check_range("c_thresh", c_thresh, 0)
        stock = VTrace(
            gamma=float(gamma),
            actor_network=Agent(critic.lm).as_actor(),
            value_network=None,
            rho_thresh=float(rho_thresh),
            c_thresh=float(c_thresh),
        )
        stock.set_keys(sample_log_prob="action_log_prob")
        super().__init__(critic, stock, normalize=normalize)
        self.in_keys.append("action_log_prob")
        self.out_keys.append("rho")

    @renamable
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        check_batch(tensordict)
        # The critic's pass rescores the replies too, and the actor then finds them up to date.
        score = partial(self.critic.value_batch, tensordict)
        current = ratios.current_log_probs(self.critic.lm, tensordict, score)
        tensordict["old_log_probs"] = stack_objects(current, tensordict.shape)
        rho = (ratios.totals(current, tensordict) - tensordict["action_log_prob"]).exp()
        return self._estimate(tensordict.set("rho", rho))
