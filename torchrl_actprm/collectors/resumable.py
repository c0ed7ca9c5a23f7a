"""A trainer's collector, which a checkpoint can restart at the same position among the episodes."""

from collections.abc import Iterator
from typing import Any, Self

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase

from torchrl_actprm._errors import ErrorHint
from torchrl_actprm.collectors.stock import make_collector
from torchrl_actprm.envs.base import TextEnv
from torchrl_actprm.envs.position import snapshots
from torchrl_actprm.envs.snapshot import EpisodeSnapshot

_SHUTDOWN_SECONDS = 3  # An asynchronous worker would finish a batch that nobody wants.
_WORKER_DIED = ErrorHint(
    "A collector worker failed or died. If the system killed it for memory, "
    "lower --workers or --num-envs."
)


def _is_death(error: Exception) -> bool:
    """A worker's end shows as a broken pipe, in TorchRL's check, or as Ray's error."""
    of_ray = any(kind.__name__ == "RayActorError" for kind in type(error).__mro__)
    return of_ray or isinstance(error, EOFError | OSError) or "process failed" in str(error)


class ResumableCollector:
    """Yields ``[rows, time]`` batches. The options are those of ``make_collector``.

    The collector starts with the first batch, and so after any checkpoint has been loaded.
    """

    def __init__(self, env: TextEnv, policy: TensorDictModuleBase, **options: Any) -> None:
        self._env, self._policy, self._options = env, policy, options
        self._snapshots: dict[int, EpisodeSnapshot] = {}
        self._collector: Any = None

    def state_dict(self) -> dict[int, EpisodeSnapshot]:
        return dict(self._snapshots)

    def load_state_dict(self, state: dict[int, EpisodeSnapshot]) -> None:
        self._snapshots = dict(state)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> TensorDictBase:
        try:
            if self._collector is None:
                self._start()
            elif self._options.get("asynchronous"):
                self._collector.update_policy_weights_()  # Its busy workers would go stale.
            batch = next(self._batches).flatten(0, -2)
        except Exception as error:
            if self._options.get("workers") and _is_death(error):
                error.add_note(_WORKER_DIED)
            raise
        if self._env.replayable:
            self._snapshots |= snapshots(batch)
        return batch

    def _start(self) -> None:
        if self._snapshots:
            self._env.resume(self._snapshots)
        self._threads = torch.get_num_threads()
        self._collector = make_collector(self._env, self._policy, **self._options)
        self._batches: Iterator[TensorDictBase] = iter(self._collector)

    def stop(self) -> None:
        """End the collector. A further batch starts new workers, with the policy as it is then."""
        if (collector := self._collector) is not None:
            self._collector = None
            collector.shutdown(timeout=_SHUTDOWN_SECONDS)
            torch.set_num_threads(self._threads)
