"""The cloning loop."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from torchrl_actprm._errors import ActPRMError, ActPRMWarning
from torchrl_actprm.collectors import make_collector
from torchrl_actprm.collectors.stock import play
from torchrl_actprm.data import Episode
from torchrl_actprm.data.files import PathLike
from torchrl_actprm.envs.replay import LogReplayEnv, steps_of
from torchrl_actprm.lm import LanguageModel
from torchrl_actprm.modules import LoggedPolicy
from torchrl_actprm.objectives import SFTLoss
from torchrl_actprm.settings import SFTSettings
from torchrl_actprm.trainers.corpus import Corpus, prepare
from torchrl_actprm.trainers.monitor import Monitor
from torchrl_actprm.trainers.optimizer import Optimizer, default_learning_rate
from torchrl_actprm.trainers.run import Run


def _resolved(settings: SFTSettings, lm: LanguageModel, corpus: Corpus) -> SFTSettings:
    """The settings with every default that depends on the model or the data filled in."""
    thoughts = [
        thought
        for episode in corpus.train
        for index in steps_of(episode, calls_only=settings.calls_only)[: settings.max_turns]
        if (thought := episode.messages[index].logged_thought)
    ]
    if settings.think and not thoughts:
        raise ActPRMError("the logs have no thought to train on; relabel them, or pass --no-think")
    think = bool(thoughts) if settings.think is None else settings.think
    room = len(lm.chat.empty_thought) + lm.chat.context.thought_tokens
    if think and (long := sum(len(lm.chat.thought_tokens(each)) > room for each in thoughts)):
        message = f"{long} thoughts are longer than the agent may write; raise thought_tokens"
        warnings.warn(message, ActPRMWarning, stacklevel=3)
    if (rate := settings.learning_rate) is None:
        rate = default_learning_rate(lm)
    updates = settings.updates or math.ceil(sum(corpus.lengths) / settings.steps_per_update)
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
    scores = []
    for steps in play(_replay(episodes, settings, len(episodes)), LoggedPolicy()):
        scores += loss.lm.score(loss.spans(steps))
        if len(scores) >= settings.eval_steps:
            break
    return {"likelihood_logged": fmean(float(s.mean().exp()) for s in scores), "steps": len(scores)}


def _learn(
    loss: SFTLoss, episodes: Sequence[Episode], settings: SFTSettings, monitor: Monitor
) -> None:
    """Collect, loss, step."""
    env, optimizer = _replay(episodes, settings, None), Optimizer(loss.lm, None, settings)
    frames = math.ceil(settings.steps_per_update / env.numel()) * env.numel()
    collector = make_collector(env, LoggedPolicy(), frames_per_batch=frames)
    try:
        for batch in collector:
            scalars = loss.backward(batch).set("grad_norm", optimizer.step())
            optimizer.decay()
            monitor.trained({k: float(v) for k, v in scalars.items()} | {"steps": frames})
            if monitor.finished:
                break
    finally:
        collector.shutdown()


def train_sft(
    lm: LanguageModel,
    episodes: Sequence[Episode],
    out: PathLike,
    *,
    settings: SFTSettings | None = None,
    progress: bool = False,
) -> Run:
    """Train ``lm`` in place to repeat the logs' thoughts and actions, and leave a run folder.

    Args:
        lm: the model.
        episodes: the logs to learn from. Some of their tasks are held out.
        out: a new or empty folder.
        settings: how to train.
        progress: whether to show progress on stderr.
    """
    given = SFTSettings() if settings is None else settings
    corpus = prepare(lm, episodes, given)
    chosen = _resolved(given, lm, corpus)
    loss = SFTLoss(lm, think=bool(chosen.think))

    def validate(updates: int) -> dict[str, float]:
        metrics = _held_out(loss, corpus.held_out, chosen) if corpus.held_out else {}
        return metrics | (corpus.live_metrics(lm, chosen, loss.think) if updates else {})

    run = Run.create(out, chosen, kind="sft", model=lm.describe(), data=corpus.record)
    run.note_tasks(lm, corpus.train)
    with Monitor(run, lm, chosen, validate, critic=None, show=progress).watching() as monitor:
        _learn(loss, corpus.train, chosen, monitor)
    return run
