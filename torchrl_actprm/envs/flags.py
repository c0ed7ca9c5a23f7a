"""What must hold of a batch before returns are computed along it.

Each of these mistakes would otherwise give advantages that are wrong and look right.
"""

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm._tensordicts import get_objects
from torchrl_actprm.envs.base import IDLE

_BUFFERS = "collect with make_collector, or with use_buffers=False"


def _refuse(wrong: Tensor, cause: str) -> None:
    if wrong.any():
        raise ActPRMError(f"at frame {wrong.nonzero()[0].tolist()} of the batch, {cause}")


def faults(batch: TensorDictBase) -> Tensor:
    """The frames at which a world failed, so that the action has no outcome."""
    return batch.get(("next", "fault"), torch.zeros(*batch.shape, 1, dtype=torch.bool))


def learnable(batch: TensorDictBase) -> Tensor:
    """The frames that hold a turn and its outcome."""
    return (batch["episode"] != IDLE) & ~faults(batch)


def continues(batch: TensorDictBase) -> Tensor:
    """For each frame but the last in time, whether the next frame is its episode's next turn."""
    keys = ("episode_id", "rollout", "turn")
    following = torch.cat([batch["next", key] for key in keys], -1)[..., :-1, :]
    return (following == torch.cat([batch[key] for key in keys], -1)[..., 1:, :]).all(-1)


def check_batch(batch: TensorDictBase) -> None:
    """Refuse a batch whose flags contradict each other, its order, or its replies.

    Time is the last dimension. Rows may be flattened and batches joined, if their cuts are marked.

    Examples:
        >>> env = BabyAIEnv("GoToObj", num_envs=2)
        >>> batch = next(iter(make_collector(env, UniformPolicy(), frames_per_batch=6)))
        >>> check_batch(batch.reshape(-1))
    """
    if batch.ndim == 0 or "next" not in batch.keys():  # noqa: SIM118
        raise ActPRMError("expected a collector's batch or a rollout, with time last")
    done, terminated, truncated, ended = (
        batch["next", key][..., 0] for key in ("done", "terminated", "truncated", "episode_end")
    )
    _refuse(done != (terminated | truncated), f"done is not 'terminated or truncated'; {_BUFFERS}")
    _refuse(terminated & ~ended, "a step is terminated although its episode did not end")
    _refuse(ended & ~done, "an episode ended without being done")

    goes_on = (~done & (batch["episode"][..., 0] != IDLE))[..., :-1]
    _refuse(
        goes_on & ~continues(batch),
        "a step is not done, but the next frame is not its next turn; keep time last, collect "
        "with set_truncated=True, and shuffle only after estimating advantages",
    )
    if (stamped := batch.get("action_log_prob", None)) is not None:
        own = stamped.new_tensor([reply.log_prob for reply in get_objects(batch, "action")])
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
