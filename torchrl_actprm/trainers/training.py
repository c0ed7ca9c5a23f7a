"""The functions that start a run: of a whole recipe, or of one stage."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler
from torchrl.record.loggers import Logger

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm._files import PathLike
from torchrl_actprm._process_group import join_process_group
from torchrl_actprm._progress import note
from torchrl_actprm.data import Episode
from torchrl_actprm.lm import LanguageModel
from torchrl_actprm.modules import Critic, Proposer, ThoughtReward
from torchrl_actprm.relabeling.job import class_name
from torchrl_actprm.runs import checkpoints
from torchrl_actprm.runs.folder import Run
from torchrl_actprm.runs.monitor import RunMonitor
from torchrl_actprm.runs.preflight import check_context, check_template, describe_memory
from torchrl_actprm.runs.record import has_record, read_record
from torchrl_actprm.runs.resume import (
    describe,
    differences,
    keep_forms,
    open_run_folder,
    with_stored_defaults,
)
from torchrl_actprm.runs.state import TrainerState
from torchrl_actprm.settings.actprm import ActPRMSettings
from torchrl_actprm.settings.common import TrainingSettings
from torchrl_actprm.settings.recipe import Recipe
from torchrl_actprm.settings.rl import RLSettings
from torchrl_actprm.settings.sft import SFTSettings
from torchrl_actprm.trainers import planning
from torchrl_actprm.trainers.driver import TrainingDriver
from torchrl_actprm.trainers.log_splits import split_logs, split_version
from torchrl_actprm.trainers.runner import RecipeRunner
from torchrl_actprm.trainers.stages.base import StageInputs


def run_recipe(
    lm: LanguageModel,
    episodes: Sequence[Episode],
    out: PathLike,
    *,
    recipe: Recipe | None = None,
    env: planning.EnvSource | None = None,
    held_out: Collection[int] | None = None,
    labels: PathLike | None = None,
    proposer: Proposer | None = None,
    reward: ThoughtReward | None = None,
    critic: Critic | None = None,
    optimizer: torch.optim.Optimizer | None = None,
    scheduler: LRScheduler | None = None,
    logger: Logger | None = None,
    resume: bool = False,
    distributed: bool = False,
    notes: Mapping[str, Any] | None = None,
    progress: bool = False,
) -> Run:
    """Train ``lm`` in place through a recipe's stages, and leave a run folder.

    Args:
        lm: the model.
        episodes: the logs to learn from. Some of their tasks are held out.
        out: a new or empty folder.
        recipe: the stages. By default, those of the preset ``auto``.
        env: what RL stages play, as in :func:`train_rl`. By default, the recipe's ``env``.
        held_out: the indices of the episodes to validate on, in place of our split by task.
        labels: the folder for the labels of a first stage that relabels, which other runs on the
            same logs can use again. By default, ``labels`` in ``out``.
        proposer: takes the place of the teacher, or of the model's own proposals, in the first
            stage that proposes thoughts.
        reward: takes the place of that stage's reward and scorer.
        critic: one to go on training, in the stages that have a critic. By default, a new one.
        optimizer: one of your own over ``lm.trainable_parameters()``, in place of Adam.
        scheduler: that optimizer's, in place of the settings' schedule. It steps after each update.
        logger: a TorchRL logger, which gets the metrics too.
        resume: go on with the run in ``out``, if there is one. Give the same model, logs and
            recipe as it began with.
        distributed: learn data-parallel with the other ranks of ``torchrun``.
        notes: JSON values to keep in the run's record.
        progress: whether to show progress on stderr.

    Examples:
        >>> import tempfile
        >>> from torchrl_actprm.data import Episode, Message
        >>> from torchrl_actprm.lm import LanguageModel
        >>> from torchrl_actprm.trainers import Recipe, run_recipe
        >>> lm = LanguageModel.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> logs = [Episode((Message("user", x), Message("assistant", "Hi."))) for x in "abc"]
        >>> recipe = Recipe.from_preset("taught", updates=2, num_thoughts=2, steps_per_update=2)
        >>> with tempfile.TemporaryDirectory() as out:
        ...     run = run_recipe(lm, logs, out, recipe=recipe)
        >>> [each["stage"] for each in run.record["stages"]]
        ['relabel', 'sft', 'actprm']
    """
    folder, resume = Path(out), resume and has_record(out)
    recipe = Recipe.from_preset("auto") if recipe is None else recipe
    recipe = planning.with_own_parts(
        recipe, labels=labels, proposer=proposer, reward=reward, critic=critic
    )
    planning.check_optimizer(recipe, optimizer, scheduler)
    planning.check_stages(recipe, distributed=distributed)
    had_ended = resume and read_record(folder).get("finished", False)
    if resume:
        keep_forms(lm, folder)
    check_context(lm, recipe)
    logs = None
    if recipe.on_logs is not None or episodes:
        logs = split_logs(lm, episodes, recipe, split_version(folder, resume=resume), held_out)
    make_env = planning.env_factory(env, recipe, logs)
    data = {} if make_env is None else planning.describe_env(make_env, recipe)
    data |= {} if logs is None else logs.record
    data |= {"proposer": class_name(proposer), "thought_reward": class_name(reward)}
    data |= {"optimizer": class_name(optimizer), "scheduler": class_name(scheduler)}
    recipe = with_stored_defaults(recipe, folder) if resume else recipe
    recipe = planning.with_defaults(recipe, lm, logs)
    thinks = any(stage.options().get("think", True) for stage in recipe.stages)
    check_template(lm, think=thinks, tools=data["tools"])
    if any(map(planning.needs_base, recipe.stages)):
        lm.keep_base()

    with join_process_group(lm.model.device, distributed=distributed) as ranks, ExitStack() as held:
        record = describe(lm, data, recipe, notes, ranks.world_size)
        for other in ranks.gather(record):
            if difference := differences(record, other):
                raise ActPRMError(f"the ranks were given different jobs: {difference}")
        trained, monitors = [] if logs is None else logs.train, []

        def open_folder() -> tuple[int, checkpoints.State | None]:
            if progress and isinstance(last := recipe.stages[-1], TrainingSettings):
                note(describe_memory(lm, last, trained))
            run, checkpoint = held.enter_context(
                open_run_folder(folder, recipe, record, resume=resume)
            )
            run.note_tasks(lm, trained)
            trusted = logs is None or logs.can_pick_best
            monitors.append(
                RunMonitor(run, lm, logger=logger, trust_held_out=trusted, show=progress)
            )
            return run.record.get("resumes", 0), checkpoint

        attempt, checkpoint = ranks.run_on_rank_zero(open_folder)
        state = TrainerState.from_stored(checkpoint["standing"] if checkpoint else {})
        monitor = next(iter(monitors), None)
        RecipeRunner(
            recipe=recipe,
            inputs=StageInputs(
                lm=lm,
                process_group=ranks,
                attempt=attempt,
                logs=logs,
                labelled=None,
                live=None if recipe.on_logs is None else recipe.on_logs.validation.env,
                env=make_env,
                critic=critic,
                proposer=proposer,
                reward=reward,
            ),
            driver=TrainingDriver(lm, recipe.limit, state, ranks, monitor, show=progress),
            monitor=monitor,
            folder=folder,
            labels=None if labels is None else Path(labels),
            optimizing={"optimizer": optimizer, "scheduler": scheduler},
            had_ended=had_ended,
            show=progress,
        ).run(checkpoint)
        return ranks.run_on_rank_zero(lambda: monitors[0].run.close())


def train_sft(
    lm: LanguageModel,
    episodes: Sequence[Episode],
    out: PathLike,
    *,
    settings: SFTSettings | None = None,
    **options: Any,
) -> Run:
    """Train ``lm`` in place to repeat the logs' thoughts and actions, and leave a run folder.

    Args:
        lm: the model.
        episodes: the logs to learn from. Some of their tasks are held out.
        out: a new or empty folder.
        settings: how to train.
        options: those of :func:`run_recipe`, such as ``resume`` and ``progress``.
    """
    return run_recipe(lm, episodes, out, recipe=Recipe([settings or SFTSettings()]), **options)


def train_actprm(
    lm: LanguageModel,
    episodes: Sequence[Episode],
    out: PathLike,
    *,
    settings: ActPRMSettings | None = None,
    **options: Any,
) -> Run:
    """Train ``lm`` in place to think before the logged actions, and leave a run folder.

    Args:
        lm: the model.
        episodes: the logs to learn from. Some of their tasks are held out.
        out: a new or empty folder.
        settings: how to train.
        options: those of :func:`run_recipe`, such as ``proposer``, ``reward`` and ``resume``.
    """
    return run_recipe(lm, episodes, out, recipe=Recipe([settings or ActPRMSettings()]), **options)


def train_rl(
    lm: LanguageModel,
    env: planning.EnvSource,
    out: PathLike,
    *,
    settings: RLSettings | None = None,
    **options: Any,
) -> Run:
    """Improve ``lm`` in place by playing a live env, and leave a run folder.

    Args:
        lm: the model.
        env: a name such as ``"babyai:GoToObj"``, a ``World`` class, or a function that makes
            the env from the keywords ``num_envs``, ``rollouts``, ``split``, ``max_turns``,
            ``max_episodes`` and ``seed``. That env may have reward transforms.
        out: a new or empty folder.
        settings: how to train.
        options: those of :func:`run_recipe`, such as ``critic``, ``optimizer`` and ``resume``.
    """
    return run_recipe(lm, (), out, recipe=Recipe([settings or RLSettings()]), env=env, **options)
