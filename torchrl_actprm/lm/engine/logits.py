"""From logits to draws and log-probs. Sampling and scoring share one definition of both."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import zip_longest

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint

from torchrl_actprm.data.reply import Tokens
from torchrl_actprm.lm.engine.base import Features, Learner
from torchrl_actprm.lm.memory import size_on
from torchrl_actprm.lm.spans import Sampling, Scores, Span

Head = Callable[[Tensor], Tensor]
_LOGITS_A_CHUNK = {"cpu": 6 * 2**20, "cuda": 2**26}
_LOGITS_KEPT = 2**26
_PIECES = 8  # Of a linearised chunk. Only one at a time is widened to fp32.


def log_distribution(logits: Tensor, sampling: Sampling, allowed: Sequence[Tokens] = ()) -> Tensor:
    """Log-probs over the last dimension, in at least single precision.

    Args:
        logits: a row for each distribution.
        sampling: what shapes all of them.
        allowed: for each row, the only tokens that it can draw. An empty entry allows any.
    """
    dtype = torch.promote_types(logits.dtype, torch.float32)
    logits = logits.to(dtype, copy=True, memory_format=torch.contiguous_format)
    if any(allowed):
        is_barred = np.zeros(logits.shape, dtype=bool)
        for row, tokens in zip(is_barred, allowed, strict=True):
            row[:], row[list(tokens)] = bool(tokens), False
        logits.masked_fill_(torch.from_numpy(is_barred).to(logits.device), -torch.inf)
    if sampling.banned:
        banned = torch.tensor(sampling.banned, device=logits.device)
        logits.index_fill_(-1, banned, -torch.inf)
    if sampling.temperature == 0:
        best = logits.argmax(-1, keepdim=True)
        return torch.full_like(logits, -torch.inf).scatter(-1, best, 0.0)
    if sampling.temperature != 1:
        logits /= sampling.temperature
    return torch.log_softmax(logits, -1, out=None if logits.requires_grad else logits)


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


def entropy_of(log_probs: Tensor) -> Tensor:
    """Over the last dimension. An impossible outcome adds nothing, to the gradient either."""
    return -(log_probs.exp() * log_probs.nan_to_num(neginf=0.0)).sum(-1)


def _chunk_scores(
    features: Tensor,
    reference_features: Tensor | None,
    rows: Tensor,
    targets: Tensor,
    *,
    heads: Sequence[Head],
    sampling: Sampling,
    allowed: Sequence[Tokens],
    entropy: bool,
) -> Tensor:
    """A row a target: its log-prob, then any entropy, then any KL and reference log-prob."""
    logits = heads[0](features)
    log_probs = log_distribution(logits, sampling, allowed)
    columns = [log_probs[rows, targets]]
    if entropy:
        columns.append(entropy_of(log_probs)[rows])
    if reference_features is not None:
        other_logits = heads[1](reference_features)
        other_log_probs = log_distribution(other_logits, sampling, allowed)
        own, other = log_probs, other_log_probs
        if sampling != Sampling() or any(allowed):
            own, other = (log_distribution(x, Sampling()) for x in (logits, other_logits))
        columns += [(own.exp() * (own - other)).sum(-1)[rows], other_log_probs[rows, targets]]
    return torch.stack(columns, -1)


def _linearised(
    features: Tensor,
    _: None,
    rows: Tensor,
    targets: Tensor,
    *,
    head: Head,
    sampling: Sampling,
    allowed: Sequence[Tokens],
) -> Tensor:
    """Log-probs through a frozen head, whose graph holds their slopes in place of the logits."""
    logits = head(leaf := features.detach().requires_grad_())
    own_targets = targets.new_empty(len(leaf)).index_put_((rows,), targets)  # One a row, here.
    scores, errors, size = [], torch.empty_like(logits), -(-len(leaf) // _PIECES)
    for piece in (slice(start, start + size) for start in range(0, len(leaf), size)):
        log_probs = log_distribution(logits.detach()[piece], sampling, allowed[piece])
        own = torch.arange(len(log_probs), device=rows.device), own_targets[piece]
        scores.append(log_probs[own])
        log_probs.exp_()[own] -= 1
        errors[piece] = log_probs
    (slopes,) = torch.autograd.grad(logits, leaf, errors)
    slopes /= -(sampling.temperature or math.inf)
    return (torch.cat(scores) + ((features - leaf.detach()) * slopes).sum(-1))[rows, None]


def score_spans(
    spans: Sequence[Span],
    passes: Sequence[Features],
    engines: Sequence[Learner],
    *,
    entropy: bool = False,
) -> list[Scores]:
    """Score the spans' targets, with logits only for the rows that predict one, once a row.

    Args:
        spans: what to score.
        passes: of the policy and then, for a KL, of the reference.
        engines: that made them.
        entropy: whether to compute it.
    """
    features, hidden, rows = passes[0]
    heads, head = [engine.head for engine in engines], engines[0].model.get_output_embeddings()
    vocab_size = len(head.weight)
    frozen_head = features is hidden and not any(p.requires_grad for p in head.parameters())
    lengths = [len(span.targets) for span in spans]
    all_rows = np.concatenate(rows)
    targets = np.concatenate([span.targets for span in spans])
    kinds = list(dict.fromkeys(span.sampling for span in spans))
    kind_of = np.repeat([kinds.index(span.sampling) for span in spans], lengths)
    allowed = [each for s in spans for _, each in zip_longest(s.targets, s.allowed, fillvalue=())]
    numbers = {tokens: number for number, tokens in enumerate(dict.fromkeys(allowed))}
    # Targets share their logits if they have the same row and the same allowed tokens.
    places = all_rows * len(numbers) + np.array([numbers[tokens] for tokens in allowed])
    most = size_on(features.device, _LOGITS_A_CHUNK)
    other_rows = np.concatenate(passes[-1].rows)
    to_device = partial(torch.as_tensor, device=features.device)
    parts, order = [], []
    for kind, sampling in enumerate(kinds):
        members = np.flatnonzero(kind_of == kind)
        linear = features.requires_grad and frozen_head and not entropy and len(passes) == 1
        keys = places[members] * vocab_size + (targets[members] if linear else 0)
        _, first, row_of = np.unique(keys, return_index=True, return_inverse=True)
        distinct = members[first]
        size = max(1, most // vocab_size) * (2 if linear and features.itemsize == 2 else 1)
        score = partial(_chunk_scores, heads=heads, sampling=sampling, entropy=entropy)
        if linear:
            score = partial(_linearised, head=heads[0], sampling=sampling)
        elif features.requires_grad and len(distinct) * vocab_size > _LOGITS_KEPT:
            score = partial(checkpoint, score, use_reentrant=False)
        for start in range(0, len(distinct), size):
            inside = (start <= row_of) & (row_of < start + size)
            chunk = distinct[start : start + size]
            reference = passes[1].features[to_device(other_rows[chunk])] if passes[1:] else None
            wanted = to_device(row_of[inside] - start), to_device(targets[members[inside]])
            own = features[to_device(all_rows[chunk])]
            parts.append(score(own, reference, *wanted, allowed=[allowed[i] for i in chunk]))
            order.append(members[inside])
    scores = torch.cat(parts)[to_device(np.argsort(np.concatenate(order)))]
    names = ["log_probs", "entropy"] if entropy else ["log_probs"]
    if len(passes) > 1:
        names += ["kl", "reference_log_probs"]
    firsts = hidden[to_device([span_rows[0] for span_rows in rows])]
    return [
        Scores(hidden=first, **dict(zip(names, table.unbind(-1), strict=True)))
        for first, table in zip(firsts, scores.split(lengths), strict=True)
    ]
