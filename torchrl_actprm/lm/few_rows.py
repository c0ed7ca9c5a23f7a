"""Linear layers over the few rows of a decoding step, on CPU.

MKL multiplies a large matrix by a narrow one faster than the other way round (measured on an AMD
EPYC), so ``(W @ x.T).T`` beats the usual ``x @ W.T``. Only rounding differs.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

_ROWS = range(2, 129)


class _WeightFirst(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func is not linear or kwargs or type(args[1]) is not torch.nn.Parameter:
            return func(*args, **kwargs or {})
        x, weight, bias = args[0], args[1], args[2] if len(args) > 2 else None
        output = (weight @ x.reshape(-1, x.shape[-1]).T).T.contiguous().view(*x.shape[:-1], -1)
        return output if bias is None else output + bias.to(output.dtype)


def few_rows(rows: int, model: Any) -> AbstractContextManager[object]:
    """Speeds up ``model``'s linear layers over this many rows, where that is known to help."""
    helps = rows in _ROWS and model.device.type == "cpu" and model.dtype == torch.float32
    return _WeightFirst() if helps and torch.backends.mkl.is_available() else nullcontext()
