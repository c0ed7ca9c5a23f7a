"""The Act-PRM training loop."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import cast

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictSequential
from torch.nn.utils import clip_grad_norm_
from torch.optim.lr_scheduler import LinearLR

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm.collectors import make_collector
from torchrl_actprm.data import Episode, split_by_task
from torchrl_actprm.data.files import PathLike
from torchrl_actprm.data.reply import View
from torchrl_actprm.envs.replay import LogReplayEnv, steps_of
from torchrl_actprm.lm import LanguageModel
from torchrl_actprm.settings import ActPRMSettings
from torchrl_actprm.trainers.checks import check_actions, check_context
from torchrl_actprm.trainers.metrics import batch_metrics
from torchrl_actprm.trainers.monitor import Monitor
from torchrl_actprm.trainers.parts import make_loss, make_sampler, make_scorer, make_weights
from torchrl_actprm.trainers.run import Run
from torchrl_actprm.trainers.validation import validation_env


def _updates_a_pass(lengths: Sequence[int], settings: ActPRMSettings) -> int:
    if settings.mode == "bandit":
        return math.ceil(sum(lengths) / settings.steps_per_update)
    updates = held = 0
    for length in lengths:  # An update of rollouts takes whole episodes.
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
        rate = 1e-4 if lm.has_adapter else 1e-5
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
    lm: LanguageModel, episodes: Sequence[Episode], settings: ActPRMSettings, monitor: Monitor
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
    loss = make_loss(lm, settings)
    parameters = lm.trainable_parameters()
    optimizer = torch.optim.Adam(parameters, lr=cast(float, settings.learning_rate))
    schedule = LinearLR(optimizer, 1.0, 0.0, total_iters=cast(int, settings.updates))

    collector = make_collector(env, policy, frames_per_batch=frames)
    try:
        batches = _weighted(collector, make_weights(settings), settings.steps_per_update)
        for update, batch in enumerate(batches, 1):
            losses = loss.backward(batch)
            norm = clip_grad_norm_(parameters, settings.max_grad_norm, error_if_nonfinite=True)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            sampler.proposal = _proposal(settings, update)
            monitor.trained(batch_metrics(batch, losses.set("grad_norm", norm)))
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
    check_actions(lm, episodes, calls_only=settings.calls_only)
    usable = [e for e in episodes if steps_of(e, calls_only=settings.calls_only)]
    if not usable:
        raise ActPRMError(
            f"the logs have no {'tool call' if settings.calls_only else 'action'} to train on"
        )
    train, held_out = split_by_task(usable, held_out=settings.held_out)
    lengths = [
        len(steps_of(e, calls_only=settings.calls_only)[: settings.max_turns]) for e in train
    ]
    settings = _resolved(settings, lm, lengths)
    tools = any(episode.tools for episode in usable)
    if settings.env is not None:  # A wrong name is refused now, and not at the first validation.
        validation_env(settings.env, settings, tools=tools).close()

    data = {
        "train_episodes": len(train),
        "train_steps": sum(lengths),
        "held_out_episodes": len(held_out),
        "episodes_without_steps": len(episodes) - len(usable),
        "tools": tools,
    }
    run = Run.create(out, settings, kind="actprm", model=lm.describe(), data=data)
    with Monitor(run, lm, settings, held_out, show=progress).watching() as monitor:
        _learn(lm, train, settings, monitor)
    return run
