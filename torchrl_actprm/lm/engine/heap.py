"""When glibc gives a CPU's freed tensors back to the system. Other allocators are left alone."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# glibc raises its mmap threshold to this by itself, and the other one to twice as much.
_HIGHEST_THRESHOLD = 2**25


def release(device: torch.device) -> None:
    """Give back all that is free, wherever it lies."""
    if _GLIBC is not None and device.type == "cpu":
        _GLIBC.malloc_trim(0)


@contextmanager
def kept(device: torch.device) -> Iterator[None]:
    """Keep what is freed meanwhile, or each segment's activations would be paged in anew."""
    if _GLIBC is None or device.type != "cpu":
        yield
        return
    _GLIBC.mallopt(_M_MMAP_THRESHOLD, _HIGHEST_THRESHOLD)
    _GLIBC.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    try:
        yield
    finally:
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 2 * _HIGHEST_THRESHOLD)
