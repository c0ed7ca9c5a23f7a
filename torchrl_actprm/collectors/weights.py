"""Sending trainable weights to worker processes.

The learner writes them to one shared block. A worker copies them from there just before a turn, so
every reply comes from one version of the weights, and carries the learner's number for it.
"""

import multiprocessing
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm._torchrl import HookedWeightSync
from torchrl_actprm.lm.model import LanguageModel

_LOCK_SECONDS = 120


def language_models(policy: nn.Module) -> list[LanguageModel]:
    return [module for module in policy.modules() if isinstance(module, LanguageModel)]


def trainable(policy: nn.Module) -> list[Tensor]:
    return [parameter for parameter in policy.parameters() if parameter.requires_grad]


def load_weights(policy: nn.Module, weights: Sequence[Tensor], versions: Sequence[int]) -> None:
    """In a worker, copy in the learner's trainable weights and their version numbers."""
    for tensor, new in zip(trainable(policy), weights, strict=True):
        tensor.detach().copy_(new)
    for lm, version in zip(language_models(policy), versions, strict=True):
        lm.version = version


def _aligned_bytes(tensor: Tensor) -> int:
    """Bytes, rounded up so that the next tensor is aligned whatever its type."""
    return -(-tensor.nbytes // 16) * 16


class TrainableWeights(HookedWeightSync):
    """A TorchRL weight-sync scheme that does not send frozen weights, such as LoRA's base."""

    def __init__(self, policy: nn.Module) -> None:
        super().__init__()
        context = multiprocessing.get_context("spawn")
        self._policy = policy
        self._block = context.RawArray("B", sum(map(_aligned_bytes, trainable(policy))) + 1)
        self._versions = context.RawArray("q", len(language_models(policy)))
        self._sent = context.RawValue("q", 0)
        self._lock = context.Lock()
        self._taken = 0

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_policy": None}

    @contextmanager
    def _slots(self, policy: nn.Module) -> Iterator[list[tuple[Tensor, Tensor]]]:
        """Each trainable tensor with its place in the block, which is locked meanwhile."""
        if not self._lock.acquire(timeout=_LOCK_SECONDS):
            raise RuntimeError("a process died or hung while it was copying the policy's weights")
        try:
            block, start, slots = torch.frombuffer(self._block, dtype=torch.uint8), 0, []
            for tensor in trainable(policy):
                place = block[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
                slots.append((tensor.detach(), place))
                start += _aligned_bytes(tensor)
            yield slots
        finally:
            self._lock.release()

    def send(self, weights: Any = None, worker_ids: int | list[int] | None = None) -> None:
        """Publish the learner's weights. It waits for no worker to take them."""
        if (weights is not None and weights is not self._policy) or worker_ids is not None:
            raise ActPRMError("call update_policy_weights_() without arguments")
        versions = [lm.version for lm in language_models(self._policy)]
        with self._slots(self._policy) as slots:
            same = self._sent.value and self._versions[:] == versions
            if same and all(torch.equal(tensor.cpu(), place) for tensor, place in slots):
                return  # Loading them again would cost each worker its cache.
            for tensor, place in slots:
                place.copy_(tensor)
            self._versions[:] = versions
            self._sent.value += 1

    def before_forward(self, policy: nn.Module, inputs: object) -> None:
        if self._taken == self._sent.value:
            return
        with self._slots(policy) as slots:
            load_weights(policy, [place for _, place in slots], self._versions[:])
            self._taken = self._sent.value
