"""Sharing work among Ray workers.

A worker keeps nothing between its calls. So Ray may restart a dead one and repeat its call, and
each result still comes back once.
"""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import ray
from torch import nn

from torchrl_actprm._errors import ErrorHint
from torchrl_actprm.collectors import cluster

Part = TypeVar("Part")
Result = TypeVar("Result")
_RETRIES = 3
_AHEAD = 4  # The most calls per worker that are running or waiting to be yielded.


class _RelabelWorker:
    def __init__(self, work: cluster.RayHandle) -> None:
        self._work = work()

    def relabel(self, part: Any) -> Any:
        return self._work(part)


def _in_order(workers: list[Any], parts: Iterator[Any]) -> Iterator[Any]:
    calls: deque[Any] = deque()
    busy: dict[Any, Any] = {}
    while True:
        idle = [worker for worker in workers if worker not in busy.values()]
        for worker, part in zip(idle[: _AHEAD * len(workers) - len(calls)], parts, strict=False):
            calls.append(worker.relabel.remote(part))
            busy[calls[-1]] = worker
        if not calls:
            return
        del busy[ray.wait(list(busy))[0][0]]
        while calls and calls[0] not in busy:
            yield ray.get(calls.popleft())


def map_on_ray(
    work: Callable[[Part], Result],
    parts: Iterator[Part],
    *,
    address: str,
    workers: int,
    model: nn.Module,
) -> Iterator[Result]:
    """``work`` of each part, in order. The ``model`` that it runs says what a worker needs."""
    with cluster.connected(address), cluster.plain_errors():
        needs = cluster.resources(model, workers)
        as_actor = ray.remote(max_restarts=-1, max_task_retries=_RETRIES, **needs)
        worker: Any = as_actor(_RelabelWorker)
        handle = cluster.RayHandle.of(work, workers)
        actors = [worker.remote(handle) for _ in range(workers)]
        try:
            yield from _in_order(actors, parts)
        except ray.exceptions.RayActorError as error:
            error.add_note(ErrorHint("A Ray worker keeps dying. If for memory, lower --num-envs."))
            raise
        finally:
            for actor in actors:
                ray.kill(actor)
