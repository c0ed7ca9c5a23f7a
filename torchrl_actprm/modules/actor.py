"""What TorchRL's ``VTrace`` and ``GRPOLoss`` ask of an actor, answered for the logged replies."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm._tensordicts import get_objects
from torchrl_actprm._torchrl import ActorWithoutSamples
from torchrl_actprm.lm.model import LanguageModel
from torchrl_actprm.modules import common, ratios
from torchrl_actprm.modules.draws import plan_draws, read_draws

TOKENS, TOKEN_LOG_PROBS, PADDING = ("tokens", "full"), ("log_probs", "full"), -100


@dataclass(frozen=True)
class LoggedDistribution:
    """Stands in for a distribution. Whatever action it is given, it answers for the logged one."""

    log_probs: Tensor
    entropies: Tensor | None = None
    mask: Tensor | None = None
    has_rsample = False

    def sample(self, shape: object = ()) -> Tensor:
        return torch.zeros(())

    def log_prob(self, action: object) -> Tensor:
        return self.log_probs

    def entropy(self) -> Tensor | None:
        return self.entropies


class ReplyActor(ActorWithoutSamples):
    """The ``actor_network`` for ``VTrace``, which would otherwise score a fresh action."""

    def __init__(self, agent: Any) -> None:
        super().__init__()
        self.agent = agent

    @property
    def in_keys(self) -> list[Any]:
        return [self.agent.tensor_keys.observation, self.agent.tensor_keys.action, "old_log_probs"]

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Does nothing. ``VTrace`` calls it to freeze an actor, and then unfreezes every weight."""
        return self

    @torch.no_grad()
    def get_dist(self, tensordict: TensorDictBase) -> LoggedDistribution:
        batch, lm = self.agent.with_default_keys(tensordict), self.agent.lm
        found = ratios.current_log_probs(lm, batch, partial(read_draws, lm))
        return LoggedDistribution(ratios.totals(found, batch))


def token_distribution(lm: LanguageModel, batch: TensorDictBase) -> LoggedDistribution:
    """Each draw's log-prob and entropy, with gradients, laid out as ``ReplyTokens`` laid them."""
    if TOKENS not in batch:
        raise ActPRMError(
            "give VTrace agent.as_actor(), and give GRPOLoss a batch that came through ReplyTokens"
        )
    turns = zip(get_objects(batch, "observation"), get_objects(batch, "action"), strict=True)
    plans = [plan_draws(lm.chat, state, reply) for state, reply in turns]
    for plan in plans:
        ratios.check_has_gradient(plan)
    found, checksum = read_draws(lm, plans, entropy=True), common.weights_checksum(lm)
    log_probs = [
        ratios.without_rounding(draws.log_probs, old, checksum)
        for draws, old in zip(found, ratios.old_log_probs(batch), strict=True)
    ]
    mask, zeros = batch[TOKENS] != PADDING, torch.zeros_like(batch[TOKEN_LOG_PROBS])
    return LoggedDistribution(
        zeros.masked_scatter(mask, torch.cat(log_probs).to(zeros)),
        zeros.masked_scatter(mask, torch.cat([draws.entropy for draws in found]).to(zeros)),
        mask,
    )
