"""The tensors behind the prefix cache, and attention over them.

Each layer has one ``[lanes, heads, slots, dim]`` buffer of keys and one of values. A lane holds one
prompt and then all of its branches, so lanes attend in a batch and a branch is only a mask.
"""

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from operator import itemgetter

import numpy as np
import torch
from torch import Tensor, nn

from torchrl_actprm.lm.engine.attention import Recurrence, bucketed
from torchrl_actprm.lm.engine.chains import Chains, RecurrentStates
from torchrl_actprm.lm.engine.kernel import Kernel, Mask
from torchrl_actprm.lm.memory import size_on

CacheSlot = tuple[int, int]  # A lane and a slot.
_QUERY_BLOCK = {"cpu": 128, "cuda": 256}
_MOST_SPARE = 256  # Slots.
# What one more attention call costs, in pairs of a query and a key.
_CALL_COST = {"cpu": 1_500, "cuda": 200_000}


@dataclass(slots=True)
class TokenRequest:
    """A token to compute in ``lane``, where it sees the first ``trunk`` slots and its ``branch``.

    Its results go to every one of ``places``, since other lanes may share it.
    """

    token: int
    lane: int
    trunk: int
    branch: Sequence[int]
    node: int
    parent: int
    places: list[CacheSlot] = field(default_factory=list)

    @property
    def position(self) -> int:
        return self.trunk + len(self.branch) - 1

    @property
    def reach(self) -> int:
        return max(self.trunk, max(self.branch, default=0) + 1)

    def mark_visible(self, slots: np.ndarray, window: int) -> None:
        first = max(0, self.position + 1 - window) if window else 0
        slots[0] = False
        slots[first : self.trunk] = True
        if self.branch:
            slots[self.branch[max(0, first - self.trunk) :]] = True


class KVBuffers:
    """Growing buffers, allocated when first written, since their shapes differ by layer."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.buffers: dict[Hashable, Tensor] = {}
        self.shape = (0, 0)

    def reserve(self, lanes: int, slots: int) -> None:
        old_lanes, old_slots = self.shape
        if slots > old_slots:
            slots = bucketed(-(-(slots + min(slots // 8, _MOST_SPARE)) // 64) * 64, self.device)
        self.shape = (max(lanes, old_lanes), max(slots, old_slots))
        if self.shape != (old_lanes, old_slots):
            for name, old in self.buffers.items():
                self.buffers[name] = self._allocate(old, old.shape[1], old.shape[3])
                self.buffers[name][:old_lanes, :, :old_slots] = old

    def _allocate(self, like: Tensor, heads: int, dim: int) -> Tensor:
        # Zeros, because masking a stray NaN would not hide it.
        return like.new_zeros(self.shape[0], heads, self.shape[1], dim)

    def index(self, places: Sequence[CacheSlot]) -> tuple[Tensor, slice, Tensor]:
        lanes, slots = torch.tensor(places, device=self.device).unbind(1)
        return lanes, slice(None), slots

    def write(self, name: Hashable, index: tuple[Tensor, slice, Tensor], values: Tensor) -> Tensor:
        """Store ``[places, heads, dim]`` values, and return the whole buffer."""
        if name not in self.buffers:
            self.buffers[name] = self._allocate(values, *values.shape[1:])
        self.buffers[name][index] = values
        return self.buffers[name]

    def copy(self, sources: Sequence[CacheSlot], targets: Sequence[CacheSlot]) -> None:
        """All are read before any is written, so the two may overlap."""
        if sources:
            source, target = self.index(sources), self.index(targets)
            for buffer in self.buffers.values():
                buffer[target] = buffer[source]


@dataclass
class _Block:
    """One attention call: some requests in each of a run of lanes, padded to a rectangle."""

    rows: dict[int, list[int]]
    width: int
    reach: int
    useful: int

    @property
    def lanes(self) -> slice:
        return slice(next(iter(self.rows)), next(reversed(self.rows)) + 1)

    def absorb(self, lane: int, other: "_Block", call_cost: int) -> bool:
        width, reach = max(self.width, other.width), max(self.reach, other.reach)
        padded = (lane + 1 - self.lanes.start) * width * reach
        useful = self.useful + other.useful
        if lane < self.lanes.stop or padded > 1.25 * useful + call_cost * len(self.rows):
            return False
        self.rows |= other.rows
        self.width, self.reach, self.useful = width, reach, useful
        return True


def _blocks(requests: Sequence[TokenRequest], device: torch.device) -> list[_Block]:
    size, call_cost = size_on(device, _QUERY_BLOCK), size_on(device, _CALL_COST)
    blocks: list[_Block] = []
    order = sorted(range(len(requests)), key=lambda index: requests[index].lane)
    for lane, members in groupby(order, key=lambda index: requests[index].lane):
        indices = list(members)
        for start in range(0, len(indices), size):
            row = indices[start : start + size]
            reach = max(requests[index].reach for index in row)
            block = _Block({lane: row}, len(row), reach, len(row) * reach)
            if not (blocks and blocks[-1].absorb(lane, block, call_cost)):
                blocks.append(block)
    return blocks


def lined_up(mask: Mask, groups: int) -> Mask:
    """A mask of ``[lanes, width, slots]``, for ``groups`` query heads to each key head."""
    return mask._replace(bias=mask.bias.repeat(1, groups, 1)[:, None])


def attend_by_lane(q: Tensor, keys: Tensor, values: Tensor, mask: Mask, kernel: Kernel) -> Tensor:
    """The queries and the outputs are ``[lanes * width, heads, dim]``."""
    lanes, width, heads = len(keys), len(q) // len(keys), q.shape[1]
    # The query heads that share a key head line up as further queries of it.
    shape = keys.shape[1], heads // keys.shape[1] * width
    sinks = kernel.sinks
    sinks = sinks if sinks is None else sinks[:, None].expand(-1, width).reshape(*shape, 1)
    q = q.view(lanes, width, heads, -1).transpose(1, 2).reshape(lanes, *shape, -1)
    output = kernel(q, keys, values, mask, sinks)
    return output.reshape(lanes, heads, width, -1).transpose(1, 2).flatten(0, 1)


def _picker(rows: Sequence[int] | np.ndarray, device: torch.device) -> Callable[[Tensor], Tensor]:
    """A function that takes these rows of a tensor, with no copy if they are neighbours."""
    if (np.diff(rows) == 1).all():
        return itemgetter(slice(int(rows[0]), int(rows[-1]) + 1))
    return partial(torch.index_select, dim=0, index=torch.as_tensor(rows, device=device))


class DecodeBatch:
    """One forward pass: stores the requests' keys and values, and attends over their lanes.

    Any ``rows`` beyond the requests are dummies.
    """

    def __init__(self, lanes: KVBuffers, requests: Sequence[TokenRequest], rows: int) -> None:
        self._lanes, self._requests = lanes, requests
        device = lanes.device
        self._targets = lanes.index([place for request in requests for place in request.places])
        sources = [index for index, request in enumerate(requests) for _ in request.places]
        self._sources = _picker(sources, device)
        self._blocks = _blocks(requests, device)
        for block in self._blocks:
            block.reach = bucketed(block.reach, device)
        self._masks: dict[tuple[int, int], list[Mask]] = {}
        self._queries: list[Callable[[Tensor], Tensor]] = []
        outputs, offset = np.zeros(rows, dtype=np.int64), 0
        for block in self._blocks:
            grid = np.zeros((block.lanes.stop - block.lanes.start, block.width), dtype=np.int64)
            for lane, row in block.rows.items():
                line = lane - block.lanes.start
                grid[line, : len(row)] = row
                outputs[row] = offset + line * block.width + np.arange(len(row))
            self._queries.append(_picker(grid.ravel(), device))
            offset += grid.size
        self._outputs = _picker(outputs, device)

    def carry_states(self, states: RecurrentStates, wanted: Collection[int]) -> None:
        """For a model with recurrent layers: go on from ``states``, and add the ``wanted`` ones."""
        nodes, parents = zip(*((r.node, r.parent) for r in self._requests), strict=True)
        self._chains = Chains(nodes, parents, wanted, device := self._lanes.device)
        states.add(self._chains.kept)
        rows = (states.rows(each) for each in (self._chains.sources, self._chains.kept))
        self._read, self._written = (
            torch.tensor(r, dtype=torch.int64, device=device) for r in rows
        )
        self._states = states

    def scan(
        self, name: Hashable, step: Recurrence, inputs: Sequence[Tensor], first: Tensor
    ) -> Tensor:
        outputs, kept = self._chains.scan(step, inputs, first, self._states.read(name, self._read))
        self._states.write(name, self._written, kept)
        return outputs

    def store(self, name: Hashable, values: Tensor) -> Tensor:
        """Write ``[requests, heads, dim]`` values to their places, and return the buffer."""
        return self._lanes.write(name, self._targets, self._sources(values))

    def _mask(self, block: _Block, window: int, groups: int, like: Tensor) -> Mask:
        lanes = block.lanes
        visible = np.zeros((lanes.stop - lanes.start, block.width, block.reach), dtype=bool)
        visible[..., 0] = True  # Padding must see something, or its softmax is NaN.
        for lane, row in block.rows.items():
            for line, index in zip(visible[lane - lanes.start], row, strict=False):
                self._requests[index].mark_visible(line, window)
        return lined_up(Mask.of(visible, like), groups)

    def attend(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, kernel: Kernel) -> Tensor:
        keys = self.store((layer, "keys"), k)
        values = self.store((layer, "values"), v)
        window, groups = kernel.window, q.shape[1] // k.shape[1]
        if (window, groups) not in self._masks:
            self._masks[window, groups] = [self._mask(b, window, groups, q) for b in self._blocks]
        outputs = []
        masks = self._masks[window, groups]
        for block, pick, mask in zip(self._blocks, self._queries, masks, strict=True):
            seen = (block.lanes, slice(None), slice(block.reach))
            outputs.append(attend_by_lane(pick(q), keys[seen], values[seen], mask, kernel))
        return self._outputs(torch.cat(outputs) if outputs[1:] else outputs[0])
