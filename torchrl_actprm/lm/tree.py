"""Sequences packed into a prefix tree, for one forward and one backward pass.

Nodes lie in depth-first order. So node ``j`` is an ancestor of node ``i`` exactly when
``j <= i < end[j]``, and all that a block of nodes can see outside itself is its first node's path.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from torchrl_actprm.data.reply import Tokens
from torchrl_actprm.lm.attention import additive_mask

_BLOCK = {"cpu": 256, "cuda": 1024}


def common_length(a: Tokens, b: Tokens) -> int:
    size = min(len(a), len(b))
    differs = np.flatnonzero(np.asarray(a[:size]) != np.asarray(b[:size]))
    return int(differs[0]) if len(differs) else size


def split(sequences: Sequence[Tokens], budget: int, extra: Sequence[int] = ()) -> list[list[int]]:
    """Indices of the sequences, in groups whose trees have about ``budget`` tokens.

    A new tree must compute again the prefix that it shares with the last one. So a tree grows past
    the budget until that prefix is at most a quarter of it. ``extra`` has, for each sequence,
    the tokens of any side branches that must stay with it.
    """
    groups: list[list[int]] = []
    size, last = 0, ()  # type: tuple[int, Tokens]
    for index in sorted(range(len(sequences)), key=sequences.__getitem__):
        sequence = sequences[index]
        shared = common_length(last, sequence)
        branches = extra[index] if extra and sequence != last else 0
        new = len(sequence) - shared + branches
        if not groups or (new and size + new > budget and 4 * shared <= size):
            groups.append([])
            size, new = 0, len(sequence) + branches
        groups[-1].append(index)
        size, last = size + new, sequence
    return groups


class PackedTree:
    """The distinct prefixes of some sequences, and attention between them.

    Attributes:
        tokens: one a node.
        positions: each node's depth.
        paths: for each sequence, the node of each of its tokens.
    """

    def __init__(self, sequences: Sequence[Tokens]) -> None:
        self.tokens: list[int] = []
        self.positions: list[int] = []
        self.paths = [np.empty(0, dtype=np.int64)] * len(sequences)
        last, path = (), self.paths[0]  # type: tuple[Tokens, np.ndarray]
        order = sorted(range(len(sequences)), key=sequences.__getitem__)
        ends = []
        for index in order:
            sequence = sequences[index]
            shared = common_length(last, sequence)
            first = len(self.tokens)
            self.tokens += sequence[shared:]
            self.positions += range(shared, len(sequence))
            path = np.concatenate([path[:shared], np.arange(first, len(self.tokens))])
            self.paths[index], last = path, sequence
            ends.append(len(self.tokens))
        self._end = np.empty(len(self.tokens), dtype=np.int64)
        for index, end in zip(order, ends, strict=True):
            self._end[self.paths[index]] = end
        self._blocks: dict[int, list[tuple[Tensor, Tensor]]] = {}

    def _block(self, start: int, stop: int, window: int, like: Tensor) -> tuple[Tensor, Tensor]:
        """The nodes that a block of queries reads, and its mask over them."""
        queries = np.arange(start, stop)[:, None]
        keys = np.flatnonzero(self._end[:stop] > start)
        visible = (keys <= queries) & (queries < self._end[keys])
        if window:
            positions = np.asarray(self.positions)
            visible &= positions[queries] - positions[keys] < window
            read = visible.any(0)
            keys, visible = keys[read], visible[:, read]
        mask = additive_mask(torch.from_numpy(visible), like)
        return torch.from_numpy(keys).to(like.device), mask

    def attend(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int
    ) -> Tensor:
        size, total = _BLOCK.get(q.device.type, _BLOCK["cuda"]), len(self.tokens)
        if window not in self._blocks:
            self._blocks[window] = [
                self._block(start, min(start + size, total), window, q)
                for start in range(0, total, size)
            ]
        # Key heads become the batch, so that grouped queries share them without a copy.
        groups = q.shape[0] // k.shape[0]
        queries = q.unflatten(0, (-1, groups)).split(size, dim=2)
        outputs = []
        for query, (keys, mask) in zip(queries, self._blocks[window], strict=True):
            key, value = (
                x.index_select(1, keys)[:, None].expand(-1, groups, -1, -1) for x in (k, v)
            )
            output = scaled_dot_product_attention(query, key, value, mask, scale=scale)
            outputs.append(output.permute(2, 0, 1, 3))
        return torch.cat(outputs).flatten(1, 2)
