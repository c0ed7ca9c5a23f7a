"""The weights of a group of thoughts that compete to explain one logged action."""

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from torchrl_actprm._choices import Rule
from torchrl_actprm._errors import ActPRMError, check_choice, check_range
from torchrl_actprm._keys import Renamable, renamable

SCORE_KEYS = ["candidate_log_reward", "candidate_penalty", "no_thought_log_reward"]
WEIGHT_KEYS = ["thought_weight", "action_weight", "share"]
GROUP_KEYS = ["effective_size", "thought_gain"]


def shaped_rewards(
    steps: TensorDictBase, shaped: Tensor, unshaped: Tensor | float, rule: Rule
) -> tuple[Tensor, Tensor]:
    """The rewards as the env's transforms left them, and their logs, in double precision.

    A reward that no transform has changed is taken from the scorer's log, which cannot underflow.
    """
    changed, shaped = shaped != unshaped, shaped.double()
    if rule == "em" and (shaped[changed] < 0).any():
        raise ActPRMError("em weights need rewards that are not negative; use another rule")
    log_reward, penalty = (steps[key].double() for key in SCORE_KEYS[:2])
    logs = shaped.clamp(min=torch.finfo(shaped.dtype).tiny).log()
    return shaped.where(changed, log_reward.exp() - penalty), logs.where(
        changed, log_reward - penalty
    )


def group_weights(
    values: Tensor, log_values: Tensor, *, rule: Rule, top_k: int, leave_one_out: bool = False
) -> dict[str, Tensor]:
    """The ``WEIGHT_KEYS`` of groups that lie along the last dimension.

    ``em`` reads ``log_values``, so no group underflows. The other rules read ``values``.
    """
    size = values.shape[-1]
    share = torch.full_like(values, 1 / size)
    if rule == "em":
        thought = log_values.softmax(-1)
    elif rule == "raw":
        thought = values
    elif rule == "uniform":
        thought = share
    elif rule == "centered":
        thought = values - values.mean(-1, keepdim=True)
        if leave_one_out and size > 1:
            thought = thought * size / (size - 1)
    else:
        order = log_values.argsort(dim=-1, descending=True, stable=True)  # Breaks underflow's ties.
        by_value = values.gather(-1, order).argsort(dim=-1, descending=True, stable=True)
        best = order.gather(-1, by_value)[..., :top_k]
        thought = torch.zeros_like(values).scatter(-1, best, 1 / best.shape[-1])
    action = share if rule == "centered" else thought.clamp(min=0)
    return dict(zip(WEIGHT_KEYS, (thought.float(), action.float(), share.float()), strict=True))


def group_figures(log_values: Tensor, log_reward: Tensor, no_thought: Tensor) -> dict[str, Tensor]:
    """The ``GROUP_KEYS``, each ``[..., 1]``."""
    size = 1 / log_values.softmax(-1).square().sum(-1, keepdim=True)
    gain = (log_reward - no_thought).mean(-1, keepdim=True)
    return dict(zip(GROUP_KEYS, (size.float(), gain), strict=True))


def _check_all_shaped(steps: TensorDictBase, shaped: Tensor) -> None:
    """Refuse steps at which the env paid the chosen candidate something other than this."""
    if "chosen_reward" in steps and ("next", "reward") in steps:
        differs = steps["next", "reward"] != shaped.gather(-1, steps["chosen"])
        if (differs & (steps["next", "turn"] > 0)).any():
            raise ActPRMError(
                "a transform changed the reward of the chosen thought alone; collect with "
                "make_collector, or append CandidateRewards() to the env after it"
            )


class BanditWeights(Renamable, TensorDictModuleBase):
    """Weighs each step's candidates against each other: Act-PRM's ``bandit`` mode.

    Reads the scores of an :class:`~torchrl_actprm.modules.ActionScorer` or, if the env has reward
    transforms, what :class:`~torchrl_actprm.envs.CandidateRewards` made of them. Writes, as
    ``[..., G]``:

    - ``thought_weight``: of the sampled tokens. It may be negative.
    - ``action_weight``: of the logged action and the delimiters. It is never negative.
    - ``share``: the part of a logged step that a candidate stands for, ``1 / G``.

    and for each group:

    - ``effective_size``: from 1, where one thought has all the reward, to G, where all are equal.
    - ``thought_gain``: the mean log-reward, less that of an empty thought.

    Args:
        rule: ``"em"`` is ``r / sum(r)``, ``"raw"`` is ``r``, ``"centered"`` is ``r - mean(r)``,
            ``"top-k"`` is ``1 / k`` for the best ``k``, and ``"uniform"``, a control, is ``1 / G``.
        top_k: that ``k``.

    Examples:
        >>> import torch
        >>> from tensordict import TensorDict
        >>> from torchrl_actprm.objectives import BanditWeights
        >>> scores = TensorDict(
        ...     candidate_log_reward=torch.tensor([0.1, 0.3]).log(),
        ...     candidate_penalty=torch.zeros(2),
        ...     no_thought_log_reward=torch.zeros(1),
        ... )
        >>> BanditWeights()(scores)["thought_weight"]
        tensor([0.2500, 0.7500])
    """

    def __init__(self, *, rule: Rule = "em", top_k: int = 1) -> None:
        super().__init__()
        check_choice("rule", rule, Rule)
        check_range("top_k", top_k, 1)
        self.in_keys, self.out_keys = [*SCORE_KEYS], [*WEIGHT_KEYS, *GROUP_KEYS]
        self.rule, self.top_k = rule, top_k

    @renamable
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        log_reward, _, no_thought = (tensordict[key] for key in SCORE_KEYS)
        unshaped = tensordict.get("candidate_reward", torch.zeros_like(log_reward))
        shaped = tensordict.get(("next", "candidate_reward"), unshaped)
        _check_all_shaped(tensordict, shaped)
        values, log_values = shaped_rewards(tensordict, shaped, unshaped, self.rule)
        tensordict.update(group_weights(values, log_values, rule=self.rule, top_k=self.top_k))
        return tensordict.update(group_figures(log_values, log_reward, no_thought))
