"""Python objects in and out of TensorDicts.

Indexing a non-tensor entry gives nested linked lists, or one bare object where the entry was
broadcast. These two functions are the only code that needs to know.
"""

from collections.abc import Sequence
from typing import Any

from tensordict import NestedKey, NonTensorData, NonTensorStack, TensorDictBase


def get_objects(tensordict: TensorDictBase, key: NestedKey) -> list[Any]:
    """The objects under ``key``, one a frame, in the order of ``tensordict.reshape(-1)``.

    Args:
        tensordict: a batch of any shape.
        key: a non-tensor entry, such as ``"observation"`` or ``"action"``.

    Examples:
        >>> from torchrl_actprm.envs import get_objects, make_env
        >>> rollout = make_env("babyai:GoToObj", num_envs=2).rollout(3)
        >>> len(get_objects(rollout, "observation"))
        6
    """
    entry = tensordict.get(key, None)
    if entry is None:
        raise KeyError(f"{key!r} is not in the TensorDict, which has {list(tensordict.keys())}")
    items = [entry.tolist()]
    for _ in entry.batch_size:
        items = [item for nested in items for item in nested]
    return items


def stack_objects(objects: Sequence[Any], shape: Sequence[int]) -> NonTensorData | NonTensorStack:
    """The inverse of :func:`get_objects`: a non-tensor entry of this batch shape.

    Args:
        objects: one for each frame, in row-major order.
        shape: the batch's shape.
    """
    if not shape:
        return NonTensorData(objects[0])
    size = len(objects) // shape[0]
    rows = (objects[row * size : (row + 1) * size] for row in range(shape[0]))
    return NonTensorStack(*(stack_objects(row, shape[1:]) for row in rows))
