"""Backpropagation through a prefix tree of any size, one segment of nodes at a time.

The keys, values and last hidden states that later segments read are held in a ``SharedKV``.
Segments run last to first, each forward and backward once. A segment adds to the shared gradients
of the nodes that it read, and then backpropagates those of its own nodes, which are complete by
then. The gradient equals that of a single pass. Only the shared nodes are computed twice, and not
even those if the sampler's cache has them. A recurrent layer's state is shared in the same way, but
only after the nodes whose children lie in a later segment.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cached_property, partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from torchrl_actprm.lm import memory
from torchrl_actprm.lm.engine.attention import Recurrence, bucketed
from torchrl_actprm.lm.engine.cache import PrefixCache
from torchrl_actprm.lm.engine.chains import Chains
from torchrl_actprm.lm.engine.decoder import Decoder
from torchrl_actprm.lm.engine.kernel import Kernel, Mask
from torchrl_actprm.lm.engine.shared import Selection, SharedKV
from torchrl_actprm.lm.engine.tree import PackedTree

_BLOCK = {"cpu": 128, "cuda": 1024}


class Segment:
    """One forward pass over some of a tree's nodes, whose other ancestors are in ``shared``.

    ``forks`` has the recurrent states after the nodes at which segments meet.
    """

    def __init__(
        self,
        decoder: Decoder,
        tree: PackedTree,
        nodes: np.ndarray,
        shared: SharedKV | None = None,
        forks: SharedKV | None = None,
    ) -> None:
        self._forks = SharedKV(nodes[:0]) if forks is None else forks
        self._decoder, self._tree, self._nodes = decoder, tree, nodes
        self._shared = SharedKV(nodes[:0]) if shared is None else shared
        _, own, slots = np.intersect1d(nodes, self._shared.nodes, return_indices=True)
        self._shared_nodes, self._slots = self._tensor(own), self._tensor(slots)
        self._rows = np.pad(nodes, (0, decoder.rows(len(nodes)) - len(nodes)), mode="edge")
        self._size = memory.size_on(decoder.device, _BLOCK)
        self._blocks: dict[int, list[tuple[Selection, Mask]]] = {}
        self._pending_gradients: list[tuple[Tensor, Tensor]] = []

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._decoder.device)

    def _block(self, queries: np.ndarray, window: int, like: Tensor) -> tuple[Selection, Mask]:
        keys, visible = self._tree.visible(queries, window)
        padding = bucketed(len(keys), like.device) - len(keys)
        selection = Selection(keys, self._nodes, self._shared, padding)
        visible = np.pad(np.take(visible, selection.order, 1), ((0, 0), (0, padding)))
        return selection, Mask.of(visible, like)

    def _exchange(self, shared: SharedKV, name: Hashable, slots: Tensor, states: Tensor) -> None:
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
        window, (q, k, v) = kernel.window, (states.transpose(0, 1) for states in (q, k, v))
        if window not in self._blocks:
            starts = range(0, len(self._rows), self._size)
            blocks = (self._rows[start : start + self._size] for start in starts)
            self._blocks[window] = [self._block(block, window, q) for block in blocks]
        sources: dict[Hashable, Tensor] = {(layer, "keys"): k, (layer, "values"): v}
        for name, states in sources.items():
            self._settle(name, states)
        # Key heads become the batch, so that grouped queries share them without a copy.
        queries = q.unflatten(0, (len(k), -1)).split(self._size, dim=2)
        sinks = None if kernel.sinks is None else kernel.sinks.view(len(k), -1, 1, 1)
        outputs = []
        for query, (selection, mask) in zip(queries, self._blocks[window], strict=True):
            with selection.borrowed(sources) as (keys, values):
                outputs.append(kernel(query, keys[:, None], values[:, None], mask, sinks))
        return torch.cat([output.permute(2, 0, 1, 3) for output in outputs]).flatten(1, 2)

    def forward(self, read: np.ndarray | None = None) -> Tensor:
        """The last hidden states of its nodes. If some are ``read``, the others may be wrong."""
        tree, rows, wanted = self._tree, self._rows, None
        if read is not None:
            is_read = np.isin(rows, read)
            count = self._decoder.rows(int(is_read.sum()))
            wanted = self._tensor(np.argsort(~is_read, kind="stable")[:count])
        hidden = self._decoder(self, tree.tokens[rows], tree.positions[rows], wanted)
        self._hidden = hidden[: len(self._nodes)]
        self._settle("hidden", self._hidden[None])
        return self._hidden

    def hidden(self, nodes: np.ndarray) -> Tensor:
        """The last hidden states of sorted nodes, which may be those of earlier segments."""
        selection = Selection(nodes, self._nodes, self._shared)
        return selection.read("hidden", self._hidden[None])[0, np.argsort(selection.order)]

    def backward(self, loss: Tensor | None) -> None:
        """Backpropagate its own loss together with what later segments left."""
        roots = self._pending_gradients + ([] if loss is None else [(loss, torch.ones_like(loss))])
        self._pending_gradients = []
        del self._hidden
        if roots:
            torch.autograd.backward([root for root, _ in roots], [slope for _, slope in roots])


def _shared_nodes(tree: PackedTree, cuts: Sequence[int], read: Sequence[int] = ()) -> np.ndarray:
    """The ancestors of each segment's first node, and the ``read`` nodes with theirs."""
    wanted = np.union1d(np.asarray(read, dtype=np.int64), tree.parents[cuts[1:-1]])
    return tree.with_ancestors(wanted[wanted >= 0])


def _forks(tree: PackedTree, passes: Sequence[np.ndarray]) -> SharedKV:
    """For the nodes that have a child in another pass."""
    parents = np.concatenate([np.setdiff1d(tree.parents[nodes], nodes) for nodes in passes])
    return SharedKV(np.unique(parents[parents >= 0]))


@torch.no_grad()
def hidden_states(decoder: Decoder, tree: PackedTree, budget: int) -> Tensor:
    """The last hidden state of every node."""
    cuts = tree.cuts(budget)
    shared = SharedKV(_shared_nodes(tree, cuts))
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
        self._shared = SharedKV(_shared_nodes(tree, cuts, np.concatenate(earlier).tolist()))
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
