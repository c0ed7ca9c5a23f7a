"""Live envs by name."""

from typing import Any

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm.envs.babyai import BabyAIEnv
from torchrl_actprm.envs.world import WorldEnv


def make_env(name: str, **options: Any) -> WorldEnv:
    """The env that the command line calls ``name``. The options go to its class.

    Examples:
        >>> make_env("babyai:GoToObj", num_envs=4, split="test").batch_size
        torch.Size([4])
    """
    world, _, level = name.partition(":")
    if world != "babyai" or not level:
        raise ActPRMError(f"there is no env {name!r}; use babyai:LEVEL, such as babyai:GoToObj")
    return BabyAIEnv(level, **options)
