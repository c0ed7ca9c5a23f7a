"""What a Llama layer does between its matrix products, as it is written and compiled.

Only these parts are compiled. They take the same shapes in every layer and under every attention
plan, apart from the number of tokens, so each is compiled once with a gradient and once without.
Torch keeps the compiled code on disk.
"""

import warnings
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu

from torchrl_actprm._errors import ActPRMWarning


def add_and_norm(
    stream: Tensor, update: Tensor, multiplier: float, weight: Tensor, epsilon: float
) -> tuple[Tensor, Tensor]:
    """The residual stream with an update added, and its norm, which the next layer reads."""
    stream = stream + (update if multiplier == 1 else update * multiplier)
    return stream, rms_norm(stream, weight.shape, weight, epsilon)


def rotate(heads: Tensor, cos: Tensor, sin: Tensor, norm: Tensor | None, epsilon: float) -> Tensor:
    """Rotary positions for ``[tokens, heads, 2, dim / 2]``, after any norm of each head.

    The first half of ``sin`` has its sign changed already.
    """
    dtype = heads.dtype
    if norm is not None:
        heads = rms_norm(heads, heads.shape[2:], None, epsilon) * norm
    return torch.addcmul(heads * cos, heads.flip(2), sin).to(dtype)


def gate(gate_and_up: Tensor) -> Tensor:
    gates, values = gate_and_up.chunk(2, 1)
    return silu(gates) * values


class Pointwise(NamedTuple):
    add_and_norm: Callable[..., tuple[Tensor, Tensor]]
    rotate: Callable[..., Tensor]
    gate: Callable[..., Tensor]


EAGER = Pointwise(add_and_norm, rotate, gate)


@cache
def compiled() -> Pointwise:
    return Pointwise._make(torch.compile(part, dynamic=True) for part in EAGER)


@cache
@torch.no_grad()
def can_compile(device: torch.device, dtype: torch.dtype) -> bool:
    """Try it once, and warn if it fails, as it does without a C++ compiler."""
    try:
        compiled().gate(torch.ones(37, 96, device=device, dtype=dtype))
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0]
        message = f"torch.compile failed, so the model runs more slowly, uncompiled ({cause})"
        warnings.warn(message, ActPRMWarning, stacklevel=1)
        return False
    return True
