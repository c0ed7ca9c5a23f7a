"""The Act-PRM training loop."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import cast

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictSequential

from torchrl_actprm.collectors import make_collector
from torchrl_actprm.data import Episode
from torchrl_actprm.data.files import PathLike
from torchrl_actprm.data.reply import View
from torchrl_actprm.envs.replay import LogReplayEnv
from torchrl_actprm.lm import LanguageModel
from torchrl_actprm.modules import Critic
from torchrl_actprm.settings import ActPRMSettings
from torchrl_actprm.trainers.checks import FlatnessCheck, check_context
from torchrl_actprm.trainers.corpus import prepare
from torchrl_actprm.trainers.metrics import batch_metrics
from torchrl_actprm.trainers.monitor import Monitor
from torchrl_actprm.trainers.optimizer import Optimizer, default_learning_rate
from torchrl_actprm.trainers.parts import make_loss, make_sampler, make_scorer, make_weights
from torchrl_actprm.trainers.run import Run
from torchrl_actprm.trainers.validation import held_out_metrics


def _updates_a_pass(lengths: Sequence[int], settings: ActPRMSettings) -> int:
    if settings.mode == "bandit" or settings.estimator != "group":
        return math.ceil(sum(lengths) / settings.steps_per_update)
    updates = held = 0
    for length in lengths:  # Without a critic, an update of rollouts takes whole episodes.
        held += length
        if held >= settings.steps_per_update:
            updates, held = updates + 1, 0
    return updates + (held > 0)


def _resolved(
    settings: ActPRMSettings, lm: LanguageModel, lengths: Sequence[int]
) -> ActPRMSettings:
    """The settings with every default that depends on the model or the data filled in."""
    if (updates := settings.updates) is None:
        updates = _updates_a_pass(lengths, settings)
    if (rate := settings.learning_rate) is None:
        rate = default_learning_rate(lm)
    if (switch := settings.hindsight_updates) is None and settings.proposal == "curriculum":
        switch = math.ceil(updates / 2)
    return replace(
        settings,
        updates=updates,
        learning_rate=rate,
        hindsight_updates=switch,
        weighting=settings.rule,
        num_envs=settings.episodes_at_once,
    )


def _proposal(settings: ActPRMSettings, updates_done: int) -> View:
    if settings.proposal != "curriculum":
        return settings.proposal
    return "hindsight" if updates_done < cast(int, settings.hindsight_updates) else "state"


def _weighted(
    batches: Iterable[TensorDictBase],
    weigh: Callable[[TensorDictBase], TensorDictBase | None],
    steps: int,
) -> Iterator[TensorDictBase]:
    """Weighted batches of at least ``steps`` logged steps."""
    ready: list[TensorDictBase] = []
    for batch in batches:
        if (weighted := weigh(batch)) is not None:
            ready.append(weighted)
        if sum(map(len, ready)) >= steps:
            yield torch.cat(ready)
            ready = []


def _learn(
    lm: LanguageModel,
    critic: Critic | None,
    episodes: Sequence[Episode],
    settings: ActPRMSettings,
    monitor: Monitor,
) -> None:
    """Collect, weigh, loss, step."""
    rollouts = settings.num_thoughts if settings.mode == "rollouts" else 1
    num_envs = min(settings.episodes_at_once, settings.steps_per_update)
    env = LogReplayEnv(
        episodes,
        num_envs=num_envs,
        rollouts=rollouts,
        calls_only=settings.calls_only,
        max_turns=settings.max_turns,
        seed=settings.seed,
    )
    count = settings.num_thoughts // rollouts
    sampler = make_sampler(lm, settings, proposal=_proposal(settings, 0), num_thoughts=count)
    policy = TensorDictSequential(sampler, make_scorer(lm, settings))
    frames = math.ceil(settings.steps_per_update / num_envs) * num_envs * rollouts
    loss, optimizer = make_loss(lm, critic, settings), Optimizer(lm, critic, settings)
    check_flatness = FlatnessCheck(settings)

    collector = make_collector(env, policy, frames_per_batch=frames)
    try:
        batches = _weighted(collector, make_weights(critic, settings), settings.steps_per_update)
        for update, batch in enumerate(batches, 1):
            scalars = loss.backward(batch).set("grad_norm", optimizer.step())
            optimizer.decay()
            sampler.proposal = _proposal(settings, update)
            monitor.trained(metrics := batch_metrics(batch, scalars))
            check_flatness(update, metrics["effective_size"])
            if monitor.finished:
                break
    finally:
        collector.shutdown()


def train_actprm(
    lm: LanguageModel,
    episodes: Sequence[Episode],
    out: PathLike,
    *,
    settings: ActPRMSettings | None = None,
    progress: bool = False,
) -> Run:
    """Train ``lm`` in place to think before the logged actions, and leave a run folder.

    Args:
        lm: the model.
        episodes: the logs to learn from. Some of their tasks are held out.
        out: a new or empty folder.
        settings: how to train.
        progress: whether to show progress on stderr.
    """
    settings = ActPRMSettings() if settings is None else settings
    check_context(lm, settings)
    corpus = prepare(lm, episodes, settings)
    settings = _resolved(settings, lm, corpus.lengths)

    def validate(updates: int) -> dict[str, float]:
        metrics = held_out_metrics(lm, corpus.held_out, settings) if corpus.held_out else {}
        return metrics | (corpus.live_metrics(lm, settings, think=True) if updates else {})

    critic = None if settings.estimator == "group" else Critic(lm)
    run = Run.create(out, settings, kind="actprm", model=lm.describe(), data=corpus.record)
    run.note_tasks(lm, corpus.train)
    with Monitor(run, lm, settings, validate, critic=critic, show=progress).watching() as monitor:
        _learn(lm, critic, corpus.train, settings, monitor)
    return run
