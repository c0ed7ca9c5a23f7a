"""The decoding loop."""

from collections.abc import Callable, Sequence

import numpy as np

from torchrl_actprm.lm.constraint import Constraint
from torchrl_actprm.lm.engine.base import DecodeSteps
from torchrl_actprm.lm.engine.logits import draw, log_distribution
from torchrl_actprm.lm.spans import Sample, Sampling


def sample(
    decoding: DecodeSteps,
    seeds: Sequence[int],
    constraints: Sequence[Constraint] = (),
    *,
    limits: Sequence[int],
    stop: Callable[[Sequence[int]], bool],
    sampling: Sampling,
) -> list[Sample]:
    """Step each sequence until it stops. Those that have stopped leave the batch."""
    generators = [np.random.default_rng(seed) for seed in seeds]
    tokens: list[list[int]] = [[] for _ in seeds]
    log_probs: list[list[float]] = [[] for _ in seeds]
    stopped = [False] * len(seeds)
    live, logits = list(range(len(seeds))), next(decoding)
    while live:
        allowed = [constraints[i].allowed(tokens[i])[-1] for i in live] if constraints else []
        distribution = log_distribution(logits, sampling, allowed)
        drawn = draw(distribution, [generators[index] for index in live])
        picked = distribution.gather(-1, drawn[:, None])[:, 0]
        for index, token, log_prob in zip(live, drawn.tolist(), picked.tolist(), strict=True):
            tokens[index].append(token)
            log_probs[index].append(log_prob)
            stopped[index] = stop(tokens[index])
        live = [i for i in live if not stopped[i] and len(tokens[i]) < limits[i]]
        if live:
            logits = decoding.send({index: tokens[index][-1] for index in live})
    return list(map(Sample, map(tuple, tokens), map(tuple, log_probs), stopped))
