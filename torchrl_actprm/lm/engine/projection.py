"""Linear layers that read the same input, with their LoRA adapters, as a few matrix products.

peft computes an fp32 adapter in fp32, and so keeps an fp32 copy of every layer's input for the
backward pass. Here the adapter's small weights are cast in its place. Only rounding differs.
"""

from collections.abc import Sequence
from itertools import chain, pairwise
from typing import Any

import numpy as np
import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn.functional import linear
from transformers.utils import output_capturing

from torchrl_actprm.lm.engine import cpu
from torchrl_actprm.lm.memory import size_on

_MERGED_AT_ONCE = {"cpu": 2**18, "cuda": 2**25}  # Weights.


def has_hooks(module: nn.Module) -> bool:
    """Transformers' own do not count. They stay on for good, and only record what they see."""
    hooks = chain(module._forward_hooks.values(), module._forward_pre_hooks.values())
    return any(getattr(hook, "__module__", None) != output_capturing.__name__ for hook in hooks)


def is_frozen_linear(layer: Any) -> bool:
    if type(layer) is not nn.Linear or has_hooks(layer):
        return False
    return not (layer.weight.requires_grad or (layer.bias is not None and layer.bias.requires_grad))


def has_plain_lora(layer: Any) -> bool:
    """Whether it is a linear layer, quantized or not, plus the product of two thin matrices."""
    if not (isinstance(layer, LoraLayer) and isinstance(layer.base_layer, nn.Linear)):
        return False
    is_active = not (layer.merged or layer.disable_adapters)
    is_alone = list(layer.lora_A) == layer.active_adapters and len(layer.lora_A) == 1
    return is_active and is_alone and not (layer.lora_variant or any(layer.lora_bias.values()))


def _joined(weights: Sequence[Tensor]) -> Tensor:
    """Frozen weights one below the other. They become views of it, so it takes no more memory."""
    first = weights[0]
    if len(weights) == 1:
        return first
    is_joined = all(each.is_contiguous() for each in weights) and all(
        a.untyped_storage() is b.untyped_storage()
        and a.storage_offset() + a.numel() == b.storage_offset()
        for a, b in pairwise(weights)
    )
    if is_joined:
        return first.as_strided((sum(map(len, weights)), *first.shape[1:]), first.stride())
    with torch.inference_mode(False):  # Or training could not use them afterwards.
        whole = torch.cat(list(weights))
        for weight, part in zip(weights, whole.split(list(map(len, weights))), strict=True):
            weight.data = part
    return whole


def _thin_matrices(layers: Sequence[Any]) -> tuple[Tensor, Tensor] | None:
    """The adapters' two matrices, such that ``x @ down @ up`` adds to all the layers' outputs."""
    downs, ups = [], []
    for layer in layers:
        if has_plain_lora(layer):
            (name,) = layer.active_adapters
            downs.append(layer.lora_A[name].weight)
            ups.append(layer.lora_B[name].weight * layer.scaling[name])
        else:
            ups.append(layer.weight.new_empty(layer.out_features, 0, dtype=torch.float32))
    if not downs:
        return None
    if len(layers) == 1:
        return downs[0].T, ups[0].T
    return torch.cat(downs).T, torch.block_diag(*ups).T


def _can_merge(weight: Tensor) -> bool:
    """Autocast would round a merged fp32 weight to the nearest."""
    kind = weight.device.type
    is_cast = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return weight.dtype in (torch.float32, torch.bfloat16) and not is_cast


def merged(weight: Tensor, down: Tensor, up: Tensor) -> Tensor:
    """``weight + (down @ up).T``, in fp32 or bf16 as the weight is.

    An adapter is often smaller than the gap between two bf16 numbers, so rounding to the nearest
    would lose it. Each sum goes up or down by chance instead, and is right on average. The dice
    are always the same, and a weight to which nothing is added stays as it is.
    """
    if weight.dtype == torch.float32:
        return weight.addmm(up.T.float(), down.T.float())
    dice = np.random.default_rng(0).integers(2**16, size=sum(weight.shape), dtype=np.int32)
    rows, columns = torch.from_numpy(dice).to(weight.device).split(weight.shape)
    size = -(-size_on(weight.device, _MERGED_AT_ONCE) // len(columns))
    result = torch.empty_like(weight)
    for part in (slice(start, start + size) for start in range(0, len(rows), size)):
        bits = weight[part].float().addmm_(up.T[part].float(), down.T.float()).view(torch.int32)
        bits += rows[part, None] ^ columns
        result.view(torch.int16)[part] = bits.bitwise_right_shift_(16)
    return result


class _FrozenProduct(torch.autograd.Function):
    """Through oneDNN, which has no backward pass of its own."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight)
        return cpu.product(x, weight, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return cpu.product(gradient, ctx.saved_tensors[0].T), None, None


class Projection:
    """The outputs of some layers, side by side, under the weights as they are now.

    Layers that are trained, quantized or of another kind are called as they are.

    Args:
        layers: all of the same input width.
        packed: whether it may keep a copy of the weights, with the adapter merged in, and in the
            layout that the CPU reads fastest. That is for many passes with no gradient.
    """

    def __init__(self, *layers: Any, packed: bool = False) -> None:
        self._bases = [layer.base_layer if has_plain_lora(layer) else layer for layer in layers]
        self._adapter = _thin_matrices(layers) if self._bases != list(layers) else None
        self._weight = self._bias = None
        if not all(map(is_frozen_linear, self._bases)):
            return
        if any(has_bias := [base.bias is not None for base in self._bases]):
            if not all(has_bias):
                return
            self._bias = _joined([base.bias for base in self._bases])
        self._weight = _joined([base.weight for base in self._bases])
        if packed and self._adapter and _can_merge(self._weight):
            self._weight, self._adapter = merged(self._weight, *self._adapter), None
        if packed and cpu.has_packed_layout(self._weight):
            self._weight = cpu.packed(self._weight)

    def _base(self, x: Tensor) -> Tensor:
        if (weight := self._weight) is None:
            outputs = [base(x) for base in self._bases]
            return torch.cat(outputs, 1) if outputs[1:] else outputs[0]
        if weight.is_mkldnn:
            return cpu.product(x.to(weight.dtype), weight, self._bias)
        if cpu.multiplies_by_onednn(x, weight):
            return _FrozenProduct.apply(x, weight, self._bias)
        return linear(x, weight, self._bias)

    def __call__(self, x: Tensor) -> Tensor:
        if x.ndim != 2:
            output = self(x.reshape(-1, x.shape[-1]))
            return output.view(*x.shape[:-1], output.shape[1])
        output = self._base(x)
        if self._adapter is None:
            return output
        down, up = self._adapter
        if down.dtype != output.dtype:
            self._adapter = down, up = down.to(output.dtype), up.to(output.dtype)
        # Another kind of layer may return a view or need its output, which must then stay as it is.
        add = output.addmm if self._weight is None else output.addmm_
        return add(x.to(output.dtype) @ down, up)
