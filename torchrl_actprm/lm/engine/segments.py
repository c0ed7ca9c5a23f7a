"""Backpropagation through a prefix tree of any size, one segment of nodes at a time.

The keys, values and last hidden states that later segments read are held in a ``_SharedKV``.
Segments run last to first, each forward and backward once. A segment adds to the shared gradients
of the nodes that it read, and then backpropagates those of its own nodes, which are complete by
then. The gradient equals that of a single pass. Only the shared nodes are computed twice, and not
even those if the sampler's cache has them. A recurrent layer's state is shared in the same way, but
only after the nodes whose children lie in a later segment.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint

from torchrl_actprm.lm import memory
from torchrl_actprm.lm.engine.attention import Kernel, Recurrence, additive_mask, bucketed
from torchrl_actprm.lm.engine.cache import PrefixCache
from torchrl_actprm.lm.engine.chains import Chains
from torchrl_actprm.lm.engine.decoder import Decoder
from torchrl_actprm.lm.engine.tree import PackedTree

_BLOCK = {"cpu": 128, "cuda": 1024}
_KEPT_SCORES = 2**19  # In a block of one layer. More are computed again in the backward pass.


class _SharedKV:
    """The ``[heads, nodes, dim]`` states that several segments read, and their gradients."""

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


@dataclass(frozen=True)
class _GatherIndex:
    """Indices that gather keys or values: first from earlier segments, then from this one."""

    shared: _SharedKV
    slots: Tensor
    own: Tensor

    def gather(self, name: Hashable, states: Tensor) -> Tensor:
        own = states.index_select(1, self.own)
        if not len(self.slots):
            return own
        return torch.cat([self.shared.states[name].index_select(1, self.slots), own], 1)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, gather_index: _GatherIndex, name: Hashable) -> Tensor:
        ctx.source = gather_index, name, states.shape
        return gather_index.gather(name, states)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        gather_index, name, shape = ctx.source
        of_shared, own = gradient.split([len(gather_index.slots), len(gather_index.own)], 1)
        if len(gather_index.slots):
            gather_index.shared.add_gradient(name, gather_index.slots, of_shared)
        return gradient.new_zeros(shape).index_add_(1, gather_index.own, own), None, None


class Segment:
    """One forward pass over some of a tree's nodes, whose other ancestors are in ``shared``.

    ``forks`` has the recurrent states after the nodes at which segments meet.
    """

    def __init__(
        self,
        decoder: Decoder,
        tree: PackedTree,
        nodes: np.ndarray,
        shared: _SharedKV | None = None,
        forks: _SharedKV | None = None,
    ) -> None:
        self._forks = _SharedKV(nodes[:0]) if forks is None else forks
        self._decoder, self._tree, self._nodes = decoder, tree, nodes
        self._shared = _SharedKV(nodes[:0]) if shared is None else shared
        _, own, slots = np.intersect1d(nodes, self._shared.nodes, return_indices=True)
        self._shared_nodes, self._slots = self._tensor(own), self._tensor(slots)
        self._size = _BLOCK.get(decoder.device.type, _BLOCK["cuda"])
        self._blocks: dict[int, list[tuple[_GatherIndex, Tensor]]] = {}
        self._pending_gradients: list[tuple[Tensor, Tensor]] = []

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._decoder.device)

    def _gather_index(self, nodes: np.ndarray) -> tuple[_GatherIndex, np.ndarray]:
        """How to read these nodes, and the order in which they then come."""
        own = np.isin(nodes, self._nodes)
        slots = self._tensor(np.searchsorted(self._shared.nodes, nodes[~own]))
        gather_index = _GatherIndex(
            self._shared, slots, self._tensor(np.searchsorted(self._nodes, nodes[own]))
        )
        return gather_index, np.argsort(own, kind="stable")

    def _block(self, queries: np.ndarray, window: int, like: Tensor) -> tuple[_GatherIndex, Tensor]:
        keys, visible = self._tree.visible(queries, window)
        gather_index, order = self._gather_index(keys)
        visible = np.take(visible, order, 1)
        if padding := bucketed(len(keys), like.device) - len(keys):
            gather_index = replace(gather_index, own=pad(gather_index.own, (0, padding)))
            visible = np.pad(visible, ((0, 0), (0, padding)))
        return gather_index, additive_mask(torch.from_numpy(visible), like)

    def _exchange(self, shared: _SharedKV, name: Hashable, slots: Tensor, states: Tensor) -> None:
        """Without a graph, store these shared states. With one, take their gradient so far."""
        if not torch.is_grad_enabled():
            shared.write(name, slots, states)
        elif states.requires_grad:
            gradient = shared.gradients[name].index_select(1, slots).to(states.dtype)
            self._pending_gradients.append((states, gradient))

    def _settle(self, name: Hashable, states: Tensor) -> None:
        if len(self._slots):
            own = states.index_select(1, self._shared_nodes)
            self._exchange(self._shared, name, self._slots, own)

    @cached_property
    def _chains(self) -> tuple[Chains, Tensor, Tensor]:
        """With the slots in ``forks`` of the states that they read, and of those they keep."""
        nodes, forks = self._nodes, self._forks.nodes
        parents = self._tree.parents[nodes].tolist()
        chains = Chains(nodes.tolist(), parents, set(forks.tolist()), self._decoder.device)
        read, kept = (
            self._tensor(np.searchsorted(forks, n)) for n in (chains.sources, chains.kept)
        )
        return chains, read, kept

    def scan(
        self, name: Hashable, step: Recurrence, inputs: Sequence[Tensor], first: Tensor
    ) -> Tensor:
        (chains, read, slots), sources = self._chains, None
        if len(read):
            flat = self._forks.states[name].index_select(1, read)
            if torch.is_grad_enabled():
                flat.requires_grad_().register_hook(partial(self._forks.add_gradient, name, read))
            sources = flat.view(-1, *first.shape)
        outputs, kept = chains.scan(step, inputs, first, sources)
        if len(slots):
            self._exchange(self._forks, name, slots, kept.reshape(1, len(slots), -1))
        return outputs

    def attend(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, kernel: Kernel) -> Tensor:
        window = kernel.window
        if window not in self._blocks:
            starts = range(0, len(self._nodes), self._size)
            blocks = (self._nodes[start : start + self._size] for start in starts)
            self._blocks[window] = [self._block(block, window, q) for block in blocks]
        sources = {(layer, "keys"): k, (layer, "values"): v}
        for name, states in sources.items():
            self._settle(name, states)
        # Key heads become the batch, so that grouped queries share them without a copy.
        queries = q.unflatten(0, (len(k), -1)).split(self._size, dim=2)
        outputs = [
            _attention(query, sources, gather_index, mask, kernel).permute(2, 0, 1, 3)
            for query, (gather_index, mask) in zip(queries, self._blocks[window], strict=True)
        ]
        return torch.cat(outputs).flatten(1, 2)

    def forward(self, read: np.ndarray | None = None) -> Tensor:
        """The last hidden states of its nodes. If some are ``read``, the others may be wrong."""
        tree, nodes = self._tree, self._nodes
        rows = None if read is None else self._tensor(np.flatnonzero(np.isin(nodes, read)))
        self._hidden = self._decoder(self, tree.tokens[nodes], tree.positions[nodes], rows)
        self._settle("hidden", self._hidden[None])
        return self._hidden

    def hidden(self, nodes: np.ndarray) -> Tensor:
        """The last hidden states of distinct nodes, which may be those of earlier segments."""
        gather_index, order = self._gather_index(nodes)
        return _Gather.apply(self._hidden[None], gather_index, "hidden")[0, np.argsort(order)]

    def backward(self, loss: Tensor | None) -> None:
        """Backpropagate its own loss together with what later segments left."""
        roots = self._pending_gradients + ([] if loss is None else [(loss, torch.ones_like(loss))])
        self._pending_gradients = []
        del self._hidden
        if roots:
            torch.autograd.backward([root for root, _ in roots], [slope for _, slope in roots])


def _attention(
    query: Tensor,
    sources: dict[Any, Tensor],
    gather_index: _GatherIndex,
    mask: Tensor,
    kernel: Kernel,
) -> Tensor:
    sinks = None if kernel.sinks is None else kernel.sinks.view(*query.shape[:2], 1, 1)

    def by_scores(query: Tensor, *own: Tensor) -> Tensor:
        key, value = (
            _Gather.apply(states, gather_index, name)[:, None]
            for name, states in zip(sources, own, strict=True)
        )
        return kernel.by_scores(query, key, value, mask, sinks)

    if not kernel.is_fused(query, query.shape[1] * query.shape[2]):
        if torch.is_grad_enabled() and query.shape[:2].numel() * mask.numel() > _KEPT_SCORES:
            return checkpoint(by_scores, query, *sources.values(), use_reentrant=False)
        return by_scores(query, *sources.values())

    def spread(states: Tensor) -> Tensor:
        return states[:, None].expand(-1, query.shape[1], -1, -1)

    read = {
        name: spread(_Gather.apply(states, gather_index, name)) for name, states in sources.items()
    }
    key, value = read.values()
    if not (len(gather_index.slots) and torch.is_grad_enabled()):
        return kernel.fused(query, key, value, mask)
    # Each block of each layer would keep a copy of the long past. The backward pass reads it anew.
    names = {id(states): name for name, states in read.items()}
    own = {name: states.detach() for name, states in sources.items()}

    def pack(saved: Tensor) -> Any:
        return names.get(id(saved)) or saved.detach()

    def unpack(packed: Any) -> Tensor:
        return (
            packed
            if isinstance(packed, Tensor)
            else spread(gather_index.gather(packed, own[packed]))
        )

    with saved_tensors_hooks(pack, unpack):
        return kernel.fused(query, key, value, mask)


def _shared_nodes(tree: PackedTree, cuts: Sequence[int], read: Sequence[int] = ()) -> np.ndarray:
    """The ancestors of each segment's first node, and the ``read`` nodes with theirs."""
    wanted = np.union1d(np.asarray(read, dtype=np.int64), tree.parents[cuts[1:-1]])
    return tree.with_ancestors(wanted[wanted >= 0])


def _forks(tree: PackedTree, passes: Sequence[np.ndarray]) -> _SharedKV:
    """For the nodes that have a child in another pass."""
    parents = np.concatenate([np.setdiff1d(tree.parents[nodes], nodes) for nodes in passes])
    return _SharedKV(np.unique(parents[parents >= 0]))


@torch.no_grad()
def hidden_states(decoder: Decoder, tree: PackedTree, budget: int) -> Tensor:
    """The last hidden state of every node."""
    cuts = tree.cuts(budget)
    shared = _SharedKV(_shared_nodes(tree, cuts))
    forks = _forks(tree, passes := [np.arange(*ends) for ends in pairwise(cuts)])
    return torch.cat([Segment(decoder, tree, nodes, shared, forks).forward() for nodes in passes])


class SegmentedBackward:
    """The segments of a tree, for losses that each read the hidden states of some of its nodes.

    Args:
        decoder: makes one for each pass, since a backward pass uses up its adapter's graph.
        tree: the tokens.
        reads: for each loss, its nodes.
        budget: the most nodes in a segment.
    """

    def __init__(
        self,
        decoder: Callable[[], Decoder],
        tree: PackedTree,
        reads: Sequence[np.ndarray],
        budget: int,
    ) -> None:
        self._decoder, self._tree, self._budget = decoder, tree, budget
        self._read = np.concatenate(reads)
        self._cuts = cuts = tree.cuts(budget)
        # A loss belongs to the segment of its last node, and reads earlier nodes as shared ones.
        self._loss_segments = (
            np.searchsorted(cuts, [nodes.max() for nodes in reads], side="right") - 1
        )
        earlier = [
            nodes[nodes < cuts[h]] for nodes, h in zip(reads, self._loss_segments, strict=True)
        ]
        self._shared = _SharedKV(_shared_nodes(tree, cuts, np.concatenate(earlier).tolist()))
        self._missing = np.ones(len(self._shared.nodes), dtype=bool)

    @memory.out_of_memory_hint(memory.SHARED)
    def borrow(self, cache: PrefixCache) -> None:
        """Copy the shared states that a cache of the same weights holds already."""
        tree, nodes = self._tree, self._shared.nodes
        places = cache.find(
            nodes.tolist(), tree.parents[nodes].tolist(), tree.tokens[nodes].tolist()
        )
        slots = [slot for slot, place in enumerate(places) if place and self._missing[slot]]
        if slots:
            target = torch.tensor(slots, device=cache.device)
            for name, states in cache.read([place for s in slots if (place := places[s])]):
                self._shared.write(name, target, states.transpose(0, 1))
            self._missing[slots] = False

    def segments(
        self, precision: Callable[[], AbstractContextManager[object]]
    ) -> Iterator[tuple[list[int], Segment]]:
        """Each segment after its forward pass, with its losses. Call ``backward`` on every one."""
        missing = self._shared.nodes[self._missing]
        starts = range(0, len(missing), self._budget)
        ahead = [missing[start : start + self._budget] for start in starts]
        passes = [np.arange(*ends) for ends in pairwise(self._cuts)]
        forks = _forks(self._tree, ahead + passes)
        with memory.out_of_memory_hint(memory.SHARED), torch.no_grad(), precision():
            for nodes in ahead:
                Segment(self._decoder(), self._tree, nodes, self._shared, forks).forward(self._read)
            self._shared.make_room_for_gradients()
            forks.make_room_for_gradients()
        for index, nodes in reversed(list(enumerate(passes))):
            segment = Segment(self._decoder(), self._tree, nodes, self._shared, forks)
            with precision():
                segment.forward(self._read)
            yield np.flatnonzero(self._loss_segments == index).tolist(), segment
