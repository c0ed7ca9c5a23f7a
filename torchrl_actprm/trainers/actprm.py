"""The Act-PRM training loop."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictSequential

from torchrl_actprm._errors import ActPRMError, ActPRMWarning
from torchrl_actprm.collectors import make_collector
from torchrl_actprm.data import Episode, split_by_task
from torchrl_actprm.data.files import PathLike
from torchrl_actprm.envs.replay import LogReplayEnv, steps_of
from torchrl_actprm.lm import LanguageModel
from torchrl_actprm.objectives import ActPRMLoss
from torchrl_actprm.settings import ActPRMSettings
from torchrl_actprm.trainers.metrics import batch_metrics
from torchrl_actprm.trainers.monitor import Monitor
from torchrl_actprm.trainers.parts import make_sampler, make_scorer, make_weights
from torchrl_actprm.trainers.progress import progress_bar
from torchrl_actprm.trainers.run import Run
from torchrl_actprm.trainers.validation import validation_env


def _check_context(lm: LanguageModel, settings: ActPRMSettings) -> None:
    context = lm.chat.context
    remembers = context.keep_thoughts and context.history != 0
    if settings.mode == "rollouts" and settings.gamma > 0 and not remembers:
        raise ActPRMError(
            "with gamma above 0 a thought is credited for later actions, so it must stay in the "
            "context: keep thoughts and some history, or set gamma to 0"
        )
    if remembers and not lm.chat.forms["keeps_thoughts"]:
        message = (
            "the model's chat template drops past thoughts, but this run keeps them; to serve the "
            "model elsewhere with that template, train without keep_thoughts"
        )
        warnings.warn(message, ActPRMWarning, stacklevel=3)


def _resolved(settings: ActPRMSettings, lm: LanguageModel, steps: int) -> ActPRMSettings:
    """The settings with every default that depends on the model or the data filled in."""
    if (updates := settings.updates) is None:
        updates = math.ceil(steps / settings.steps_per_update)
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
    )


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
    _check_context(lm, settings)
    usable = [e for e in episodes if steps_of(e, calls_only=settings.calls_only)]
    if not usable:
        raise ActPRMError(
            f"the logs have no {'tool call' if settings.calls_only else 'action'} to train on"
        )
    train, held_out = split_by_task(usable, held_out=settings.held_out, seed=settings.seed)
    steps = sum(
        len(steps_of(e, calls_only=settings.calls_only)[: settings.max_turns]) for e in train
    )
    settings = _resolved(settings, lm, steps)
    updates, tools = settings.updates or 0, any(episode.tools for episode in usable)
    if settings.env is not None:  # A wrong name is refused now, and not at the first validation.
        validation_env(settings.env, settings, tools=tools).close()

    rollouts = settings.num_thoughts if settings.mode == "rollouts" else 1
    env = LogReplayEnv(
        train,
        num_envs=min(settings.num_envs, settings.steps_per_update),
        rollouts=rollouts,
        calls_only=settings.calls_only,
        max_turns=settings.max_turns,
        seed=settings.seed,
    )
    hindsight_updates = {"hindsight": updates, "state": 0}.get(
        settings.proposal, settings.hindsight_updates or 0
    )
    sampler = make_sampler(
        lm,
        settings,
        proposal="hindsight" if hindsight_updates else "state",
        num_thoughts=settings.num_thoughts // rollouts,
    )
    policy = TensorDictSequential(sampler, make_scorer(lm, settings))
    turns = math.ceil(settings.steps_per_update * rollouts / env.batch_size[0])
    loss = ActPRMLoss(
        lm,
        view=settings.view,
        examples=sampler.examples,
        kl_coeff=settings.kl_coeff,
        max_ratio=settings.max_ratio,
    )
    parameters = lm.trainable_parameters()
    optimizer = torch.optim.Adam(parameters, lr=settings.learning_rate or 0.0)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=updates)

    data = {
        "train_episodes": len(train),
        "train_steps": steps,
        "held_out_episodes": len(held_out),
        "episodes_without_steps": len(episodes) - len(usable),
        "tools": tools,
    }
    run = Run.create(out, kind="actprm", settings=asdict(settings), model=lm.describe(), data=data)
    monitor = Monitor(run, lm, settings, held_out, show=progress)
    monitor.validate(0)
    limit = math.inf if settings.time_limit is None else settings.time_limit
    with ExitStack() as stack:
        collector = make_collector(env, policy, frames_per_batch=turns * env.batch_size[0])
        stack.callback(collector.shutdown)
        advance = stack.enter_context(
            progress_bar("Training", updates, show=progress, time_limit=limit - monitor.elapsed)
        )
        batches = _weighted(collector, make_weights(settings), settings.steps_per_update)
        for update, batch in enumerate(batches, 1):
            losses = loss.backward(batch)
            norm = torch.nn.utils.clip_grad_norm_(
                parameters, settings.max_grad_norm, error_if_nonfinite=True
            )
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            if update >= hindsight_updates:
                sampler.proposal = "state"

            figures = {key: float(value) for key, value in losses.items()} | batch_metrics(batch)
            monitor.trained(update, figures | {"grad_norm": float(norm), "steps": len(batch)})
            advance(1)
            finished = update == updates or monitor.elapsed >= limit
            if finished or update % settings.eval_every == 0:
                monitor.validate(update, finished=finished)
            if finished:
                break
    return run
