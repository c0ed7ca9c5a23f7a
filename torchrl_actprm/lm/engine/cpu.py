"""Which matrix kernels are the fast ones on this CPU.

Torch multiplies fp32 matrices with MKL, but also ships oneDNN, which is the faster of the two on
AMD's processors with AVX-512, and no faster on Intel's or on older ones. It multiplies bf16 with
oneDNN everywhere. ``torch.backends.mkldnn.enabled = False`` turns all of this off.
"""

from functools import cache

import torch
from torch import Tensor

_FEWEST_WEIGHTS = 2**16  # For fewer, a call of oneDNN costs more than it saves.
_USUAL_ROWS = 8


@cache
def _has(feature: str) -> bool:
    wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return wide and bool(torch.cpu.get_capabilities().get(feature))


def _is_amd() -> bool:
    return _has("sse4a")  # No Intel processor has it.


def is_fast_in_bf16() -> bool:
    """Without AMX, an Intel core multiplies at half its fp32 rate in bf16, despite its flag."""
    fast = _has("amx_bf16") or (_has("avx512_bf16") and _is_amd())
    return fast and bool(torch.backends.mkldnn.enabled)


def prefers_onednn() -> bool:
    """Whether oneDNN multiplies fp32 matrices faster than MKL."""
    return _is_amd() and torch.backends.mkl.is_available() and bool(torch.backends.mkldnn.enabled)


def multiplies_by_onednn(x: Tensor, weight: Tensor) -> bool:
    """Whether :func:`product` is to take the place of torch's own."""
    is_served = x.is_cpu and x.dtype == weight.dtype == torch.float32 and len(x) > 0
    is_large = weight.numel() >= _FEWEST_WEIGHTS
    return is_served and is_large and prefers_onednn() and not torch.is_autocast_enabled("cpu")


def has_packed_layout(weight: Tensor) -> bool:
    """Whether :func:`product` is faster on :func:`packed` weights than any product on these."""
    is_fast = {torch.float32: prefers_onednn, torch.bfloat16: is_fast_in_bf16}.get(weight.dtype)
    return weight.is_cpu and is_fast is not None and is_fast()


def packed(weight: Tensor) -> Tensor:
    """A copy in the layout into which oneDNN would otherwise bring it at every call."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_ROWS)


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """``x @ weight.T + bias`` by oneDNN, without a graph."""
    return torch.ops.mkldnn._linear_pointwise.default(x.contiguous(), weight, bias, "none", [], "")
