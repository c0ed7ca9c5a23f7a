"""A KV cache addressed by token prefix, in which each distinct prefix is computed once.

The cache holds exactly the sequences of the last call, so it needs no eviction and no episode ids:
whatever a new call shares with them is reused, even if history was rewritten in between.

A recurrent layer has one large state and not one a token. It is kept only where a later call is
likely to branch off, and a call that branches elsewhere computes again from the last one before.
"""

from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count

from torch import Tensor

from torchrl_actprm.data.reply import Tokens
from torchrl_actprm.lm.engine.attention import bucketed
from torchrl_actprm.lm.engine.chains import ROOT, RecurrentStates
from torchrl_actprm.lm.engine.decoder import Decoder
from torchrl_actprm.lm.engine.kv_buffers import CacheSlot, DecodeBatch, KVBuffers, TokenRequest
from torchrl_actprm.lm.engine.static import StaticDecode
from torchrl_actprm.lm.memory import size_on
from torchrl_actprm.lm.spans import TokenCount

_NEAR_THE_END = 8  # A prompt ends in a few tokens that the next one may lack.
_TOKENS_A_PASS = {"cpu": 1024, "cuda": 4096}
_STEPS_A_SHAPE = 32


@dataclass
class _Lane:
    """A prompt's nodes and then those of its branches, by slot. A node names a token prefix."""

    nodes: list[int]
    trunk: int
    index: int = -1
    branch_slots: dict[int, int] = field(default_factory=dict)


@dataclass
class Branch:
    """A continuation of a prompt, and the slots that its tokens have in the prompt's lane."""

    lane: _Lane
    slots: list[int] = field(default_factory=list)

    def place(self, length: int) -> CacheSlot:
        """Where the state after the prompt and ``length`` tokens of the branch lies."""
        return self.lane.index, self.slots[length - 1] if length else self.lane.trunk - 1

    @property
    def tip(self) -> CacheSlot:
        return self.place(len(self.slots))


class PrefixCache:
    """Keys, values and last hidden states under one set of weights."""

    def __init__(self, decoder: Decoder, tokens: TokenCount, *, recurrent: bool) -> None:
        self._states = RecurrentStates() if recurrent else None
        self._forks: set[int] = set()
        self._static: StaticDecode | None = None
        self._fixed: tuple[int, bool] | None = None
        self._decoder, self._count = decoder, tokens
        self.device, self._store = decoder.device, KVBuffers(decoder.device)
        self._ids = count()
        self._children: dict[tuple[int, int], int] = {}
        self._lanes: list[_Lane] = []

    def open(self, sequences: Sequence[tuple[Tokens, Tokens]]) -> list[Branch]:
        """Hold these prompts and continuations, and no others, computing only what is new."""
        self._static = self._fixed = None
        old_children, old_lanes = self._children, self._lanes
        # Until the new states exist nothing counts as cached, in case this call is interrupted.
        self._children, self._lanes = {}, []
        children: dict[tuple[int, int], int] = {}

        def walk(node: int, tokens: Tokens) -> list[int]:
            path = []
            for token in tokens:
                edge = (node, token)
                if edge not in children:
                    children[edge] = old_children[edge] if edge in old_children else next(self._ids)
                path.append(node := children[edge])
            return path

        lanes = {p: _Lane(walk(ROOT, p), len(p)) for p in dict.fromkeys(p for p, _ in sequences)}
        cached = _places(old_lanes)
        _assign(list(lanes.values()), cached)
        paths = [walk(lanes[prompt].nodes[-1], tokens) for prompt, tokens in sequences]
        if self._states is not None:
            trunks = [lanes[prompt].nodes for prompt, _ in sequences]
            self._plan_states(self._states, trunks, paths, children, cached)
        held = {lane.index: lane.nodes for lane in old_lanes}
        requests: dict[int, TokenRequest] = {}
        sources, targets = [], []

        def need(lane: _Lane, slot: int, token: int, branch: Sequence[int] = ()) -> None:
            node, before = lane.nodes[slot], held.get(lane.index, ())
            if node not in cached:
                if node not in requests:
                    trunk = min(slot + 1, lane.trunk)
                    above = branch[-2] if len(branch) > 1 else trunk - 1 if branch else slot - 1
                    parent = lane.nodes[above] if above >= 0 else ROOT
                    requests[node] = TokenRequest(token, lane.index, trunk, [*branch], node, parent)
                requests[node].places.append((lane.index, slot))
            elif slot >= len(before) or before[slot] != node:
                sources.append(cached[node])
                targets.append((lane.index, slot))

        for prompt, lane in lanes.items():
            for slot, token in enumerate(prompt):
                need(lane, slot, token)
        branches = [Branch(lanes[prompt]) for prompt, _ in sequences]
        for branch, (_, tokens), path in zip(branches, sequences, paths, strict=True):
            for token, node in zip(tokens, path, strict=True):
                if _grow(branch, node):
                    need(branch.lane, branch.slots[-1], token, branch.slots)
        self._reserve(list(lanes.values()))
        self._store.copy(sources, targets)
        self._compute(list(requests.values()), self._forks)
        self._children, self._lanes = children, list(lanes.values())
        return branches

    def _plan_states(
        self,
        states: RecurrentStates,
        trunks: Sequence[list[int]],
        branches: Sequence[list[int]],
        children: dict[tuple[int, int], int],
        cached: dict[int, CacheSlot],
    ) -> None:
        """Choose the nodes that keep a state, and take from ``cached`` those to compute again."""
        forks = {node for node, ways in Counter(p for p, _ in children).items() if ways > 1}
        earliest, stale = set(), set()
        for trunk, branch in zip(trunks, branches, strict=True):
            path = trunk + branch
            forks |= {path[-1], trunk[-1], *trunk[-_NEAR_THE_END - 1 : -_NEAR_THE_END]}
            known = next((at for at, node in enumerate(path) if node not in cached), len(path))
            held = [at for at in range(known) if path[at] in states]
            earliest |= {path[at] for at in held[:1]}
            if known and (known < len(path) or not branch):  # A bare prompt will be extended.
                forks.add(path[known - 1])
                stale.update(path[held[-1] + 1 if held else 0 : known])
            forks |= {path[at] for at in held[-1:]}
        states.keep_only((forks | earliest | self._forks) & cached.keys() & set(children.values()))
        self._forks = forks
        for node in stale:
            del cached[node]

    def size_for(self, lanes: int, slots: int) -> int:
        """The tokens for which the buffers would have room, once they hold this shape too."""
        return max(lanes, self._store.shape[0]) * max(slots, self._store.shape[1])

    def fix_shapes(self, width: int, *, graph: bool) -> None:
        """Until the next ``open``, let every step have ``width`` rows a lane."""
        self._fixed = width, graph

    def extend(self, branches: Sequence[Branch], tokens: Sequence[int]) -> None:
        """Add one token to each branch. Branches that still agree go on sharing."""
        children, lanes = self._children, self._lanes
        self._children, self._lanes = {}, []
        requests = []
        for branch, token in zip(branches, tokens, strict=True):
            lane = branch.lane
            edge = (lane.nodes[branch.tip[1]], token)
            if _grow(branch, node := children.setdefault(edge, next(self._ids))):
                place = lane.index, lane.trunk, branch.slots
                requests.append(TokenRequest(token, *place, node, edge[0], [branch.tip]))
        if self._fixed is not None:
            self._static_step(lanes, *self._fixed).run(requests)
            self._count.computed += len(requests)
        else:
            self._reserve(lanes)
            self._compute(requests, {request.node for request in requests})
        if self._states is not None:
            tips = {branch.lane.nodes[branch.tip[1]] for branch in branches}
            self._states.drop({request.parent for request in requests} - self._forks - tips)
        self._children, self._lanes = children, lanes

    def _static_step(self, lanes: Sequence[_Lane], width: int, graph: bool) -> StaticDecode:
        slots = max(len(lane.nodes) for lane in lanes) + 1  # One is for the dummies.
        if self._static is None or self._static.reach < slots:
            count = max(lane.index for lane in lanes) + 1
            reach = bucketed(slots + _STEPS_A_SHAPE * width, self._store.device)
            self._static = None  # Its graph would hold memory meanwhile.
            self._store.reserve(count, reach)
            self._static = StaticDecode(
                self._decoder, self._store, (count, width, reach), graph=graph
            )
        return self._static

    def hidden(self, places: Sequence[CacheSlot]) -> Tensor:
        """The last hidden states at these places, as ``[places, hidden]``."""
        return self._store.buffers["hidden"][self._store.index(places)][:, 0]

    def find(
        self, names: Sequence[int], parents: Sequence[int], tokens: Sequence[int]
    ) -> list[CacheSlot | None]:
        """Where the nodes of another tree are held, if they are. Parents come first, or are -1."""
        own: dict[int, int | None] = {-1: ROOT}
        for name, parent, token in zip(names, parents, tokens, strict=True):
            node = own[parent]
            own[name] = None if node is None else self._children.get((node, token))
        places = _places(self._lanes)
        return [None if (node := own[name]) is None else places[node] for name in names]

    def read(self, places: Sequence[CacheSlot]) -> Iterator[tuple[Hashable, Tensor]]:
        """Each kind of state at these places, as ``[places, heads, dim]``."""
        index = self._store.index(places)
        return ((name, buffer[index]) for name, buffer in self._store.buffers.items())

    def _reserve(self, lanes: Sequence[_Lane]) -> None:
        slots = max(len(lane.nodes) for lane in lanes)
        self._store.reserve(max(lane.index for lane in lanes) + 1, slots)

    def _compute(self, requests: Sequence[TokenRequest], forks: Collection[int]) -> None:
        """Parents come before their children, so the requests can be batched in any sizes."""
        size = size_on(self.device, _TOKENS_A_PASS)
        for start in range(0, len(requests), size):
            part = requests[start : start + size]
            step = DecodeBatch(self._store, part, rows := self._decoder.rows(len(part)))
            if self._states is not None:
                later = {request.parent for request in requests[start + size :]}
                step.carry_states(self._states, {*forks, *later & {r.node for r in part}})
            filled = [*part, *[part[0]] * (rows - len(part))]
            tokens, positions = zip(*((r.token, r.position) for r in filled), strict=True)
            step.store("hidden", self._decoder(step, tokens, positions)[:, None])
        self._count.computed += len(requests)


def _places(lanes: Sequence[_Lane]) -> dict[int, CacheSlot]:
    return {node: (lane.index, slot) for lane in lanes for slot, node in enumerate(lane.nodes)}


def _grow(branch: Branch, node: int) -> bool:
    """Step along ``node``, and say whether it is new to the lane."""
    lane = branch.lane
    new = node not in lane.branch_slots
    if new:
        lane.branch_slots[node] = len(lane.nodes)
        lane.nodes.append(node)
    branch.slots.append(lane.branch_slots[node])
    return new


def _assign(lanes: Sequence[_Lane], cached: dict[int, CacheSlot]) -> None:
    """Give each prompt the lane that already holds most of it, so that little is copied."""
    claims = []
    for lane in lanes:
        depth = next((d for d in range(lane.trunk, 0, -1) if lane.nodes[d - 1] in cached), 0)
        if depth:
            claims.append((depth, cached[lane.nodes[depth - 1]][0], lane))
    taken = set()
    for _, index, lane in sorted(claims, key=lambda claim: -claim[0]):
        if index not in taken:
            lane.index = index
            taken.add(index)
    free = (index for index in count() if index not in taken)
    for lane in lanes:
        if lane.index < 0:
            lane.index = next(free)
