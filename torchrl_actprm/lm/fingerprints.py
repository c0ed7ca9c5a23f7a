"""Names for weights, made from their content.

A fingerprint hashes evenly spaced rows of every tensor, rounded to bf16. So it reads little even of
a large model, and does not depend on the device, the precision or the folder. Training changes it.
"""

import hashlib
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

_VALUES_PER_TENSOR = 2**16


def _digest(tensor: Tensor) -> bytes:
    rows = torch.atleast_2d(tensor.detach()).flatten(0, -2)
    sample = rows[:: max(1, rows.numel() // _VALUES_PER_TENSOR)].cpu().bfloat16()
    return hashlib.sha256(sample.contiguous().view(torch.uint8).numpy()).digest()


def _has_effect(name: str, weights: Mapping[str, Tensor]) -> bool:
    """A new LoRA layer is a random matrix times a zero one, and must not make a new model."""
    if ".lora_A." in name or ".lora_B." in name:
        return bool(weights[name.replace(".lora_A.", ".lora_B.")].any())
    return True


def fingerprint_of(parts: Iterable[Mapping[str, Tensor]]) -> str:
    """The fingerprint of some state dicts together. Names, order and repeats do not count."""
    digests = {
        _digest(tensor)
        for weights in parts
        for name, tensor in weights.items()
        if _has_effect(name, weights)
    }
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()
