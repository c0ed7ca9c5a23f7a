"""Validation during a run: each time the same held-out steps and live tasks, seeded alike."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain
from statistics import fmean
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictModuleBase, TensorDictSequential

from torchrl_actprm._process_group import ALONE, ProcessGroup
from torchrl_actprm._progress import note
from torchrl_actprm._tensordicts import get_objects
from torchrl_actprm.collectors.stock import play
from torchrl_actprm.data.conversation import Episode, Message
from torchrl_actprm.data.reply import Thought, Tokens
from torchrl_actprm.data.tasks import task_ids
from torchrl_actprm.data.values import Record
from torchrl_actprm.data.worked_examples import WorkedExample
from torchrl_actprm.envs import LogReplayEnv, make_env
from torchrl_actprm.envs.registry import action_options
from torchrl_actprm.envs.replay import steps_of
from torchrl_actprm.envs.world import WorldEnv
from torchrl_actprm.evaluation.diagnostics import dependence, grounding
from torchrl_actprm.evaluation.live import evaluate_on_ranks
from torchrl_actprm.evaluation.metrics import thought_metrics
from torchrl_actprm.evaluation.offline import Marks, is_right, marks_of
from torchrl_actprm.lm.model import LanguageModel
from torchrl_actprm.modules import (
    ActionLikelihood,
    ActionScorer,
    Agent,
    LoggedPolicy,
    Proposer,
    ThoughtSampler,
)
from torchrl_actprm.objectives import SFTLoss
from torchrl_actprm.runs.samples import STEPS, MetricsAndSamples, episode_samples, step_samples
from torchrl_actprm.settings.common import (
    EVAL_EPISODES,
    EVAL_STEPS,
    EVAL_TEMPERATURE,
    LiveValidation,
    LogSettings,
)

LIVE_ROWS = _HELD_OUT_ROWS = 32
_SPARE_TOKENS = 16  # An action is cut, and wrong, at twice the logged length and this many more.
_STRETCH = 4  # Steps in a row, so that the later ones have the model's own thoughts behind them.
_FIGURES = {
    "likelihood_state": "candidate_log_reward",
    "likelihood_no_thought": "no_thought_log_reward",
    "likelihood_hindsight": "hindsight_log_reward",
}


def spread_steps(episodes: Sequence[Episode], settings: LogSettings) -> list[Episode]:
    """Episodes whose only steps are ``eval_steps`` of theirs, in stretches spread over them all."""
    steps = settings.steps
    places = [
        (number, index)
        for number, episode in enumerate(episodes)
        for index in steps_of(episode, calls_only=steps.calls_only)[: steps.max_turns]
    ]
    count = min(settings.validation.eval_steps or EVAL_STEPS, len(places))
    gaps, skipped = max(1, (count - 1) // _STRETCH), len(places) - count
    chosen = {places[step + step // _STRETCH * skipped // gaps] for step in range(count)}

    def marked(number: int, index: int, message: Message) -> Message:
        return replace(message, trained=message.role != "assistant" or (number, index) in chosen)

    return [
        replace(e, messages=tuple(marked(number, i, m) for i, m in enumerate(e.messages)))
        for number, e in ((n, episodes[n]) for n in sorted({number for number, _ in chosen}))
    ]


def _swapped(lm: LanguageModel, steps: TensorDictBase, earlier: Sequence[Thought]) -> list[float]:
    """Each action's likelihood after the thought of the step that was validated before it."""
    thoughts = [reply.thought for reply in get_objects(steps, "action")]
    if not earlier and len(thoughts) == 1:
        return []
    others = [(earlier or thoughts)[-1], *thoughts[:-1]]
    states, actions = (get_objects(steps, key) for key in ("observation", "logged_action"))
    return list(map(math.exp, ActionLikelihood(lm).log_rewards(states, others, actions)))


def _columns(
    env: LogReplayEnv,
    policy: TensorDictModuleBase,
    measure: Callable[[TensorDictBase], dict[str, list[Any]]],
    ranks: ProcessGroup,
) -> defaultdict[str, list[Any]]:
    """What ``measure`` finds in each batch of steps, joined over the batches of all the ranks."""
    env.shard(ranks.rank, ranks.world_size)
    columns = defaultdict[str, list[Any]](list)
    for batches in ranks.run_on_each(lambda: list(map(measure, play(env, policy)))):
        for name, values in chain.from_iterable(batch.items() for batch in batches):
            columns[name] += values
    return columns


def replay_steps(
    episodes: Sequence[Episode], settings: LogSettings, *, thoughts: bool = False
) -> LogReplayEnv:
    """An env that goes once through ``eval_steps`` of the episodes' steps."""
    chosen = spread_steps(episodes, settings)
    return LogReplayEnv(
        chosen,
        num_envs=min(_HELD_OUT_ROWS, len(chosen)),
        calls_only=settings.steps.calls_only,
        thoughts=thoughts,
        max_episodes=len(chosen),
        seed=settings.seed,
    )


def _act(lm: LanguageModel, steps: TensorDictBase, leads: Sequence[Tokens]) -> list[Marks]:
    """Write the likeliest action after each lead, and compare it with the logged one."""
    chat, states = lm.chat, get_objects(steps, "observation")
    logged = get_objects(steps, "logged_action")
    longest = max(len(chat.action_tokens(action)) for action in logged)
    samples = lm.generate(
        [chat.prompt(state) + lead for state, lead in zip(states, leads, strict=True)],
        seeds=[0] * len(states),
        max_tokens=min(chat.context.action_tokens, 2 * longest + _SPARE_TOKENS),
        stop=chat.action_stop(),
        sampling=chat.action_sampling(0),
    )
    made = (chat.read_action(x.tokens, tools=s.tools) for x, s in zip(samples, states, strict=True))
    return list(map(marks_of, logged, made))


def _accuracies(marks: Sequence[Marks]) -> dict[str, float]:
    """The share of right actions and, where the log has calls, of right tools and arguments."""
    found = {"accuracy": fmean(map(is_right, marks)), "steps": len(marks)}
    if calls := [each for each in marks if "name_accuracy" in each]:
        names = ("name_accuracy", "argument_match")
        found |= {name: fmean(each[name] for each in calls) for name in names}
        found["calls"] = len(calls)
    return found


def score_actions(
    lm: LanguageModel,
    episodes: Sequence[Episode],
    settings: LogSettings,
    ranks: ProcessGroup = ALONE,
) -> MetricsAndSamples:
    """How an agent that does not think acts, and the logged actions' mean likelihood a token."""
    loss = SFTLoss(lm, think=False)

    def measure(steps: TensorDictBase) -> dict[str, list[Any]]:
        return {
            "likelihoods": [float(score.mean().exp()) for score in lm.score(loss.spans(steps))],
            "marks": _act(lm, steps, [lm.chat.no_thought] * len(steps)),
        }

    found = _columns(replay_steps(episodes, settings), LoggedPolicy(), measure, ranks)
    likelihood = fmean(found["likelihoods"])
    return MetricsAndSamples({"likelihood_logged": likelihood} | _accuracies(found["marks"]))


def score_thoughts(
    lm: LanguageModel,
    episodes: Sequence[Episode],
    settings: LogSettings,
    *,
    examples: Sequence[WorkedExample] = (),
    hindsight: Proposer | None = None,
    ranks: ProcessGroup = ALONE,
) -> MetricsAndSamples:
    """How an agent that thinks acts, and the logged actions' likelihood after each kind of thought.

    No thought is picked by its score, and only state thoughts stay in the context, so no logged
    action reaches the state figure.
    """
    scorer = ActionScorer(lm)
    temperature = 0 if lm.chat.quoting else EVAL_TEMPERATURE  # At 0, free text tends to loop.
    sampler = ThoughtSampler(
        lm, num_thoughts=1, proposal="state", temperature=temperature, seed=settings.seed
    )
    modules = [sampler, scorer]
    if hindsight is not None:
        copy = TensorDictModule(lambda x: x, ["candidate_log_reward"], ["hindsight_log_reward"])
        modules[:0] = hindsight, scorer, copy
    earlier, shown = list[Thought](), list[Record]()

    def measure(steps: TensorDictBase) -> dict[str, list[Any]]:
        swapped = _swapped(lm, steps, earlier)
        earlier[:] = thoughts = [reply.thought for reply in get_objects(steps, "action")]
        shown.extend(samples := step_samples(steps) if len(shown) < STEPS else [])
        logs = {name: steps.get(key, torch.zeros(0)) for name, key in _FIGURES.items()}
        return {name: each.exp().flatten().tolist() for name, each in logs.items()} | {
            "likelihood_swapped": swapped,
            "states": list(map(lm.chat.visible, get_objects(steps, "observation"))),
            "thoughts": thoughts,
            "marks": _act(lm, steps, [thought.tokens for thought in thoughts]),
            "samples": samples,
        }

    env, policy = replay_steps(episodes, settings), TensorDictSequential(*modules)
    found = _columns(env, policy, measure, ranks)
    metrics = {
        name: fmean(found[name]) for name in ("likelihood_swapped", *_FIGURES) if found[name]
    }
    if (swapped := metrics.get("likelihood_swapped")) is not None:
        metrics["thought_dependence"] = dependence(metrics["likelihood_state"], swapped)
    pairs = list(zip(found["states"], (thought.text for thought in found["thoughts"]), strict=True))
    metrics |= thought_metrics(found["thoughts"]) | grounding(pairs, examples)
    metrics |= _accuracies(found["marks"])
    return MetricsAndSamples(metrics, {"steps": found["samples"][:STEPS]})


def live_rows(lm: LanguageModel) -> int:
    """How many episodes to play at once: fewer, if the longest context so far would not fit."""
    return lm.memory.rows(lm.longest, LIVE_ROWS)


def unseen_tasks_env(
    name: str,
    is_seen: Callable[[str], bool] | None,
    *,
    episodes: int | None,
    rows: int,
    progress: bool = False,
    **options: Any,
) -> WorldEnv:
    """An env for ``episodes`` of the tasks whose ids are not seen: by default each, or 100."""
    env = make_env(name, num_envs=min(episodes or rows, rows), **options)
    if is_seen is not None and (dropped := env.leave_out(is_seen)) and progress:
        note(f"Leaving out {dropped} tasks that the run was trained on.")
    env.max_episodes = episodes or (EVAL_EPISODES if env.tasks is None else len(env.tasks))
    return env


def validation_env(
    live: LiveValidation, *, tools: bool, trained: Sequence[Episode] = (), rows: int = 1
) -> WorldEnv:
    setup: Record = {"split": "validation", "max_turns": live.env_max_turns}
    setup |= action_options(live.value, tools=tools)
    seen = task_ids(trained).__contains__
    return unseen_tasks_env(live.value, seen, episodes=live.env_episodes, rows=rows, **setup)


def play_validation(agent: Agent, env: WorldEnv, ranks: ProcessGroup) -> MetricsAndSamples:
    result = evaluate_on_ranks(env, agent, ranks)
    names = ("success_rate", "mean_return", "mean_turns", "faults", "score", "thought_true")
    metrics = {name: value for name in names if (value := getattr(result, name)) is not None}
    metrics["episodes"] = len(result.transcripts)
    return MetricsAndSamples(metrics, {"episodes": episode_samples(result.transcripts)})
