"""Recurrences along a tree: a state is carried down each unbranched run, and forked at its end."""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence
from itertools import count

import numpy as np
import torch
from torch import Tensor

from torchrl_actprm.lm.engine.attention import Recurrence

ROOT = -1


class Chains:
    """The nodes of one forward pass as unbranched runs, in batches that can be computed in order.

    Args:
        nodes: their names, parents first.
        parents: each one's, or ``ROOT``. It may lie outside the pass.
        wanted: the nodes after which the state is needed later.
        device: of the inputs.

    Attributes:
        sources: the parents outside the pass, whose states :meth:`scan` must be given.
        kept: the nodes of the pass whose states it returns.
    """

    def __init__(
        self,
        nodes: Sequence[int],
        parents: Sequence[int],
        wanted: Collection[int],
        device: torch.device,
    ) -> None:
        self.sources = sorted(set(parents) - set(nodes) - {ROOT})
        self.kept = [node for node in nodes if node in wanted]
        children, chain_of = Counter(parents), dict[int, tuple[int, list[int]]]()
        chains: list[tuple[int, list[int]]] = []
        for row, (node, parent) in enumerate(zip(nodes, parents, strict=True)):
            level, rows = chain_of.get(parent, (-1, []))
            if not rows or children[parent] > 1 or parent in wanted:
                chains.append((level := level + 1, rows := []))
            rows.append(row)
            chain_of[node] = level, rows
        alike = defaultdict(list)
        for level, rows in chains:  # Chains of about one length share a batch, to pad little.
            alike[level, len(rows).bit_length()].append(rows)

        # States are numbered in the order in which ``scan`` comes to have them.
        number = {node: index for index, node in enumerate([ROOT, *self.sources])}
        order, offset, self._batches = np.empty(len(nodes), dtype=np.int64), 0, []
        for _, batch in sorted(alike.items()):
            grid = np.full((len(batch), max(map(len, batch))), len(nodes))  # A row of zeros.
            for line, rows in zip(grid, batch, strict=True):
                line[: len(rows)] = rows
                order[rows] = offset + np.arange(len(rows))
                offset += len(line)
                number[nodes[rows[-1]]] = len(number)
            starts = [number[parents[rows[0]]] for rows in batch]
            arrays = grid, list(map(len, batch)), starts
            self._batches.append([torch.as_tensor(each, device=device) for each in arrays])
        self._order = torch.as_tensor(order, device=device)
        self._kept = torch.tensor([number[n] for n in self.kept], dtype=torch.int64, device=device)

    def scan(
        self, step: Recurrence, inputs: Sequence[Tensor], first: Tensor, sources: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Each node's output, and the states after the ``kept`` nodes."""
        padded = [torch.cat([each, torch.zeros_like(each[:1])]) for each in inputs]
        states = first[None] if sources is None else torch.cat([first[None], sources])
        outputs = []
        for grid, lengths, starts in self._batches:
            output, ends = step([each[grid] for each in padded], lengths, states[starts])
            outputs.append(output.flatten(0, 1))
            states = torch.cat([states, ends.to(states.dtype)])
        return torch.cat(outputs)[self._order], states[self._kept]


class RecurrentStates:
    """The states of every recurrent layer after a few nodes of a cache."""

    def __init__(self) -> None:
        self._rows: dict[int, int] = {}
        self._buffers: dict[Hashable, Tensor] = {}

    def __contains__(self, node: int) -> bool:
        return node in self._rows

    def keep_only(self, nodes: Collection[int]) -> None:
        self._rows = {node: row for node, row in self._rows.items() if node in nodes}

    def drop(self, nodes: Iterable[int]) -> None:
        for node in nodes:
            self._rows.pop(node, None)

    def add(self, nodes: Sequence[int]) -> None:
        """Give the new ones among these nodes the first free rows."""
        taken = set(self._rows.values())
        free = (row for row in count() if row not in taken)
        self._rows |= {node: next(free) for node in nodes if node not in self._rows}

    def rows(self, nodes: Sequence[int]) -> list[int]:
        return [self._rows[node] for node in nodes]

    def read(self, name: Hashable, rows: Tensor) -> Tensor | None:
        return self._buffers[name][rows] if len(rows) else None

    def write(self, name: Hashable, rows: Tensor, states: Tensor) -> None:
        old = self._buffers.get(name, states[:0])
        if (missing := max(self._rows.values(), default=0) + 1 - len(old)) > 0:
            self._buffers[name] = torch.cat([old, states.new_zeros(missing, *states.shape[1:])])
        self._buffers[name][rows] = states
