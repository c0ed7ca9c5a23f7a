"""95% intervals: of one share, and of a figure that several seeds scored on the same tasks.

Seeds and tasks are crossed random effects: more seeds do not average away a lucky set of tasks, and
more tasks do not average away a lucky seed.
"""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.floating[Any]]
# Made-up tasks keep an interval from vanishing where all the real ones agree.
RATE_PADDING = (0, 0, 1, 1)  # Agresti and Coull (1998).
DIFFERENCE_PADDING = (-1, 1)  # Bonett and Price (2012).


def t_quantile(freedom: float) -> float:
    """The 97.5% quantile of Student's t, found over the angle in ``t = sqrt(df) * tan(angle)``."""
    edges = np.linspace(0, math.pi / 2, 20_001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(0.95 * mass[-1], mass, edges[1:]))


def _margin(residuals: Array) -> float:
    """Half the interval of the mean of ``[seeds, tasks]``, with Satterthwaite's freedom."""
    seeds, tasks = residuals.shape
    of_task, of_seed = residuals.mean(0, keepdims=True), residuals.mean(1, keepdims=True)
    parts = [(of_task.var(ddof=1) / tasks, tasks - 1)]
    if seeds > 1:
        rest = residuals - of_task - of_seed + residuals.mean()
        counted = np.square(rest).sum() / ((seeds - 1) * (tasks - 1) * tasks)
        parts.append((max(0.0, of_seed.var(ddof=1) - counted) / seeds, seeds - 1))
    if (variance := sum(part for part, _ in parts)) == 0:
        return 0.0
    freedom = 1 / sum((part / variance) ** 2 / count for part, count in parts)
    return t_quantile(freedom) * math.sqrt(variance)


def estimate(
    totals: Array, sizes: Array, padding: Sequence[float] = ()
) -> tuple[float, tuple[float, float] | None]:
    """A mean per unit, and its interval if there are tasks enough for one.

    Args:
        totals: ``[seeds, tasks]`` sums over each task's units, such as its steps.
        sizes: how many units each task has.
        padding: the means of made-up tasks of the average size. Their range bounds the interval.
    """
    mean = float(totals.mean(0).sum() / sizes.sum())
    if len(sizes) < 2:
        return mean, None
    totals = np.hstack([totals, np.tile(padding, (len(totals), 1)) * sizes.mean()])
    sizes = np.append(sizes, np.full(len(padding), sizes.mean()))
    centre = float(totals.mean(0).sum() / sizes.sum())
    margin = _margin((totals - centre * sizes) / sizes.mean())
    low, high = min(padding, default=-math.inf), max(padding, default=math.inf)
    return mean, (float(max(low, centre - margin)), float(min(high, centre + margin)))


def pass_all(results: Sequence[Sequence[bool]], tries: int) -> float:
    """pass^k (Yao et al., 2024): the chance that ``tries`` tries of a task all succeed.

    ``results`` has each task's tries. A task with too few is left out.
    """
    usable = [each for each in results if len(each) >= tries]
    return fmean(math.comb(sum(each), tries) / math.comb(len(each), tries) for each in usable)


def wilson_interval(successes: int, trials: int) -> tuple[float, float]:
    """The 95% interval of a share (Wilson, 1927)."""
    z = NormalDist().inv_cdf(0.975)
    centre = successes + z * z / 2
    spread = z * math.sqrt(successes * (trials - successes) / trials + z * z / 4)
    low, high = ((centre + sign * spread) / (trials + z * z) for sign in (-1, 1))
    return 0.0 if successes == 0 else low, 1.0 if successes == trials else high
