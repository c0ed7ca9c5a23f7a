"""The engine for any model: whole sequences, in batches, through the stock forward pass."""

import inspect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from torchrl_actprm.data.reply import Tokens
from torchrl_actprm.lm.engine.attention import using_plan
from torchrl_actprm.lm.engine.base import DecodeSteps, Features, Learner
from torchrl_actprm.lm.engine.decoder import recomputing
from torchrl_actprm.lm.spans import Span, TokenCount

_TOKENS_A_BATCH = 8192
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # By version and by model.


def rope_switch(model: PreTrainedModel) -> int | None:
    """The length past which Phi-3's longrope encodes every position of a sequence anew."""
    rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    for parameters in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        if parameters.get("rope_type") == "longrope":
            return parameters["original_max_position_embeddings"]
    return None


@dataclass
class _Batch:
    """Sequences that are decoded together, padded on the left."""

    members: list[int]
    mask: Tensor
    cache: Any


def _selected(cache: Any, rows: Tensor) -> Any:
    """These rows of a cache, or ``None`` if it cannot give them."""
    if not hasattr(cache, "reorder_cache"):
        return None
    cache.reorder_cache(rows)
    return cache


class PlainEngine(Learner):
    """Shares only a prompt among its own samples. Its features are the logits."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__(model)
        self._switch = rope_switch(model)
        self._accepted = set(inspect.signature(model.forward).parameters)
        self._cache_name = next((name for name in _CACHE_NAMES if name in self._accepted), "")
        # Padding would enter a recurrent state, or shift positions that the model counts itself.
        self._pads = "position_ids" in self._accepted and not getattr(model, "_is_stateful", False)

    def head(self, features: Tensor) -> Tensor:
        return features

    def _tensor(self, values: Any) -> Tensor:
        return torch.tensor(values, device=self.model.device)

    def _last(self, input_ids: Tensor, keep: int) -> tuple[Tensor, Tensor]:
        """The logits and the hidden states of the last ``keep`` positions."""
        hidden: list[Tensor] = []
        head = self.model.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, inputs: hidden.append(inputs[0])):
            logits = self.model(input_ids=input_ids, logits_to_keep=keep, use_cache=False).logits
        return logits[:, -keep:], hidden[0][:, -keep:]

    def _read(self, spans: Sequence[Span], tokens: TokenCount) -> Iterator[tuple[Tensor, Tensor]]:
        """Each span's logits and hidden states. Padding on the right changes nothing before it."""
        length = max(len(span.inputs) for span in spans)
        first = min(len(span.inputs) - len(span.targets) for span in spans)
        ids = self._tensor([span.inputs + (0,) * (length - len(span.inputs)) for span in spans])
        # A token is scored as it was sampled: with the encoding that its own prefix gets.
        switch = [self._switch] if self._switch and first < self._switch < length else []
        ends = [*switch, length]
        parts = [
            self._last(ids[:, :end], end - at)
            for at, end in zip([first, *switch], ends, strict=True)
        ]
        logits, hidden = (torch.cat(each, 1) for each in zip(*parts, strict=True))
        for row, span in enumerate(spans):
            tokens.computed += len(span.inputs)
            own = slice(len(span.inputs) - len(span.targets) - first, len(span.inputs) - first)
            yield logits[row, own], hidden[row, own]

    def packed(self, spans: Sequence[Span], tokens: TokenCount, budget: int) -> Features:
        alike = defaultdict(list)  # Logits are computed at the same positions of every row.
        for index, span in enumerate(spans):
            alike[len(span.prompt)].append(index)
        found: dict[int, tuple[Tensor, Tensor]] = {}
        is_large = sum(len(span.inputs) for span in spans) > budget
        again = recomputing(self.model, partial(using_plan, None)) if is_large else nullcontext()
        with using_plan(None), again:
            for indices in alike.values():
                size = max(1, _TOKENS_A_BATCH // max(len(spans[i].inputs) for i in indices))
                for batch in (indices[at : at + size] for at in range(0, len(indices), size)):
                    found |= zip(batch, self._read([spans[i] for i in batch], tokens), strict=True)
        logits, hidden = zip(*(found[index] for index in range(len(spans))), strict=True)
        rows, start = [], 0
        for each in logits:
            rows.append(range(start, start := start + len(each)))
        return Features(torch.cat(logits), torch.cat(hidden), rows)

    def _next(self, ids: Tensor, mask: Tensor, cache: Any) -> tuple[Tensor, Any]:
        options: dict[str, Any] = {"use_cache": True, "logits_to_keep": 1}
        options |= {} if cache is None else {self._cache_name: cache}
        if "position_ids" in self._accepted:
            options["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        # A model that has only recurrent layers takes a mask of the new tokens.
        has_keys = hasattr(self.model.config.get_text_config(), "num_attention_heads")
        with using_plan(None):
            seen = mask if has_keys else mask[:, -ids.shape[1] :]
            output = self.model(input_ids=ids, attention_mask=seen, **options)
        return output.logits[:, -1], output.get(self._cache_name)

    def _prefill(self, sequences: dict[int, Tokens], tokens: TokenCount) -> tuple[Tensor, _Batch]:
        distinct = {each: row for row, each in enumerate(dict.fromkeys(sequences.values()))}
        tokens.computed += sum(map(len, distinct))
        length = max(map(len, distinct))
        ids = self._tensor([(0,) * (length - len(each)) + each for each in distinct])
        mask = self._tensor([[0] * (length - len(each)) + [1] * len(each) for each in distinct])
        logits, cache = self._next(ids, mask, None)
        rows = self._tensor([distinct[each] for each in sequences.values()])
        if len(distinct) < len(sequences):
            cache = _selected(cache, rows)
        return logits[rows], _Batch(list(sequences), mask[rows], cache)

    def _keep(self, batch: _Batch, sequences: dict[int, Tokens]) -> None:
        if batch.members != list(sequences):
            rows = self._tensor([batch.members.index(index) for index in sequences])
            batch.members, batch.mask = list(sequences), batch.mask[rows]
            batch.cache = _selected(batch.cache, rows)

    def _extend(self, batch: _Batch, sequences: dict[int, Tokens], tokens: TokenCount) -> Tensor:
        tokens.computed += len(sequences)
        batch.mask = torch.cat([batch.mask, torch.ones_like(batch.mask[:, :1])], 1)
        ids = self._tensor([each[-1:] for each in sequences.values()])
        logits, batch.cache = self._next(ids, batch.mask, batch.cache)
        return logits

    def decode(self, prompts: Sequence[Tokens], tokens: TokenCount, cache: str) -> DecodeSteps:
        sequences, batches = dict(enumerate(prompts)), dict[tuple[bool, int], _Batch]()
        while True:
            sides: defaultdict[tuple[bool, int], dict[int, Tokens]] = defaultdict(dict)
            for index, sequence in sequences.items():
                switched = self._switch is not None and len(sequence) > self._switch
                sides[switched, 0 if self._pads else len(prompts[index])][index] = sequence
            logits: dict[int, Tensor] = {}
            for side, members in sides.items():
                # A sequence that crosses the switch starts anew, as does a model without a cache.
                batch = batches.get(side)
                if batch is not None and members.keys() <= set(batch.members):
                    self._keep(batch, members)
                if batch is None or batch.cache is None or batch.members != list(members):
                    found, batches[side] = self._prefill(members, tokens)
                else:
                    found = self._extend(batch, members, tokens)
                logits |= zip(members, found, strict=True)
            chosen = yield torch.stack([logits[index] for index in sequences])
            sequences = {index: (*sequences[index], token) for index, token in chosen.items()}
