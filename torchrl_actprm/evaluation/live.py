"""Playing a live env: to measure a policy, or to record its actions."""

import math
import warnings
from collections import ChainMap, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from statistics import fmean
from typing import Any

import numpy as np
from tensordict.nn import TensorDictModuleBase

from torchrl_actprm._errors import ActPRMError, ActPRMWarning
from torchrl_actprm._process_group import ProcessGroup
from torchrl_actprm._progress import progress_bar
from torchrl_actprm._tensordicts import get_objects
from torchrl_actprm.collectors.stock import play
from torchrl_actprm.data.conversation import Conversation, Episode, Message
from torchrl_actprm.data.values import dumps
from torchrl_actprm.envs.base import base_env
from torchrl_actprm.envs.world import WorldEnv
from torchrl_actprm.evaluation.conversations import conversations
from torchrl_actprm.evaluation.intervals import RATE_PADDING, estimate, pass_all, wilson_interval
from torchrl_actprm.modules.baselines import ExpertPolicy

Interval = tuple[float, float]
PART = "#"  # In a log's id, between the episode's and the number of its conversation.
_NAMED = 10
_TURN_KEYS = ("observation", "action", ("next", "observation"))


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """How a policy did. Episodes that were lost to faults are counted, and are in no other figure.

    Args:
        episodes: how many were played.
        faults: how many of them were lost, because a world, a server or an expert failed.
        successes: how many were won. Like ``success_rate`` and ``ci95``, it is ``None`` if the
            world does not state success.
        success_rate: their share.
        ci95: its Wilson interval or, if each task was played several times, one over the tasks.
        invalid_action_rate: the share of the actions that the env refused.
        mean_return: the rewards of an episode, undiscounted.
        return_ci95: its 95% interval over the tasks, unless they all had the same return.
        mean_turns: actions an episode.
        goals: the success rate of each goal that the world names, such as a task type or an
            achievement, over the episodes that had it.
        score: the world's own figure from those rates, if it has one.
        decoding: ``"admissible"`` if every action was chosen from the env's list, ``"free"`` if
            none was, and otherwise ``"mixed"``.
        transcripts: the episodes, with their thoughts, in the order played. Each has its return
            as ``reward``, and ``success`` if the world states it. A lost one has no reward.
            Of a program's episode with several conversations, it is the last.
        logs: the episodes that were not lost, with each of a program's conversations on its own.
        thought_true: the share of the thoughts that were true, where the world can tell.
        pass_k: for k from 1 to the most tries that a task had, the chance that all of k tries
            of a task succeed.

    Examples:
        >>> from torchrl_actprm.envs import make_env
        >>> from torchrl_actprm.modules import ExpertPolicy
        >>> from torchrl_actprm.trainers import evaluate
        >>> env = make_env("babyai:GoToObj", max_episodes=2)
        >>> result = evaluate(env, ExpertPolicy(env))
        >>> result.successes, len(result.transcripts)
        (2, 2)
    """

    episodes: int
    successes: int | None
    success_rate: float | None
    ci95: tuple[float, float] | None
    faults: int
    invalid_action_rate: float
    mean_return: float
    mean_turns: float
    goals: dict[str, float]
    score: float | None
    decoding: str
    transcripts: tuple[Episode, ...]
    logs: tuple[Episode, ...] = ()
    thought_true: float | None = None
    pass_k: tuple[float, ...] = ()
    return_ci95: tuple[float, float] | None = None

    def __str__(self) -> str:
        scored = self.episodes - self.faults
        if self.ci95 is None:
            figure = f"mean return {self.mean_return:.3g} over {scored} episodes"
            if self.return_ci95 is not None:
                figure += " (95% interval {:.3g} to {:.3g})".format(*self.return_ci95)
        else:
            figure = f"won {self.successes} of {scored} ({self.success_rate:.0%}, "
            figure += "95% interval {:.0%} to {:.0%})".format(*self.ci95)
        return (
            f"{figure}, {self.invalid_action_rate:.0%} invalid actions"
            + (f", {self.faults} more lost to faults" if self.faults else "")
            + ("" if self.score is None else f", score {self.score:.1f}")
            + ("" if self.thought_true is None else f", {self.thought_true:.0%} true thoughts")
        )


@dataclass
class _Played:
    """What has happened in one episode so far."""

    key: tuple[int, int] = (0, 0)  # Its number and its rollout.
    state: Conversation = field(default_factory=Conversation)
    turns: list[tuple[Conversation, Message]] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    invalid: int = 0
    chosen: int = 0
    won: bool = False
    lost: bool = False

    @property
    def episode_return(self) -> float:
        return float(f"{math.fsum(self.rewards):.7g}")  # The rewards were float32.


def _play(env: WorldEnv, policy: TensorDictModuleBase, progress: bool) -> list[_Played]:
    """Every episode of the env, in order."""
    if env.max_episodes is None or env.exhausted:
        raise ActPRMError("give a new env with max_episodes, the number of episodes to play")
    episodes: defaultdict[tuple[int, int], _Played] = defaultdict(_Played)
    with progress_bar("Playing", env.max_episodes * env.rollouts, show=progress) as advance:
        for steps in play(env, policy):
            objects = (get_objects(steps, key) for key in _TURN_KEYS)
            for row, (before, reply, state) in enumerate(zip(*objects, strict=True)):
                key = int(steps["episode"][row]), int(steps["rollout"][row])
                played, after = episodes[key], steps["next"][row]
                played.key, played.state, played.lost = key, state, bool(after["fault"])
                played.won = bool(after["success"])
                played.turns.append((before, reply.message))
                played.rewards.append(float(after["reward"]))
                played.invalid += int(after["invalid"])
                played.chosen += reply.chosen
                advance(int(played.lost or after["episode_end"]))
    return [episodes[key] for key in sorted(episodes)]


def _logs(env: WorldEnv, played: _Played) -> list[Episode]:
    """One log for each of an episode's conversations, all with the episode's outcome.

    A lost episode is marked as no success, so that nothing takes it for one with no outcome.
    """
    number, rollout = played.key
    outcome = Episode(
        (),
        id=number if env.rollouts == 1 else f"{number}/{rollout}",
        task_id=env.task(number),
        reward=None if played.lost else played.episode_return,
        extra=dumps({"success": played.won} if env.states_success or played.lost else {}),
    )
    talks = conversations(played.turns) if env.replaces_observations else [played.state]
    logs = [replace(outcome, messages=talk.messages, tools=talk.tools) for talk in talks]
    if len(logs) == 1:
        return logs
    return [replace(log, id=f"{log.id}{PART}{part}") for part, log in enumerate(logs, 1)]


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


def _interval(tasks: Sequence[Sequence[float]], padding: Sequence[float] = ()) -> Interval | None:
    """Of a mean over tries. Those of one task are alike, and count for less than as many tasks."""
    totals, sizes = np.array([list(map(sum, tasks))], float), np.array(list(map(len, tasks)), float)
    interval = estimate(totals, sizes, padding)[1]
    return None if interval is None or math.isclose(*interval) else interval


def _success_figures(tasks: Sequence[Sequence[bool]]) -> dict[str, Any]:
    wins, tries, most = sum(map(sum, tasks)), sum(map(len, tasks)), max(map(len, tasks))
    interval = wilson_interval(wins, tries) if most == 1 else _interval(tasks, RATE_PADDING)
    return {
        "successes": wins,
        "success_rate": wins / tries,
        "ci95": interval or (0.0, 1.0),
        "pass_k": tuple(pass_all(tasks, k) for k in range(1, most + 1)),
    }


def evaluate(env: WorldEnv, policy: TensorDictModuleBase, *, progress: bool = False) -> Evaluation:
    """Play each of a new env's ``max_episodes`` to its end, and close the env.

    Args:
        env: such as one from ``make_env``, with any transforms.
        policy: such as an ``Agent``.
        progress: whether to show progress on stderr.

    Raises:
        ActPRMError: if every episode is lost to a fault.

    Examples:
        >>> from torchrl_actprm.envs import make_env
        >>> from torchrl_actprm.modules import ExpertPolicy
        >>> from torchrl_actprm.trainers import evaluate
        >>> env = make_env("babyai:GoToObj", num_envs=4, split="test", max_episodes=10)
        >>> evaluate(env, ExpertPolicy(env)).success_rate
        1.0
    """
    return _summarise(env, _play(env, policy, progress))


def evaluate_on_ranks(
    env: WorldEnv, policy: TensorDictModuleBase, ranks: ProcessGroup
) -> Evaluation:
    """As :func:`evaluate`, with each rank playing its share of the episodes."""
    (world := base_env(env)).shard(ranks.rank, ranks.world_size)

    def play_share() -> tuple[list[_Played], Any, bool]:
        played = [] if ranks.rank and world.exhausted else _play(env, policy, progress=False)
        return played, env.goals, env.states_success

    played, goals, states_success = zip(*ranks.run_on_each(play_share), strict=True)
    world.goals, world.states_success = dict(ChainMap(*goals)), any(states_success)
    return _summarise(env, sorted(chain(*played), key=lambda each: each.key))


def _summarise(env: WorldEnv, played: Sequence[_Played]) -> Evaluation:
    if not (scored := [each for each in played if not each.lost]):
        raise ActPRMError("every episode was lost to a fault; the warnings above give the causes")
    tasks = defaultdict(list)
    for each in scored:
        tasks[env.task(each.key[0])].append(each)
    successes: dict[str, Any] = dict.fromkeys(("successes", "success_rate", "ci95"))
    if env.states_success:
        successes = _success_figures([[each.won for each in task] for task in tasks.values()])
    turns, chosen = sum(len(each.rewards) for each in scored), sum(each.chosen for each in scored)
    goals = _goal_rates(env.goals.values())
    logs = [_logs(env, each) for each in played]
    transcripts = tuple(parts[-1] for parts in logs)
    return Evaluation(
        episodes=len(played),
        faults=len(played) - len(scored),
        invalid_action_rate=sum(each.invalid for each in scored) / turns,
        mean_return=fmean(each.episode_return for each in scored),
        return_ci95=_interval([[each.episode_return for each in task] for task in tasks.values()]),
        mean_turns=turns / len(scored),
        goals=goals,
        score=env.score(goals) if goals else None,
        decoding="admissible" if chosen == turns else "mixed" if chosen else "free",
        transcripts=transcripts,
        logs=tuple(log for parts in logs for log in parts if log.reward is not None),
        thought_true=_true_share(env, transcripts),
        **successes,
    )


def collect_logs(
    env: WorldEnv,
    *,
    policy: TensorDictModuleBase | None = None,
    all_episodes: bool = False,
    progress: bool = False,
) -> list[Episode]:
    """The logs of a new env's ``max_episodes``. By default they are its expert's, and action-only.

    An episode that is lost to a fault is skipped, with a warning. Each log has its return as
    ``reward``, and ``success`` if the world states it. A program's episode gives a log for each of
    its conversations, with ids such as ``"7#1"`` and ``"7#2"``.

    Args:
        env: it is closed afterwards.
        policy: plays in the expert's place. Its thoughts are logged too.
        all_episodes: also keep the episodes that were not won. All are kept anyway if the world
            does not state success.
        progress: whether to show progress on stderr.

    Examples:
        >>> from torchrl_actprm.envs import make_env
        >>> from torchrl_actprm.trainers import collect_logs
        >>> len(collect_logs(make_env("babyai:GoToObj", max_episodes=3)))
        3
    """
    played = _play(env, ExpertPolicy(env) if policy is None else policy, progress)
    finished = [_logs(env, each) for each in played if not each.lost]
    logs = [log for parts in finished for log in parts]
    unwon = [str(parts[0].task_id) for parts in finished if parts[0].success is False]
    if all_episodes or not unwon:
        return logs
    tasks = ", ".join(unwon[:_NAMED]) + (", ..." if len(unwon) > _NAMED else "")
    player = "expert" if policy is None else "model"
    text = f"skipped {len(unwon)} of {len(played)} tasks, which the {player} did not win: {tasks}"
    warnings.warn(text, ActPRMWarning, stacklevel=2)
    return [log for log in logs if log.success]
