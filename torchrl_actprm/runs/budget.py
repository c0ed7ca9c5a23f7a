"""What a stage may spend, and the learning rate that follows from what it has spent."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from torchrl_actprm.settings.common import Limit

_COOL_DOWN = 0.25  # The last share of a limit, over which the plateau schedule falls to 0.
_LEAST_SCALE = 0.02


class Amounts(NamedTuple):
    """What a run has spent, or a limit on that. Seconds count from the start of this call."""

    updates: float
    tokens: float
    seconds: float

    @classmethod
    def of(cls, limit: Limit) -> "Amounts":
        values = (limit.updates, limit.token_limit, limit.time_limit)
        return cls(*(math.inf if value is None else value for value in values))


@dataclass(frozen=True)
class Budget:
    """The limits on one stage.

    Args:
        run: the limit on the whole run.
        own: the stage's own limit.
        share: the most that it may take of what the run had left.
        began: what the run had spent when the stage began.
    """

    run: Amounts
    own: Amounts
    share: float
    began: Amounts

    @property
    def left(self) -> Amounts:
        """What the stage may spend."""
        columns = zip(self.run, self.own, self.began, strict=True)
        return Amounts(*(min(own, self.share * (run - at)) for run, own, at in columns))

    @property
    def ends(self) -> Amounts:
        """What the run will have spent when each limit ends the stage."""
        return Amounts(*(at + left for at, left in zip(self.began, self.left, strict=True)))

    def reached(self, spent: Amounts) -> str | None:
        """The name of a limit that ends the stage now, if there is one."""
        columns = zip(("updates", "token_limit", "time_limit"), spent, self.ends, strict=True)
        return next((name for name, used, end in columns if used >= end), None)

    def ends_run(self, spent: Amounts) -> bool:
        return any(used >= limit for used, limit in zip(spent, self.run, strict=True))

    def rate_scale(self, spent: Amounts, schedule: str | None, halvings: int) -> float:
        """The share of the learning rate for the next update.

        A schedule spans the run's limits or, where the run has none, the stage's. A time limit on a
        linear schedule of known length is only a pause, so that a resumed run is the same run.
        """
        if schedule == "constant":
            return 1.0
        columns = zip(spent, self.run, self.own, self.began, strict=True)
        updates, tokens, seconds = (
            _share(used, run) if run < math.inf else _share(used - at, own)
            for used, run, own, at in columns
        )
        if schedule == "linear" and self.ends.tokens == math.inf and self.ends.updates < math.inf:
            return 1 - updates
        left = 1 - max(updates, tokens, seconds)
        if schedule == "linear":
            return max(_LEAST_SCALE, left)
        return 0.5**halvings * min(1.0, max(_LEAST_SCALE, left / _COOL_DOWN))


def _share(used: float, limit: float) -> float:
    return used / limit if limit > 0 else 1.0
