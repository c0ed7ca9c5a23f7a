"""The engine that runs a model along a prefix tree, with a cache."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from torchrl_actprm.data.reply import Tokens
from torchrl_actprm.lm.engine.base import DecodeSteps, Features
from torchrl_actprm.lm.engine.cache import PrefixCache
from torchrl_actprm.lm.engine.recompute import recomputing
from torchrl_actprm.lm.engine.recurrent import recurrent_layers
from torchrl_actprm.lm.engine.segments import Segment, SegmentedBackward, hidden_states
from torchrl_actprm.lm.engine.tree import PackedTree, split_groups
from torchrl_actprm.lm.memory import MemoryBudget
from torchrl_actprm.lm.spans import Span, TokenCount

# On a CPU, rows that have finished cost as much as the others, and so leave the batch.
STATIC_DEVICES = ("cuda", "meta")


class TreeEngine:
    """Computes each distinct token once.

    Args:
        model: one that ``enable_tree`` has accepted.
        memory: bounds the caches, and the states that a tree's segments share.
        cuda_graphs: whether decoding steps on a GPU are captured and replayed.
    """

    def __init__(
        self, model: PreTrainedModel, memory: MemoryBudget | None = None, cuda_graphs: bool = False
    ) -> None:
        self.model, self._memory, self._cuda_graphs = model, memory, cuda_graphs
        self._is_recurrent = bool(recurrent_layers(model))
        self._caches: dict[str, PrefixCache] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_caches": {}}

    def forget(self) -> None:
        self._caches = {}

    def _cache(self, name: str, tokens: TokenCount, prompts: Sequence[Tokens]) -> PrefixCache:
        """A cache never shrinks, so one that would outgrow the budget is replaced."""
        shape = len(set(prompts)), max(map(len, prompts))
        known = self._caches.get(name)
        limit = None if self._memory is None else self._memory.cache_tokens
        if known is None or (limit is not None and known.size_for(*shape) > limit):
            self._caches[name] = PrefixCache(self.model, tokens, recurrent=self._is_recurrent)
        return self._caches[name]

    def head(self, features: Tensor) -> Tensor:
        config = self.model.config.get_text_config()
        logits = self.model.get_output_embeddings()(features)
        if (scale := getattr(config, "logit_scale", None)) is not None:
            logits = logits * scale
        if (divisor := getattr(config, "logits_scaling", None)) is not None:
            logits = logits / divisor
        if (cap := getattr(config, "final_logit_softcapping", None)) is not None:
            logits = torch.tanh(logits / cap) * cap
        return logits

    def packed(self, spans: Sequence[Span], tokens: TokenCount, budget: int) -> Features:
        tree = PackedTree([span.inputs for span in spans])
        tokens.computed += len(tree)
        if torch.is_grad_enabled():
            with recomputing(self.model, len(tree) > budget):
                hidden = Segment(self.model, tree, np.arange(len(tree))).forward()
        else:
            hidden = hidden_states(self.model, tree, budget)
        paths = zip(tree.paths, spans, strict=True)
        return Features(hidden, hidden, [path[-len(s.targets) :].tolist() for path, s in paths])

    def backward(
        self,
        groups: Sequence[Sequence[Span]],
        loss: Callable[[list[int], Features], Tensor],
        tokens: TokenCount,
        budget: int,
        precision: Callable[[], AbstractContextManager[object]],
    ) -> None:
        """Backpropagate the ``loss`` of every group, given some groups and their features."""
        if self._is_recurrent:  # A cache lacks the states at which a tree's segments meet.
            self.forget()
        sequences = [[span.inputs for span in group] for group in groups]
        limit = None if self._memory is None else self._memory.shared_tokens
        for part in split_groups(sequences, limit):

            def loss_of_part(members: list[int], own: Features, part: list[int] = part) -> Tensor:
                return loss([part[member] for member in members], own)

            self._backward([groups[i] for i in part], loss_of_part, tokens, budget, precision)

    def _backward(
        self,
        groups: Sequence[Sequence[Span]],
        loss: Callable[[list[int], Features], Tensor],
        tokens: TokenCount,
        budget: int,
        precision: Callable[[], AbstractContextManager[object]],
    ) -> None:
        tree = PackedTree([span.inputs for group in groups for span in group])
        tokens.computed += len(tree)
        paths = iter(tree.paths)
        rows = [[next(paths)[-len(span.targets) :] for span in group] for group in groups]
        segmented = SegmentedBackward(self.model, tree, list(map(np.concatenate, rows)), budget)
        while self._caches:  # The coming update will void them, and the graph needs the room.
            segmented.borrow(self._caches.popitem()[1])
        for members, segment in segmented.segments(precision):
            if not members:
                segment.backward(None)
                continue
            read = [span_rows for member in members for span_rows in rows[member]]
            nodes = np.unique(np.concatenate(read))
            hidden = segment.hidden(nodes)
            places = [np.searchsorted(nodes, span_rows).tolist() for span_rows in read]
            segment.backward(loss(members, Features(hidden, hidden, places)))

    def cached(self, spans: Sequence[Span], tokens: TokenCount, cache: str) -> Features:
        store = self._cache(cache, tokens, [span.prompt for span in spans])
        branches = store.open([(span.prompt, span.tokens[:-1]) for span in spans])
        row_of: dict[tuple[int, int], int] = {}
        rows = [
            [
                row_of.setdefault(branch.place(length), len(row_of))
                for length in range(span.start, len(span.tokens))
            ]
            for branch, span in zip(branches, spans, strict=True)
        ]
        hidden = store.hidden(list(row_of))
        return Features(hidden, hidden, rows)

    def decode(self, prompts: Sequence[Tokens], tokens: TokenCount, cache: str) -> DecodeSteps:
        store = self._cache(cache, tokens, prompts)
        live = branches = store.open([(prompt, ()) for prompt in prompts])
        if self.model.device.type in STATIC_DEVICES and not self._is_recurrent:
            store.fix_shapes(max(Counter(prompts).values()), graph=self._cuda_graphs)
        while True:
            chosen = yield self.head(store.hidden([branch.tip for branch in live]))
            live = [branches[index] for index in chosen]
            store.extend(live, list(chosen.values()))
