"""All that we use of TorchRL's and TensorDict's private names.

The hooks that they document for subclasses, such as an env's ``_step``, are not counted. A test
fails when one of these names goes, and ``pyproject.toml`` bounds both versions.
"""

from collections.abc import Iterator
from typing import Any

from tensordict import TensorDictBase
from tensordict.nn import InteractionType
from torch import nn
from torchrl.envs import ParallelEnv
from torchrl.weight_update import NoWeightSyncScheme


def is_buffered_parallel_env(env: object) -> bool:
    return isinstance(env, ParallelEnv) and env._use_buffers is not False


def is_from_memmap_storage(entry: TensorDictBase) -> bool:
    """Whether a non-tensor entry is of the placeholders that a ``LazyMemmapStorage`` makes."""
    first = entry[(0,) * entry.ndim] if entry.ndim and entry.numel() else entry
    return getattr(first, "_metadata", None) == {"_share_non_tensor": False}


def queue_writer(collector: Any) -> Any:
    """The connection through which a multiprocess collector's workers send their batches."""
    return collector.queue_out._writer


def counters(collector: Any) -> dict[str, int]:
    """The frames and batches that a multiprocess collector has yielded, as it stores them."""
    return {"frames": collector._frames, "iter": collector._iter}


class ActorWithoutSamples(nn.Module):
    """An actor for ``VTrace``, which asks it for an action before it asks for a log-prob."""

    default_interaction_type = InteractionType.DETERMINISTIC
    num_samples = None

    def _dist_sample(self, dist: Any, interaction_type: Any) -> None:
        """Nothing is drawn."""


class HookedWeightSync(NoWeightSyncScheme):
    """A weight-sync scheme whose workers call ``before_forward`` before each call of the policy."""

    def before_forward(self, policy: nn.Module, inputs: object) -> None:
        raise NotImplementedError

    def _init_on_receiver_impl(self, *, model_id: str, model: nn.Module, **kwargs: Any) -> None:
        super()._init_on_receiver_impl(model_id=model_id, **kwargs)
        model.register_forward_pre_hook(self.before_forward)


class RayCollectorHooks:
    """Goes before ``RayCollector`` among the bases of a class that sends the weights by itself."""

    def asynchronous_batches(self) -> Iterator[TensorDictBase]:
        raise NotImplementedError

    def _async_iterator(self) -> Iterator[TensorDictBase]:
        return self.asynchronous_batches()

    def skip_stock_weight_sync(self) -> None:
        self._weight_sync_initialized = True

    @property
    def has_workers(self) -> bool:
        return getattr(self, "_runtime_lease", None) is not None
