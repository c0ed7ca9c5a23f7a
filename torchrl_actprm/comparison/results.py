"""From the counts of each arm and seed to figures, their intervals and their differences."""

import math
from pathlib import Path
from statistics import fmean

import numpy as np

from torchrl_actprm.comparison.intervals import DIFFERENCE_PADDING, RATE_PADDING, Array, estimate
from torchrl_actprm.data.files import RUN_FORMAT, read_versioned
from torchrl_actprm.data.values import Record
from torchrl_actprm.settings import Arm

BASELINE: Arm = "action-only"
Scores = dict[int, Record]  # By seed.
# The counts whose ratio each measure is. An episode is one unit.
_MEASURES = {
    "success": ("won", None),
    "accuracy": ("hits", "steps"),
    "perplexity": ("nats", "tokens"),
}


def cells(record: Record) -> list[tuple[Arm, int]]:
    """The arms and seeds, a seed at a time. The base model has no training to repeat."""
    first = record["settings"]["seed"]
    seeds = range(first, first + record["seeds"])
    return [(arm, s) for s in seeds for arm in record["arms"] if arm != "base" or s == first]


def score_file(folder: Path, arm: Arm, seed: int) -> Path:
    return folder / arm / f"test-{seed}.json"


def read_scores(folder: Path, record: Record) -> dict[Arm, Scores]:
    """Those that there are so far."""
    found: dict[Arm, Scores] = {}
    for arm, seed in cells(record):
        if (path := score_file(folder, arm, seed)).is_file():
            found.setdefault(arm, {})[seed] = read_versioned(path, RUN_FORMAT)
    return found


def _figure(name: str, totals: Array, sizes: Array, padding: tuple[int, ...]) -> Record:
    """Perplexity is estimated as its log, so a difference comes out as a ratio."""
    logarithmic = name == "perplexity"
    mean, interval = estimate(totals, sizes, () if logarithmic else padding)

    def shown(value: float) -> float:
        return math.exp(min(value, 700)) if logarithmic else float(value)

    return {
        "value": shown(mean),
        "ci95": interval and list(map(shown, interval)),
        "by_seed": list(map(shown, totals.sum(1) / sizes.sum())),
    }


def _measure(name: str, own: Scores, pairs: list[tuple[Record, Record]]) -> Record:
    (count, unit), first = _MEASURES[name], next(iter(own.values()))
    sizes = np.ones(len(first[count])) if unit is None else np.array(first[unit], float)
    totals = np.array([scores[count] for scores in own.values()], float)
    figure = _figure(name, totals, sizes, RATE_PADDING) | {"units": int(sizes.sum())}
    if pairs:
        gaps = np.array([np.subtract(a[count], b[count]) for a, b in pairs], float)
        figure["difference"] = _figure(name, gaps, sizes, DIFFERENCE_PADDING)
    return figure


def _arm(arm: Arm, own: Scores, baseline: Scores) -> Record:
    first = next(iter(own.values()))
    partners = dict.fromkeys(baseline, first) if arm == "base" else own
    pairs = [(partners[s], baseline[s]) for s in baseline if s in partners and arm != BASELINE]
    measures = [name for name, (count, _) in _MEASURES.items() if count in first]
    return {
        "seeds": list(own),
        "runs": [scores["run"] for scores in own.values()],
        "faults": sum(scores.get("faults", 0) for scores in own.values()),
        **{key: fmean(scores["cost"][key] for scores in own.values()) for key in first["cost"]},
        **{name: _measure(name, own, pairs) for name in measures},
    }


def summarise(folder: Path, record: Record) -> Record:
    """The results so far of the comparison that has this record."""
    scores = read_scores(folder, record)
    baseline = scores.get(BASELINE, {})
    return {
        "env": record["settings"]["env"],
        "tested": sum(map(len, scores.values())),
        "planned": len(cells(record)),
        "arms": {arm: _arm(arm, scores[arm], baseline) for arm in record["arms"] if arm in scores},
    }
