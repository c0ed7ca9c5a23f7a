"""The env's position in a collector's ``state_dict``.

The position is read off the batches that were yielded. So no worker is asked for it, and turns
that an asynchronous worker has played but not handed in are played again after loading.
"""

from collections import OrderedDict
from typing import Any

from torchrl.collectors import BaseCollector, Collector, MultiAsyncCollector, MultiSyncCollector

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm._torchrl import counters
from torchrl_actprm.envs.base import POSITION, base_env
from torchrl_actprm.envs.position import PositionTracker

State = OrderedDict[str, Any]


def with_position(state: State, tracker: PositionTracker) -> State:
    state.setdefault("env_state_dict", {})[POSITION] = tracker.state_dict()
    return state


class WorkerCollector(Collector):
    """A ``Collector`` whose env takes the position from a state that it loads."""

    def load_state_dict(self, state_dict: State, **options: Any) -> None:
        of_transforms = OrderedDict(state_dict["env_state_dict"])
        position, env = of_transforms.pop(POSITION, None), base_env(self.env)
        if "frames" in state_dict:  # An asynchronous worker is sent the position alone.
            stock = {"env_state_dict": of_transforms} if self.env is not env else {}
            super().load_state_dict({**state_dict, **stock}, **options)
        if position is not None:
            env.load_state_dict({POSITION: position})
            self.reset()


class _TracksPosition(BaseCollector):
    """Goes before a stock collector among a class's bases, and adds the position to its state."""

    def __init__(self, *args: Any, tracker: PositionTracker, **options: Any) -> None:
        self._tracker = tracker
        super().__init__(*args, **options)

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        self._tracker.reseed(seed)
        return super().set_seed(seed, static_seed=static_seed)

    def state_dict(self) -> State:
        return with_position(super().state_dict(), self._tracker)

    def load_state_dict(self, state_dict: State, **options: Any) -> None:
        state_dict = OrderedDict(state_dict)
        if (position := state_dict.get("env_state_dict", {}).get(POSITION)) is not None:
            self._tracker.load_state_dict(position)
            for index in range(0 if isinstance(self, Collector) else self.num_workers):
                own = state_dict.get(name := f"worker{index}", {})
                of_env = {**own.get("env_state_dict", {}), POSITION: position}
                state_dict[name] = {**own, "env_state_dict": of_env}
        super().load_state_dict(state_dict, **options)


class TextCollector(_TracksPosition, WorkerCollector):
    """A ``Collector`` whose state holds the env's position."""


class MultiSyncTextCollector(_TracksPosition, MultiSyncCollector):
    """A ``MultiSyncCollector`` whose state holds the position of its workers' envs."""


class MultiAsyncTextCollector(_TracksPosition, MultiAsyncCollector):
    """A ``MultiAsyncCollector`` whose state holds the position of its workers' envs."""

    def state_dict(self) -> State:
        # A worker that is blocked on delivering a batch could not send its own state.
        return with_position(OrderedDict(counters(self)), self._tracker)

    def load_state_dict(self, state_dict: State, **options: Any) -> None:
        if self.running:
            raise ActPRMError("an asynchronous collector loads a state only before its first batch")
        super().load_state_dict(state_dict, **options)
