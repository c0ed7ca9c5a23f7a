"""The Act-PRM training loop."""

import math
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictSequential

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm.data import Episode
from torchrl_actprm.data.files import PathLike
from torchrl_actprm.data.reply import View
from torchrl_actprm.envs.replay import LogReplayEnv
from torchrl_actprm.lm import LanguageModel
from torchrl_actprm.modules import Critic
from torchrl_actprm.objectives import RolloutWeights
from torchrl_actprm.settings import ActPRMSettings
from torchrl_actprm.trainers.checks import check_context
from torchrl_actprm.trainers.corpus import prepare
from torchrl_actprm.trainers.guards import FlatnessCheck
from torchrl_actprm.trainers.job import Job, Loop
from torchrl_actprm.trainers.metrics import batch_metrics
from torchrl_actprm.trainers.optimizer import Optimizer, default_learning_rate
from torchrl_actprm.trainers.parts import make_loss, make_sampler, make_scorer, make_weights
from torchrl_actprm.trainers.run import Run
from torchrl_actprm.trainers.samples import Measurement, step_samples
from torchrl_actprm.trainers.session import Session, train
from torchrl_actprm.trainers.source import Source
from torchrl_actprm.trainers.validation import score_held_out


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


def _loop(job: Job, settings: ActPRMSettings, session: Session) -> Loop:
    lm, critic, team = job.lm, job.critic, session.team
    rollouts = settings.num_thoughts if settings.mode == "rollouts" else 1
    steps, workers = math.ceil(settings.steps_per_update / team.size), max(1, settings.workers)
    num_envs = min(settings.episodes_at_once, math.ceil(steps / workers))
    env = LogReplayEnv(
        job.episodes,
        num_envs=num_envs,
        rollouts=rollouts,
        calls_only=settings.calls_only,
        max_turns=settings.max_turns,
        seed=settings.seed,
    )
    env.shard(team.rank, team.size)
    count = settings.num_thoughts // rollouts
    sampler = make_sampler(lm, settings, proposal=_proposal(settings, 0), num_thoughts=count)
    source = Source(
        env,
        TensorDictSequential(
            sampler, make_scorer(lm, settings, keep_best=settings.rule != "uniform")
        ),
        frames_per_batch=math.ceil(steps / (num_envs * workers)) * num_envs * workers * rollouts,
        workers=settings.workers,
        ray=settings.ray,
    )
    weigh, loss = make_weights(critic, settings), make_loss(lm, critic, settings)
    optimizer, check_flatness = Optimizer(lm, critic, settings, team), FlatnessCheck(settings)

    def updates(done: int) -> Generator[Measurement, None, None]:
        """Collect, weigh, loss, step."""
        sampler.proposal = _proposal(settings, done)
        with source:
            for update, batch in enumerate(_weighted(source, weigh, steps), done + 1):
                scalars = optimizer.step(loss.backward(batch), len(batch))
                optimizer.decay()
                metrics = batch_metrics(batch, scalars)
                check_flatness(update, metrics["effective_size"])
                yield Measurement(metrics, {"steps": step_samples(batch)})
                if settings.workers and sampler.proposal != _proposal(settings, update):
                    source.stop()  # Only new workers get a new kind of proposal.
                sampler.proposal = _proposal(settings, update)

    waiting = {"waiting": weigh} if isinstance(weigh, RolloutWeights) else {}
    return Loop(updates=updates, optimizer=optimizer, parts={"source": source, **waiting})


def train_actprm(
    lm: LanguageModel,
    episodes: Sequence[Episode],
    out: PathLike,
    *,
    settings: ActPRMSettings | None = None,
    resume: bool = False,
    distributed: bool = False,
    notes: Mapping[str, Any] | None = None,
    progress: bool = False,
) -> Run:
    """Train ``lm`` in place to think before the logged actions, and leave a run folder.

    Args:
        lm: the model.
        episodes: the logs to learn from. Some of their tasks are held out.
        out: a new or empty folder.
        settings: how to train.
        resume: go on with the run in ``out``, if there is one. Give the same model, logs and
            settings as it began with.
        distributed: learn data-parallel with the other ranks of ``torchrun``.
        notes: JSON values to keep in the run's record.
        progress: whether to show progress on stderr.
    """
    settings = ActPRMSettings() if settings is None else settings
    if distributed and settings.workers:
        raise ActPRMError("under torchrun each rank collects for itself; leave out workers")
    check_context(lm, settings)
    corpus = prepare(lm, episodes, settings)
    settings = _resolved(settings, lm, corpus.lengths)
    if settings.frozen_hindsight and corpus.held_out:
        lm.keep_base()  # Validation needs it, and a checkpoint would overwrite it.

    def validate(updates: int) -> Measurement:
        found = score_held_out(lm, corpus.held_out, settings) if corpus.held_out else Measurement()
        return found | corpus.play(lm, settings, think=True) if updates else found

    critic = None if settings.estimator == "group" else Critic(lm)
    job = Job(
        kind="actprm",
        lm=lm,
        critic=critic,
        settings=settings,
        data=corpus.record,
        validate=validate,
        episodes=corpus.train,
    )
    loop = partial(_loop, job, settings)
    return train(
        job, loop, out, resume=resume, distributed=distributed, notes=notes, progress=progress
    )
