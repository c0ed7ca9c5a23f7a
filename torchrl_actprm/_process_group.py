"""The ranks of data-parallel training, under torch.distributed. A lone process is rank 0 of 1."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from statistics import fmean
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from torchrl_actprm._errors import ActPRMError

T = TypeVar("T")
Item = TypeVar("Item")
_PATIENCE = timedelta(hours=12)  # One rank's share of a validation may take much the longest.


@dataclass(frozen=True)
class _Shares:
    """Rank 0's items, for each rank to work on its own share of."""

    items: Sequence[Any]


@dataclass(frozen=True)
class ProcessGroup:
    """``objects`` is a group that sends objects, such as a checkpoint, through host memory."""

    rank: int = 0
    world_size: int = 1
    objects: Any = None

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in the order of the ranks."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value, self.objects)
        return values

    def share(self, count: int) -> slice:
        """This rank's part of so many items. The parts are in order, and differ by one at most."""
        return slice(*(-(-count * rank // self.world_size) for rank in (self.rank, self.rank + 1)))

    def run_on_each(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result. If one raises an ``ActPRMError``, they all do."""
        if self.world_size == 1:
            return [work()]
        outcomes = self._send_outcome(work, self.gather)
        if errors := [each for each in outcomes if isinstance(each, ActPRMError)]:
            raise errors[0]
        return outcomes

    def run_on_rank_zero(
        self, work: Callable[[], T], assist: Callable[[Sequence[Any]], object] | None = None
    ) -> T:
        """Rank 0 does the work. Every rank gets its result, or its ``ActPRMError``.

        The work may :meth:`delegate` items. The other ranks then give their share to ``assist``.
        """
        if self.world_size == 1:
            return work()
        outcome = self._send_outcome(work if self.rank == 0 else lambda: None, self._broadcast)
        while isinstance(outcome, _Shares):
            assert assist is not None
            with suppress(ActPRMError):  # Rank 0 gets it too, and sends it on as the outcome.
                self._work_on(outcome.items, assist)
            outcome = self._broadcast(None)
        if isinstance(outcome, ActPRMError):
            raise outcome
        return outcome

    def delegate(self, items: Sequence[Item], work: Callable[[Sequence[Item]], T]) -> list[T]:
        """Inside :meth:`run_on_rank_zero`: each rank's result for its share of the items."""
        self._broadcast(_Shares(items))
        return self._work_on(items, work)

    def _work_on(self, items: Sequence[Item], work: Callable[[Sequence[Item]], T]) -> list[T]:
        return self.run_on_each(lambda: work(items[self.share(len(items))]))

    def _send_outcome(self, work: Callable[[], object], send: Callable[[Any], Any]) -> Any:
        """Whatever becomes of the work, the ranks that wait for it hear of it."""
        try:
            outcome = work()
        except ActPRMError as error:
            outcome = error
        except BaseException:
            with suppress(RuntimeError):  # The others may have gone first.
                send(ActPRMError(f"rank {self.rank} has stopped"))
            raise
        return send(outcome)

    def _broadcast(self, value: Any) -> Any:
        values = [value]
        if self.world_size > 1:
            dist.broadcast_object_list(values, 0, self.objects)
        return values[0]

    def broadcast_from_rank_zero(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors if self.world_size > 1 else ():
            dist.broadcast(tensor.detach(), src=0)

    def combine_gradients(self, parameters: Sequence[Tensor], steps: int) -> None:
        """From each rank's mean over its own ``steps`` to the mean over everyone's."""
        if self.world_size == 1:
            return
        reports = self.gather((steps, [p.grad is not None for p in parameters]))
        share, pending = steps / sum(count for count, _ in reports), []
        for index, parameter in enumerate(parameters):
            if any(has_gradient[index] for _, has_gradient in reports):
                own = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                parameter.grad = own.mul_(share)
                pending.append(dist.all_reduce(own, async_op=True))
        for reduction in pending:
            reduction.wait()

    def combine_metrics(self, own: dict[str, float]) -> dict[str, float]:
        """Combine the ranks' metrics: sum any ``steps``, and average the rest weighted by it."""
        if self.world_size == 1:
            return own
        everyone, combined = self.gather(own), {}
        for name in dict.fromkeys(name for metrics in everyone for name in metrics):
            have = [metrics for metrics in everyone if name in metrics]
            mean = fmean([m[name] for m in have], [m.get("steps", 1) for m in have])
            combined[name] = sum(m[name] for m in have) if name == "steps" else mean
        return combined


ALONE = ProcessGroup()


@contextmanager
def join_process_group(device: torch.device, *, distributed: bool) -> Iterator[ProcessGroup]:
    """The process group, which is set up from ``torchrun``'s variables if need be."""
    if not distributed:
        yield ALONE
        return
    if own := not dist.is_initialized():
        if "RANK" not in os.environ:
            raise ActPRMError("distributed needs a process group; start the program with torchrun")
        if device.type == "cuda":
            torch.cuda.set_device(device)
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_PATIENCE)
    objects = None
    try:
        if dist.get_backend() != "gloo":  # NCCL would copy each object to the GPU.
            objects = dist.new_group(backend="gloo", timeout=_PATIENCE)
        yield ProcessGroup(dist.get_rank(), dist.get_world_size(), objects)
    finally:
        if objects is not None:
            dist.destroy_process_group(objects)
        if own:
            dist.destroy_process_group()
