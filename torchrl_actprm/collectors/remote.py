"""TorchRL's ``RayCollector``, with trainable weights as all that it sends, and a bounded lag."""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import ray
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.collectors.distributed import RayCollector

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm._torchrl import RayCollectorHooks
from torchrl_actprm.collectors import cluster
from torchrl_actprm.collectors.lag import keeps_lag_bounded
from torchrl_actprm.collectors.state import State, WorkerCollector, with_position
from torchrl_actprm.collectors.weights import language_models, load_weights, trainable
from torchrl_actprm.collectors.workers import shard_env
from torchrl_actprm.envs.base import POSITION, TextEnv
from torchrl_actprm.envs.position import PositionTracker
from torchrl_actprm.lm.weights import checksums


class _RayWorker(WorkerCollector):
    """Ray runs an actor's calls in order, so new weights arrive between two batches."""

    def __repr__(self) -> str:
        """Ray starts each line that a worker prints with this. The stock one lists the model."""
        return "Worker"

    def load_weights(self, weights: list[Tensor], versions: list[int]) -> None:
        load_weights(self.policy, weights, versions)


def _start_env(env: cluster.RayHandle, index: int, count: int, *, lockstep: bool) -> TextEnv:
    return shard_env(env(), index, count, lockstep=lockstep)


def _unique_trajectory_ids(index: int, count: int, batch: TensorDictBase) -> TensorDictBase:
    """Every Ray worker numbers its trajectories from 0."""
    key = ("collector", "traj_ids")
    return batch.set(key, batch[key] * count + index) if key in batch.keys(True) else batch


class RemoteCollector(RayCollectorHooks, RayCollector):
    """See ``make_collector``. It is synchronous if there is no ``max_lag``."""

    collected_frames: int

    def __init__(
        self,
        env: TextEnv,
        policy: nn.Module,
        *,
        address: str,
        workers: int,
        max_lag: int | None,
        postproc: Callable[[TensorDictBase], TensorDictBase],
        tracker: PositionTracker,
        frames_per_batch: int,
        total_frames: int = -1,
        **options: Any,
    ) -> None:
        self._learner, self._max_lag, self.tracker = policy, max_lag, tracker
        self._sent: object = None
        self._pending_loads: list[Any] = []
        stock = ("reset_at_each_iter", "exploration_type", "init_random_frames")
        outer = {name: options.pop(name) for name in stock if name in options}
        with ExitStack() as stack, cluster.plain_errors(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The policy is not an nn.Module")  # We send weights.
            stack.enter_context(cluster.connected(address))
            stack.callback(self._end_workers)
            handles = cluster.RayHandle.of(env, workers), cluster.RayHandle.of(policy, workers)
            start = partial(_start_env, handles[0], count=workers, lockstep=max_lag is None)
            super().__init__(
                [partial(start, index) for index in range(workers)],
                policy_factory=handles[1],
                collector_class=_RayWorker,
                collector_kwargs=[
                    options | {"postproc": partial(_unique_trajectory_ids, index, workers)}
                    for index in range(workers)
                ],
                remote_configs=cluster.resources(policy, workers),
                frames_per_batch=frames_per_batch,
                total_frames=sys.maxsize if total_frames < 0 else total_frames,
                sync=max_lag is None,
                update_after_each_batch=True,
                weight_sync_schemes={},
                postproc=postproc,
                **outer,
            )
            self.skip_stock_weight_sync()
            self._connection = stack.pop_all()

    def state_dict(self) -> list[State]:
        """One a worker, as the stock one gives. Each has the position of all."""
        states = [state | {"collected": self.collected_frames} for state in super().state_dict()]
        return [with_position(s, self.tracker) for s in states]

    def set_seed(self, seed: int, static_seed: bool = False) -> list[int]:
        self.tracker.reseed(seed)
        return super().set_seed(seed, static_seed=static_seed)

    def load_state_dict(self, state_dict: State | list[State]) -> None:
        first = state_dict[0] if isinstance(state_dict, list) else state_dict
        if POSITION in first["env_state_dict"]:
            self.tracker.load_state_dict(first["env_state_dict"][POSITION])
            self.collected_frames = first["collected"]
        super().load_state_dict(state_dict)
        self._sent = None  # The workers now hold the state's weights, and not the learner's.

    def update_policy_weights_(self, *weights: Any, **options: Any) -> None:
        """Send the learner's weights, if they have changed. It waits for no worker."""
        if weights or options:
            raise ActPRMError("call update_policy_weights_() without arguments")
        tensors = trainable(self._learner)
        versions = [lm.version for lm in language_models(self._learner)]
        if (mark := (versions, checksums(tensors))) != self._sent:
            self._sent, stored = mark, ray.put([tensor.detach().cpu() for tensor in tensors])
            for worker in self.remote_collectors:
                self._pending_loads.append(worker.load_weights.remote(stored, versions))
        if loads := self._pending_loads:
            taken, self._pending_loads = ray.wait(loads, num_returns=len(loads), timeout=0)
            ray.get(taken)  # For any error.

    def iterator(self) -> Iterator[TensorDictBase]:
        with cluster.plain_errors():
            yield from super().iterator()

    def asynchronous_batches(self) -> Iterator[TensorDictBase]:
        """The stock one leaves a worker idle while the learner has its batch, and bounds no lag."""
        self.update_policy_weights_()
        began = {worker.next.remote(): (0, worker) for worker in self.remote_collectors}
        number, bound = 0, self._max_lag or 0
        while self.collected_frames < self.total_frames:
            starts = [start for start, _ in began.values()]
            allowed = [
                call
                for place, call in enumerate(began)
                if keeps_lag_bounded(number, starts[:place] + starts[place + 1 :], bound)
            ]
            (call,), _ = ray.wait(allowed)
            batch, (_, worker) = ray.get(call), began.pop(call)
            self.update_policy_weights_()
            began[worker.next.remote()] = number, worker
            self.collected_frames, number = self.collected_frames + batch.numel(), number + 1
            yield batch
        self.shutdown()

    def _end_workers(self) -> None:
        if self.has_workers:
            super().shutdown()

    def shutdown(self, timeout: float | None = None, shutdown_ray: bool = False) -> None:
        """End the workers, and a Ray that was started for them."""
        self._connection.close()
        if shutdown_ray:
            ray.shutdown()
