"""From logits to draws and log-probs. Sampling and scoring share one definition of both."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint

from torchrl_actprm.lm.spans import Sampling, Scores, Span

Head = Callable[[Tensor], Tensor]
_LOGITS_A_CHUNK = 2**24
_CHUNKS_KEPT = 4


def log_distribution(logits: Tensor, sampling: Sampling) -> Tensor:
    """Log-probs over the last dimension, in at least single precision."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if sampling.banned:
        banned = torch.tensor(sampling.banned, device=logits.device)
        logits = logits.index_fill(-1, banned, -torch.inf)
    if sampling.temperature == 0:
        best = logits.argmax(-1, keepdim=True)
        return torch.full_like(logits, -torch.inf).scatter(-1, best, 0.0)
    return (logits if sampling.temperature == 1 else logits / sampling.temperature).log_softmax(-1)


def draw(log_probs: Tensor, generators: Sequence[np.random.Generator]) -> Tensor:
    """One index a row, each from that row's own generator, alike on every device.

    Gumbel noise picks a bucket and then an entry in it. That is exact, takes few random numbers,
    and, unlike a search of the cumulative sum, is almost never moved by rounding.
    """
    rows, size = log_probs.shape
    side = math.isqrt(size - 1) + 1
    buckets = pad(log_probs, (0, side * side - size), value=-torch.inf).view(rows, side, side)
    noise = np.stack([generator.gumbel(size=(2, side)) for generator in generators])
    outer, inner = torch.from_numpy(noise).to(log_probs).unbind(1)
    bucket = (buckets.exp().sum(-1).log() + outer).argmax(-1)
    entries = buckets[torch.arange(rows, device=bucket.device), bucket]
    return bucket * side + (entries + inner).argmax(-1)


def _chunk_scores(
    features: Tensor,
    base_features: Tensor | None,
    rows: Tensor,
    targets: Tensor,
    *,
    heads: Sequence[Head],
    sampling: Sampling,
) -> Tensor:
    """``[targets, 2]``: each one's log-prob, and the KL at its row."""
    logits = heads[0](features)
    log_probs = log_distribution(logits, sampling)
    picked = log_probs[rows, targets]
    if base_features is None:
        return torch.stack([picked, torch.zeros_like(picked)], -1)
    own = log_probs if sampling == Sampling() else log_distribution(logits, Sampling())
    base = log_distribution(heads[1](base_features), Sampling())
    return torch.stack([picked, (own.exp() * (own - base)).sum(-1)[rows]], -1)


def score_spans(
    spans: Sequence[Span],
    rows: Sequence[Sequence[int]],
    features: Sequence[Tensor],
    heads: Sequence[Head],
    vocab_size: int,
) -> list[Scores]:
    """Score the spans' targets, with logits only for the rows that predict one, once a row.

    Args:
        spans: what to score.
        rows: for each span, the row of ``features`` that predicts each of its targets.
        features: of the policy and then, for a KL, of the base model.
        heads: what turns each of those into logits.
        vocab_size: sizes the chunks.
    """
    lengths = [len(span.targets) for span in spans]
    all_rows = np.concatenate(rows)
    targets = np.concatenate([span.targets for span in spans])
    kinds = list(dict.fromkeys(span.sampling for span in spans))
    kind_of = np.repeat([kinds.index(span.sampling) for span in spans], lengths)
    size = max(1, _LOGITS_A_CHUNK // vocab_size)
    to_device = partial(torch.as_tensor, device=features[0].device)
    parts, order = [], []
    for kind, sampling in enumerate(kinds):
        members = np.flatnonzero(kind_of == kind)
        distinct, row_of = np.unique(all_rows[members], return_inverse=True)
        score = partial(_chunk_scores, heads=heads, sampling=sampling)
        if features[0].requires_grad and len(distinct) > _CHUNKS_KEPT * size:
            score = partial(checkpoint, score, use_reentrant=False)
        for start in range(0, len(distinct), size):
            inside = (start <= row_of) & (row_of < start + size)
            chunk = to_device(distinct[start : start + size])
            base = features[1][chunk] if len(features) > 1 else None
            wanted = to_device(row_of[inside] - start), to_device(targets[members[inside]])
            parts.append(score(features[0][chunk], base, *wanted))
            order.append(members[inside])
    scores = torch.cat(parts)[to_device(np.argsort(np.concatenate(order)))]
    return [Scores(s[:, 0], s[:, 1] if len(features) > 1 else None) for s in scores.split(lengths)]
