"""The optimizer that every trainer uses."""

import warnings
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.nn.utils import clip_grad_norm_
from torch.optim.lr_scheduler import LinearLR

from torchrl_actprm._errors import ActPRMWarning, ErrorHint
from torchrl_actprm.lm.memory import out_of_memory_hint
from torchrl_actprm.lm.model import LanguageModel
from torchrl_actprm.modules.critic import Critic
from torchrl_actprm.runs.budget import is_open_ended
from torchrl_actprm.runs.process_group import ProcessGroup
from torchrl_actprm.settings import ActPRMSettings, LogSettings, RLSettings

_SKIPS_IN_A_ROW = 3


def default_learning_rate(lm: LanguageModel) -> float:
    return 1e-4 if lm.has_adapter else 1e-5


class Optimizer:
    """Adam with clipped gradients, at rates that fall linearly to 0 over a run's updates.

    In a run of unknown length, the driver sets the rates, through :meth:`scale_rates`.

    Attributes:
        parameters: all that it trains.
        moved: set once the parameters or Adam's state start to change. The caller clears it.
    """

    def __init__(
        self,
        lm: LanguageModel,
        critic: Critic | None,
        settings: LogSettings | RLSettings,
        process_group: ProcessGroup,
    ) -> None:
        groups = [{"params": lm.trainable_parameters(), "lr": settings.learning_rate}]
        if critic is not None:
            assert isinstance(settings, ActPRMSettings | RLSettings)
            head = list(critic.head.parameters())
            groups.append({"params": head, "lr": settings.critic_learning_rate})
        self._adam = torch.optim.Adam(groups)
        self._rates = [group["lr"] for group in self._adam.param_groups]
        end = 1.0 if is_open_ended(settings) else 0.0
        self._schedule = LinearLR(self._adam, 1.0, end, total_iters=settings.updates or 1)
        self._max_norm, self._process_group, self._skips = settings.max_grad_norm, process_group, 0
        self.parameters: list[Tensor] = [p for g in self._adam.param_groups for p in g["params"]]
        self.moved = False
        self._adam.zero_grad()  # An interrupted run may have left half a gradient.

    def state_dict(self) -> dict[str, Any]:
        return {"adam": self._adam.state_dict(), "schedule": self._schedule.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._adam.load_state_dict(state["adam"])
        planned = self._schedule.total_iters
        self._schedule.load_state_dict(state["schedule"])
        if planned != self._schedule.total_iters:  # A longer run follows the new schedule.
            self._schedule.total_iters = planned
            done = self._schedule.last_epoch / planned
            self.scale_rates(1 - done * (1 - self._schedule.end_factor))

    def step(self, losses: TensorDictBase, steps: int) -> TensorDictBase:
        """Apply and clear the gradient of a mean over ``steps``, unless it is not finite.

        Returns the losses with ``grad_norm``, which is taken before clipping.
        """
        self._process_group.combine_gradients(self.parameters, steps)
        norm = clip_grad_norm_(self.parameters, self._max_norm)
        values = [norm, *(value for key, value in losses.items() if key.startswith("loss"))]
        if all(self._process_group.gather(all(bool(value.isfinite()) for value in values))):
            self.moved, self._skips = True, 0
            with out_of_memory_hint("train an adapter, or one of a lower --lora-rank"):
                self._adam.step()
        else:
            self._skip()
        self._adam.zero_grad()
        return losses.set("grad_norm", norm)

    def _skip(self) -> None:
        self._skips += 1
        if self._skips < _SKIPS_IN_A_ROW:
            message = "a loss or its gradient was not finite, so that step was skipped"
            warnings.warn(message, ActPRMWarning, stacklevel=3)
            return
        error = RuntimeError(
            f"the loss or its gradient was not finite {self._skips} times in a row"
        )
        error.add_note(
            ErrorHint("It never reached the weights. Try --precision fp32, or a lower rate.")
        )
        raise error

    def scale_rates(self, scale: float) -> None:
        """Set each learning rate to this share of its first value."""
        for group, rate in zip(self._adam.param_groups, self._rates, strict=True):
            group["lr"] = rate * scale

    def decay(self) -> None:
        """An update is over."""
        self.moved = True
        self._schedule.step()
