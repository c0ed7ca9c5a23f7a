"""Activation checkpointing that leaves dropout off and really lowers a CPU's memory."""

import ctypes
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from torchrl_actprm.lm.engine.attention import current_plan, using_plan

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def _after_trimming(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Hand the last layer's freed activations back to the system, then run this one.

    The graph's small nodes lie scattered between them, so glibc can neither merge nor reuse them,
    and the process would grow as if they had been kept.
    """
    if _malloc_trim is not None:
        _malloc_trim(0)
    return forward(*args, **kwargs)


def _checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    plan = current_plan.get()

    def planned(*args: Any, **kwargs: Any) -> Any:
        with using_plan(plan):  # The backward pass runs it again, outside the model's call.
            return forward(*args, **kwargs)

    return checkpoint(planned, *args, use_reentrant=False, **kwargs)


@contextmanager
def recomputing(model: PreTrainedModel, enabled: bool) -> Iterator[None]:
    """The stock switch needs training mode, which would bring dropout with it."""
    layers = [m for m in model.modules() if enabled and isinstance(m, GradientCheckpointingLayer)]
    for layer in layers:
        forward = layer.forward
        if model.device.type == "cpu":
            forward = partial(_after_trimming, forward)
        layer.forward = partial(_checkpointed, forward)
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward
