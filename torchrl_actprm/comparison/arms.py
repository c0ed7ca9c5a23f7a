"""How each arm is trained. Any piece of the work is done once, by whichever process locks it."""

import gc
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from torchrl_actprm._files import PathLike, write_versioned
from torchrl_actprm._progress import note, progress_bar
from torchrl_actprm.data import Episode, read_logs
from torchrl_actprm.data.files import RUN_FORMAT, RUN_RECORD, read_versioned
from torchrl_actprm.data.resumable import ResumableFile
from torchrl_actprm.data.traces import lines_of
from torchrl_actprm.lm import LanguageModel
from torchrl_actprm.relabeling.labellers import ProposerAndScorer
from torchrl_actprm.relabeling.labels import finished_cost
from torchrl_actprm.relabeling.relabeller import Relabeller
from torchrl_actprm.runs.monitor import merit
from torchrl_actprm.settings import ActPRMSettings, Arm, LogSettings, Match, SFTSettings
from torchrl_actprm.settings.actprm import own_thought_settings
from torchrl_actprm.trainers import Run, train_actprm, train_sft

Loader = Callable[[PathLike], LanguageModel]
Cost = dict[str, float]
_OF_THE_REWARD = ("top_k", "estimator", "lmbda", "critic_coeff", "critic_learning_rate")
_UNTIL_THE_LIMIT: dict[str, Any] = dict.fromkeys(("updates", "time_limit", "patience"))
_UNTIL_THE_LIMIT["schedule"] = "linear"
_OF_THE_RECIPE = ("handover", "hindsight_updates", "thought_dropout", "view", "kl_coeff")


def arm_settings(arm: Arm, settings: ActPRMSettings) -> ActPRMSettings | SFTSettings:
    """Every arm has the same updates, steps, rate and validations."""
    if arm == "actprm":
        return settings
    unscored = {name: getattr(ActPRMSettings, name) for name in (*_OF_THE_REWARD, "keep", "unkept")}
    steps = settings.teacher_steps
    if arm == "uniform":
        if settings.labels_first and steps is None:
            steps = sys.maxsize  # It shares the labels, though it keeps every step.
        return replace(settings, weighting="uniform", teacher_steps=steps, **unscored)
    if arm == "teacher":  # As many of the teacher's thoughts, but one a step, and nothing more.
        return replace(
            settings,
            teacher_steps=None if steps is None else steps * settings.num_thoughts,
            num_thoughts=1,
            proposal="hindsight",
            weighting="uniform",
            **unscored | {name: getattr(ActPRMSettings, name) for name in _OF_THE_RECIPE},
        )
    shared = {field.name: getattr(settings, field.name) for field in fields(LogSettings)}
    shared |= {} if settings.num_envs is None else {"num_envs": settings.num_envs}
    return SFTSettings(think=arm != "action-only", **shared)


def total(costs: Sequence[Cost]) -> Cost:
    return {key: sum(cost[key] for cost in costs) for key in ("seconds", "tokens")}


def _cost(run: Run) -> Cost:
    tokens = sum(count["computed"] for count in run.record["tokens"].values())
    return {"seconds": run.record["seconds"], "tokens": tokens}


def _labelling_cost(run: Run) -> list[Cost]:
    return [run.record["labelling"]] if "labelling" in run.record else []


@dataclass(frozen=True, kw_only=True)
class Arms:
    """The training of a comparison, kept in its folder.

    Args:
        folder: the comparison's.
        model: what every arm starts from.
        load: loads it, or a run's model.
        episodes: the logs, without the test tasks.
        settings: those of Act-PRM, with the first seed.
        learning_rates: each arm tries them on that seed, in place of the settings' own.
        progress: whether to show progress on stderr.
        match: with ``"tokens"``, each other arm may compute what that seed's Act-PRM run did.
    """

    folder: Path
    model: PathLike
    load: Loader
    episodes: Sequence[Episode]
    settings: ActPRMSettings
    learning_rates: Sequence[float]
    progress: bool
    match: Match = "updates"

    def lock(self, path: Path) -> FileLock:
        """The right to make this file or folder. If another process has it, ``Timeout`` comes."""
        path.parent.mkdir(parents=True, exist_ok=True)
        return FileLock(path.with_name(f".{path.name}.lock"), blocking=False)

    def loaded(self, source: PathLike, seed: int) -> LanguageModel:
        gc.collect()  # The last model must be gone, as two may not fit.
        torch.manual_seed(seed)
        return self.load(source)

    def say(self, text: str) -> None:
        if self.progress:
            note(text)

    def trained(self, arm: Arm, seed: int) -> tuple[Run, Cost]:
        """An arm's run, at the rate that validated best, and all that it took to get there."""
        episodes, costs = self._traces(seed) if arm == "relabelled" else (self.episodes, [])
        named: dict[float | None, str]
        if seed == self.settings.seed and self.learning_rates:
            named = {rate: f"seed-{seed}-lr-{rate!r}" for rate in self.learning_rates}
        elif self.learning_rates:
            tuned = self.trained(arm, self.settings.seed)[0]
            named = {tuned.record["settings"]["learning_rate"]: f"seed-{seed}"}
        else:
            named = {self.settings.learning_rate: f"seed-{seed}"}
        settings = arm_settings(arm, replace(self.settings, seed=seed))
        if self.match == "tokens" and arm != "actprm":
            ours = self.trained("actprm", seed)[0]
            tokens = round(total([_cost(ours), *_labelling_cost(ours)])["tokens"])
            settings = replace(settings, token_limit=tokens, **_UNTIL_THE_LIMIT)
        trials = {
            self.folder / arm / name: replace(settings, learning_rate=rate)
            for rate, name in named.items()
        }
        for out, own in trials.items():
            with suppress(Timeout):  # The other rates need not wait. It comes again below.
                self._run(out, episodes, own)
        runs = [self._run(out, episodes, own) for out, own in trials.items()]
        best = max(runs, key=lambda run: merit(run.record["best"]))
        return best, total([*costs, *_labelling_cost(best), *map(_cost, runs)])

    def _run(
        self, out: Path, episodes: Sequence[Episode], settings: ActPRMSettings | SFTSettings
    ) -> Run:
        options, labelled = {}, None
        if isinstance(settings, ActPRMSettings) and settings.labels_first:
            labels = (
                self.folder / "labels" / ("teacher" if out.parent.name == "teacher" else "actprm")
            )
            options, labelled = {"labels": labels}, finished_cost(labels)
        # Other processes take other work while one of them labels.
        labelling = self.lock(labels) if options and labelled is None else nullcontext()
        with self.lock(out), labelling:
            record = Run(out).record if (out / RUN_RECORD).is_file() else {}
            if record.get("finished"):
                return Run(out)
            if settings.time_limit is not None:  # An interruption must not add to an arm's time.
                used = record.get("seconds", 0) + (labelled or {}).get("seconds", 0)
                settings = replace(settings, time_limit=max(0.0, settings.time_limit - used))
            self.say(f"Training {out}.")
            train: Any = train_sft if isinstance(settings, SFTSettings) else train_actprm
            lm = self.loaded(self.model, settings.seed)
            carry = {"resume": True, "progress": self.progress}
            return train(lm, episodes, out, settings=settings, **carry, **options)

    def _traces(self, seed: int) -> tuple[list[Episode], list[Cost]]:
        """The logs as this seed's Act-PRM run relabels them."""
        settings, model, costs = replace(self.settings, seed=seed), self.model, []
        # Where the base model proposes and scores, the Act-PRM run has no say, and is skipped.
        if settings.labels_first or not (settings.frozen_hindsight and settings.scorer == "base"):
            teacher, cost = self.trained("actprm", seed)
            model, costs = teacher.best, [cost]
        path = self.folder / "relabelled" / f"traces-{seed}.jsonl"
        account = path.with_suffix(".cost.json")
        with self.lock(account):  # The writer of the traces takes their own lock.
            if not path.exists():
                self.say(f"Relabelling the logs with {model}.")
                self._relabel(self.loaded(model, seed), settings, path, account)
        return read_logs(path), [*costs, read_versioned(account, RUN_FORMAT)]

    def _relabel(
        self, lm: LanguageModel, settings: ActPRMSettings, path: Path, account: Path
    ) -> None:
        if settings.labels_first:
            labellers = ProposerAndScorer.load(lm, own_thought_settings(settings), proposal="state")
        else:
            labellers = ProposerAndScorer.load(lm, settings, proposal="hindsight")
        job = Relabeller(
            sampler=labellers.proposer,
            scorer=labellers.scorer,
            num_envs=settings.episodes_at_once,
            calls_only=settings.calls_only,
            max_turns=settings.max_turns,
        )
        output = ResumableFile(path, resume=True, overwrite=True)
        output.begin({"seed": settings.seed})
        earlier = [read_versioned(account, RUN_FORMAT)] if output.done else []
        steps = sum(len(job.steps(episode)) for episode in self.episodes[output.done :])
        start = time.monotonic()
        with progress_bar("Relabelling", steps, show=self.progress) as advance:
            for episode in job.stream(self.episodes, advance, skip=output.done):
                own = {
                    "seconds": time.monotonic() - start,
                    "tokens": round(labellers.tokens()),
                }
                write_versioned(account, RUN_FORMAT, total([*earlier, own]))
                output.add(lines_of(episode, view="state", inline=False))
        output.finish()
