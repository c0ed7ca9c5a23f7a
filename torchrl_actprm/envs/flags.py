"""Checks of a batch's flags and objects, made before anything learns from it.

Each of these mistakes would otherwise give results that are wrong and look right.
"""

from collections.abc import Sequence

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm._tensordicts import get_objects
from torchrl_actprm._torchrl import is_from_memmap_storage
from torchrl_actprm.data.conversation import Conversation
from torchrl_actprm.envs.base import IDLE

_BUFFERS = "collect with make_collector, or with use_buffers=False"
_COUNTERS = ("episode_id", "rollout", "turn")
_FLAGS = ("done", "terminated", "truncated", "episode_end", "fault")
CHECKED_KEYS: list[NestedKey] = [
    *("observation", "episode", *_COUNTERS),
    *(("next", key) for key in (*_COUNTERS, *_FLAGS)),
]


def _refuse(wrong: Tensor, cause: str) -> None:
    if wrong.any():
        raise ActPRMError(f"at frame {wrong.nonzero()[0].tolist()} of the batch, {cause}")


def faults(batch: TensorDictBase) -> Tensor:
    """The frames at which a world failed, so that the action has no outcome."""
    return batch.get(("next", "fault"), torch.zeros(*batch.shape, 1, dtype=torch.bool))


def is_in_play(observation: Conversation | None) -> bool:
    """Whether a frame is neither idle nor the padding of ``split_trajs``, which is ``None``."""
    return observation is not None and bool(observation.messages)


def acting(batch: TensorDictBase) -> Tensor:
    """The frames that hold a turn."""
    real = [state is not None for state in get_objects(batch, "observation")]
    return (batch["episode"] != IDLE) & torch.tensor(real, device=batch.device).view(
        *batch.shape, 1
    )


def learnable(batch: TensorDictBase) -> Tensor:
    """The frames that hold a turn and its outcome."""
    return acting(batch) & ~faults(batch)


def check_objects(batch: TensorDictBase, *keys: NestedKey) -> None:
    """Refuse a batch in which a storage has put one frame's objects in place of the others'."""
    is_marked = any(key in batch and is_from_memmap_storage(batch.get(key)) for key in keys)
    if is_marked or (len(keys) > 1 and _repeats_one_frame(batch, keys)):
        raise ActPRMError(
            "the batch came through a LazyMemmapStorage, which gives every frame the first frame's "
            "conversation; use a LazyTensorStorage"
        )


def _repeats_one_frame(batch: TensorDictBase, keys: Sequence[NestedKey]) -> bool:
    """Whether different turns hold the very same objects. A clone has lost the storage's mark."""
    if any(len(set(map(id, get_objects(batch, key)))) > 1 for key in keys):
        return False
    counters = (batch.get(key, None) for key in ("episode_id", "turn"))
    differ = any(each is not None and each.unique().numel() > 1 for each in counters)
    return differ and all(map(is_in_play, get_objects(batch, keys[0])))


def continues(batch: TensorDictBase) -> Tensor:
    """For each frame but the last in time, whether the next frame is its episode's next turn."""
    reached = torch.cat([batch["next", key] for key in _COUNTERS], -1)[..., :-1, :]
    return (reached == torch.cat([batch[key] for key in _COUNTERS], -1)[..., 1:, :]).all(-1)


def check_batch(batch: TensorDictBase) -> None:
    """Refuse a batch whose flags contradict each other, its order, or its replies.

    Time is the last dimension. Rows may be flattened and batches joined, if their cuts are marked.

    Args:
        batch: a collector's batch, or a rollout.

    Examples:
        >>> from torchrl_actprm.collectors import check_batch, make_collector
        >>> from torchrl_actprm.envs import make_env
        >>> from torchrl_actprm.modules import UniformPolicy
        >>> env = make_env("babyai:GoToObj", num_envs=2)
        >>> batch = next(iter(make_collector(env, UniformPolicy(), frames_per_batch=6)))
        >>> check_batch(batch.reshape(-1))
    """
    if batch.ndim == 0 or "next" not in batch.keys():  # noqa: SIM118
        raise ActPRMError("expected a collector's batch or a rollout, with time last")
    check_objects(batch, "observation")
    done, terminated, truncated, ended = (
        batch["next", key][..., 0] for key in ("done", "terminated", "truncated", "episode_end")
    )
    _refuse(done != (terminated | truncated), f"done is not 'terminated or truncated'; {_BUFFERS}")
    _refuse(terminated & ~ended, "a step is terminated although its episode did not end")
    _refuse(ended & ~done, "an episode ended without being done")

    row_ids = batch.get("row_id", None) if batch.ndim > 2 else None
    if row_ids is not None and len(row_ids.unique()) < batch.shape[:-1].numel():
        raise ActPRMError(
            "copies of the env play the same episodes; collect with make_collector, or call "
            "set_seed on the collector, the SerialEnv or the ParallelEnv"
        )
    goes_on = (~done & acting(batch)[..., 0])[..., :-1]
    _refuse(
        goes_on & ~continues(batch),
        "a step is not done, but the next frame is not its next turn; keep time last, collect "
        "with set_truncated=True, and shuffle only after estimating advantages",
    )
    if (stamped := batch.get("action_log_prob", None)) is not None:
        replies = get_objects(batch, "action")
        own = stamped.new_tensor([0.0 if reply is None else reply.log_prob for reply in replies])
        stale = ~torch.isclose(own.view_as(done), stamped[..., 0], atol=1e-4)
        _refuse(stale, f"the reply is not the one that action_log_prob is of; {_BUFFERS}")


def check_cuts(batch: TensorDictBase) -> None:
    """In a batch straight from a collector, only a row's last turn may be cut."""
    cut = batch["next", "done"] & ~batch["next", "episode_end"] & learnable(batch)
    _refuse(
        cut[..., :-1, 0] & (batch["episode"][..., 1:, 0] != IDLE),
        "something ended an episode without the env's knowing, so that it would never be counted; "
        "set time limits with the env's max_turns",
    )
