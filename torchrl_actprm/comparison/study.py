"""A comparison from start to end: its folder, its arms and seeds, and its results."""

import math
import time
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, get_args

from filelock import FileLock, Timeout

from torchrl_actprm._errors import ActPRMError, ActPRMWarning
from torchrl_actprm._files import PathLike, write_versioned
from torchrl_actprm.comparison.arms import Arms, Loader, total
from torchrl_actprm.comparison.results import cells, score_file, summarise
from torchrl_actprm.comparison.test_suite import TestSuite
from torchrl_actprm.data import Episode, split_by_task
from torchrl_actprm.data.files import RUN_FORMAT, RUN_LOCK, RUN_RECORD, check_new_run
from torchrl_actprm.data.formats.canonical import episode_record
from torchrl_actprm.data.tasks import task_of
from torchrl_actprm.data.values import Record
from torchrl_actprm.lm import LanguageModel
from torchrl_actprm.runs.folder import read_record, unseen_by, write_record
from torchrl_actprm.runs.preflight import check_actions, check_context
from torchrl_actprm.runs.resume import check_same, describe, digest, keep_forms
from torchrl_actprm.settings import ActPRMSettings, Arm, CompareSettings, check_extras
from torchrl_actprm.trainers.log_splits import logged_thoughts, split_logs, with_steps

_BUDGET = ("time_limit", "eval_every", "patience")  # A lone run may change them, but no arm may.
_POLL_SECONDS = 2


def _check(settings: ActPRMSettings, plan: CompareSettings) -> None:
    check_extras(settings)
    if settings.env is None and plan.test_share == 0:
        raise ActPRMError("there is nothing to test on; give an env, or a test_share above 0")
    if settings.env is None and plan.test_episodes is not None:
        raise ActPRMError("test_episodes needs an env")
    if settings.env is None and settings.held_out == 0:
        raise ActPRMError("checkpoints are picked on validation tasks; give an env, or held_out")


def _picked(plan: CompareSettings, *, has_thoughts: bool, has_teacher: bool) -> list[Arm]:
    if plan.arms is None:
        allowed = {"logged": has_thoughts, "teacher": has_teacher}
        return [arm for arm in get_args(Arm) if allowed.get(arm, True)]
    if "teacher" in plan.arms and not has_teacher:
        raise ActPRMError("the arm teacher needs a teacher; name one, or leave that arm out")
    if "logged" in plan.arms and not has_thoughts:
        raise ActPRMError("the logs have no thoughts of their own; leave out the arm logged")
    return [arm for arm in get_args(Arm) if arm in plan.arms]


def _split(
    lm: LanguageModel, episodes: Sequence[Episode], settings: ActPRMSettings, share: float
) -> tuple[list[Episode], list[Episode]]:
    """The logs to study, and those to test on. The model has been trained on none of the latter."""
    usable = with_steps(episodes, settings)
    needed = 1 + (share > 0) + (settings.held_out > 0)
    if (tasks := len({task_of(episode).name for episode in usable})) < needed:
        raise ActPRMError(
            f"training, held_out and test_share need {needed} tasks, and the logs have {tasks}"
        )
    # Another seed than the trainers', whose validation tasks come from the rest.
    studied, tested = split_by_task(usable, held_out=share, seed=1)
    unseen = tested if lm.folder is None else unseen_by(lm.folder.parent, tested)
    if not unseen and settings.env is None:
        raise ActPRMError("the model was trained on every test task; give other logs, or an env")
    if seen := len(tested) - len(unseen):
        text = f"left out {seen} test logs, as the model was trained on their tasks"
        warnings.warn(text, ActPRMWarning, stacklevel=4)
    return studied, unseen


def _survey(
    lm: LanguageModel,
    episodes: Sequence[Episode],
    settings: ActPRMSettings,
    plan: CompareSettings,
    notes: Mapping[str, Any] | None,
    progress: bool,
) -> tuple[TestSuite, Record]:
    """Split the logs, refuse now what would stop an arm hours later, and describe the job."""
    studied, tested = _split(lm, episodes, settings, plan.test_share)
    splits = split_logs(lm, studied, settings)
    # Left to themselves, the trainers would count differently.
    if settings.updates is None and (plan.match == "updates" or not settings.open_ended):
        updates = math.ceil(sum(splits.lengths) / settings.steps_per_update)
        settings = replace(settings, updates=updates)
    check_actions(lm, tested, calls_only=settings.calls_only)
    has_thoughts = bool(logged_thoughts(splits.train, settings))
    arms = _picked(plan, has_thoughts=has_thoughts, has_teacher=settings.teacher is not None)
    if {"actprm", "relabelled", "uniform"} & set(arms):
        check_context(lm, settings)
    suite = TestSuite(
        settings=settings,
        episodes=plan.test_episodes,
        tools=splits.record["tools"],
        logs=tested,
        studied=studied,
        progress=progress,
    )
    if settings.env is not None:
        suite.env(settings.env).close()
    data = splits.record | {
        "digest": digest([splits.record["digest"], *map(episode_record, tested)]),
        "precision": lm.describe()["dtype"],
        "test_logs": len(tested),
        "test_episodes": plan.test_episodes,
        "learning_rates": plan.learning_rates,
        "match": plan.match,
        **{name: getattr(settings, name) for name in _BUDGET},
    }
    record = describe("compare", lm, data, settings, notes)
    return suite, record | {"arms": arms, "seeds": plan.seeds}


def _open(folder: Path, record: Record, settings: ActPRMSettings) -> None:
    """Begin the comparison, or join it. It may gain arms and seeds, and change in nothing else."""
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / RUN_LOCK):
        if not (folder / RUN_RECORD).is_file():
            return write_record(folder, settings, record)
        check_same(folder, was := read_record(folder), record)
        arms = [arm for arm in get_args(Arm) if arm in was["arms"] + record["arms"]]
        grown = {"arms": arms, "seeds": max(was["seeds"], record["seeds"])}
        write_versioned(folder / RUN_RECORD, RUN_FORMAT, was | record | grown)


def _with_forms_of(folder: Path, load: Loader, source: PathLike) -> LanguageModel:
    """Every arm has the forms of thought and call that the comparison began with."""
    return keep_forms(load(source), folder)


def _measure(arms: Arms, suite: TestSuite, arm: Arm, seed: int) -> None:
    """Train and test one arm on one seed, unless that is done."""
    if (path := score_file(arms.folder, arm, seed)).exists():
        return
    run, cost = (None, total([])) if arm == "base" else arms.trained(arm, seed)
    with arms.lock(path):
        if not path.exists():
            arms.say(f"Testing {arm}, seed {seed}.")
            lm = arms.loaded(arms.model if run is None else run.best, seed)
            scores = suite(lm, think=arm != "action-only", seed=seed) | {"cost": cost}
            write_versioned(path, RUN_FORMAT, scores | {"run": run and run.folder.name})


def _work_through(arms: Arms, suite: TestSuite, left: list[tuple[Arm, int]]) -> None:
    """Take whatever no other process holds, until all is done."""
    waited = False
    while left:
        for cell in list(left):
            with suppress(Timeout):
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
    settings: ActPRMSettings | None = None,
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
        settings: those of Act-PRM. Cloning takes the ones that it shares, ``env`` among them.
        plan: the arms, the seeds and the test.
        load: loads ``model`` and the arms' models. Use it to set the context or the device.
        resume: go on with the comparison in ``out``, if there is one.
        notes: JSON values to keep in its record.
        progress: whether to show progress on stderr.
    """
    settings, plan, folder = settings or ActPRMSettings(), plan or CompareSettings(), Path(out)
    if plan.match is None:
        open_ended = settings.schedule == "plateau" and settings.updates is None
        plan = replace(plan, match="best" if open_ended else "updates")
    if plan.match == "best":
        settings = replace(settings, schedule="plateau")
    _check(settings, plan)
    if not (resume and (folder / RUN_RECORD).is_file()):
        check_new_run(folder)
    load = partial(_with_forms_of, folder, load)
    suite, record = _survey(load(model), episodes, settings, plan, notes, progress)
    _open(folder, record, suite.settings)
    arms = Arms(
        folder=folder,
        model=model,
        load=load,
        episodes=suite.studied,
        settings=suite.settings,
        learning_rates=plan.learning_rates,
        progress=progress,
        match=plan.match or "updates",
    )
    _work_through(arms, suite, cells(record))
    results = summarise(folder, read_record(folder))
    write_versioned(folder / "results.json", RUN_FORMAT, results)
    return results
