"""Playing a live env: to measure a policy, or to record its actions."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import NormalDist

from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm._progress import progress_bar
from torchrl_actprm._tensordicts import get_objects
from torchrl_actprm.collectors.stock import play
from torchrl_actprm.data.conversation import Episode
from torchrl_actprm.envs.world import WorldEnv
from torchrl_actprm.modules.baselines import ExpertPolicy


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """How a policy did.

    Args:
        episodes: how many were played, each to its end.
        successes: how many of them were won.
        success_rate: their share.
        ci95: its Wilson interval.
        invalid_action_rate: the share of the actions that the env refused.
        mean_turns: actions an episode.
        decoding: ``"admissible"`` if every action was chosen from the env's list, ``"free"`` if
            none was, and otherwise ``"mixed"``.
        transcripts: the episodes, with their thoughts, in the order dealt.
    """

    episodes: int
    successes: int
    success_rate: float
    ci95: tuple[float, float]
    invalid_action_rate: float
    mean_turns: float
    decoding: str
    transcripts: tuple[Episode, ...]


def wilson_interval(successes: int, trials: int) -> tuple[float, float]:
    z = NormalDist().inv_cdf(0.975)
    centre = successes + z * z / 2
    spread = z * math.sqrt(successes * (trials - successes) / trials + z * z / 4)
    low, high = ((centre + sign * spread) / (trials + z * z) for sign in (-1, 1))
    return 0.0 if successes == 0 else low, 1.0 if successes == trials else high


def _ended(env: WorldEnv, steps: TensorDictBase) -> Iterator[tuple[tuple[int, int], Episode]]:
    for row, final in enumerate(get_objects(steps, ("next", "observation"))):
        if steps["next", "episode_end"][row]:
            number = int(steps["episode"][row])
            seed, won = env.task_seed(number), float(steps["next", "success"][row])
            rollout = int(steps["rollout"][row])
            name = number if env.rollouts == 1 else f"{number}/{rollout}"
            yield (
                (number, rollout),
                Episode(final.messages, tools=final.tools, id=name, task_id=seed, reward=won),
            )


def evaluate(env: WorldEnv, policy: TensorDictModuleBase, *, progress: bool = False) -> Evaluation:
    """Play each of a new env's ``max_episodes`` to its end, and close the env.

    Examples:
        >>> env = BabyAIEnv("GoToObj", num_envs=4, split="test", max_episodes=10)
        >>> evaluate(env, ExpertPolicy(env)).success_rate
        1.0
    """
    if env.max_episodes is None or env.exhausted:
        raise ActPRMError("give a new env with max_episodes, the number of episodes to play")
    episodes: dict[tuple[int, int], Episode] = {}
    turns = invalid = chosen = 0
    with progress_bar("Playing", env.max_episodes * env.rollouts, show=progress) as advance:
        for steps in play(env, policy):
            turns += steps.numel()
            invalid += int(steps["next", "invalid"].sum())
            chosen += sum(reply.chosen for reply in get_objects(steps, "action"))
            episodes |= (ended := dict(_ended(env, steps)))
            advance(len(ended))
    successes = sum(episode.reward == 1 for episode in episodes.values())
    return Evaluation(
        episodes=len(episodes),
        successes=successes,
        success_rate=successes / len(episodes),
        ci95=wilson_interval(successes, len(episodes)),
        invalid_action_rate=invalid / turns,
        mean_turns=turns / len(episodes),
        decoding={0: "free", turns: "admissible"}.get(chosen, "mixed"),
        transcripts=tuple(episodes[number] for number in sorted(episodes)),
    )


def collect_logs(env: WorldEnv, *, progress: bool = False) -> list[Episode]:
    """The expert's action-only logs of a new env's ``max_episodes``, with a reward of 1 or 0.

    Examples:
        >>> len(collect_logs(BabyAIEnv("GoToObj", max_episodes=3)))
        3
    """
    return list(evaluate(env, ExpertPolicy(env), progress=progress).transcripts)
