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
from torchrl_actprm.lm.engine import heap
from torchrl_actprm.lm.engine.base import DecodeSteps, Features, Learner
from torchrl_actprm.lm.engine.cache import PrefixCache
from torchrl_actprm.lm.engine.decoder import Decoder, StockDecoder
from torchrl_actprm.lm.engine.llama import LlamaDecoder, is_llama_like
from torchrl_actprm.lm.engine.pointwise import can_compile
from torchrl_actprm.lm.engine.projection import Projection, is_frozen_linear
from torchrl_actprm.lm.engine.recurrent import recurrent_layers
from torchrl_actprm.lm.engine.segments import Segment, SegmentedBackward, hidden_states
from torchrl_actprm.lm.engine.tree import PackedTree, split_groups
from torchrl_actprm.lm.memory import MemoryBudget
from torchrl_actprm.lm.spans import Span, TokenCount

# On a CPU, rows that have finished cost as much as the others, and so leave the batch.
STATIC_DEVICES = ("cuda", "meta")


class TreeEngine(Learner):
    """Computes each distinct token once.

    Args:
        model: one that ``enable_tree`` has accepted.
        memory: bounds the caches, and the states that a tree's segments share.
        cuda_graphs: whether decoding steps on a GPU are captured and replayed.
        own_decoder: whether :class:`LlamaDecoder` has agreed with the model on a trial.

    Attributes:
        compiled: whether that decoder is to run compiled code.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        memory: MemoryBudget | None = None,
        cuda_graphs: bool = False,
        own_decoder: bool = False,
    ) -> None:
        super().__init__(model)
        self.own_decoder, self.compiled = own_decoder, False
        self._memory, self._cuda_graphs = memory, cuda_graphs
        self._is_recurrent = bool(recurrent_layers(model))
        self._caches: dict[str, PrefixCache] = {}
        self._reader: tuple[Decoder, Projection] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_caches": {}, "_reader": None}

    def forget(self) -> None:
        self._caches, self._reader = {}, None

    def decoder(self, **options: bool) -> Decoder:
        """For the weights as they are now."""
        if self.own_decoder and is_llama_like(self.model):
            compiled = self.compiled and can_compile(self.model.device, self.model.dtype)
            return LlamaDecoder(self.model, compiled=compiled, **options)
        return StockDecoder(self.model, **options)

    def _for_reading(self) -> tuple[Decoder, Projection]:
        """The decoder and the head that all the caches share, and that go when they do.

        Packed weights are a copy. Only a model in training makes one, as its activations will need
        that room anyway.
        """
        if self._reader is None:
            is_trained = any(parameter.requires_grad for parameter in self.model.parameters())
            packed = is_trained and self._memory is not None and self._memory.fits_a_copy
            head = Projection(self.model.get_output_embeddings(), packed=packed)
            self._reader = self.decoder(packed=packed), head
        return self._reader

    def _cache(self, name: str, tokens: TokenCount, prompts: Sequence[Tokens]) -> PrefixCache:
        """A cache never shrinks, so one that would outgrow the budget is replaced."""
        shape = len(set(prompts)), max(map(len, prompts))
        known = self._caches.get(name)
        limit = None if self._memory is None else self._memory.cache_tokens
        if known is None or (limit is not None and known.size_for(*shape) > limit):
            decoder, _ = self._for_reading()
            self._caches[name] = PrefixCache(decoder, tokens, recurrent=self._is_recurrent)
        return self._caches[name]

    def head(self, features: Tensor) -> Tensor:
        layer = self.model.get_output_embeddings()
        if self._reader is not None and is_frozen_linear(layer) and not features.requires_grad:
            return self._scaled(self._reader[1](features))
        return self._scaled(Projection(layer)(features))

    def _scaled(self, logits: Tensor) -> Tensor:
        config = self.model.config.get_text_config()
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
        rows = [path[-len(s.targets) :] for path, s in zip(tree.paths, spans, strict=True)]
        if torch.is_grad_enabled():
            decoder = self.decoder(recompute=len(tree) > budget)
            hidden = Segment(decoder, tree, np.arange(len(tree))).forward(np.concatenate(rows))
        else:
            hidden = hidden_states(self.decoder(), tree, budget)
        return Features(hidden, hidden, [each.tolist() for each in rows])

    def backward(
        self,
        groups: Sequence[Sequence[Span]],
        loss: Callable[[list[int], Features], Tensor],
        tokens: TokenCount,
        budget: int,
        precision: Callable[[], AbstractContextManager[object]],
    ) -> None:
        if self._is_recurrent:  # A cache lacks the states at which a tree's segments meet.
            self.forget()
        sequences = [[span.inputs for span in group] for group in groups]
        limit = None if self._memory is None else self._memory.shared_tokens
        for part in split_groups(sequences, limit):

            def loss_of_part(members: list[int], own: Features, part: list[int] = part) -> Tensor:
                return loss([part[member] for member in members], own)

            with heap.kept(self.model.device):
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
        segmented = SegmentedBackward(self.decoder, tree, list(map(np.concatenate, rows)), budget)
        self._reader = None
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
        _, head = self._for_reading()
        while True:
            chosen = yield self._scaled(head(store.hidden([branch.tip for branch in live])))
            live = [branches[index] for index in chosen]
            store.extend(live, list(chosen.values()))
