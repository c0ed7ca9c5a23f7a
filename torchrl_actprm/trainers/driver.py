"""The driver that every trainer shares: it validates, checkpoints, stops and resumes a loop.

After each update it captures all of the loop's state but the weights and the optimizer's. Until the
next optimizer step, that and the live weights make a whole checkpoint. So a signal or an error
saves at once, without waiting for the update to end.
"""

import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing
from copy import deepcopy
from pathlib import Path
from typing import Any, cast

import torch
from torchrl.checkpoint import GlobalRNGState

from torchrl_actprm._errors import ActPRMError, ActPRMWarning
from torchrl_actprm._files import PathLike
from torchrl_actprm._progress import note, progress_bar
from torchrl_actprm.envs.serialization import pack, unpack
from torchrl_actprm.evaluation.collapse import CollapseCheck
from torchrl_actprm.runs import budget, checkpoints
from torchrl_actprm.runs.divergence import check_failure, check_validation
from torchrl_actprm.runs.folder import Run
from torchrl_actprm.runs.monitor import Metrics, RunMonitor, competes
from torchrl_actprm.runs.preflight import describe_memory
from torchrl_actprm.runs.process_group import ProcessGroup, join_process_group
from torchrl_actprm.runs.resume import describe, differences, open_run_folder
from torchrl_actprm.runs.samples import MetricsAndSamples, is_kept
from torchrl_actprm.runs.signals import SafeStop
from torchrl_actprm.runs.state import TrainerState, add_usage, usage_of
from torchrl_actprm.settings import check_extras
from torchrl_actprm.trainers.spec import RunSpec, TrainingLoop


class TrainingDriver:
    """Runs a training loop in one process. Only rank 0 has a monitor, and writes files.

    Attributes:
        process_group: the ranks.
        attempt: how many times the run has been resumed.
        folder: the run's.
    """

    def __init__(
        self,
        spec: RunSpec,
        process_group: ProcessGroup,
        monitor: RunMonitor | None,
        *,
        folder: Path,
        attempt: int,
        show: bool,
        seconds_used: float = 0.0,
        tokens_used: float = 0.0,
    ) -> None:
        self._spec = spec
        self.process_group = process_group
        self._monitor = monitor
        self.attempt = attempt
        self._show, self._at_limit, self.folder = show and monitor is not None, False, folder
        seconds, tokens = spec.settings.time_limit, getattr(spec.settings, "token_limit", None)
        self._time_limit = None if seconds is None else seconds - seconds_used
        self._token_limit = None if tokens is None else tokens - tokens_used
        self._patience = budget.patience_of(spec.settings)
        self._state = TrainerState()
        self._start = time.monotonic()
        self._counted = usage_of(spec.lm)
        self._light_state: dict[str, Any] = {}
        self._saved: int | None = None
        self._stop = SafeStop(safe=lambda: not self._loop.optimizer.moved)

    @property
    def handed_over(self) -> bool:
        """Whether a run of two phases is in the second."""
        return self._state.handover is not None

    def run(
        self,
        make_loop: Callable[["TrainingDriver"], TrainingLoop],
        checkpoint: checkpoints.State | None,
    ) -> Run:
        """Train to the end, from a checkpoint's ``state``, which is used up."""
        with self._stop, ExitStack() as running:
            try:
                self._loop = make_loop(self)
                self._restore(checkpoint)
                self._learn(running.enter_context(closing(self._loop.updates(self._saved or 0))))
            except BaseException as error:
                self._save_after_error(error)
                raise
        return self.process_group.run_on_rank_zero(
            lambda: cast(RunMonitor, self._monitor).run.close()
        )

    def _learn(self, updates: Iterator[MetricsAndSamples]) -> None:
        settings, state = self._spec.settings, self._state
        check_collapse = CollapseCheck()
        if state.update:  # A time limit is that of one call, so a resumed run's begins anew.
            self._update_spent(None)
        self._between_updates()
        limit = self._time_limit
        left = None if limit is None else limit - (time.monotonic() - self._start)
        total = None if settings.updates is None else settings.updates - state.update
        with progress_bar("Training", total, show=self._show, time_limit=left) as advance:
            while not self._finished:
                if budget.is_open_ended(settings):
                    scale = budget.rate_scale(settings, state.spent, state.halvings)
                    self._loop.optimizer.scale_rates(scale)
                with self._stop.allowed():
                    found = next(updates)
                state.update += 1
                metrics = self.process_group.combine_metrics(found.metrics) | self._costs()
                if self._monitor is not None:
                    if is_kept(state.update) or state.update == settings.updates:
                        self._monitor.run.keep_samples("train", found.samples, state.update)
                    self._monitor.run.log("train", metrics, state.update)
                    check_collapse(state.update, metrics)
                advance(1)
                self._update_spent(limit)
                self._between_updates()

    def _update_spent(self, time_limit: float | None) -> None:
        state = self._state
        tokens = sum(state.usage[phase]["computed"] for phase in self._spec.lm.tokens)
        spent = budget.share_spent(
            (state.update, self._spec.settings.updates),
            (tokens, self._token_limit),
            (time.monotonic() - self._start, time_limit),
        )
        state.spent = max(self.process_group.gather(spent))
        self._at_limit = state.spent == 1

    @property
    def _stalled(self) -> bool:
        return self._patience is not None and self._state.stale >= self._patience

    @property
    def _finished(self) -> bool:
        done = self._state.update == self._spec.settings.updates
        return done or self._at_limit or self._stalled

    def _costs(self) -> Metrics:
        """Bring the run's usage up to date, with that of all the ranks."""
        state, now = self._state, usage_of(self._spec.lm)
        for more in self.process_group.gather(add_usage(now, self._counted, -1)):
            state.usage = add_usage(state.usage, more)
        self._counted = now
        state.seconds = self._earlier_seconds + time.monotonic() - self._start
        phases = [state.usage[phase] for phase in self._spec.lm.tokens]
        totals = {f"tokens_{k}": sum(each[k] for each in phases) for k in ("computed", "unshared")}
        return totals | {"seconds": state.seconds}

    def _between_updates(self) -> None:
        settings, state = self._spec.settings, self._state
        self._capture_state()
        scheduled, metrics = state.update % settings.eval_every == 0, Metrics()
        if validating := state.validated < state.update and (scheduled or self._finished):
            metrics = self.process_group.run_on_rank_zero(self._validate)
            state.validated = state.update
            if scheduled and competes(state.update, metrics):
                if budget.on_plateau_schedule(settings):
                    state.record_plateau_validation(metrics, cast(int, self._patience))
                else:
                    state.record_validation(metrics)
            self._costs()
        if self._hand_over(metrics) or validating:
            self._capture_state()
        every = settings.save_every
        due = validating or (state.update % every == 0 and state.update != self._saved)
        if self._monitor is not None and state.update:
            if due:
                self._checkpoint()
            if validating or self._finished:
                self._save_final(finished=self._finished)
            if self._stalled and self._show:
                note(f"Stopping early: {state.stale} validations in a row were no better.")
        self._spec.lm.forget()  # A resumed run has no cache either, and so rounds alike.

    def _hand_over(self, metrics: Metrics) -> bool:
        state, is_over = self._state, self._loop.hands_over
        ended = self._at_limit or state.update == self._spec.settings.updates
        if is_over is None or self.handed_over or ended or not is_over(state, metrics):
            return False
        state.hand_over()
        if self._show:
            note(f"After update {state.update}, the model learns from its own thoughts.")
        return True

    def _validate(self) -> Metrics:
        with self._stop.allowed():
            found = self._spec.validate(self._state.update)
        check_validation(self._spec.lm, self._state.update, found.metrics.values())
        cast(RunMonitor, self._monitor).validated(self._state.update, found)
        return found.metrics

    def _capture_state(self) -> None:
        parts = {name: part.state_dict() for name, part in self._loop.parts.items()}
        own = {"parts": parts, "random": GlobalRNGState().state_dict()}
        ranks = self.process_group.gather(own | {"version": self._spec.lm.version})
        self._light_state = {"standing": self._state.to_stored(), "ranks": ranks}
        self._loop.optimizer.moved = False

    def _weights(self) -> list[torch.Tensor]:
        return [
            weight.detach() for weight in (*self._loop.optimizer.parameters, *self._loop.constants)
        ]

    def _checkpoint(self) -> None:
        assert self._monitor is not None
        heavy = {"weights": self._weights(), "optimizer": self._loop.optimizer.state_dict()}
        checkpoints.save(
            self._monitor.run.folder, self._state.update, pack(self._light_state | heavy)
        )
        self._saved = self._state.update

    def _save_final(self, *, finished: bool) -> None:
        state, usage = self._state, deepcopy(self._state.usage)
        cast(RunMonitor, self._monitor).save_final(
            updates=state.update,
            finished=finished,
            stopped_early=self._stalled,
            handover=state.handover,
            seconds=state.seconds,
            context=usage.pop("context"),
            tokens=usage,
        )

    def _restore(self, checkpoint: checkpoints.State | None) -> None:
        if checkpoint is None:
            self.process_group.broadcast_from_rank_zero(self._weights())
        else:
            own = unpack(checkpoint["ranks"][self.process_group.rank])
            self._check_entries(checkpoint, own)
            for weight, saved in zip(self._weights(), checkpoint["weights"], strict=True):
                weight.copy_(saved)
            self._loop.optimizer.load_state_dict(checkpoint["optimizer"])
            for name in self._loop.parts.keys() & own["parts"].keys():
                self._loop.parts[name].load_state_dict(own["parts"][name])
            if len(own["random"].get("torch_cuda", ())) != torch.cuda.device_count():
                own["random"].pop("torch_cuda", None)  # They are another machine's.
            GlobalRNGState().load_state_dict(own["random"])
            self._spec.lm.version = own["version"]
            self._state = TrainerState.from_stored(checkpoint["standing"])
            self._saved = self._state.update
            checkpoint.clear()  # Or a second copy of the weights would stay for the whole run.
            if self._show:
                note(f"Going on from update {self._saved}.")
        self._earlier_seconds = self._state.seconds

    def _check_entries(self, checkpoint: checkpoints.State, own: checkpoints.State) -> None:
        parts, optional = self._loop.parts.keys(), set(self._loop.optional_parts)
        checkpoints.check_claimed(checkpoint, ("standing", "ranks", "weights", "optimizer"))
        checkpoints.check_claimed(own, ("parts", "random", "version"))
        checkpoints.check_claimed(own["parts"], parts | optional)
        if missing := sorted(parts - optional - own["parts"].keys()):
            raise ActPRMError(
                f"the checkpoint lacks {', '.join(missing)}; begin a new run with --from"
            )

    def _save_after_error(self, error: BaseException) -> None:
        """Checkpoint the run if its state is consistent, and say which update it resumes from."""
        if self._monitor is None:
            return
        if self._state.update == 0:
            # A world that may have been acted in must get other tasks at the next attempt.
            acted = self._state.validated == 0 and not self._loop.repeatable
            if self.attempt == 0 and (isinstance(error, Exception) or not acted):
                _discard(self._monitor.run, error)
            return
        check_failure(self._spec.lm, self._state.update, error)
        try:
            if not self._loop.optimizer.moved:
                if self._saved != self._state.update:
                    self._checkpoint()
                self._save_final(finished=False)
        except OSError as failure:
            warnings.warn(f"could not save the run: {failure}", ActPRMWarning, stacklevel=2)
        where = f"The checkpoint of update {self._saved} is whole; go on from it with --resume."
        error.add_note(text := "There is no checkpoint yet." if self._saved is None else where)
        if self._show and not isinstance(error, Exception):
            note(f"Stopped. {text}")


def _discard(run: Run, error: BaseException) -> None:
    """Free the folder of a run that has made no update, unless it holds a teacher's work."""
    if run.has_labels:
        error.add_note("The steps labelled so far are kept; go on with --resume.")
    else:
        run.discard()


def train(
    spec: RunSpec,
    make_loop: Callable[[TrainingDriver], TrainingLoop],
    out: PathLike,
    *,
    resume: bool,
    distributed: bool = False,
    notes: Mapping[str, Any] | None,
    progress: bool,
) -> Run:
    """Train the run that ``spec`` describes, in the folder ``out``."""
    check_extras(spec.settings)
    with (
        join_process_group(spec.lm.model.device, distributed=distributed) as process_group,
        ExitStack() as held,
    ):
        record = describe(
            spec.kind, spec.lm, spec.data, spec.settings, notes, process_group.world_size
        )
        for other in process_group.gather(record):
            if difference := differences(record, other):
                raise ActPRMError(f"the ranks were given different jobs: {difference}")
        if progress and process_group.rank == 0:
            note(describe_memory(spec.lm, spec.settings, spec.episodes))
        monitors = []

        def take() -> tuple[int, checkpoints.State | None, float]:
            folder = open_run_folder(Path(out), spec.settings, record, resume=resume)
            run, checkpoint = held.enter_context(folder)
            run.note_tasks(spec.lm, spec.episodes)
            monitors.append(RunMonitor(run, spec.lm, spec.critic, show=progress))
            attempt = run.record.get("resumes", 0)
            if spec.label is None:
                return attempt, checkpoint, 0.0
            try:
                run.note(labelling=spec.label(run.folder))
            except BaseException as error:
                if attempt == 0:
                    _discard(run, error)
                raise
            return attempt, checkpoint, run.record["labelling"]["tokens"]

        start = time.monotonic()
        attempt, checkpoint, tokens = process_group.run_on_rank_zero(take)
        driver = TrainingDriver(
            spec,
            process_group,
            next(iter(monitors), None),
            folder=Path(out),
            attempt=attempt,
            show=progress,
            seconds_used=0.0 if spec.label is None else time.monotonic() - start,
            tokens_used=tokens,
        )
        return driver.run(make_loop, checkpoint)
