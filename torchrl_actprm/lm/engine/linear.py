"""Linear layers through oneDNN, on AMD processors with AVX-512.

Torch multiplies fp32 matrices with MKL, but also ships oneDNN, which is the faster of the two
there, and no faster on Intel's or on older ones. Only rounding differs.
``torch.backends.mkldnn.enabled = False`` turns it off.
"""

from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from torchrl_actprm.lm.engine import cpu

_SMALLEST = 2**16  # For fewer weights, the call costs more than it saves.


def available() -> bool:
    return cpu.prefers_onednn() and bool(torch.backends.mkldnn.enabled)


def _served(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype == torch.float32 and tensor.numel() > 0 and available()


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """``x @ weight.T + bias``, without a graph."""
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], "")


class _FrozenProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight)
        return product(x, weight, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return product(gradient, ctx.saved_tensors[0].T), None, None


class OneDNNLinear(nn.Linear):
    """Is the stock layer on another device, in another precision, or where it is being trained."""

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        if not (_served(x) and x.dtype == weight.dtype) or torch.is_autocast_enabled("cpu"):
            return super().forward(x)
        if not torch.is_grad_enabled():
            return product(x, weight, bias)
        if weight.requires_grad or (bias is not None and bias.requires_grad):
            return super().forward(x)
        return _FrozenProduct.apply(x, weight, bias)


def use_onednn(model: nn.Module) -> None:
    """Switch the model's large linear layers over, in place."""
    for module in model.modules():
        if type(module) is nn.Linear and module.weight.numel() >= _SMALLEST:
            module.__class__ = OneDNNLinear


def lay_out_frozen(model: nn.Module) -> None:
    """Store frozen weights by column, in place. A decoding step then reads them in order."""
    for module in model.modules():
        frozen = isinstance(module, OneDNNLinear) and not module.weight.requires_grad
        if frozen and (weight := cast(Tensor, module.weight)).is_cpu and weight.itemsize == 4:
            weight.data = weight.data.T.contiguous().T
