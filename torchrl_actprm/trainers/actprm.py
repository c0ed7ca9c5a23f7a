"""The Act-PRM training loop."""

import math
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm._files import PathLike
from torchrl_actprm._progress import note
from torchrl_actprm.data import Episode
from torchrl_actprm.data.reply import View
from torchrl_actprm.evaluation.collapse import FlatnessCheck
from torchrl_actprm.evaluation.metrics import batch_metrics
from torchrl_actprm.evaluation.validation import score_held_out
from torchrl_actprm.lm import LanguageModel
from torchrl_actprm.modules import Critic, Proposer, ThoughtReward
from torchrl_actprm.modules.factories import make_sampler
from torchrl_actprm.relabeling.labellers import make_reward
from torchrl_actprm.relabeling.labels import Labelling, class_name, read_labels
from torchrl_actprm.relabeling.selection import KeptSteps, example_steps, keep_steps
from torchrl_actprm.runs.folder import LABELS, Run
from torchrl_actprm.runs.preflight import check_context, check_template
from torchrl_actprm.runs.process_group import ProcessGroup
from torchrl_actprm.runs.resume import keep_forms, stored_settings
from torchrl_actprm.runs.samples import MetricsAndSamples, step_samples
from torchrl_actprm.settings import ActPRMSettings
from torchrl_actprm.trainers.components import make_loss
from torchrl_actprm.trainers.driver import TrainingDriver, train
from torchrl_actprm.trainers.log_splits import split_logs
from torchrl_actprm.trainers.optimizer import Optimizer, default_learning_rate
from torchrl_actprm.trainers.phases import OwnPhase, Phase, is_time_to_hand_over, stored_phase
from torchrl_actprm.trainers.spec import RunSpec, TrainingLoop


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
    settings: ActPRMSettings, lm: LanguageModel, lengths: Sequence[int], stored: Mapping[str, Any]
) -> ActPRMSettings:
    """The settings with every default that depends on the model or the data filled in.

    A resumed run keeps the curriculum of its ``stored`` settings, even if it is made longer.
    """
    if (updates := settings.updates) is None and not settings.open_ended:
        updates = _updates_a_pass(lengths, settings)
    if (rate := settings.learning_rate) is None:
        rate = default_learning_rate(lm)
    switch, curriculum = settings.hindsight_updates, settings.proposal == "curriculum"
    if curriculum and switch is None and settings.handover is None and updates is not None:
        earlier = stored.get("hindsight_updates")
        switch = math.ceil(updates / 2) if earlier is None else earlier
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
    switch = settings.hindsight_updates
    return "hindsight" if switch is None or updates_done < switch else "state"


def _first_phase(
    spec: RunSpec,
    settings: ActPRMSettings,
    reward: ThoughtReward | None,
    process_group: ProcessGroup,
) -> Phase:
    """Thoughts that the model or its base proposes as the run goes."""
    each = 1 if settings.mode == "rollouts" else settings.num_thoughts
    sampler = make_sampler(spec.lm, settings, proposal=_proposal(settings, 0), num_thoughts=each)
    reward = make_reward(spec.lm, settings) if reward is None else reward
    return Phase(spec, spec.episodes, settings, process_group, sampler, reward)


def _loop(
    spec: RunSpec,
    settings: ActPRMSettings,
    reward: ThoughtReward | None,
    labelled: Callable[[Path], KeptSteps] | None,
    driver: TrainingDriver,
) -> TrainingLoop:
    lm, process_group = spec.lm, driver.process_group
    stored: Sequence[Episode] = ()
    if labelled is None:
        first, steps = _first_phase(spec, settings, reward, process_group), spec.data["train_steps"]
    else:
        kept = labelled(driver.folder)
        stored = [*kept.episodes, *(shown := example_steps(spec.episodes[0], settings))]
        first = stored_phase(spec, stored, settings, process_group)
        steps = len(shown) + kept.figures["kept" if settings.unkept == "skip" else "steps"]
    has_two = settings.proposal == "curriculum" and not (
        labelled is None and settings.handover is None
    )
    second = OwnPhase(spec, stored, settings, process_group) if has_two else None
    later = {} if second is None else second.parts()
    loss = make_loss(lm, spec.critic, settings)
    optimizer = Optimizer(lm, spec.critic, settings, process_group)
    check_flatness = FlatnessCheck(settings)

    def updates(done: int) -> Generator[MetricsAndSamples, None, None]:
        """Collect, weigh, loss, step."""
        with ExitStack() as running:
            for collector in (first.collector, *later.values()):
                running.enter_context(collector)
            for update in count(done + 1):
                phase = second if second is not None and driver.handed_over else first
                if labelled is None and second is None:
                    first.propose_from(_proposal(settings, update - 1))
                batch = phase.next_batch()
                scalars = optimizer.step(loss.backward(batch), len(batch))
                optimizer.decay()
                metrics = batch_metrics(batch, scalars)
                if labelled is None and phase is first:
                    check_flatness(update, metrics["effective_size"])
                yield MetricsAndSamples(metrics, {"steps": step_samples(batch)})

    parts = {**first.parts(), **later}
    hands_over = None if second is None else partial(is_time_to_hand_over, settings, steps)
    return TrainingLoop(updates=updates, optimizer=optimizer, parts=parts, hands_over=hands_over)


def train_actprm(
    lm: LanguageModel,
    episodes: Sequence[Episode],
    out: PathLike,
    *,
    settings: ActPRMSettings | None = None,
    proposer: Proposer | None = None,
    reward: ThoughtReward | None = None,
    labels: PathLike | None = None,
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
        proposer: labels the logs before training, in a teacher's place.
        reward: takes the place of the settings' reward and scorer, until any handover.
        labels: the folder for those labels, which other runs on the same logs can use again. By
            default, ``labels`` in ``out``.
        resume: go on with the run in ``out``, if there is one. Give the same model, logs and
            settings as it began with.
        distributed: learn data-parallel with the other ranks of ``torchrun``.
        notes: JSON values to keep in the run's record.
        progress: whether to show progress on stderr.
    """
    settings = ActPRMSettings() if settings is None else settings
    if distributed and settings.workers:
        raise ActPRMError("under torchrun each rank collects for itself; leave out workers")
    labels_first = settings.labels_first or proposer is not None
    if proposer is not None:
        if settings.teacher is not None or settings.mode != "bandit" or settings.workers:
            raise ActPRMError("a proposer needs bandit mode, without a teacher and without workers")
        settings = replace(settings, num_thoughts=proposer.num_thoughts)
    if labels is not None and not labels_first:
        raise ActPRMError("labels needs a teacher, teacher_steps or keep")
    if resume:
        keep_forms(lm, out)
    check_context(lm, settings)
    splits = split_logs(lm, episodes, settings)
    check_template(lm, think=True, tools=splits.record["tools"])
    settings = _resolved(settings, lm, splits.lengths, stored_settings(Path(out)) if resume else {})
    if settings.frozen_hindsight and splits.held_out and not labels_first:
        lm.keep_base()  # Validation needs it, and a checkpoint would overwrite it.

    def validate(updates: int) -> MetricsAndSamples:
        found = MetricsAndSamples()
        if splits.held_out:
            found = score_held_out(lm, splits.held_out, settings, hindsight=not labels_first)
        return found | splits.play(lm, settings, think=True) if updates else found

    def labels_of(run: Path) -> Path:
        return run / LABELS if labels is None else Path(labels)

    def kept(run: Path) -> KeptSteps:
        return keep_steps(read_labels(labels_of(run)), settings, splits.judge)

    def label(run: Path) -> dict[str, Any]:
        cost = Labelling(
            lm=lm,
            episodes=splits.train,
            settings=settings,
            proposer=proposer,
            reward=reward,
            progress=progress,
        ).fill(labels_of(run))
        figures = kept(run).figures
        if progress:
            note(
                f"Learning the thoughts of {figures['kept']} of {figures['steps']} labelled steps."
            )
        return cost | figures

    own_parts = {"proposer": class_name(proposer), "thought_reward": class_name(reward)}
    critic = None if settings.estimator == "group" else Critic(lm)
    spec = RunSpec(
        kind="actprm",
        lm=lm,
        critic=critic,
        settings=settings,
        data=splits.record | own_parts,
        validate=validate,
        episodes=splits.train,
        label=label if labels_first else None,
    )
    loop = partial(_loop, spec, settings, reward, kept if labels_first else None)
    return train(
        spec, loop, out, resume=resume, distributed=distributed, notes=notes, progress=progress
    )
