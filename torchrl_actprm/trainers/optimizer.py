"""The optimizer that every trainer uses."""

from typing import cast

import torch
from torch import Tensor
from torch.nn.utils import clip_grad_norm_
from torch.optim.lr_scheduler import LinearLR

from torchrl_actprm.lm.model import LanguageModel
from torchrl_actprm.modules.critic import Critic
from torchrl_actprm.settings import ActPRMSettings, LogSettings, RLSettings


def default_learning_rate(lm: LanguageModel) -> float:
    return 1e-4 if lm.has_adapter else 1e-5


class Optimizer:
    """Adam with clipped gradients, at rates that fall linearly to 0 over a run's updates."""

    def __init__(
        self, lm: LanguageModel, critic: Critic | None, settings: LogSettings | RLSettings
    ) -> None:
        groups = [{"params": lm.trainable_parameters(), "lr": settings.learning_rate}]
        if critic is not None:
            assert isinstance(settings, ActPRMSettings | RLSettings)
            head = list(critic.head.parameters())
            groups.append({"params": head, "lr": settings.critic_learning_rate})
        self._adam = torch.optim.Adam(groups)
        self._schedule = LinearLR(self._adam, 1.0, 0.0, total_iters=cast(int, settings.updates))
        self._max_norm = settings.max_grad_norm

    def step(self) -> Tensor:
        """Apply the gradient and clear it. Returns its norm before clipping."""
        parameters = [p for group in self._adam.param_groups for p in group["params"]]
        norm = clip_grad_norm_(parameters, self._max_norm, error_if_nonfinite=True)
        self._adam.step()
        self._adam.zero_grad()
        return norm

    def decay(self) -> None:
        """An update is over."""
        self._schedule.step()
