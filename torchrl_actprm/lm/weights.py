"""Frozen copies of a model, and telling one set of weights from another."""

import copy
import hashlib
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

_VALUES_PER_TENSOR = 2**16


def frozen_copy(model: PreTrainedModel) -> PreTrainedModel:
    """A frozen copy that shares what isn't trained. No later update or adapter shows in it."""
    shared = {id(p): p for p in model.parameters() if not p.requires_grad}
    shared |= {id(buffer): buffer for buffer in model.buffers()} if shared else {}
    for layer in model.modules():  # An int8 layer holds its weights outside its parameters too.
        state = getattr(layer, "state", None)
        shared |= {
            id(kept): kept
            for name in ("CB", "SCB")
            if (kept := getattr(state, name, None)) is not None
        }
    return copy.deepcopy(model, shared).requires_grad_(False)


def unshared(copied: nn.Module, original: nn.Module) -> list[Tensor]:
    """The weights that a frozen copy does not share with its original."""
    shared = set(map(id, original.parameters()))
    return [parameter for parameter in copied.parameters() if id(parameter) not in shared]


def checksums(parameters: Sequence[Tensor]) -> list[int]:
    """Checksums of each tensor's bits: of all of them, and of a third, which notices a reordering.

    A tensor's version counter misses writes through ``.data`` and from other processes. The words
    have 64 bits because halving every float of a tensor can leave a 32-bit sum as it was.
    """
    sums = []
    for parameter in parameters:
        raw = parameter.detach().reshape(-1).view(torch.uint8)
        aligned = len(raw) % 8 == 0 and raw.storage_offset() % 8 == 0
        words = raw.view(torch.int64) if aligned else raw
        sums += [words.sum(), words[::3].sum()]
    return torch.stack(sums).tolist() if sums else []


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
    """A name for the content of some state dicts. Their keys, order and repeats do not count.

    It hashes evenly spaced rows of every tensor, rounded to bf16. So it reads little even of a
    large model, and does not depend on the device or the precision.
    """
    digests = {
        _digest(tensor)
        for weights in parts
        for name, tensor in weights.items()
        if _has_effect(name, weights)
    }
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()
