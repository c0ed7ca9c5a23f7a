"""Carrying out a recipe: one stage after another, in one run that can be resumed."""

import gc
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from torchrl_actprm._progress import note
from torchrl_actprm._seeds import derive_seed
from torchrl_actprm.data.conversation import Conversation
from torchrl_actprm.evidence.quotes import is_quoted
from torchrl_actprm.relabeling.job import RelabelJob
from torchrl_actprm.relabeling.labels import LabelsFolder, has_labels, labelling_cost
from torchrl_actprm.relabeling.parts import NothingToQuoteError
from torchrl_actprm.relabeling.selection import KeptSteps, keep_steps
from torchrl_actprm.runs import checkpoints
from torchrl_actprm.runs.folder import LABELS, STAGE_MODEL
from torchrl_actprm.runs.monitor import RunMonitor
from torchrl_actprm.settings.common import Limit, StageSettings, TrainingSettings
from torchrl_actprm.settings.recipe import INITIAL, Recipe
from torchrl_actprm.settings.relabel import RelabelSettings
from torchrl_actprm.settings.sft import SFTSettings
from torchrl_actprm.trainers.driver import TrainingDriver
from torchrl_actprm.trainers.optimizer import Optimizer
from torchrl_actprm.trainers.skipping import CONVERGED, reason_to_skip
from torchrl_actprm.trainers.stages.actprm import ActPRMLoop
from torchrl_actprm.trainers.stages.base import Loop, StageInputs
from torchrl_actprm.trainers.stages.rl import RLLoop
from torchrl_actprm.trainers.stages.sft import SFTLoop

_LOOPS: dict[str, Callable[[StageInputs, Any], Loop]] = {
    "sft": SFTLoop,
    "actprm": ActPRMLoop,
    "rl": RLLoop,
}
_TITLES = {"relabel": "finding thoughts", "sft": "cloning", "actprm": "Act-PRM", "rl": "online RL"}
_STEPS_CHECKED = 200  # So many thoughts tell whether a model is learning to quote.


def _title(stage: StageSettings) -> str:
    is_distilling = stage.kind == "sft" and stage.options()["think"]
    return "learning to think" if is_distilling else _TITLES[stage.kind]


@dataclass(kw_only=True)
class RecipeRunner:
    """Takes a run through its stages. Only rank 0 has a monitor, and writes files.

    Args:
        recipe: with its defaults filled in.
        inputs: what the stages are given.
        driver: has the run's progress, and trains each stage.
        monitor: keeps the run's folder.
        folder: the run's.
        labels: the folder of a first stage's labels, if it is not the run's own.
        optimizing: the user's own ``optimizer`` and ``scheduler``, if any.
        had_ended: whether the run is resumed after it came to an end, and not after a stop.
        show: whether to show progress on stderr.
    """

    recipe: Recipe
    inputs: StageInputs
    driver: TrainingDriver
    monitor: RunMonitor | None
    folder: Path
    labels: Path | None
    optimizing: dict[str, Any]
    had_ended: bool
    show: bool

    def __post_init__(self) -> None:
        self._had_optional_thoughts = self.inputs.lm.chat.optional_thoughts
        self._was_quoting, self._may_have_acted = self.inputs.lm.chat.quoting, False

    def run(self, checkpoint: checkpoints.State | None) -> None:
        """Go on to the end, from a ``checkpoint``, which is used up."""
        with self.driver.stop:
            try:
                self._go_through_stages(checkpoint)
            except BaseException as error:
                self._clear_up_after(error)
                raise

    def _go_through_stages(self, checkpoint: checkpoints.State | None) -> None:
        state, stages = self.driver.state, self.recipe.stages
        if checkpoint is None:
            self._keep_start(INITIAL)
        else:
            self._say(f"Going on from update {state.update}.")
            checkpoint = self._resume_labels(checkpoint)
        for index, settings in list(enumerate(stages))[state.stage :]:
            if index > state.stage:
                highest = state.highest
                state.begin_stage(index)
                if settings.optional and settings.options().get("keep_optimizer"):
                    state.highest = highest  # It helps only if it betters the stage before.
            if checkpoint is None and self._skips(settings):
                continue
            if len(stages) > 1:
                self._say(f"Stage {index + 1} of {len(stages)}: {_title(settings)}.")
            if isinstance(settings, TrainingSettings):
                ending, checkpoint = self._train(settings, checkpoint), None
                if self.driver.is_at_limit:
                    break
            else:
                self._relabel(settings)
        if self.monitor is not None:
            self.monitor.run.note(finished=True, stopped_early=ending in CONVERGED)

    def _skips(self, settings: StageSettings) -> bool:
        """Whether the present stage cannot help. If so, say why."""

        def decide() -> str | None:
            assert self.monitor is not None
            return reason_to_skip(settings, self.inputs, self.monitor.run.record)

        reason = self.inputs.process_group.run_on_rank_zero(decide) if settings.optional else None
        if reason is not None:
            self._skip(settings, reason)
        return reason is not None

    def _skip(self, settings: StageSettings, reason: str) -> None:
        (state := self.driver.state).skipped.append(state.stage)
        self._say(f"Skipping stage {state.stage + 1} ({_title(settings)}): {reason}.")
        if self.monitor is not None:
            self.monitor.stage_ended(state.stage, {"stage": settings.kind, "skipped": reason})

    def _relabel(self, settings: StageSettings) -> None:
        earlier, index = (state := self.driver.state).labels, state.stage
        state.labels = LABELS if index == 0 else f"{LABELS}-{index + 1}-{state.update}"
        try:
            self._label(index, fill=True)
        except NothingToQuoteError as error:
            if not settings.optional:
                raise
            state.labels = earlier
            self._skip(settings, str(error))

    def _quotes(self, lineage: Sequence[StageSettings]) -> bool:
        """Whether the thoughts that the model learned last, in these stages, are all quotes."""
        logs, chat = self.inputs.logs, self.inputs.lm.chat
        for stage in reversed(lineage):
            if stage.kind == "actprm" and stage.options().get("proposal") == "hindsight":
                return False
            if isinstance(stage, SFTSettings) and stage.think and logs is not None:
                steps = (
                    (Conversation(episode.messages[:index], tools=episode.tools), thought)
                    for episode in self.inputs.labelled or logs.train
                    for index in episode.step_indices
                    if (thought := episode.messages[index].logged_thought)
                )
                return all(is_quoted(z, chat.visible(s)) for s, z in islice(steps, _STEPS_CHECKED))
        return self._was_quoting

    def _train(self, settings: TrainingSettings, checkpoint: checkpoints.State | None) -> str:
        state, ranks = self.driver.state, self.inputs.process_group
        if settings.start is not None and checkpoint is None:
            start = settings.start
            self._set_weights(
                ranks.run_on_rank_zero(lambda: checkpoints.load_start(self.folder, start))
            )
        skipped = [id(self.recipe.stages[index]) for index in state.skipped]
        lineage = [each for each in self.recipe.lineage(state.stage) if id(each) not in skipped]
        self.inputs.lm.chat.quoting = self._quotes(lineage)
        drops_thoughts = any(stage.options().get("thought_dropout") for stage in lineage)
        self.inputs.lm.chat.optional_thoughts = self._had_optional_thoughts or drops_thoughts
        if repeats := sum(stage.kind == settings.kind for stage in lineage[:-1]):
            settings = settings.replace(seed=derive_seed(settings.seed, repeats))  # A new order.
        with closing(_LOOPS[settings.kind](self._inputs_of(state.stage), settings)) as loop:
            self._may_have_acted = not loop.repeatable
            optimizer = Optimizer(self.inputs.lm, loop.critic, settings, ranks, **self.optimizing)
            ending = self.driver.train(loop, settings, optimizer, checkpoint)
        if ending in CONVERGED:
            self._say("Validation has stopped improving.")
        if self.monitor is not None:
            if settings.name is not None:
                self.monitor.run.save(
                    self.inputs.lm, STAGE_MODEL + settings.name, critic=loop.critic
                )
                self._keep_start(settings.name)
            summary = {"updates": state.update, "seconds": state.seconds, "ended_by": ending}
            summary["learning_rate"] = optimizer.rate
            summary["tokens"] = state.tokens - state.stage_tokens
            self.monitor.stage_ended(state.stage, {"stage": settings.kind, **summary})
        return ending

    def _inputs_of(self, index: int) -> StageInputs:
        """The user's own proposer and reward are for the first stage that proposes thoughts."""
        if index == self.recipe.first_proposing:
            return self.inputs
        return replace(self.inputs, proposer=None, reward=None)

    def _keep_start(self, name: str) -> None:
        is_used = any(stage.options().get("start") == name for stage in self.recipe.stages)
        if is_used and self.monitor is not None:
            weights = [weight.detach() for weight in self.inputs.lm.trainable_parameters()]
            checkpoints.save_start(self.folder, name, weights)

    @torch.no_grad()
    def _set_weights(self, weights: list[torch.Tensor]) -> None:
        """Any weights past the model's own are a critic's or a reference's."""
        for weight, saved in zip(self.inputs.lm.trainable_parameters(), weights, strict=False):
            weight.copy_(saved)

    def _labels_folder(self) -> Path:
        name = self.driver.state.labels or LABELS
        return self.labels if name == LABELS and self.labels is not None else self.folder / name

    def _label(self, index: int, *, fill: bool) -> None:
        """Make a relabel stage's labels if ``fill`` is set, and hand on those that it keeps."""
        settings, state = self.recipe.stages[index], self.driver.state
        inputs = self._inputs_of(index)
        assert isinstance(settings, RelabelSettings)
        assert inputs.logs is not None
        logs, folder = inputs.logs, self._labels_folder()
        is_resumed = state.stage > index
        budget = self.driver.budget(Limit(), settings.share)
        if is_resumed:  # The labels' own tokens are among those that the run has spent.
            budget = replace(budget, began=budget.began._replace(tokens=0))

        own: dict[str, Any] = {"proposer": inputs.proposer, "reward": inputs.reward}
        ranks = inputs.process_group
        job = RelabelJob(lm=inputs.lm, settings=settings, progress=self.show, ranks=ranks, **own)
        labels = LabelsFolder(folder, job, logs.train)

        def work() -> tuple[KeptSteps, dict[str, Any]]:
            if fill and not (is_resumed and labels.is_finished):
                with self.driver.stop.allowed():
                    labels.fill(seconds=budget.left.seconds, tokens=budget.left.tokens)
            return keep_steps(labels.read(), settings, logs.judge), labelling_cost(folder)

        kept, cost = job.run(work, labels.load)
        inputs.lm.forget()
        gc.collect()  # The teacher must be gone before training needs its memory.
        torch.cuda.empty_cache()
        self.inputs = replace(self.inputs, labelled=kept.episodes)
        if is_resumed and kept.figures["steps"] == state.labelled_steps:
            return
        state.label_tokens = cost["tokens"] + (state.label_tokens if index else 0)
        state.labelled_steps = kept.figures["steps"]
        self._say(
            "Learning the thoughts of {kept} of {steps} labelled steps.".format(**kept.figures)
        )
        if self.monitor is not None:
            self.monitor.run.keep_samples("train", {"steps": kept.samples}, state.update)
            self.monitor.stage_ended(index, {"stage": settings.kind, **cost, **kept.figures})
            self.monitor.run.note(labelling=cost | kept.figures)

    def _resume_labels(self, checkpoint: checkpoints.State) -> checkpoints.State | None:
        """Read the latest labels again. Returns the checkpoint, unless the run goes back a stage.

        An interrupted run goes on as it was. But if a run came to its end with labels that were cut
        short, more steps are labelled now, while the model still has its initial weights. The run
        then learns them, from the weights that it had reached.
        """
        state, known = self.driver.state, self.driver.state.labelled_steps
        earlier = self.recipe.stages[: state.stage]
        spent = self.driver.spent()._replace(seconds=-1)  # The time limit begins anew.
        has_room = not self.driver.budget(Limit(), 1).ends_run(spent)
        relabels = (i for i, stage in enumerate(earlier) if isinstance(stage, RelabelSettings))
        if labelled := [index for index in relabels if index not in state.skipped]:
            self._label(labelled[-1], fill=labelled[-1] == 0 and self.had_ended and has_room)
        if state.labelled_steps == known:
            return checkpoint
        self._set_weights(checkpoint["weights"])
        checkpoint.clear()
        state.begin_stage(labelled[-1] + 1)
        return None

    def _clear_up_after(self, error: BaseException) -> None:
        """Save what the run has done. If that is nothing, free its folder."""
        state = self.driver.state
        if self.monitor is None:
            return
        if state.update:
            self.driver.save_after(error)
        elif has_labels(self.folder / LABELS):
            error.add_note("The steps labelled so far are kept; go on with --resume.")
        # A world that may have been acted in must get other tasks at the next attempt.
        elif self.inputs.attempt == 0 and (
            isinstance(error, Exception) or not (state.validated == 0 and self._may_have_acted)
        ):
            self.monitor.run.discard()

    def _say(self, text: str) -> None:
        if self.show and self.monitor is not None:
            note(text)
