"""The two log-probs of an importance ratio: a reply's old one, and its current one.

Sampling and learning compute a log-prob with different kernels, which in bf16 disagree enough to
move a reply's ratio far from 1. So a log-prob is stored with a checksum of the weights that gave
it. While the weights have that checksum, the stored log-prob is the current one.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm._tensordicts import get_objects
from torchrl_actprm.lm.model import LanguageModel
from torchrl_actprm.modules import common
from torchrl_actprm.modules.draws import Draws, ScoringPlan, plan_draws


@dataclass(frozen=True)
class LogProbs:
    """The log-prob of each draw of a reply, and the checksum of the weights that gave them."""

    values: tuple[float, ...] = ()
    checksum: int | None = None


def old_log_probs(
    batch: TensorDictBase, action: NestedKey = "action", old: NestedKey = "old_log_probs"
) -> list[LogProbs]:
    """For each frame, those that an estimator wrote, or else those the reply was drawn with."""
    if old in batch:
        return [LogProbs() if found is None else found for found in get_objects(batch, old)]
    replies = get_objects(batch, action)
    return [LogProbs() if r is None else LogProbs(r.log_probs, r.drawn_by) for r in replies]


def current_log_probs(
    lm: LanguageModel, batch: TensorDictBase, score: Callable[[list[ScoringPlan]], list[Draws]]
) -> list[LogProbs]:
    """For each frame, those under the present weights. Only outdated ones go to ``score``."""
    found, replies = old_log_probs(batch), get_objects(batch, "action")
    checksum = common.weights_checksum(lm)
    plans = {
        row: plan_draws(lm.chat, state, replies[row])
        for row, state in common.states_in_play(batch).items()
        if found[row].checksum != checksum
    }
    for row, draws in zip(plans, score(list(plans.values())), strict=True):
        found[row] = LogProbs(tuple(draws.log_probs.tolist()), checksum)
    return found


def totals(log_probs: Sequence[LogProbs], batch: TensorDictBase) -> Tensor:
    """Each whole reply's log-prob, shaped as the batch's ``action_log_prob`` is."""
    sums = [sum(each.values, 0.0) for each in log_probs]
    return torch.tensor(sums, device=batch.device).view(*batch.shape, 1)


def without_rounding(rescored: Tensor, old: LogProbs, checksum: int) -> Tensor:
    """The rescored log-probs. If ``old`` is of the same weights, its values with their gradient."""
    if old.checksum != checksum:
        return rescored
    return rescored - rescored.detach() + rescored.new_tensor(old.values)


def check_has_gradient(plan: ScoringPlan) -> None:
    if 0 in (plan.temperature, *(span.sampling.temperature for span in plan.written)):
        raise ActPRMError("a reply drawn at temperature 0 has no policy gradient")
