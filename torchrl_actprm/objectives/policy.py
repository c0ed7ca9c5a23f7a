"""The clipped policy loss, with the critic's, on a packed tree."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase, unravel_key
from torch import Tensor
from torchrl.objectives import ValueEstimators

from torchrl_actprm._errors import ActPRMError, check_range
from torchrl_actprm._tensordicts import get_objects
from torchrl_actprm.envs.flags import check_objects
from torchrl_actprm.lm import weights
from torchrl_actprm.lm.model import LanguageModel
from torchrl_actprm.lm.spans import Scores
from torchrl_actprm.modules import common, ratios
from torchrl_actprm.modules.critic import Critic
from torchrl_actprm.modules.draws import Draws, ScoringPlan, draws_of, plan_draws, read_draws
from torchrl_actprm.objectives.advantages import TurnEstimator, TurnGAE, TurnVTrace
from torchrl_actprm.objectives.base import TreeLoss

_LOSSES = ["loss_objective", "loss_critic", "loss_entropy", "loss_kl"]
_FIGURES = ["entropy", "kl_approx", "clip_fraction"]
_ESTIMATORS = {ValueEstimators.GAE: TurnGAE, ValueEstimators.VTrace: TurnVTrace}
_LARGEST_LOG_RATIO = 20.0  # Beyond it exp overflows, and a clipped draw's gradient would be NaN.


@dataclass(frozen=True)
class _TurnTerm:
    plan: ScoringPlan
    old: ratios.LogProbs
    checksum: int
    advantage: float
    value_target: float


class PolicyLoss(TreeLoss):
    """PPO's clipped objective (Schulman et al., 2017), clipped at each draw of a reply.

    A draw is a sampled token, or the choice among admissible actions, and takes its turn's
    ``advantage``. Terms are summed over a reply's draws and averaged over turns, so on-policy this
    is the policy gradient. Ratios are taken to the ``old_log_probs`` that our estimators write, or
    without those, to the log-probs that the reply was drawn with. Until the weights change, every
    ratio is exactly 1, in any precision.

    Calling the module returns ``loss_objective``, ``loss_critic``, ``loss_entropy`` and
    ``loss_kl``, to be summed, and these figures: the ``entropy`` and ``kl_approx`` of a reply, and
    the ``clip_fraction`` of draws. :meth:`backward` gives the same gradient in bounded memory.

    Args:
        lm: the model.
        critic: if given, it is trained on ``value_target``, in the same pass.
        clip_epsilon: how far from 1 a ratio may move before its gradient stops.
        entropy_coeff: weighs the exact entropy of each draw.
        kl_coeff: weighs the exact KL to the policy as it is when this loss is made.
        critic_coeff: weighs the critic's squared error.

    Attributes:
        critic_only: while set, the loss trains the critic's head and leaves the policy as it is.

    Examples:
        >>> from torchrl_actprm.envs import make_env
        >>> from torchrl_actprm.lm import LanguageModel
        >>> from torchrl_actprm.modules import Agent, Critic
        >>> from torchrl_actprm.objectives import PolicyLoss, TurnGAE
        >>> lm = LanguageModel.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> critic = Critic(lm)
        >>> batch = TurnGAE(critic)(make_env("babyai:GoToObj").rollout(2, Agent(lm, think=False)))
        >>> losses = PolicyLoss(lm, critic=critic)(batch)
        >>> (losses["loss_objective"] + losses["loss_critic"]).backward()
    """

    @dataclass
    class _AcceptedKeys:
        """The entries that the loss reads. Rename them with ``set_keys``."""

        observation: NestedKey = "observation"
        action: NestedKey = "action"
        advantage: NestedKey = "advantage"
        value_target: NestedKey = "value_target"
        old_log_probs: NestedKey = "old_log_probs"
        fault: NestedKey = "fault"

    default_keys = _AcceptedKeys
    default_value_estimator = ValueEstimators.GAE
    out_keys = _LOSSES + _FIGURES

    def __init__(
        self,
        lm: LanguageModel,
        *,
        critic: Critic | None = None,
        clip_epsilon: float = 0.2,
        entropy_coeff: float = 0.0,
        kl_coeff: float = 0.0,
        critic_coeff: float = 0.5,
    ) -> None:
        super().__init__(lm, critic, kl_coeff=kl_coeff, critic_coeff=critic_coeff)
        check_range("clip_epsilon", clip_epsilon, 0)
        check_range("entropy_coeff", entropy_coeff, 0)
        self.clip_epsilon, self.entropy_coeff, self.critic_only = clip_epsilon, entropy_coeff, False
        self._reference = kl_coeff > 0 and lm.snapshot()
        self._has_estimator = False

    def _apply(self, fn: Callable[[Tensor], Tensor]) -> Self:
        if self._reference:  # It is no submodule, so that it stays out of parameters and states.
            self._reference.model._apply(fn)
        return super()._apply(fn)

    def make_value_estimator(self, value_type: Any = None, **hyperparams: Any) -> Self:
        """Set ``value_estimator``, which the loss then runs on a batch that has no ``advantage``.

        Args:
            value_type: ``ValueEstimators.GAE``, the default, or ``ValueEstimators.VTrace``.
            hyperparams: those of :class:`TurnGAE` or :class:`TurnVTrace`.
        """
        kind = self.default_value_estimator if value_type is None else value_type
        if isinstance(kind, ValueEstimators):
            if kind not in _ESTIMATORS:
                raise ActPRMError(f"the estimator must be GAE or VTrace, not {kind.name}")
            if self.critic is None:
                raise ActPRMError("an estimator needs a critic; give the loss one")
            hyperparams.pop("device", None)  # Batches stay on the CPU.
            kind, hyperparams = _ESTIMATORS[kind](self.critic, **hyperparams), {}
        super().make_value_estimator(kind, **hyperparams)
        self._has_estimator = True
        keys = vars(self.tensor_keys).items()
        self._forward_value_estimator_keys(**{name: key for name, key in keys if key != name})
        return self

    def _forward_value_estimator_keys(self, **keys: Any) -> None:
        if self._has_estimator and isinstance(self.value_estimator, TurnEstimator):
            self.value_estimator.set_keys(**keys)

    def reference_weights(self) -> list[Tensor]:
        """The KL's own copy of the trained weights, which a checkpoint must hold too."""
        return weights.unshared(self._reference.model, self.lm) if self._reference else []

    @property
    def in_keys(self) -> list[NestedKey]:
        keys = self.tensor_keys
        critic = [] if self.critic is None else [keys.value_target]
        turns = [keys.observation, keys.action, unravel_key(("next", keys.fault))]
        return [*turns, keys.advantage, keys.old_log_probs, *critic]

    def _numbers(self, batch: TensorDictBase, key: NestedKey) -> list[float]:
        if (numbers := batch.get(key, None)) is None:
            raise ActPRMError(f"the batch has no {key!r}; pass it through TurnGAE or TurnVTrace")
        if not numbers.isfinite().all():
            raise ActPRMError(f"{key!r} is not finite; check the env's rewards")
        return numbers.reshape(-1).tolist()

    def _terms(self, batch: TensorDictBase) -> list[_TurnTerm]:
        keys, critic = self.tensor_keys, self.critic
        if self.critic_only and critic is None:
            raise ActPRMError("critic_only needs a critic")
        check_objects(batch, keys.observation, keys.action)
        if self._has_estimator and keys.advantage not in batch:
            batch = self.value_estimator(batch.copy())
        replies = get_objects(batch, keys.action)
        olds = ratios.old_log_probs(batch, keys.action, keys.old_log_probs)
        failed = batch.get(("next", keys.fault), torch.zeros(len(replies))).reshape(-1).tolist()
        advantages = self._numbers(batch, keys.advantage)
        targets = [0.0] * len(replies)
        if critic is not None:
            targets = self._numbers(batch, keys.value_target)
        terms, checksum = [], common.weights_checksum(self.lm)
        for row, state in common.states_in_play(batch, keys.observation).items():
            if failed[row]:
                continue
            plan, old = ScoringPlan(), ratios.LogProbs()
            if not self.critic_only:
                plan, old = plan_draws(self.lm.chat, state, replies[row]), olds[row]
                ratios.check_has_gradient(plan)
            if critic is not None:
                plan = replace(plan, state=critic.span(state))
            terms.append(_TurnTerm(plan, old, checksum, advantages[row], targets[row]))
        if not terms:
            raise ActPRMError("the batch has no turn to train on")
        return terms

    def _read(self, terms: Sequence[_TurnTerm]) -> list[Draws]:
        with torch.set_grad_enabled(torch.is_grad_enabled() and not self.critic_only):
            kl = not self.critic_only and self._reference
            return read_draws(self.lm, [term.plan for term in terms], kl=kl, entropy=True)

    def _sums(self, terms: Sequence[_TurnTerm], found: Sequence[Draws]) -> Tensor:
        """The ``out_keys``, summed over these turns."""
        pairs = zip(found, terms, strict=True)
        new = torch.cat([ratios.without_rounding(d.log_probs, t.old, t.checksum) for d, t in pairs])
        entropy, kl = torch.cat([d.entropy for d in found]), torch.cat([d.kl for d in found])
        old = new.new_tensor([value for term in terms for value in term.old.values])
        advantage = new.new_tensor([t.advantage for t in terms for _ in t.old.values])
        log_ratio = (new - old).clamp(max=_LARGEST_LOG_RATIO)
        ratio = log_ratio.exp()
        clipped = ratio.clamp(1 - self.clip_epsilon, 1 + self.clip_epsilon)
        entropy = entropy.sum() if self.entropy_coeff else entropy.detach().sum()
        return torch.stack(
            [
                -torch.minimum(ratio * advantage, clipped * advantage).sum(),
                self.critic_coeff * self._squared_error(terms, found),
                -self.entropy_coeff * entropy,
                self.kl_coeff * kl.sum(),
                entropy.detach(),
                (ratio - 1 - log_ratio).detach().sum(),
                (ratio != clipped).sum(),
            ]
        )

    def _squared_error(self, terms: Sequence[_TurnTerm], found: Sequence[Draws]) -> Tensor:
        if self.critic is None:
            return torch.zeros((), device=self.lm.model.device)
        values = self.critic.value(torch.stack([d.state for d in found if d.state is not None]))
        return (values - values.new_tensor([term.value_target for term in terms])).square().sum()

    def _output(self, sums: Tensor, terms: Sequence[_TurnTerm]) -> TensorDictBase:
        draws = max(1, sum(len(term.old.values) for term in terms))
        output = TensorDict(dict(zip(self.out_keys, sums / len(terms), strict=True)))
        output["clip_fraction"] = sums[-1] / draws
        return output.update(output.select(*_FIGURES).detach())

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        terms = self._terms(tensordict)
        return self._output(self._sums(terms, self._read(terms)), terms)

    def backward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Add the batch's gradient to the model, a part at a time, and return the losses."""
        terms = self._terms(tensordict)
        total = torch.zeros(len(self.out_keys), device=self.lm.model.device)

        def counted(sums: Tensor) -> Tensor:
            total.add_(sums.detach())
            return sums[: len(_LOSSES)].sum() / len(terms)

        def part(indices: list[int], scores: list[Scores]) -> Tensor:
            own = [terms[index] for index in indices]
            return counted(self._sums(own, draws_of([term.plan for term in own], scores)))

        if self.critic_only:  # The graph is the head's alone.
            counted(self._sums(terms, self._read(terms))).backward()
        else:
            self.lm.backward([t.plan.spans for t in terms], part, kl=self._reference, entropy=True)
        return self._output(total, terms)
