"""The cloning loop."""

import math
import warnings
from collections.abc import Generator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any

from torchrl_actprm._errors import ActPRMError, ActPRMWarning
from torchrl_actprm._files import PathLike
from torchrl_actprm.collectors.resumable import ResumableCollector
from torchrl_actprm.collectors.stock import play
from torchrl_actprm.data import Episode
from torchrl_actprm.envs.replay import LogReplayEnv
from torchrl_actprm.evaluation.validation import spread_steps
from torchrl_actprm.lm import LanguageModel
from torchrl_actprm.modules import LoggedPolicy
from torchrl_actprm.objectives import SFTLoss
from torchrl_actprm.runs.folder import Run
from torchrl_actprm.runs.preflight import check_template
from torchrl_actprm.runs.resume import keep_forms
from torchrl_actprm.runs.samples import MetricsAndSamples
from torchrl_actprm.settings import SFTSettings
from torchrl_actprm.trainers.driver import TrainingDriver, train
from torchrl_actprm.trainers.log_splits import LogSplits, logged_thoughts, split_logs
from torchrl_actprm.trainers.optimizer import Optimizer, default_learning_rate
from torchrl_actprm.trainers.spec import RunSpec, TrainingLoop


def _resolved(settings: SFTSettings, lm: LanguageModel, splits: LogSplits) -> SFTSettings:
    """The settings with every default that depends on the model or the data filled in."""
    thoughts = logged_thoughts(splits.train, settings)
    if settings.think and not thoughts:
        raise ActPRMError("the logs have no thought to train on; relabel them, or pass --no-think")
    think = bool(thoughts) if settings.think is None else settings.think
    room = len(lm.chat.empty_thought) + lm.chat.context.thought_tokens
    if think and (long := sum(len(lm.chat.thought_tokens(each)) > room for each in thoughts)):
        message = f"{long} thoughts are longer than the agent may write; raise thought_tokens"
        warnings.warn(message, ActPRMWarning, stacklevel=3)
    if (rate := settings.learning_rate) is None:
        rate = default_learning_rate(lm)
    if (updates := settings.updates) is None and not settings.open_ended:
        updates = math.ceil(sum(splits.lengths) / settings.steps_per_update)
    return replace(settings, think=think, learning_rate=rate, updates=updates)


def _replay(episodes: Sequence[Episode], settings: SFTSettings, limit: int | None) -> LogReplayEnv:
    return LogReplayEnv(
        episodes,
        num_envs=min(settings.num_envs, settings.steps_per_update, len(episodes)),
        calls_only=settings.calls_only,
        thoughts=bool(settings.think),
        max_turns=settings.max_turns,
        max_episodes=limit,
        seed=settings.seed,
    )


def _held_out(
    loss: SFTLoss, episodes: Sequence[Episode], settings: SFTSettings
) -> dict[str, float]:
    scores, chosen = [], spread_steps(episodes, settings)
    for steps in play(_replay(chosen, settings, len(chosen)), LoggedPolicy()):
        scores += loss.lm.score(loss.spans(steps))
    return {"likelihood_logged": fmean(float(s.mean().exp()) for s in scores), "steps": len(scores)}


def _loop(
    loss: SFTLoss, episodes: Sequence[Episode], settings: SFTSettings, driver: TrainingDriver
) -> TrainingLoop:
    process_group = driver.process_group
    steps = math.ceil(settings.steps_per_update / process_group.world_size)
    env = _replay(episodes, replace(settings, steps_per_update=steps), None)
    env.shard(process_group.rank, process_group.world_size)
    frames = math.ceil(steps / env.numel()) * env.numel()
    collector = ResumableCollector(env, LoggedPolicy(), frames_per_batch=frames)
    optimizer = Optimizer(loss.lm, None, settings, process_group)

    def updates(done: int) -> Generator[MetricsAndSamples, None, None]:
        """Collect, loss, step."""
        with collector:
            for batch in collector:
                scalars = optimizer.step(loss.backward(batch), frames)
                optimizer.decay()
                yield MetricsAndSamples(
                    {name: float(x) for name, x in scalars.items()} | {"steps": frames}
                )

    return TrainingLoop(updates=updates, optimizer=optimizer, parts={"source": collector})


def train_sft(
    lm: LanguageModel,
    episodes: Sequence[Episode],
    out: PathLike,
    *,
    settings: SFTSettings | None = None,
    resume: bool = False,
    distributed: bool = False,
    notes: Mapping[str, Any] | None = None,
    progress: bool = False,
) -> Run:
    """Train ``lm`` in place to repeat the logs' thoughts and actions, and leave a run folder.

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
    given = SFTSettings() if settings is None else settings
    if resume:
        keep_forms(lm, out)
    splits = split_logs(lm, episodes, given)
    chosen = _resolved(given, lm, splits)
    check_template(lm, think=bool(chosen.think), tools=splits.record["tools"])
    loss = SFTLoss(lm, think=bool(chosen.think))

    def validate(updates: int) -> MetricsAndSamples:
        found = MetricsAndSamples(
            _held_out(loss, splits.held_out, chosen) if splits.held_out else {}
        )
        return found | splits.play(lm, chosen, think=loss.think) if updates else found

    spec = RunSpec(
        kind="sft",
        lm=lm,
        critic=None,
        settings=chosen,
        data=splits.record,
        validate=validate,
        episodes=splits.train,
    )
    loop = partial(_loop, loss, spec.episodes, chosen)
    return train(
        spec, loop, out, resume=resume, distributed=distributed, notes=notes, progress=progress
    )
