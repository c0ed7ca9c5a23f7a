"""Statistics of the episodes that really ended."""

from tensordict import TensorDict, TensorDictBase


def episode_statistics(batch: TensorDictBase) -> TensorDictBase:
    """One entry for each episode that ended in this batch, wherever it began.

    It has the episode's ``episode_id``, ``rollout``, undiscounted ``return`` and ``length`` and,
    from a live env, its ``success``. A collector's cut is no end, so it counts for nothing.

    Args:
        batch: a collector's batch, or a rollout.

    Examples:
        >>> from torchrl_actprm.collectors import episode_statistics
        >>> from torchrl_actprm.envs import make_env
        >>> from torchrl_actprm.modules import UniformPolicy
        >>> env = make_env("babyai:GoToObj", max_turns=1, num_envs=3)
        >>> episode_statistics(env.rollout(1, UniformPolicy()))["length"].tolist()
        [1, 1, 1]
    """
    after = batch["next"]
    ended = after["episode_end"]
    keys = {"episode_id": "episode_id", "rollout": "rollout", "success": "success"}
    keys |= {"return": "episode_return", "length": "turn"}
    entries = {name: after[key][ended] for name, key in keys.items() if key in after.keys()}  # noqa: SIM118
    return TensorDict(entries, batch_size=[int(ended.sum())])
