"""Linear functions of sparse features."""

from collections.abc import Hashable, Iterable, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor


class Numbering(dict[Hashable, int]):
    """Numbers things in the order in which they are first looked up."""

    def __missing__(self, key: Hashable) -> int:
        self[key] = len(self)
        return self[key]


class Weights:
    """A row of ``width`` weights for each feature. Once frozen, it ignores new features."""

    def __init__(self, width: int) -> None:
        self._rows = Numbering()
        self._table = torch.zeros(0, width)
        self.frozen = False

    def rows(self, features: Iterable[Hashable]) -> list[int]:
        """The rows of ``features``. A feature that is given twice counts twice."""
        if self.frozen:
            return [self._rows[feature] for feature in features if feature in self._rows]
        return [self._rows[feature] for feature in features]

    @property
    def table(self) -> Tensor:
        """All the rows. Those of new features start at zero."""
        if missing := len(self._rows) - len(self._table):
            self._table = torch.nn.functional.pad(self._table.detach(), (0, 0, 0, missing))
        return self._table


class RowSums:
    """Sums the rows of a matrix that each of ``bags`` lists.

    The gradient is the same sum with the bags transposed, which is many times faster on a CPU
    than the gradient of ``embedding_bag``.
    """

    def __init__(self, bags: Sequence[Sequence[int]]) -> None:
        sizes = torch.tensor([len(bag) for bag in bags], dtype=torch.long)
        self.rows = torch.from_numpy(np.fromiter(chain.from_iterable(bags), np.int64))
        self.offsets = sizes.cumsum(0) - sizes
        self._bag_of_row = torch.repeat_interleave(sizes)
        self._transposed: tuple[Tensor, Tensor] | None = None

    def __call__(self, matrix: Tensor) -> Tensor:
        return _SumRows.apply(matrix, self)

    def transposed(self, height: int) -> tuple[Tensor, Tensor]:
        if self._transposed is None:
            sizes = self.rows.bincount(minlength=height)
            bags = self._bag_of_row[self.rows.argsort(stable=True)]
            self._transposed = bags, sizes.cumsum(0) - sizes
        return self._transposed


class _SumRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrix: Tensor, sums: RowSums) -> Tensor:
        ctx.sums, ctx.height = sums, len(matrix)
        return torch.nn.functional.embedding_bag(
            sums.rows, matrix.detach(), sums.offsets, mode="sum"
        )

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        bags, offsets = ctx.sums.transposed(ctx.height)
        summed = torch.nn.functional.embedding_bag(bags, gradient.contiguous(), offsets, mode="sum")
        return summed, None


def group_logsumexp(values: Tensor, groups: Tensor) -> Tensor:
    """The log of the sum of ``exp(values)`` in each group. Groups are numbered from 0, in order."""
    zeros = values.new_zeros(int(groups[-1]) + 1)
    top = zeros.scatter_reduce(0, groups, values.detach(), "amax", include_self=False)
    return top + zeros.index_add(0, groups, (values - top[groups]).exp()).log()
