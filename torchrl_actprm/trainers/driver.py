"""The driver that every stage shares: it validates, checkpoints, stops and resumes a loop.

After each update it captures all of the loop's state but the weights and the optimizer's. Until the
next optimizer step, that and the live weights make a whole checkpoint. So a signal or an error
saves at once, without waiting for the update to end.
"""

import math
import time
import warnings
from contextlib import closing
from copy import deepcopy
from typing import Any, cast

import torch
from torchrl.checkpoint import GlobalRNGState

from torchrl_actprm._errors import ActPRMError, ActPRMWarning
from torchrl_actprm._process_group import ProcessGroup
from torchrl_actprm._progress import duration, note, progress_bar
from torchrl_actprm.envs.serialization import pack, unpack
from torchrl_actprm.evaluation.collapse import CollapseCheck
from torchrl_actprm.lm import LanguageModel
from torchrl_actprm.runs import checkpoints
from torchrl_actprm.runs.budget import Amounts, Budget
from torchrl_actprm.runs.divergence import check_failure, check_validation
from torchrl_actprm.runs.monitor import Metrics, RunMonitor
from torchrl_actprm.runs.ranking import competes
from torchrl_actprm.runs.samples import is_kept
from torchrl_actprm.runs.signals import SafeStop
from torchrl_actprm.runs.state import TrainerState, add_usage, usage_of
from torchrl_actprm.settings.common import EVAL_EVERY, Limit, LogUntil, TrainingSettings
from torchrl_actprm.trainers.optimizer import Optimizer
from torchrl_actprm.trainers.stages.base import Loop

_LIKELY_UPDATES = 200  # Of a stage with no end in sight.
_WITH_VALIDATION = 1.3  # A stage's time, as a multiple of its updates' own.


class TrainingDriver:
    """Runs one loop after another in this process. Only rank 0 has a monitor, and writes files.

    Args:
        lm: the model in training.
        limit: what the whole run may spend.
        state: the run's progress so far.
        process_group: the ranks.
        monitor: keeps the run's folder.
        show: whether to show progress on stderr.

    Attributes:
        stop: turns signals into exceptions, wherever that leaves the state whole.
        saved: the update of the latest checkpoint, if there is one.
    """

    def __init__(
        self,
        lm: LanguageModel,
        limit: Limit,
        state: TrainerState,
        process_group: ProcessGroup,
        monitor: RunMonitor | None,
        *,
        show: bool,
    ) -> None:
        self._lm, self._limit, self.state = lm, Amounts.of(limit), state
        self._process_group, self._monitor = process_group, monitor
        self._show, self._start = show and monitor is not None, time.monotonic()
        self._optimizer: Optimizer | None = None
        self._light_state: dict[str, Any] = {}
        self._first_update, self.saved = state.update, state.update or None
        self.stop = SafeStop(safe=lambda: self._optimizer is None or not self._optimizer.moved)

    def spent(self) -> Amounts:
        """What the run has spent. All the ranks agree on it."""
        seconds = max(self._process_group.gather(time.monotonic() - self._start))
        return Amounts(self.state.update, self.state.tokens, seconds)

    def budget(self, own: Limit, share: float) -> Budget:
        """The limits on the present stage."""
        began = Amounts(self.state.stage_update, self.state.stage_tokens, self.spent().seconds)
        return Budget(self._limit, Amounts.of(own), share, began)

    def train(
        self,
        loop: Loop,
        settings: TrainingSettings,
        optimizer: Optimizer,
        checkpoint: checkpoints.State | None,
    ) -> str:
        """Carry out a stage, or its rest after a ``checkpoint``. Returns what ended it."""
        if settings.optimization.keep_optimizer and self._optimizer is not None:
            optimizer.take_over(self._optimizer)
        self._loop, self._settings, self._optimizer, state = loop, settings, optimizer, self.state
        if checkpoint is None:
            self._process_group.broadcast_from_rank_zero(self._weights())
            self._lm.version = max(self._process_group.gather(self._lm.version))
        else:
            self._restore(checkpoint)
        self._counted, self._clock = usage_of(self._lm), time.monotonic()
        self._budget = self.budget(_own_limit(settings, loop), settings.until.share)
        self._first_update, ends, spent = state.update, self._budget.ends, self.spent()
        total = None if ends.updates == math.inf else math.ceil(ends.updates) - state.update
        left = None if ends.seconds == math.inf else ends.seconds - spent.seconds
        check_collapse, is_open = CollapseCheck(), settings.patience is not None
        with (
            closing(loop.updates(optimizer, state.update - state.stage_update)) as updates,
            progress_bar(
                "Training", None if is_open else total, show=self._show, time_limit=left
            ) as advance,
        ):
            while (ending := self._between_updates()) is None:
                schedule = settings.optimization.schedule
                optimizer.begin_update(
                    self._budget.rate_scale(self.spent(), schedule, state.halvings)
                )
                before, needed_rate = self.spent(), optimizer.needs_rate
                with self.stop.allowed():
                    found = next(updates)
                optimizer.end_update()
                state.update += 1
                metrics = self._process_group.combine_metrics(found.metrics) | self._count_costs()
                if state.update == state.stage_update + 2 and not state.compiled:
                    state.compiled = self._pays_to_compile(before)
                if settings.until.min_loss is not None:
                    state.losses.append(sum(v for k, v in metrics.items() if k.startswith("loss")))
                if self._show and needed_rate and not optimizer.needs_rate:
                    note(f"A learning rate of {optimizer.rate:g} suits this model and these logs.")
                if self._show and is_open and total and state.update == self._first_update + 2:
                    note(_forecast(time.monotonic() - self._start - before.seconds, total, left))
                if self._monitor is not None:
                    if is_kept(state.update) or state.update >= ends.updates:
                        self._monitor.run.keep_samples("train", found.samples, state.update)
                    self._monitor.log("train", metrics, state.update)
                    check_collapse(state.update, metrics)
                advance(1)
        return ending

    @property
    def is_at_limit(self) -> bool:
        """Whether the whole run has spent what it may."""
        return self._budget.ends_run(self.spent())

    def _ending(self) -> str | None:
        """What ends the stage now, if anything. No limit keeps it from making one update."""
        state, patience, spent = self.state, self._settings.patience, self.spent()
        if state.update == state.stage_update:
            return None
        if state.reached:
            return "target"
        if state.learned:
            return "min_loss"
        if patience is not None and state.stale >= patience:
            return "patience"
        is_new_call = state.update == self._first_update
        return self._budget.reached(spent._replace(seconds=-1) if is_new_call else spent)

    def _pays_to_compile(self, before: Amounts) -> bool:
        """Judged by the update that began at ``before``, and by how many more may follow."""
        spent = self.spent()
        updates = min(
            (end - now) / (now - was) if now > was else math.inf
            for end, now, was in zip(self._budget.ends, spent, before, strict=True)
        )
        return self._lm.pays_to_compile(
            min(updates, _LIKELY_UPDATES) * (spent.tokens - before.tokens)
        )

    def _between_updates(self) -> str | None:
        """Validate and save, if that is due. Returns what ends the stage, if anything does."""
        settings, state = self._settings, self.state
        if state.compiled:
            self._lm.compile()
        self._capture_state()
        every = settings.eval_every or EVAL_EVERY
        scheduled, ending = state.update % every == 0, self._ending()
        if validating := state.validated < state.update and (scheduled or ending is not None):
            metrics = self._validate()
            state.validated = state.update
            if scheduled and competes(state.update, metrics):
                state.record_validation(metrics, settings.patience, settings.until.min_loss)
                if (target := settings.until.target_metric) is not None:
                    state.reached = metrics.get(target.value, -math.inf) >= target.target
            self._count_costs()
            self._capture_state()
            ending = ending or self._ending()
        if self._monitor is not None and state.update:
            is_due = state.update % settings.logging.save_every == 0 or ending is not None
            if validating or (is_due and state.update != self.saved):
                self._checkpoint()
            if validating or ending is not None:
                self._save_final()
        self._lm.forget()  # A resumed run has no cache either, and so rounds alike.
        return ending

    def _count_costs(self) -> Metrics:
        """Bring the run's usage and time up to date, with the usage of all the ranks."""
        state, usage, now = self.state, usage_of(self._lm), time.monotonic()
        for more in self._process_group.gather(add_usage(usage, self._counted, -1)):
            state.usage = add_usage(state.usage, more)
        state.seconds += now - self._clock
        self._counted, self._clock = usage, now
        phases = [state.usage[phase] for phase in self._lm.tokens]
        totals = {f"tokens_{k}": sum(each[k] for each in phases) for k in ("computed", "unshared")}
        return totals | {"seconds": state.seconds}

    def _validate(self) -> Metrics:
        with self.stop.allowed():
            found = self._loop.validate(update := self.state.update)
        check_validation(self._lm, update, found.metrics.values())
        if self._monitor is not None:
            stage, critic = self.state.stage, self._loop.critic
            self._monitor.validated(found, update=update, stage=stage, critic=critic)
        return found.metrics

    def _capture_state(self) -> None:
        parts = {name: part.state_dict() for name, part in self._loop.parts.items()}
        own = {"parts": parts, "random": GlobalRNGState().state_dict(), "version": self._lm.version}
        ranks = self._process_group.gather(own)
        self._light_state = {"standing": self.state.to_stored(), "ranks": ranks}
        cast(Optimizer, self._optimizer).moved = False

    def _weights(self) -> list[torch.Tensor]:
        trained = cast(Optimizer, self._optimizer).parameters
        return [weight.detach() for weight in (*trained, *self._loop.constants)]

    def _checkpoint(self) -> None:
        assert self._monitor is not None
        assert self._optimizer is not None
        heavy = {"weights": self._weights(), "optimizer": self._optimizer.state_dict()}
        checkpoints.save(
            self._monitor.run.folder, self.state.update, pack(self._light_state | heavy)
        )
        self.saved = self.state.update

    def _save_final(self) -> None:
        state, usage, run = (
            self.state,
            deepcopy(self.state.usage),
            cast(RunMonitor, self._monitor).run,
        )
        run.save(self._lm, "final", critic=self._loop.critic)
        run.note(
            updates=state.update,
            stage=state.stage,
            finished=False,
            seconds=state.seconds,
            context=usage.pop("context"),
            tokens=usage,
        )

    def _restore(self, checkpoint: checkpoints.State) -> None:
        own = unpack(checkpoint["ranks"][self._process_group.rank])
        parts, optional = self._loop.parts.keys(), set(self._loop.optional_parts)
        checkpoints.check_claimed(checkpoint, ("standing", "ranks", "weights", "optimizer"))
        checkpoints.check_claimed(own, ("parts", "random", "version"))
        checkpoints.check_claimed(own["parts"], parts | optional)
        if missing := sorted(parts - optional - own["parts"].keys()):
            raise ActPRMError(
                f"the checkpoint lacks {', '.join(missing)}; begin a new run with --from"
            )
        for weight, saved in zip(self._weights(), checkpoint["weights"], strict=True):
            weight.copy_(saved)
        cast(Optimizer, self._optimizer).load_state_dict(checkpoint["optimizer"])
        for name in parts & own["parts"].keys():
            self._loop.parts[name].load_state_dict(own["parts"][name])
        if len(own["random"].get("torch_cuda", ())) != torch.cuda.device_count():
            own["random"].pop("torch_cuda", None)  # They are another machine's.
        GlobalRNGState().load_state_dict(own["random"])
        self._lm.version = own["version"]
        checkpoint.clear()  # Or a second copy of the weights would stay for the whole run.

    def save_after(self, error: BaseException) -> None:
        """Checkpoint the run if its state is consistent, and say which update it resumes from."""
        state, optimizer = self.state, self._optimizer
        check_failure(self._lm, state.update, error)
        try:
            has_trained = state.update > max(self._first_update, state.stage_update)
            if has_trained and optimizer is not None and not optimizer.moved:
                if self.saved != state.update:
                    self._checkpoint()
                self._save_final()
        except OSError as failure:
            warnings.warn(f"could not save the run: {failure}", ActPRMWarning, stacklevel=2)
        where = f"The checkpoint of update {self.saved} is whole; go on from it with --resume."
        error.add_note(text := "There is no checkpoint yet." if self.saved is None else where)
        if self._show and not isinstance(error, Exception):
            note(f"Stopped. {text}")


def _forecast(seconds: float, most_updates: int, time_left: float | None) -> str:
    longest = _WITH_VALIDATION * seconds * most_updates
    return (
        f"An update takes {seconds:.1f} s, so this stage may take up to about "
        f"{duration(longest if time_left is None else min(longest, time_left))}. It ends sooner if "
        "validation stops improving. Ctrl-C at any time leaves the best model so far."
    )


def _own_limit(settings: TrainingSettings, loop: Loop) -> Limit:
    """The stage's limit, with its passes over the logs counted as updates."""
    until = settings.until
    if not isinstance(until, LogUntil) or until.passes is None:
        return until
    updates = max(until.passes.min_updates, math.ceil(until.passes.value * loop.updates_per_pass))
    return until.replace(updates=min(updates, until.updates or updates))
