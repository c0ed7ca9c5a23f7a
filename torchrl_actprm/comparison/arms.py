"""How each arm is trained. Any piece of the work is done once, by whichever process locks it."""

import gc
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from torchrl_actprm._files import BusyError, PathLike, locked, write_versioned
from torchrl_actprm._progress import note
from torchrl_actprm.data import Episode, read_logs
from torchrl_actprm.data.files import read_versioned
from torchrl_actprm.lm import LanguageModel
from torchrl_actprm.relabeling.files import OutputForm, relabel_file, relabel_settings
from torchrl_actprm.relabeling.job import RelabelJob
from torchrl_actprm.relabeling.labels import are_whole, has_labels, labelling_cost
from torchrl_actprm.runs.folder import LABELS
from torchrl_actprm.runs.ranking import ranking
from torchrl_actprm.runs.record import RUN_FORMAT, has_record
from torchrl_actprm.settings.compare import Arm, Match
from torchrl_actprm.trainers import Recipe, RelabelSettings, Run, SFTSettings, run_recipe

Loader = Callable[[PathLike], LanguageModel]
Cost = dict[str, float]
_NOT_FOR_CLONING = {"thought_dropout": 0.0, "keep_optimizer": False, "name": None, "start": None}


def arm_recipe(arm: Arm, recipe: Recipe) -> Recipe:
    """An arm's stages. Those that clone have the limits, rate and validation of the last stage."""
    options = recipe.options()
    if arm == "actprm":
        return recipe
    if arm == "uniform":
        without_critic = {"estimator": "group"} if "estimator" in options else {}
        return recipe.replace(weighting="uniform", **without_critic)
    shared = recipe.stages[-1].options(defaults=False) | _NOT_FOR_CLONING
    cloning = SFTSettings.from_some(shared, think=arm != "action-only")
    if arm != "teacher":
        return recipe.with_stages([cloning])
    steps = options["teacher_steps"]  # As many of the teacher's thoughts, but one a step.
    steps = None if steps is None else steps * options.get("num_thoughts", 1)
    labelling = recipe.stages[0].replace(weighting="uniform", teacher_steps=steps)
    return recipe.with_stages([labelling, cloning])


def with_last_stage(recipe: Recipe, **changes: Any) -> Recipe:
    return recipe.with_stages([*recipe.stages[:-1], recipe.stages[-1].replace(**changes)])


def total(costs: Sequence[Cost]) -> Cost:
    return {key: sum(cost[key] for cost in costs) for key in ("seconds", "tokens")}


def _training_cost(run: Run) -> Cost:
    tokens = sum(count["computed"] for count in run.record.get("tokens", {}).values())
    return {"seconds": run.record.get("seconds", 0), "tokens": tokens}


def _labelling_cost(run: Run) -> Cost:
    return total([each for each in run.record.get("stages", ()) if each["stage"] == "relabel"])


@dataclass(frozen=True, kw_only=True)
class Arms:
    """The training of a comparison, kept in its folder.

    Args:
        folder: the comparison's.
        model: what every arm starts from.
        load: loads it, or a run's model.
        episodes: the logs, without the test tasks.
        held_out: the indices of those that every arm validates on.
        recipe: that of the arm ``actprm``, with the first seed.
        learning_rates: each arm tries them on that seed, in place of the recipe's own.
        match: with ``"tokens"``, each other arm may compute what that seed's Act-PRM run did.
        progress: whether to show progress on stderr.
    """

    folder: Path
    model: PathLike
    load: Loader
    episodes: Sequence[Episode]
    held_out: Collection[int]
    recipe: Recipe
    learning_rates: Sequence[float]
    match: Match
    progress: bool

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
        recipe = arm_recipe(arm, self.recipe.replace(seed=seed))
        first_seed = self.recipe.options()["seed"]
        if self.match == "tokens" and arm != "actprm":
            ours = self.trained("actprm", seed)[0]
            tokens = round(total([_training_cost(ours), _labelling_cost(ours)])["tokens"])
            recipe = with_last_stage(recipe, schedule="linear", patience=None)
            recipe = recipe.replace(token_limit=tokens, updates=None, time_limit=None)
        trials = {f"seed-{seed}": recipe}
        if self.learning_rates and seed == first_seed:
            rates = self.learning_rates
            trials = {f"seed-{seed}-lr-{x!r}": recipe.replace(learning_rate=x) for x in rates}
        elif self.learning_rates:
            rate = self.trained(arm, first_seed)[0].settings().optimization.learning_rate
            trials = {f"seed-{seed}": recipe.replace(learning_rate=rate)}
        for name, trial in trials.items():
            with suppress(BusyError):  # Another process has this rate, so try the next.
                self._run(self.folder / arm / name, episodes, trial)
        runs = [self._run(self.folder / arm / name, episodes, x) for name, x in trials.items()]
        best = max(runs, key=lambda run: ranking(run.record["best"]))
        return best, total([*costs, _labelling_cost(best), *map(_training_cost, runs)])

    def _run(self, out: Path, episodes: Sequence[Episode], recipe: Recipe) -> Run:
        time_limit = recipe.limit.time_limit or recipe.options()["time_limit"]
        shared = self.folder / "labels" / out.parent.name
        # A time limit decides how much is labelled, so each run then labels for itself.
        is_shared = isinstance(recipe.stages[0], RelabelSettings) and (
            time_limit is None or has_labels(shared)
        )
        # Other processes take other work while one of them labels.
        with locked(out), locked(shared) if is_shared and not are_whole(shared) else nullcontext():
            if has_record(out):
                if (run := Run(out)).record.get("finished"):
                    return run
                recipe = run.recipe()
                if time_limit is not None:  # An interruption must not add to an arm's time.
                    labelling = labelling_cost(shared if is_shared else out / LABELS)
                    used = total([_training_cost(run), labelling])["seconds"]
                    recipe = recipe.replace(time_limit=max(0.0, time_limit - used))
            self.say(f"Training {out}.")
            return run_recipe(
                self.loaded(self.model, recipe.options()["seed"]),
                episodes,
                out,
                recipe=recipe,
                held_out=self.held_out,
                labels=shared if is_shared else None,
                resume=True,
                progress=self.progress,
            )

    def _traces(self, seed: int) -> tuple[list[Episode], list[Cost]]:
        """The logs as this seed's Act-PRM run relabels them."""
        steps = {name: self.recipe.options()[name] for name in ("max_turns", "num_envs")}
        settings = relabel_settings(self.recipe, **{k: v for k, v in steps.items() if v})
        model, costs, options = self.model, [], settings.options()
        # Where the base model proposes and scores, the Act-PRM run has no say, and is skipped.
        if not (options.get("frozen_hindsight") and options["scorer"] == "base"):
            teacher, cost = self.trained("actprm", seed)
            model, costs = teacher.best, [cost]
        path = self.folder / "relabelled" / f"traces-{seed}.jsonl"
        account = path.with_suffix(".cost.json")
        with locked(account):
            if not path.exists():
                self.say(f"Relabelling the logs with {model}.")
                lm, start = self.loaded(model, seed), time.monotonic()
                job = RelabelJob(lm=lm, settings=settings, seed=seed, progress=self.progress)
                spent = read_versioned(account, RUN_FORMAT) if account.exists() else total([])
                for tokens in relabel_file(
                    job, lambda: self.episodes, path, OutputForm(), resume=True, overwrite=True
                ):
                    seconds, start = time.monotonic() - start, time.monotonic()
                    spent = total([spent, {"seconds": seconds, "tokens": round(tokens)}])
                    write_versioned(account, RUN_FORMAT, spent)
        return read_logs(path), [*costs, read_versioned(account, RUN_FORMAT)]
