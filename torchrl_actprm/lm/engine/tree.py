"""Sequences packed into a prefix tree.

Nodes lie in depth-first order. So node ``j`` is an ancestor of node ``i`` exactly when
``j <= i < end[j]``, and all that a block of nodes can see outside itself is its first node's path.
"""

from collections.abc import Sequence

import numpy as np

from torchrl_actprm.data.reply import Tokens


def common_length(a: Tokens, b: Tokens) -> int:
    size = min(len(a), len(b))
    differs = np.flatnonzero(np.asarray(a[:size]) != np.asarray(b[:size]))
    return int(differs[0]) if len(differs) else size


def split_groups(groups: Sequence[Sequence[Tokens]], limit: int | None) -> list[list[int]]:
    """Indices of whole groups, in parts whose trees have at most ``limit`` tokens, or one context.

    A group joins a full part if it adds little to it, as the next turn of an episode does.
    """
    if limit is None or sum(len(sequence) for group in groups for sequence in group) <= limit:
        return [list(range(len(groups)))]
    parts: list[list[int]] = []
    size, last = 0, ()  # type: tuple[int, Tokens]
    for index in sorted(range(len(groups)), key=lambda i: min(groups[i], default=())):
        longest = max(groups[index], key=len, default=())
        new = len(longest) - common_length(last, longest)
        if not parts or (size + new > limit and 4 * new > len(longest)) or size > 2 * limit:
            parts.append([])
            size, new = 0, len(longest)
        parts[-1].append(index)
        size, last = size + new, longest
    return [sorted(part) for part in parts]


class PackedTree:
    """The distinct prefixes of some sequences.

    Attributes:
        tokens: one a node.
        positions: each node's depth.
        parents: each node's parent, or -1.
        paths: for each sequence, the node of each of its tokens.
    """

    def __init__(self, sequences: Sequence[Tokens]) -> None:
        tokens: list[int] = []
        positions: list[int] = []
        self.paths = [np.empty(0, dtype=np.int64)] * len(sequences)
        last, path = (), self.paths[0]  # type: tuple[Tokens, np.ndarray]
        order = sorted(range(len(sequences)), key=sequences.__getitem__)
        ends = []
        for index in order:
            sequence = sequences[index]
            shared, first = common_length(last, sequence), len(tokens)
            tokens += sequence[shared:]
            positions += range(shared, len(sequence))
            path = np.concatenate([path[:shared], np.arange(first, len(tokens))])
            self.paths[index], last = path, sequence
            ends.append(len(tokens))
        self.tokens, self.positions = np.asarray(tokens), np.asarray(positions)
        self.parents = np.full(len(tokens), -1)
        self._end = np.empty(len(tokens), dtype=np.int64)
        for index, end in zip(order, ends, strict=True):
            path = self.paths[index]
            self._end[path], self.parents[path[1:]] = end, path[:-1]

    def __len__(self) -> int:
        return len(self.tokens)

    def with_ancestors(self, nodes: np.ndarray) -> np.ndarray:
        """These sorted nodes and all their ancestors, sorted."""
        following = np.append(nodes, len(self))[np.searchsorted(nodes, np.arange(len(self)))]
        return np.flatnonzero(following < self._end)

    def visible(self, queries: np.ndarray, window: int) -> tuple[np.ndarray, np.ndarray]:
        """The nodes that some sorted nodes attend to, and which of them each one does."""
        keys, queries = self.with_ancestors(queries), queries[:, None]
        visible = (keys <= queries) & (queries < self._end[keys])
        if not window:
            return keys, visible
        visible &= self.positions[queries] - self.positions[keys] < window
        read = visible.any(0)
        return keys[read], visible[:, read]

    def cuts(self, budget: int) -> list[int]:
        """The borders of runs of at most ``budget`` nodes, where possible at a branch's start."""
        starts = np.flatnonzero(self.parents != np.arange(len(self)) - 1)
        cuts = [len(self)]
        while cuts[-1] > budget:  # From the end, since the last run needs no pass beforehand.
            earliest = cuts[-1] - budget
            near = starts[(earliest <= starts) & (starts <= earliest + budget // 2)]
            cuts.append(int(near[0]) if len(near) else earliest)
        return [0, *reversed(cuts)]
