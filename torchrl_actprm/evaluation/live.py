"""Playing a live env: to measure a policy, or to record its actions."""

import math
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from statistics import fmean

import numpy as np
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase

from torchrl_actprm._errors import ActPRMError, ActPRMWarning
from torchrl_actprm._progress import progress_bar
from torchrl_actprm._tensordicts import get_objects
from torchrl_actprm.collectors.stock import play
from torchrl_actprm.data.conversation import Conversation, Episode
from torchrl_actprm.envs.flags import learnable
from torchrl_actprm.envs.world import WorldEnv
from torchrl_actprm.evaluation.intervals import RATE_PADDING, estimate, pass_all, wilson_interval
from torchrl_actprm.modules.baselines import ExpertPolicy

_NAMED = 10


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """How a policy did.

    Args:
        episodes: how many were played.
        successes: how many of them were won.
        success_rate: their share.
        ci95: its Wilson interval or, if each task was played several times, one over the tasks.
        faults: the episodes that a failing world or expert lost. They count as not won.
        invalid_action_rate: the share of the actions that the env refused.
        mean_return: the rewards of an episode, undiscounted.
        mean_turns: actions an episode.
        goals: the success rate of each goal that the world names, such as a task type or an
            achievement, over the episodes that had it and were not lost.
        score: the world's own figure from those rates, if it has one.
        decoding: ``"admissible"`` if every action was chosen from the env's list, ``"free"`` if
            none was, and otherwise ``"mixed"``.
        transcripts: the episodes, with their thoughts, in the order dealt. A lost one has no
            reward.
        thought_true: the share of the thoughts that were true, where the world can tell.
        pass_k: for k from 1 to the env's ``rollouts``, the chance that all of k tries of a task
            succeed. A try that was lost to a fault does not count.

    Examples:
        >>> env = make_env("babyai:GoToObj", max_episodes=2)
        >>> result = evaluate(env, ExpertPolicy(env))
        >>> result.successes, len(result.transcripts)
        (2, 2)
    """

    episodes: int
    successes: int
    success_rate: float
    ci95: tuple[float, float]
    faults: int
    invalid_action_rate: float
    mean_return: float
    mean_turns: float
    goals: dict[str, float]
    score: float | None
    decoding: str
    transcripts: tuple[Episode, ...]
    thought_true: float | None = None
    pass_k: tuple[float, ...] = ()


def _transcripts(env: WorldEnv, steps: TensorDictBase) -> Iterator[tuple[tuple[int, int], Episode]]:
    """The episodes that ended, or were lost, at these steps."""
    for row, final in enumerate(get_objects(steps, ("next", "observation"))):
        if (lost := bool(steps["next", "fault"][row])) or steps["next", "episode_end"][row]:
            number, rollout = int(steps["episode"][row]), int(steps["rollout"][row])
            name = number if env.rollouts == 1 else f"{number}/{rollout}"
            won = None if lost else float(steps["next", "success"][row])
            task = env.task(number)
            yield (
                (number, rollout),
                Episode(final.messages, tools=final.tools, id=name, task_id=task, reward=won),
            )


def _goal_rates(results: Iterable[Mapping[str, bool]]) -> dict[str, float]:
    reached = defaultdict(list)
    for goals in results:
        for name, done in goals.items():
            reached[name].append(done)
    return {name: fmean(reached[name]) for name in sorted(reached)}


def _true_share(env: WorldEnv, episodes: Iterable[Episode]) -> float | None:
    verdicts = [
        env.judge_thought(Conversation(episode.messages[:index], tools=episode.tools), thought)
        for episode in episodes
        for index in episode.step_indices
        if (thought := episode.messages[index].thought) is not None
    ]
    known = [verdict for verdict in verdicts if verdict is not None]
    return fmean(known) if known else None


def _interval(tries: Sequence[Sequence[float | None]]) -> tuple[float, float]:
    """Tries of one task are alike, so they count for less than as many tasks."""
    wins, sizes = [each.count(1) for each in tries], list(map(len, tries))
    if max(sizes) == 1:
        return wilson_interval(sum(wins), len(wins))
    return estimate(np.array([wins], float), np.array(sizes, float), RATE_PADDING)[1] or (0.0, 1.0)


def _play_out(env: WorldEnv, policy: TensorDictModuleBase, progress: bool) -> Evaluation:
    if env.max_episodes is None or env.exhausted:
        raise ActPRMError("give a new env with max_episodes, the number of episodes to play")
    episodes: dict[tuple[int, int], Episode] = {}
    rewards, invalid, chosen = list[float](), 0, 0
    with progress_bar("Playing", env.max_episodes * env.rollouts, show=progress) as advance:
        for steps in play(env, policy):
            answered = learnable(steps).flatten()
            rewards += steps["next", "reward"].flatten()[answered].tolist()
            invalid += int(steps["next", "invalid"].sum())
            chosen += sum(r.chosen for r in compress(get_objects(steps, "action"), answered))
            episodes |= (ended := dict(_transcripts(env, steps)))
            advance(len(ended))
    successes, turns = sum(episode.reward == 1 for episode in episodes.values()), len(rewards)
    goals = _goal_rates(env._goals.values())
    tries = defaultdict(list)
    for (number, _), episode in episodes.items():
        tries[number].append(episode.reward)
    finished = [[won == 1 for won in each if won is not None] for each in tries.values()]
    return Evaluation(
        episodes=len(episodes),
        successes=successes,
        success_rate=successes / len(episodes),
        ci95=_interval(list(tries.values())),
        faults=sum(episode.reward is None for episode in episodes.values()),
        invalid_action_rate=invalid / max(1, turns),
        mean_return=math.fsum(rewards) / len(episodes),
        mean_turns=turns / len(episodes),
        goals=goals,
        score=env._score(goals) if goals else None,
        decoding={turns: "admissible", 0: "free"}.get(chosen, "mixed"),
        transcripts=tuple(episodes[number] for number in sorted(episodes)),
        thought_true=_true_share(env, episodes.values()),
        pass_k=tuple(pass_all(finished, k) for k in range(1, max(map(len, finished)) + 1)),
    )


def evaluate(env: WorldEnv, policy: TensorDictModuleBase, *, progress: bool = False) -> Evaluation:
    """Play each of a new env's ``max_episodes`` to its end, and close the env.

    Examples:
        >>> env = make_env("babyai:GoToObj", num_envs=4, split="test", max_episodes=10)
        >>> evaluate(env, ExpertPolicy(env)).success_rate
        1.0
    """
    if env.tasks is not None and (env.max_episodes or 0) > len(env.tasks):
        warnings.warn(
            f"{env.max_episodes} episodes repeat the {len(env.tasks)} tasks of {env.name}, so the "
            "interval says too little of other tasks",
            ActPRMWarning,
            stacklevel=2,
        )
    return _play_out(env, policy, progress)


def collect_logs(
    env: WorldEnv,
    *,
    policy: TensorDictModuleBase | None = None,
    all_episodes: bool = False,
    progress: bool = False,
) -> list[Episode]:
    """The logs of a new env's ``max_episodes``. By default they are its expert's, and action-only.

    A task at which the expert or the world fails is skipped, with a warning.

    Args:
        env: it is closed afterwards.
        policy: plays in the expert's place. Its thoughts are logged too.
        all_episodes: also keep the episodes that ended without a win. Their reward is 0, not 1.
        progress: whether to show progress on stderr.

    Examples:
        >>> len(collect_logs(make_env("babyai:GoToObj", max_episodes=3)))
        3
    """
    player = "expert" if policy is None else "model"
    played = _play_out(env, ExpertPolicy(env) if policy is None else policy, progress).transcripts
    unwon = [str(episode.task_id) for episode in played if episode.reward == 0]
    if unwon and not all_episodes:
        tasks = ", ".join(unwon[:_NAMED] + ["..."] * (len(unwon) > _NAMED))
        text = (
            f"skipped {len(unwon)} of {len(played)} tasks, which the {player} did not win: {tasks}"
        )
        warnings.warn(text, ActPRMWarning, stacklevel=2)
    return [episode for episode in played if episode.reward in ((0, 1) if all_episodes else (1,))]
