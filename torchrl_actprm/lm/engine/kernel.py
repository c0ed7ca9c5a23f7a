"""How one layer's queries, keys and values become its outputs: by SDPA, or by plain products."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import scaled_dot_product_attention

from torchrl_actprm.lm.engine import cpu

_MANY_QUERIES = 64


class Mask(NamedTuple):
    """Which keys each query sees.

    Attributes:
        bias: what is added to the scores, as SDPA would otherwise work out in every layer.
        prefix: how many keys at the start all the queries see. Their scores need no mask.
    """

    bias: Tensor
    prefix: int = 0

    @classmethod
    def of(cls, visible: np.ndarray | Tensor, like: Tensor) -> Self:
        """From booleans whose last dimension is the keys. Those on a device are not read."""
        prefix = 0
        if isinstance(visible, np.ndarray):
            prefix = int(visible.reshape(-1, visible.shape[-1]).all(0).argmin())
            visible = torch.from_numpy(visible).to(like.device)
        return cls(like.new_zeros(visible.shape).masked_fill_(~visible, -torch.inf), prefix)


@dataclass(frozen=True)
class Kernel:
    """One layer's attention.

    Args:
        scale: of the dot products.
        window: how many tokens it looks back, or 0 for all.
        softcap: bounds the scores, as in Gemma 2.
        sinks: a further score for each head, whose value is 0, as in gpt-oss.
        offset_keys: whether the keys may share a large offset, as a bias or a norm can give them.
    """

    scale: float | None
    window: int
    softcap: float | None = None
    sinks: Tensor | None = None
    offset_keys: bool = True

    @property
    def is_plain(self) -> bool:
        return self.softcap is None and self.sinks is None

    def is_fused(self, q: Tensor, queries: int) -> bool:
        """Whether SDPA serves so many queries a key head. In bf16, a CPU's products are faster."""
        is_halved = q.is_cpu and q.dtype == torch.bfloat16 and cpu.is_fast_in_bf16()
        return self.is_plain and (not is_halved or queries < _MANY_QUERIES)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask, sinks: Tensor | None) -> Tensor:
        """Attend with ``[batch, heads, queries, dim]``. Keys and values may have one head for all.

        ``sinks`` are this kernel's, shaped like the scores of one key.
        """
        if not self.is_fused(q, q.shape[1] // k.shape[1] * q.shape[2]):
            return _ByProducts.apply(q, k.flatten(0, 1), v.flatten(0, 1), sinks, mask, self)
        if k.shape[1] != q.shape[1]:
            k, v = (states.expand(-1, q.shape[1], -1, -1) for states in (k, v))
        return scaled_dot_product_attention(q, k, v, mask.bias, scale=self.scale)


def _lined_up(rows: Tensor, k: Tensor) -> Tensor:
    """The query heads that share a key head, as further queries of it."""
    return rows.reshape(len(k), -1, rows.shape[-1])


def _weights(
    q: Tensor, k: Tensor, sinks: Tensor | None, mask: Mask, kernel: Kernel
) -> tuple[Tensor, Tensor | None]:
    """The attention weights of scaled queries, and the slope of any soft cap."""
    scores, slope = _lined_up(q, k).bmm(k.mT).view(*q.shape[:3], -1), None
    if kernel.softcap is not None:
        slope = 1 - scores.div_(kernel.softcap).tanh_().square()
        scores *= kernel.softcap
    scores[..., mask.prefix :].add_(mask.bias[..., mask.prefix :])
    if sinks is None:
        return torch.softmax(scores, -1, out=scores), slope
    scores = torch.cat([scores, sinks.expand(*scores.shape[:-1], 1)], -1)
    return scores.softmax(-1)[..., :-1].to(q.dtype), slope


def _centred(k: Tensor, kernel: Kernel) -> Tensor:
    """A shift of all the keys changes no weight, and small scores lose less to rounding."""
    return k - k[:, :1] if kernel.offset_keys and kernel.is_plain else k


class _ByProducts(torch.autograd.Function):
    """It works on the scores in place, keeps none, and computes them again in the backward pass.

    The keys and values are ``[batch * their heads, keys, dim]``.
    """

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, mask: Mask, kernel: Kernel
    ) -> Tensor:
        ctx.scale = q.shape[-1] ** -0.5 if kernel.scale is None else kernel.scale
        ctx.save_for_backward(q := q.mul(ctx.scale).contiguous(), k, v, sinks)
        ctx.mask, ctx.kernel = mask, kernel
        weights, _ = _weights(q, _centred(k, kernel), sinks, mask, kernel)
        return _lined_up(weights, k).bmm(v).view(*q.shape[:3], -1)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks = ctx.saved_tensors
        k, gradient = _centred(k, ctx.kernel), _lined_up(gradient.to(v.dtype), k)
        weights, slope = _weights(q, k, sinks, ctx.mask, ctx.kernel)
        of_v = _lined_up(weights, k).mT @ gradient
        of_scores = (gradient @ v.mT).view(weights.shape)
        torch._softmax_backward_data(of_scores, weights, -1, v.dtype, grad_input=of_scores)
        # Raising a sink's score does what lowering all the others would.
        of_sinks = -of_scores.sum(-1, keepdim=True) if ctx.needs_input_grad[3] else None
        of_scores = _lined_up(of_scores if slope is None else of_scores.mul_(slope), k)
        of_q = (of_scores @ k).mul_(ctx.scale).view(q.shape)
        return of_q, of_scores.mT @ _lined_up(q, k), of_v, of_sinks, None, None
