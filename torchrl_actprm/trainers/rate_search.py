"""Finding a learning rate that suits a model and its data, from the first gradient.

Adam's first step moves each weight by the learning rate, against the sign of its gradient. So one
gradient tells where that step would lead at any rate, and each rate costs only a forward pass.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

_TRIED = (1 / 3, 1, 3, 9, 27, 81)  # Multiples of the usual rate.
_SHARE, _LARGEST = 0.6, 10
_ROUNDING = 0.02  # Of the loss. In bf16 a small step can seem to lose this much.


@torch.no_grad()
def find_learning_rate(
    parameters: Sequence[Tensor], loss: Callable[[], float], usual: float
) -> float:
    """The rate at which a first step gains 60% of the most that it can gain at any rate.

    The rate with the greatest gain is too high to keep up, and varies much from batch to batch.

    Args:
        parameters: with their gradients. They are left as they were.
        loss: under the present weights, on other data than that of the gradient.
        usual: the result lies between a third of this rate and ten times it.
    """
    moved = [(p, p.grad, p.clone()) for p in parameters if p.grad is not None]
    start, rates, gains = loss(), [0.0], [0.0]
    try:
        for rate in (usual * factor for factor in _TRIED):
            for parameter, gradient, was in moved:
                parameter.copy_(was - rate * gradient.sign())
            if (gain := start - loss()) > gains[-1]:
                rates.append(rate)
                gains.append(gain)
            elif not gain > gains[-1] - _ROUNDING * abs(start):
                break
    finally:
        for parameter, _, was in moved:
            parameter.copy_(was)
    found = np.clip(
        np.interp(_SHARE * gains[-1], gains, rates), usual * _TRIED[0], usual * _LARGEST
    )
    return float(f"{found:.2g}")
