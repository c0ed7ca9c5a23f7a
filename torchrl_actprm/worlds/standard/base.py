"""Train, validation and test tasks for envs that only take a seed."""

import warnings
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

from torchrl_actprm._errors import ActPRMError, ActPRMWarning
from torchrl_actprm._seeds import derive_seed
from torchrl_actprm.data.conversation import Conversation
from torchrl_actprm.worlds.base import SPLITS, Split, World, split_of

_PROBES = 16
_ENOUGH_DISTINCT = 14  # Of that many probes. It takes some 60 different openings.
_MOST_DRAWS = 500


@contextmanager
def making(name: str) -> Iterator[None]:
    """Report a library's refusal of a name or an option as the user's mistake that it is."""
    try:
        yield
    except Exception as error:
        raise ActPRMError(f"cannot make {name}: {str(error) or repr(error)}") from error


def _opening(state: Conversation) -> str:
    return "\n".join(message.content or "" for message in state.messages)


class SeededWorld(World):
    """A world whose seeds may repeat a task, so that disjoint seeds alone would not hold any out.

    A task's opening messages decide its split, and seeds are drawn until one falls in the split
    that is wanted. If the world has too few different openings for that, a warning says so.

    Args:
        name: for messages.
        hold_out: if false, every split has all the openings, and differs only in its seeds.
    """

    def __init__(self, name: str, *, hold_out: bool) -> None:
        self._name, self._hold_out = name, hold_out

    @abstractmethod
    def start(self, seed: int) -> Conversation:
        """Start the episode of a seed."""

    @cached_property
    def _splits_by_opening(self) -> bool:
        probes = range(_PROBES if self._hold_out else 0)
        return len({_opening(self.start(seed)) for seed in probes}) >= _ENOUGH_DISTINCT

    def tasks(self, split: Split) -> None:
        if split in ("validation", "test") and self._hold_out and not self._splits_by_opening:
            message = (
                f"{self._name} has too few different openings to hold any out, so its {split} "
                "episodes differ from training's only in their seeds"
            )
            warnings.warn(message, ActPRMWarning, stacklevel=1)

    def reset(self, task: int) -> Conversation:
        if not self._splits_by_opening:
            return self.start(task)
        split = SPLITS[task % len(SPLITS)]
        for draw in range(_MOST_DRAWS):
            if split_of(_opening(state := self.start(derive_seed(task, draw) % 2**31))) == split:
                return state
        raise ActPRMError(f"{self._name} gave no {split} task; add ,hold_out=false to its name")
