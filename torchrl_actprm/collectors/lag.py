"""Policy lag: how many updates old a batch is when the learner gets it, and a limit on that."""

import multiprocessing
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_actprm.collectors.state import WorkerCollector

_POLL_SECONDS = 0.005


def lag(drawn: Tensor, versions: set[int]) -> Tensor:
    """How many of the learner's versions are newer than each one that a reply was drawn with."""
    seen = drawn.new_tensor(sorted(versions))
    return len(seen) - torch.searchsorted(seen, drawn.contiguous(), right=True)


def keeps_lag_bounded(number: int, others: Sequence[int], max_lag: int) -> bool:
    """Whether, after batch ``number``, all the other workers can deliver within ``max_lag``."""
    return all(number + n - began <= max_lag for n, began in enumerate(sorted(others), 1))


class LagLimiter:
    """Lets asynchronous workers deliver their batches one at a time, and keeps the lag bounded.

    The stock queue holds one batch, and a worker that finds it full for a second drops its batch.
    Here a worker waits instead, until the queue is empty and every other worker could still deliver
    within ``max_lag`` after it. The worker whose batch began longest ago may always deliver.
    """

    def __init__(self, workers: int, max_lag: int) -> None:
        context = multiprocessing.get_context("spawn")
        self._max_lag = max_lag
        self._lock = context.Lock()
        self._admitted, self._received = context.RawValue("q", 0), context.RawValue("q", 0)
        # A worker's batch begins as the learner starts on the batch of this number, from 0.
        self._began = context.RawArray("q", workers)
        self._has_passed = False

    def collector(self, *args: Any, **options: Any) -> WorkerCollector:
        """In a worker: its stock collector. A hook itself could not bring shared memory along."""
        hook = partial(self.admit, options["worker_idx"], options.pop("post_collect_hook"))
        return WorkerCollector(*args, post_collect_hook=hook, **options)

    def _try_to_pass(self, worker: int) -> bool:
        number = self._admitted.value
        others = [began for other, began in enumerate(self._began[:]) if other != worker]
        passes = self._received.value == number and keeps_lag_bounded(number, others, self._max_lag)
        if passes:
            self._began[worker], self._admitted.value = number, number + 1
        return passes

    def admit(
        self, worker: int, hook: Callable[[TensorDictBase], Any] | None, batch: TensorDictBase
    ) -> None:
        """In a worker: run the user's own hook, then wait for this batch's turn."""
        if hook is not None:
            hook(batch)
        if self._has_passed and self._received.value <= self._began[worker]:
            raise RuntimeError(
                "a batch was lost because the running collector was reset or iterated over again"
            )
        while True:
            with self._lock:
                if self._try_to_pass(worker):
                    self._has_passed = True
                    return
            time.sleep(_POLL_SECONDS)

    def received(self) -> None:
        """In the learner: a batch has left the queue."""
        self._received.value += 1
