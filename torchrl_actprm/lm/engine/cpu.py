"""Which matrix kernels are the fast ones on this CPU."""

from functools import cache

import torch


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
    """Whether oneDNN multiplies fp32 matrices faster than MKL, which is torch's default."""
    return _is_amd() and torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
