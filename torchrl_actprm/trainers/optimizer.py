"""The optimizer that every stage uses."""

import warnings
from collections.abc import Callable
from statistics import fmean
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.nn.utils import clip_grad_norm_
from torch.optim.lr_scheduler import LRScheduler

from torchrl_actprm._errors import ActPRMWarning, ErrorHint
from torchrl_actprm._process_group import ProcessGroup
from torchrl_actprm.lm.memory import out_of_memory_hint
from torchrl_actprm.lm.model import LanguageModel
from torchrl_actprm.modules.critic import Critic
from torchrl_actprm.settings.common import TrainingSettings
from torchrl_actprm.trainers.rate_search import find_learning_rate

_SKIPS_IN_A_ROW = 3


def usual_rate(lm: LanguageModel) -> float:
    """The learning rate of a stage that is given none, and does not find its own."""
    return 1e-4 if lm.has_adapter else 1e-5


class Optimizer:
    """A stage's optimizer, with gradients that are combined over the ranks, checked and clipped.

    Args:
        lm: the model.
        critic: its head is trained too, at a rate of its own.
        settings: the stage's.
        process_group: the ranks.
        optimizer: the user's own, in place of Adam.
        scheduler: the user's own, which is stepped after each update, in place of the settings'.

    Attributes:
        parameters: all that it trains.
        needs_rate: whether the learning rate is yet to be found.
        moved: set once the parameters or the optimizer's state start to change. The caller clears
            it.
    """

    def __init__(
        self,
        lm: LanguageModel,
        critic: Critic | None,
        settings: TrainingSettings,
        process_group: ProcessGroup,
        optimizer: torch.optim.Optimizer | None = None,
        scheduler: LRScheduler | None = None,
    ) -> None:
        self.parameters: list[Tensor] = list(lm.trainable_parameters())
        rate = settings.optimization.learning_rate
        self.needs_rate = rate is None and optimizer is None
        if optimizer is None:
            rate = usual_rate(lm) if rate is None else rate
            optimizer = torch.optim.Adam([{"params": self.parameters.copy(), "lr": rate}])
        if critic is not None and settings.critic is not None:
            self.parameters += (head := list(critic.head.parameters()))
            if not any(p is head[0] for group in optimizer.param_groups for p in group["params"]):
                optimizer.add_param_group(
                    {"params": head, "lr": settings.critic.critic_learning_rate}
                )
        for group in optimizer.param_groups:
            group.setdefault("initial_lr", group["lr"])
        self._optimizer, self._scheduler, self._process_group = optimizer, scheduler, process_group
        self._max_norm, self._skips = settings.optimization.max_grad_norm, 0
        self.moved = False
        optimizer.zero_grad()  # An interrupted run may have left half a gradient.

    def take_over(self, earlier: "Optimizer") -> None:
        """Go on with the state that an earlier stage's optimizer has of the same parameters."""
        state = earlier._optimizer.state
        self._optimizer.state.update({p: state[p] for p in self.parameters if p in state})
        if self.needs_rate:
            self._set_rate(earlier.rate)

    @property
    def rate(self) -> float:
        """The model's learning rate, before any schedule."""
        return self._optimizer.param_groups[0]["initial_lr"]

    def _set_rate(self, rate: float) -> None:
        self._optimizer.param_groups[0].update(lr=rate, initial_lr=rate)
        self.needs_rate = False

    def _find_rate(self, probe: Callable[[], float]) -> None:
        def shared() -> float:  # The ranks must find the same rate.
            return fmean(self._process_group.gather(probe()))

        with out_of_memory_hint("give --learning-rate, since finding one copies what is trained"):
            self._set_rate(find_learning_rate(self.parameters, shared, self.rate))

    def state_dict(self) -> dict[str, Any]:
        parts = {"optimizer": self._optimizer, "scheduler": self._scheduler}
        return {name: part.state_dict() for name, part in parts.items() if part is not None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._optimizer.load_state_dict(state["optimizer"])
        self.needs_rate = False
        if self._scheduler is not None:
            self._scheduler.load_state_dict(state["scheduler"])

    def step(
        self, losses: TensorDictBase, steps: int, *, probe: Callable[[], float] | None = None
    ) -> TensorDictBase:
        """Apply and clear the gradient of a mean over ``steps``, unless it is not finite.

        A first step that has no learning rate finds one by ``probe``, the loss on other data.
        Returns the losses with ``grad_norm``, which is taken before clipping.
        """
        self._process_group.combine_gradients(self.parameters, steps)
        norm = clip_grad_norm_(self.parameters, self._max_norm)
        values = [norm, *(value for key, value in losses.items() if key.startswith("loss"))]
        if all(self._process_group.gather(all(bool(value.isfinite()) for value in values))):
            if self.needs_rate and probe is not None:
                self._find_rate(probe)
            self.moved, self._skips = True, 0
            with out_of_memory_hint("train an adapter, or one of a lower --lora-rank"):
                self._optimizer.step()
        else:
            self._skip()
        self._optimizer.zero_grad()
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

    def begin_update(self, scale: float) -> None:
        """Set each learning rate to this share of its first value, unless a scheduler sets them."""
        if self._scheduler is None:
            for group in self._optimizer.param_groups:
                group["lr"] = group["initial_lr"] * scale

    def end_update(self) -> None:
        self.moved = True
        if self._scheduler is not None:
            self._scheduler.step()
