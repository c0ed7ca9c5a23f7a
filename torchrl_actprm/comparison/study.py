"""A comparison from start to end: its folder, its arms and seeds, and its results."""

import math
import time
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, get_args

from torchrl_actprm._errors import ActPRMError, ActPRMWarning
from torchrl_actprm._files import BusyError, PathLike, locked, write_versioned
from torchrl_actprm.comparison.arms import Arms, Loader, total, with_last_stage
from torchrl_actprm.comparison.results import cells, score_file, summarise
from torchrl_actprm.comparison.test_suite import TestSuite
from torchrl_actprm.data import Episode
from torchrl_actprm.data.formats.canonical import episode_record
from torchrl_actprm.data.tasks import task_names
from torchrl_actprm.data.values import Record
from torchrl_actprm.lm import LanguageModel
from torchrl_actprm.lm.chat.fitting import skip_broken_calls
from torchrl_actprm.runs.folder import trained_tasks
from torchrl_actprm.runs.preflight import check_actions, check_context
from torchrl_actprm.runs.record import (
    RECORD,
    RUN_FORMAT,
    check_new_run,
    create_record,
    has_record,
    read_record,
    write_record,
)
from torchrl_actprm.runs.resume import (
    check_same,
    describe,
    digest,
    keep_forms,
    with_stored_defaults,
)
from torchrl_actprm.settings.common import STEPS_PER_UPDATE, LogSettings
from torchrl_actprm.settings.compare import Arm, CompareSettings, Match
from torchrl_actprm.trainers import ActPRMSettings, Recipe, RLSettings
from torchrl_actprm.trainers.log_splits import (
    hold_out,
    logged_thoughts,
    split_logs,
    split_version,
    with_steps,
)

_BUDGET = ("eval_every", "patience")  # A lone run may change them, and its time, but no arm may.
_POLL_SECONDS = 2


def _last_stage(recipe: Recipe, plan: CompareSettings) -> LogSettings:
    """The stage whose settings cloning shares, once the comparison is known to make sense."""
    recipe.check_extras()
    last = recipe.stages[-1]
    if any(isinstance(s, RLSettings) for s in recipe.stages) or not isinstance(last, LogSettings):
        raise ActPRMError("compare sets ways to learn from logs against each other; leave out rl")
    if last.validation.env is None:
        if plan.test_share == 0:
            raise ActPRMError("there is nothing to test on; give an env, or a test_share above 0")
        if plan.test_episodes is not None:
            raise ActPRMError("test_episodes needs an env")
        if last.validation.held_out == 0:
            raise ActPRMError(
                "checkpoints are picked on validation tasks; give an env, or held_out"
            )
    return last


def _choose_arms(plan: CompareSettings, recipe: Recipe, *, has_thoughts: bool) -> list[Arm]:
    has_teacher = recipe.stages[0].options().get("teacher") is not None
    if plan.arms is None:
        allowed = {"logged": has_thoughts, "teacher": has_teacher}
        allowed["relabelled"] = plan.match != "tokens"
        allowed["uniform"] = "num_thoughts" in recipe.options()
        return [arm for arm in get_args(Arm) if allowed.get(arm, True)]
    if "teacher" in plan.arms and not has_teacher:
        raise ActPRMError("the arm teacher needs a teacher; name one, or leave that arm out")
    if "logged" in plan.arms and not has_thoughts:
        raise ActPRMError("the logs have no thoughts of their own; leave out the arm logged")
    return [arm for arm in get_args(Arm) if arm in plan.arms]


def _set_aside_tests(
    lm: LanguageModel, episodes: Sequence[Episode], recipe: Recipe, share: float, version: int
) -> tuple[list[Episode], list[Episode]]:
    """The logs to study, and those to test on. The model has been trained on none of the latter."""
    options = recipe.options()
    needed = 1 + (share > 0) + (options["held_out"] != 0)
    if (tasks := len(set(task_names(episodes)))) < needed:
        raise ActPRMError(
            f"training, held_out and test_share need {needed} tasks, and the logs have {tasks}"
        )
    # Another seed than that of the validation tasks, which come from the rest.
    studied, tested = hold_out(episodes, recipe, share, seed=1, version=version)
    unseen = trained_tasks(lm.folder).unseen(tested)
    if not unseen and options["env"] is None:
        raise ActPRMError("the model was trained on every test task; give other logs, or an env")
    if seen := len(tested) - len(unseen):
        text = f"left out {seen} test logs, as the model was trained on their tasks"
        warnings.warn(text, ActPRMWarning, stacklevel=4)
    return studied, unseen


def _matched(recipe: Recipe, match: Match, train_steps: int) -> Recipe:
    """The recipe with an end that every arm can share."""
    recipe = with_last_stage(recipe, schedule="plateau") if match == "best" else recipe
    last = recipe.stages[-1].options()
    own = [stage.until.updates for stage in recipe.stages if isinstance(stage, LogSettings)]
    if recipe.updates is None and all(own):
        return recipe.replace(updates=sum(filter(None, own)))
    is_open = last["schedule"] == "plateau" or last["token_limit"] or recipe.limit.token_limit
    if recipe.updates is None and (match == "updates" or not is_open):
        return recipe.replace(
            updates=math.ceil(train_steps / (last["steps_per_update"] or STEPS_PER_UPDATE))
        )
    return recipe


def _open(folder: Path, record: Record, recipe: Recipe) -> None:
    """Begin the comparison, or join it. It may gain arms and seeds, and change in nothing else."""
    with locked(folder / RECORD, wait=True):
        if not has_record(folder):
            return create_record(folder, recipe, record)
        check_same(folder, was := read_record(folder), record)
        arms = [arm for arm in get_args(Arm) if arm in was["arms"] + record["arms"]]
        seeds = max(was["seeds"], record["seeds"])
        write_record(folder, was | record | {"arms": arms, "seeds": seeds})


def _with_forms_of(folder: Path, load: Loader, source: PathLike) -> LanguageModel:
    """Every arm has the forms of thought and call that the comparison began with."""
    return keep_forms(load(source), folder)


def _measure(arms: Arms, suite: TestSuite, arm: Arm, seed: int) -> None:
    """Train and test one arm on one seed, unless that is done."""
    if (path := score_file(arms.folder, arm, seed)).exists():
        return
    run, cost = (None, total([])) if arm == "base" else arms.trained(arm, seed)
    with locked(path):
        if not path.exists():
            arms.say(f"Testing {arm}, seed {seed}.")
            lm = arms.loaded(arms.model if run is None else run.best, seed)
            scores = suite(lm, think=arm != "action-only", seed=seed) | {"cost": cost}
            write_versioned(path, RUN_FORMAT, scores | {"run": run and run.folder.name})


def _measure_all(arms: Arms, suite: TestSuite, left: list[tuple[Arm, int]]) -> None:
    """Measure each arm and seed that no other process has locked, until none is left."""
    waited = False
    while left:
        for cell in list(left):
            with suppress(BusyError):
                _measure(arms, suite, *cell)
                left.remove(cell)
        if left:
            if not waited:
                arms.say("Waiting for another process, which has the rest of the work.")
            waited = True
            time.sleep(_POLL_SECONDS)


def compare(
    model: PathLike,
    episodes: Sequence[Episode],
    out: PathLike,
    *,
    settings: ActPRMSettings | Recipe | None = None,
    plan: CompareSettings | None = None,
    load: Loader = LanguageModel.from_pretrained,
    resume: bool = False,
    notes: Mapping[str, Any] | None = None,
    progress: bool = False,
) -> dict[str, Any]:
    """Train each arm on the same logs, test all on the same tasks, and return ``results.json``.

    Several processes may ``resume`` one folder at once. They then share the work.

    Args:
        model: the hub name or folder that every arm starts from.
        episodes: the logs. Some of their tasks are kept for testing, and some for validation.
        out: a new or empty folder.
        settings: how the thinking agent is trained. Cloning takes what it shares with the last
            stage, ``env`` among it.
        plan: the arms, the seeds and the test.
        load: loads ``model`` and the arms' models. Use it to set the context or the device.
        resume: go on with the comparison in ``out``, if there is one.
        notes: JSON values to keep in its record.
        progress: whether to show progress on stderr.
    """
    recipe = settings if isinstance(settings, Recipe) else Recipe([settings or ActPRMSettings()])
    plan, folder = plan or CompareSettings(), Path(out)
    recipe = with_stored_defaults(recipe, folder) if resume else recipe
    last = _last_stage(recipe, plan)
    ends_on_plateau = last.optimization.schedule == "plateau" and recipe.updates is None
    match = plan.match or ("best" if ends_on_plateau else "updates")
    if not (resume and has_record(folder)):
        check_new_run(folder)
    load, version = partial(_with_forms_of, folder, load), split_version(folder, resume=resume)

    # Refuse now whatever would stop an arm hours later.
    lm = load(model)
    usable = with_steps(skip_broken_calls(lm.chat, episodes), last.steps)
    studied, tested = _set_aside_tests(lm, usable, recipe, plan.test_share, version)
    logs = split_logs(lm, studied, recipe, version)
    recipe = _matched(recipe, match, logs.record["train_steps"])
    check_actions(lm, tested, calls_only=last.steps.calls_only)
    picked = _choose_arms(plan, recipe, has_thoughts=bool(logged_thoughts(logs.train, last.steps)))
    if {"actprm", "relabelled", "uniform"} & set(picked):
        check_context(lm, recipe)
    suite = TestSuite(
        settings=last,
        episodes=plan.test_episodes,
        tools=logs.record["tools"],
        logs=tested,
        studied=studied,
        progress=progress,
    )
    if last.validation.env is not None:
        suite.env(last.validation.env).close()

    data = logs.record | {name: last.options()[name] for name in _BUDGET}
    data |= {
        "digest": digest([logs.record["digest"], *map(episode_record, tested)]),
        "precision": lm.describe()["dtype"],
        "test_logs": len(tested),
        "test_episodes": plan.test_episodes,
        "learning_rates": plan.learning_rates,
        "match": match,
        "time_limit": recipe.limit.time_limit or last.until.time_limit,
    }
    record = describe(lm, data, recipe, notes) | {"kind": "compare"}
    record |= {"arms": picked, "seeds": plan.seeds}
    del lm  # Each arm loads its own, and two may not fit.
    _open(folder, record, recipe)
    _, held_out = hold_out(studied, recipe, last.validation.held_out, seed=0, version=version)
    validated = set(map(id, held_out))
    arms = Arms(
        folder=folder,
        model=model,
        load=load,
        episodes=studied,
        held_out={index for index, episode in enumerate(studied) if id(episode) in validated},
        recipe=recipe,
        learning_rates=plan.learning_rates,
        match=match,
        progress=progress,
    )
    _measure_all(arms, suite, cells(record))
    results = summarise(folder, read_record(folder))
    write_versioned(folder / "results.json", RUN_FORMAT, results)
    return results
