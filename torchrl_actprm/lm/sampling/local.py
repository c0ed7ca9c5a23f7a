"""The decoding loop of a model that draws its own samples."""

from collections.abc import Callable, Sequence

import numpy as np

from torchrl_actprm.lm.engine.base import DecodeSteps
from torchrl_actprm.lm.engine.logits import draw, log_distribution
from torchrl_actprm.lm.sampling.base import Request
from torchrl_actprm.lm.spans import Sample


def sample(
    decoding: DecodeSteps, requests: Sequence[Request], stop: Callable[[Sequence[int]], bool]
) -> list[Sample]:
    """Step each sequence until it stops, and leaves the batch. All have the same ``sampling``."""
    generators = [np.random.default_rng(request.seed) for request in requests]
    tokens: list[list[int]] = [[] for _ in requests]
    log_probs: list[list[float]] = [[] for _ in requests]
    stopped = [False] * len(requests)
    live, logits = list(range(len(requests))), next(decoding)
    while live:
        allowed = [
            () if (rule := requests[i].constraint) is None else rule.allowed(tokens[i])[-1]
            for i in live
        ]
        distribution = log_distribution(logits, requests[0].sampling, allowed)
        drawn = draw(distribution, [generators[index] for index in live])
        picked = distribution.gather(-1, drawn[:, None])[:, 0]
        for index, token, log_prob in zip(live, drawn.tolist(), picked.tolist(), strict=True):
            tokens[index].append(token)
            log_probs[index].append(log_prob)
            stopped[index] = stop(tokens[index])
        live = [i for i in live if not stopped[i] and len(tokens[i]) < requests[i].max_tokens]
        if live:
            logits = decoding.send({index: tokens[index][-1] for index in live})
    return list(map(Sample, map(tuple, tokens), map(tuple, log_probs), stopped))
