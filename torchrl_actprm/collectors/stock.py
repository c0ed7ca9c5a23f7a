"""Construction of the stock collector."""

from collections.abc import Iterator
from typing import Any

from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torchrl.collectors import Collector

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm.envs.base import TextEnv


def make_collector(
    env: TextEnv, policy: TensorDictModuleBase, *, frames_per_batch: int, **options: Any
) -> Collector:
    """A ``Collector`` that marks its cuts as truncations, and keeps no buffers.

    With buffers, a collector runs the policy once just to learn its outputs, and each batch
    overwrites the last. Further options go to the ``Collector``.

    Examples:
        >>> env = BabyAIEnv("GoToObj", num_envs=2)
        >>> next(iter(make_collector(env, UniformPolicy(), frames_per_batch=6))).shape
        torch.Size([2, 3])
    """
    if frames_per_batch < 1 or frames_per_batch % env.batch_size.numel():
        raise ActPRMError(
            f"frames_per_batch must be a positive multiple of the env's {env.batch_size.numel()} "
            f"rows, not {frames_per_batch}"
        )
    return Collector(
        env,
        policy,
        frames_per_batch=frames_per_batch,
        set_truncated=True,
        use_buffers=False,
        **{"auto_register_policy_transforms": False, **options},
    )


def play(env: TextEnv, policy: TensorDictModuleBase) -> Iterator[TensorDictBase]:
    """Turn by turn, the steps of the rows in play, until the env has nothing left to deal."""
    collector = make_collector(env, policy, frames_per_batch=env.batch_size.numel())
    try:
        for batch in collector:
            yield batch[:, 0][batch["episode"][:, 0, 0] >= 0]
            if env.exhausted:
                return
    finally:
        collector.shutdown()
