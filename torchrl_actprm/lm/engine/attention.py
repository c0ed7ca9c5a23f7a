"""Lets a stock transformers model attend along a prefix tree.

The model sees one flat row of tokens with explicit positions. Through transformers' own registries,
its mask builder hands each layer a route, which holds our plan and that layer's sliding window,
and its attention follows the plan. Any other call of the model gets its usual attention.
"""

import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask, sdpa_mask

from torchrl_actprm.lm.engine.kernel import Kernel
from torchrl_actprm.lm.memory import size_on

IMPLEMENTATION = "actprm_tree"
EAGER_IMPLEMENTATION = "actprm_tree_scores"  # For models whose attention SDPA cannot compute.
# cuDNN's attention takes about half a second to plan each new shape.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_KEY_BUCKET = {"cpu": 64, "cuda": 256}
# Given padded inputs, their lengths and a state a row, returns the outputs and the next states.
Recurrence = Callable[[Sequence[Tensor], Tensor, Tensor], tuple[Tensor, Tensor]]


class UnsupportedAttentionError(Exception):
    """The model's attention is of a kind that the tree cannot follow."""


class AttentionPlan(Protocol):
    def attend(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, kernel: Kernel) -> Tensor:
        """The queries, keys, values and outputs are all ``[tokens, heads, dim]``."""

    def scan(
        self, name: Hashable, step: Recurrence, inputs: Sequence[Tensor], first: Tensor
    ) -> Tensor:
        """Run a recurrence along each token's ancestors, from the state ``first`` at a root."""


@dataclass(frozen=True)
class _Route:
    plan: AttentionPlan
    window: int

    def __getitem__(self, index: Any) -> "_Route":
        """Gemma 4 slices its masks, even when it keeps all their rows."""
        if not all(part in (slice(None), slice(0, None)) for part in index):
            raise UnsupportedAttentionError("it takes its attention mask apart")
        return self


current_plan: ContextVar[AttentionPlan | None] = ContextVar("plan", default=None)


def _mask(usual: Callable[..., Any], **kwargs: Any) -> Any:
    plan = current_plan.get()
    if plan is None:
        # Gemma 4 checks by name whether it is SDPA that may leave the mask out.
        return usual(**kwargs | {"allow_is_causal_skip": False})
    if kwargs.get("use_vmap"):
        raise UnsupportedAttentionError("it has an attention mask of its own")
    return _Route(plan, kwargs.get("local_size") or 0)


def _eager(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return sys.modules[type(module).__module__].eager_attention_forward(module, *args, **kwargs)


def _attention(
    usual: Callable[..., Any],
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    if not isinstance(route := attention_mask, _Route):
        if current_plan.get() is not None:
            raise UnsupportedAttentionError("it builds its own attention mask")
        return usual(module, query, key, value, attention_mask, **kwargs)
    if kwargs.get("position_bias") is not None:
        raise UnsupportedAttentionError("its attention uses position_bias")
    q, k, v = (states[0].transpose(0, 1).to(value.dtype) for states in (query, key, value))
    kernel = Kernel(kwargs.get("scaling"), route.window, kwargs.get("softcap"), kwargs.get("s_aux"))
    return route.plan.attend(module, q, k, v, kernel)[None], None


AttentionInterface.register(IMPLEMENTATION, partial(_attention, sdpa_attention_forward))
AttentionMaskInterface.register(IMPLEMENTATION, partial(_mask, sdpa_mask))
AttentionInterface.register(EAGER_IMPLEMENTATION, partial(_attention, _eager))
AttentionMaskInterface.register(EAGER_IMPLEMENTATION, partial(_mask, eager_mask))


def bucketed(keys: int, device: torch.device) -> int:
    """A number of keys, rounded up so that the kernels see few and well-aligned shapes."""
    size = size_on(device, _KEY_BUCKET)
    return -(-keys // size) * size


@contextmanager
def using_plan(plan: AttentionPlan | None) -> Iterator[None]:
    """Let the model's layers follow this plan, or none, and keep cuDNN's attention out."""
    previous = current_plan.set(plan)
    try:
        with sdpa_kernel(_BACKENDS):
            yield
    finally:
        current_plan.reset(previous)
