"""From the counts of each arm and seed to figures, their intervals and their differences."""

import math
from itertools import compress
from pathlib import Path
from statistics import fmean

import numpy as np

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm.data.files import read_versioned
from torchrl_actprm.data.values import Record
from torchrl_actprm.evaluation.intervals import DIFFERENCE_PADDING, RATE_PADDING, Array, estimate
from torchrl_actprm.runs.record import RUN_FORMAT
from torchrl_actprm.settings.compare import Arm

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
    first = record["settings"]["stages"][-1]["seed"]
    seeds = range(first, first + record["seeds"])
    return [(arm, s) for s in seeds for arm in record["arms"] if arm != "base" or s == first]


def rivals(arm: Arm) -> dict[str, Arm]:
    """What an arm is compared with, by the key of that difference."""
    others: tuple[Arm, ...] = ("uniform", "teacher") if arm == "actprm" else ()
    controls = {f"difference_from_{other}": other for other in others}
    return {} if arm == BASELINE else {"difference": BASELINE, **controls}


def score_file(folder: Path, arm: Arm, seed: int) -> Path:
    return folder / arm / f"test-{seed}.json"


def read_scores(folder: Path, record: Record) -> dict[Arm, Scores]:
    """The test scores of the arms and seeds that are finished."""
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


def _pairs(arm: Arm, other: Arm, scores: dict[Arm, Scores]) -> list[tuple[Record, Record]]:
    """The two arms' scores, paired by seed. The base model's one test stands for every seed."""
    own, others = scores[arm], scores.get(other, {})
    if arm == "base":
        own = dict.fromkeys(others, next(iter(own.values())))
    return [(own[seed], others[seed]) for seed in others if seed in own]


def _measure(name: str, arm: Arm, scores: dict[Arm, Scores]) -> Record:
    (count, unit), own = _MEASURES[name], list(scores[arm].values())
    sizes = np.ones(len(own[0][count])) if unit is None else np.array(own[0][unit], float)
    totals = np.array([each[count] for each in own], float)
    figure = _figure(name, totals, sizes, RATE_PADDING) | {"units": int(sizes.sum())}
    for key, other in rivals(arm).items():
        if pairs := _pairs(arm, other, scores):
            gaps = np.array([np.subtract(a[count], b[count]) for a, b in pairs], float)
            figure[key] = _figure(name, gaps, sizes, DIFFERENCE_PADDING)
    return figure


def _arm(arm: Arm, scores: dict[Arm, Scores]) -> Record:
    own = list(scores[arm].values())
    measures = [name for name, (count, _) in _MEASURES.items() if count in own[0]]
    judged = [each["thought_true"] for each in own if each.get("thought_true") is not None]
    return {
        "thought_true": fmean(judged) if judged else None,
        "seeds": list(scores[arm]),
        "runs": [each["run"] for each in own],
        "faults": sum(each.get("faults", 0) for each in own),
        "in_logs": own[0].get("in_logs", 0),
        **{key: fmean(each["cost"][key] for each in own) for key in own[0]["cost"]},
        **{name: _measure(name, arm, scores) for name in measures},
    }


def _leave_out_void_tasks(scores: dict[Arm, Scores]) -> None:
    """A task that is in the logs, or that a fault lost for any model, counts for none."""
    played = [each for by_seed in scores.values() for each in by_seed.values() if "won" in each]
    whole = [None not in outcomes for outcomes in zip(*(x["won"] for x in played), strict=True)]
    if played and not any(whole):
        raise ActPRMError("each test task is in the logs, or was lost to a fault; test on more")
    for each in played:
        each["won"] = list(compress(each["won"], whole))


def summarise(folder: Path, record: Record) -> Record:
    """The results so far of the comparison that has this record."""
    _leave_out_void_tasks(scores := read_scores(folder, record))
    return {
        "env": record["settings"]["stages"][-1]["env"],
        "match": record["data"].get("match", "updates"),
        "tested": sum(map(len, scores.values())),
        "planned": len(cells(record)),
        "arms": {arm: _arm(arm, scores) for arm in record["arms"] if arm in scores},
    }
