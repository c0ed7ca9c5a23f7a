"""A comparison from start to end: its folder, its arms and seeds, and its results."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

from filelock import FileLock, Timeout

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm.comparison.arms import Arms, Loader, total
from torchrl_actprm.comparison.exam import Exam
from torchrl_actprm.comparison.results import cells, score_file, summarise
from torchrl_actprm.data import Episode, split_by_task
from torchrl_actprm.data.files import (
    RUN_FORMAT,
    RUN_LOCK,
    RUN_RECORD,
    PathLike,
    check_new_run,
    write_versioned,
)
from torchrl_actprm.data.formats.canonical import episode_record
from torchrl_actprm.data.values import Record
from torchrl_actprm.envs.replay import steps_of
from torchrl_actprm.lm import LanguageModel
from torchrl_actprm.settings import ActPRMSettings, Arm, CompareSettings, check_extras
from torchrl_actprm.trainers import opening
from torchrl_actprm.trainers.checks import check_actions, check_context
from torchrl_actprm.trainers.corpus import logged_thoughts, prepare
from torchrl_actprm.trainers.run import read_record, write_record

_BUDGET = ("time_limit", "eval_every", "patience")  # A lone run may change them, but no arm may.


def _check(settings: ActPRMSettings, plan: CompareSettings) -> None:
    check_extras(settings)
    if settings.env is None and plan.test_share == 0:
        raise ActPRMError("there is nothing to test on; give an env, or a test_share above 0")
    if settings.env is None and plan.test_episodes is not None:
        raise ActPRMError("test_episodes needs an env")
    if settings.env is None and settings.held_out == 0:
        raise ActPRMError("checkpoints are picked on validation tasks; give an env, or held_out")
    if plan.learning_rates and settings.learning_rate is not None:
        raise ActPRMError("give learning_rate or learning_rates, not both")


def _picked(plan: CompareSettings, *, has_thoughts: bool) -> list[Arm]:
    if plan.arms is None:
        return [arm for arm in get_args(Arm) if arm != "logged" or has_thoughts]
    if "logged" in plan.arms and not has_thoughts:
        raise ActPRMError("the logs have no thoughts of their own; leave out the arm logged")
    return [arm for arm in get_args(Arm) if arm in plan.arms]


def _survey(
    lm: LanguageModel,
    episodes: Sequence[Episode],
    settings: ActPRMSettings,
    plan: CompareSettings,
    notes: Mapping[str, Any] | None,
    progress: bool,
) -> tuple[Exam, Record]:
    """Split the logs, refuse now what would stop an arm hours later, and describe the job."""
    usable = [e for e in episodes if steps_of(e, calls_only=settings.calls_only)]
    # Another seed than the trainers', whose validation tasks come from the rest.
    studied, tested = (
        split_by_task(usable, held_out=plan.test_share, seed=1) if usable else ([], [])
    )
    corpus = prepare(lm, studied, settings)
    check_actions(lm, tested, calls_only=settings.calls_only)
    arms = _picked(plan, has_thoughts=bool(logged_thoughts(corpus.train, settings)))
    if {"actprm", "relabelled", "uniform"} & set(arms):
        check_context(lm, settings)
    exam = Exam(
        settings=settings,
        episodes=plan.test_episodes,
        tools=corpus.record["tools"],
        logs=tested,
        studied=studied,
        progress=progress,
    )
    if settings.env is not None:
        exam.env(settings.env).close()
    data = corpus.record | {
        "digest": opening.digest([corpus.record["digest"], *map(episode_record, tested)]),
        "test_logs": len(tested),
        "test_episodes": plan.test_episodes,
        "learning_rates": plan.learning_rates,
        **{name: getattr(settings, name) for name in _BUDGET},
    }
    record = opening.describe("compare", lm, data, settings, notes)
    return exam, record | {"arms": arms, "seeds": plan.seeds}


def _open(folder: Path, record: Record, settings: ActPRMSettings) -> None:
    """Begin the comparison, or join it. Its arms and seeds may change, and nothing else."""
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / RUN_LOCK):
        if not (folder / RUN_RECORD).is_file():
            return write_record(folder, settings, record)
        opening.check_same(folder, was := read_record(folder), record)
        write_versioned(folder / RUN_RECORD, RUN_FORMAT, was | record)


def _measure(arms: Arms, exam: Exam, arm: Arm, seed: int) -> None:
    """Train and test one arm on one seed, unless that is done."""
    if (path := score_file(arms.folder, arm, seed)).exists():
        return
    run, cost = (None, total([])) if arm == "base" else arms.trained(arm, seed)
    with arms.lock(path):
        if not path.exists():
            arms.say(f"Testing {arm}, seed {seed}.")
            lm = arms.loaded(arms.model if run is None else run.best, seed)
            scores = exam(lm, think=arm != "action-only", seed=seed) | {"cost": cost}
            write_versioned(path, RUN_FORMAT, scores | {"run": run and run.folder.name})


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
    _check(settings, plan)
    if not (resume and (folder / RUN_RECORD).is_file()):
        check_new_run(folder)
    exam, record = _survey(load(model), episodes, settings, plan, notes, progress)
    _open(folder, record, settings)
    arms = Arms(
        folder=folder,
        model=model,
        load=load,
        episodes=exam.studied,
        settings=settings,
        learning_rates=plan.learning_rates,
        wait=False,
        progress=progress,
    )
    elsewhere = []
    for arm, seed in cells(record):
        try:
            _measure(arms, exam, arm, seed)
        except Timeout:
            elsewhere.append((arm, seed))
    for arm, seed in elsewhere:
        arms.say(f"Waiting for the process that has {arm}, seed {seed}.")
        _measure(replace(arms, wait=True), exam, arm, seed)
    write_versioned(folder / "results.json", RUN_FORMAT, results := summarise(folder, record))
    return results
