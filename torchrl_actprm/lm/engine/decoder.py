"""A decoder runs a model's layers over a flat row of tokens, which attend along a plan.

It holds the weights as they were when it was made, so one serves a pass or a cache, and no longer.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, Protocol

import torch
from peft.tuners.lora import ParamWrapper
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from torchrl_actprm.lm.engine import heap
from torchrl_actprm.lm.engine.attention import AttentionPlan, using_plan
from torchrl_actprm.lm.engine.projection import Projection, has_plain_lora, is_frozen_linear
from torchrl_actprm.lm.engine.recurrent import planned_forwards

Forward = Callable[..., Any]
Setting = Callable[[], AbstractContextManager[None]]


class Decoder(Protocol):
    device: torch.device

    def rows(self, tokens: int) -> int:
        """How many rows it had best be given for so many tokens. A plan fills up with dummies."""

    def __call__(
        self, plan: AttentionPlan, tokens: Any, positions: Any, read: Tensor | None = None
    ) -> Tensor:
        """The last hidden states, as ``[tokens, hidden]``. Only the rows ``read`` need be right."""


def recomputed(
    forward: Forward, setting: Setting, device: torch.device, *args: Any, **kwargs: Any
) -> Any:
    """Run a layer and keep no activations. The backward pass runs it again, in this ``setting``."""

    def run(*args: Any, **kwargs: Any) -> Any:
        # The graph's small nodes lie scattered between the last layer's freed activations. So glibc
        # can neither merge nor reuse those, and the process would grow as if they had been kept.
        heap.release(device)
        with setting():
            return forward(*args, **kwargs)

    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(run, *args, use_reentrant=False, **kwargs)


@contextmanager
def _replaced(forwards: Mapping[nn.Module, Forward]) -> Iterator[None]:
    own = {layer: vars(layer).get("forward") for layer in forwards}
    try:
        for layer, forward in forwards.items():
            vars(layer)["forward"] = forward
        yield
    finally:
        for layer, earlier in own.items():
            vars(layer).pop("forward", None)
            vars(layer).update({} if earlier is None else {"forward": earlier})


def recomputing(model: PreTrainedModel, setting: Setting) -> AbstractContextManager[None]:
    """Transformers' own switch needs training mode, which would bring dropout with it."""
    layers = (layer for layer in model.modules() if isinstance(layer, GradientCheckpointingLayer))
    return _replaced({x: partial(recomputed, x.forward, setting, model.device) for x in layers})


class StockDecoder:
    """Runs transformers' own modules, so it serves any family.

    For the length of a pass, linear layers are projections, and recurrent ones follow the plan.

    Args:
        model: one whose attention is that of the tree.
        recompute: whether each layer's activations are computed again in the backward pass.
        packed: as for a :class:`Projection`.
    """

    def __init__(
        self, model: PreTrainedModel, *, recompute: bool = False, packed: bool = False
    ) -> None:
        self._model, self.device, self._recompute = model.base_model, model.device, recompute
        layers = list(self._model.modules())
        wrappers = (x for x in layers if has_plain_lora(x) or isinstance(x, ParamWrapper))
        inner = {layer for wrapper in wrappers for layer in list(wrapper.modules())[1:]}
        self._forwards: dict[nn.Module, Forward] = planned_forwards(model)
        for layer in (layer for layer in layers if layer not in inner):
            if has_plain_lora(layer) or is_frozen_linear(layer):
                self._forwards[layer] = Projection(layer, packed=packed)
            elif isinstance(layer, ParamWrapper):  # It adds the adapter to a copy of all experts.
                self._forwards[layer] = partial(checkpoint, layer.forward, use_reentrant=False)

    def rows(self, tokens: int) -> int:
        return tokens

    @contextmanager
    def _following(self, plan: AttentionPlan) -> Iterator[None]:
        with using_plan(plan), _replaced(self._forwards):
            yield

    def __call__(
        self, plan: AttentionPlan, tokens: Any, positions: Any, read: Tensor | None = None
    ) -> Tensor:
        ids, positions = (torch.as_tensor(x, device=self.device)[None] for x in (tokens, positions))
        inputs = {"position_ids": positions, "attention_mask": torch.ones_like(ids)}
        setting = partial(self._following, plan)
        with setting(), recomputing(self._model, setting) if self._recompute else nullcontext():
            return self._model(input_ids=ids, use_cache=False, **inputs).last_hidden_state[0]
