"""Which of two validations found the better model."""

import math
from collections.abc import Mapping
from typing import Any

Figures = Mapping[str, Any]
# These rank validations. A row gives its first metric that there is. Later rows break ties.
_LIVE = (("return_with_reward",), ("score",), ("success_rate",), ("mean_return",))
_HELD_OUT = (("accuracy",), ("likelihood_state", "likelihood_logged"))
_COUNTED_BY = {"success_rate": "episodes", "accuracy": "steps"}  # The figures that are shares.
_LEAST = 1e-3  # No smaller gain counts.


def _criteria(metrics: Figures, offline: bool) -> list[str | None]:
    known = metrics.keys() - ({"mean_return"} if "success_rate" in metrics else set())
    rows = _LIVE + _HELD_OUT if offline else _LIVE
    return [next((name for name in row if name in known), None) for row in rows]


def ranking(metrics: Figures, *, offline: bool = True) -> list[float]:
    """A validation's figures, the most telling first. Without ``offline``, only the live ones."""
    return [-math.inf if name is None else metrics[name] for name in _criteria(metrics, offline)]


def main_criterion(metrics: Figures, *, offline: bool = True) -> str | None:
    """The name of the most telling of those figures."""
    return next(filter(None, _criteria(metrics, offline)), None)


def competes(update: int, metrics: Figures) -> bool:
    """Whether a validation can be the best. That of the initial model must be a live one."""
    return update > 0 or main_criterion(metrics, offline=False) is not None


def failing_share(metrics: Figures) -> float:
    """The share of episodes that were lost or, without an env, of held-out actions that were wrong.

    It is 1 where the main criterion is no share.
    """
    return 1 - metrics[name] if (name := main_criterion(metrics)) in _COUNTED_BY else 1.0


def _standard_error(metrics: Figures, name: str) -> float:
    """Of a share or a likelihood. That of any other figure is not known, and counts as 0."""
    if name in _HELD_OUT[-1]:  # Likelihoods vary far less than a share's ones and zeros.
        return math.sqrt(metrics[name] * (1 - metrics[name]) / metrics["steps"]) / 4
    count = metrics.get(_COUNTED_BY.get(name, ""))
    return math.sqrt(metrics[name] * (1 - metrics[name]) / count) if count else 0.0


def bars(metrics: Figures) -> list[float]:
    """For each figure of the ranking, what a later one must exceed to be more than noise."""
    return [
        -math.inf if name is None else metrics[name] + max(_LEAST, _standard_error(metrics, name))
        for name in _criteria(metrics, offline=True)
    ]


def _bar_for_thinking(best: Figures) -> float:
    """What an agent that thinks must exceed. Within a standard error, the cheaper agent wins."""
    return best[best["picked_by"]] + _standard_error(best, best["picked_by"])


def can_be_beaten(best: Figures) -> bool:
    """Whether any agent that thinks could take the place of this one."""
    if best["picked_by"] not in _COUNTED_BY:
        return True
    if best.get("thinks"):
        return best[best["picked_by"]] < 1
    misses = round((1 - best[best["picked_by"]]) * best.get(_COUNTED_BY[best["picked_by"]], 0))
    return misses != 1 and _bar_for_thinking(best) < 1  # To mend a single miss would show nothing.


def takes_place_of(new: Figures, best: Figures | None, *, offline: bool) -> bool:
    """Whether a validation is to be the best one from now on. Among equals, the later one is."""
    if best is None:
        return True
    if new["thinks"] and best.get("thinks") is False and best["picked_by"] in new:
        return new[best["picked_by"]] > _bar_for_thinking(best)
    if "accuracy" not in best:  # It was stored by a release that did not measure it.
        new = {name: value for name, value in new.items() if name != "accuracy"}
    return ranking(new, offline=offline) >= ranking(best, offline=offline)
