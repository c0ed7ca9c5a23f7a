"""The states that several segments of a tree read, and reading them together with one's own."""

from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks


class SharedKV:
    """The ``[heads, nodes, dim]`` states of some sorted nodes, and their gradients."""

    def __init__(self, nodes: np.ndarray) -> None:
        self.nodes = nodes
        self.states: dict[Hashable, Tensor] = {}
        self.gradients: dict[Hashable, Tensor] = {}

    def make_room_for_gradients(self) -> None:
        for name, states in self.states.items():
            dtype = torch.promote_types(states.dtype, torch.float32)
            self.gradients[name] = torch.zeros_like(states, dtype=dtype)

    def write(self, name: Hashable, slots: Tensor, states: Tensor) -> None:
        if name not in self.states:
            self.states[name] = states.new_empty(len(states), len(self.nodes), states.shape[2])
        self.states[name][:, slots] = states

    def add_gradient(self, name: Hashable, slots: Tensor, gradient: Tensor) -> None:
        self.gradients[name].index_add_(1, slots, gradient.to(self.gradients[name].dtype))


def _runs(places: np.ndarray) -> list[slice]:
    runs = np.split(places, np.flatnonzero(np.diff(places) != 1) + 1)
    return [slice(int(run[0]), int(run[-1]) + 1) for run in runs if len(run)]


class Selection:
    """Some nodes, first those of earlier segments and then a segment's own, and then any padding.

    A node's ancestors lie in a few runs of neighbours, which are copied whole.

    Args:
        nodes: the sorted nodes to read.
        own: the segment's nodes.
        shared: it has the others.
        padding: how many copies of the first node follow. They get no gradient.

    Attributes:
        order: the order in which ``nodes`` are read.
    """

    def __init__(
        self, nodes: np.ndarray, own: np.ndarray, shared: SharedKV, padding: int = 0
    ) -> None:
        is_own = np.isin(nodes, own)
        self.order = np.argsort(is_own, kind="stable")
        self._shared, self._padding = shared, padding
        self._earlier = _runs(np.searchsorted(shared.nodes, nodes[~is_own]))
        self._own = _runs(np.searchsorted(own, nodes[is_own]))

    def gather(self, name: Hashable, states: Tensor) -> Tensor:
        parts = [self._shared.states[name][:, run] for run in self._earlier]
        parts += [states[:, run] for run in self._own]
        return torch.cat([*parts, parts[0][:, :1].expand(-1, self._padding, -1)], 1)

    def scatter(self, name: Hashable, gradient: Tensor, shape: torch.Size) -> Tensor:
        """Add to the shared states' gradient, and return that of the segment's own."""
        sizes = [run.stop - run.start for run in self._earlier + self._own]
        parts, own = iter(gradient.split([*sizes, self._padding], 1)), gradient.new_zeros(shape)
        for run in self._earlier:
            self._shared.gradients[name][:, run].add_(next(parts))
        for run in self._own:
            own[:, run] = next(parts)
        return own

    def read(self, name: Hashable, states: Tensor) -> Tensor:
        """The nodes' states of one kind, of which the segment has ``states``."""
        return _Read.apply(states, self, name)

    @contextmanager
    def borrowed(self, sources: Mapping[Hashable, Tensor]) -> Iterator[list[Tensor]]:
        """Read these kinds of state for operations whose backward pass will read them anew.

        Otherwise each block of each layer would keep a copy of the long past.
        """
        read = [self.read(name, states) for name, states in sources.items()]
        names = {id(each.untyped_storage()): name for name, each in zip(sources, read, strict=True)}
        own = {name: states.detach() for name, states in sources.items()}

        def pack(saved: Tensor) -> Any:
            if (name := names.get(id(saved.untyped_storage()))) is None:
                return saved.detach()
            return name, saved.shape, saved.stride(), saved.storage_offset()

        def unpack(packed: Any) -> Tensor:
            if isinstance(packed, Tensor):
                return packed
            name, *layout = packed
            return self.gather(name, own[name]).as_strided(*layout)

        with saved_tensors_hooks(pack, unpack) if self._earlier else nullcontext():
            yield read


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, selection: Selection, name: Hashable) -> Tensor:
        ctx.source = selection, name, states.shape
        return selection.gather(name, states)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        selection, name, shape = ctx.source
        return selection.scatter(name, gradient, shape), None, None
