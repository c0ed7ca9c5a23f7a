"""Warnings, each given once, that thoughts are collapsing or that rewards are flat."""

import warnings
from collections import defaultdict, deque
from statistics import fmean
from typing import Any

from torchrl_actprm._errors import ActPRMWarning

_UPDATES = 5
_FLAT_SHARE = 0.98
_CURE = "raise kl_coeff or lower the learning rate, and use best/ and not final/"
_SIGNS = {
    "thought_repetition": (0.5, f"thoughts repeat themselves; {_CURE}"),
    "thought_sameness": (0.5, f"different states get the very same thought; {_CURE}"),
    "thought_capped": (
        0.9,
        "nearly all thoughts run into the limit; read some, or raise thought_tokens",
    ),
}


class _Watch:
    """Says, once, that a figure's mean over the latest updates has passed a limit."""

    def __init__(self) -> None:
        self._values: deque[float] = deque(maxlen=_UPDATES)
        self._spoken = False

    def __call__(self, update: int, value: float, limit: float, text: str) -> None:
        self._values.append(value)
        if not self._spoken and len(self._values) == _UPDATES and fmean(self._values) > limit:
            self._spoken = True
            warnings.warn(f"by update {update} {text}", ActPRMWarning, stacklevel=3)


class CollapseCheck:
    """Watches the thought figures of any run that has them."""

    def __init__(self) -> None:
        self._watches: defaultdict[str, _Watch] = defaultdict(_Watch)

    def __call__(self, update: int, metrics: dict[str, float]) -> None:
        for name, sign in _SIGNS.items():
            if name in metrics:
                self._watches[name](update, metrics[name], *sign)


class FlatnessCheck:
    """Watches whether the rewards still tell a step's thoughts apart, given a stage's options."""

    def __init__(self, options: dict[str, Any]) -> None:
        # Self-training has no reward to choose, and a flat one does it no harm.
        self._thoughts, self._watch = (
            options["num_thoughts"] if "reward" in options else 1,
            _Watch(),
        )
        advice = "the exact reward" if options.get("reward") == "mean" else "more varied thoughts"
        self._text = (
            "the thoughts of a step earn all but equal rewards, so the reward barely tells them "
            f"apart; try {advice}, or tool calls only"
        )

    def __call__(self, update: int, effective_size: float) -> None:
        if self._thoughts > 1:
            self._watch(update, effective_size / self._thoughts, _FLAT_SHARE, self._text)
