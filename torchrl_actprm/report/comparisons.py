"""What the page shows of a comparison."""

from pathlib import Path

from torchrl_actprm.comparison import summary
from torchrl_actprm.comparison.results import read_scores, summarise
from torchrl_actprm.data.values import Record
from torchrl_actprm.report.charts import axis, chart
from torchrl_actprm.report.runs import THOUGHT_CHECKS, played, progress, run_view
from torchrl_actprm.runs.record import RECORD
from torchrl_actprm.trainers import Run

_CURVES = {
    "validation/success_rate": "Live success on validation tasks",
    "validation/thought_true": "True thoughts on validation tasks",
    "train/loss_actprm": "Act-PRM's loss",
    "train/loss_sft": "Cloning's loss",
}


def _intervals(results: Record) -> Record:
    """The most telling measure of each arm, which is always a share."""
    measure = summary.measures(results)[0]
    return {
        "title": summary.title(measure),
        "x": axis([0, 1], 230, 700),
        "rows": {summary.NAMES[arm]: own[measure] for arm, own in results["arms"].items()},
    }


def _is_kept(run: Run, results: Record) -> bool:
    """All but the runs at a learning rate that lost."""
    tested = results["arms"].get(run.folder.parent.name)
    return tested is None or "-lr-" not in run.folder.name or run.folder.name in tested["runs"]


def comparison_view(folder: Path, record: Record) -> Record:
    """With the steps of its first Act-PRM run, where it has one."""
    env = (results := summarise(folder, record))["env"]
    runs = [Run(path.parent) for path in sorted(folder.glob(f"*/seed-*/{RECORD}"))]
    curves = {run: run.metrics() for run in runs}
    kept = [run for run in runs if _is_kept(run, results)]
    charts = []
    for name, title in _CURVES.items():
        by_arm = {
            arm: [
                curves[r][name] for r in kept if r.folder.parent.name == arm and name in curves[r]
            ]
            for arm in summary.NAMES
            if arm != "base"
        }
        charts += [chart(title, by_arm)] if any(by_arm.values()) else []
    tested = [
        played(f"{summary.NAMES[arm]}, seed {seed}: test tasks", env, scores["episodes"])
        for arm, by_seed in read_scores(folder, record).items()
        for seed, scores in list(by_seed.items())[:1]
        if "episodes" in scores
    ]
    names = {run: run.folder.relative_to(folder).as_posix() for run in runs}
    inner = next((run for run in kept if run.folder.parent.name == "actprm"), None)
    steps = {} if inner is None else run_view(inner) | {"inner": names[inner]}
    return steps | {
        "facts": ["Comparison", record["model"]["base"], env or "no env"],
        "verdicts": summary.verdicts(results),
        "scope": results["arms"] and summary.scope(results),
        "intervals": results["arms"] and _intervals(results),
        "tables": summary.tables(results),
        "runs": [["Run", "Progress"], *([names[r], progress(r, curves[r])] for r in runs)],
        "charts": charts + [c for c in steps.get("charts", ()) if c.title == THOUGHT_CHECKS],
        "all_charts": [],
        "plays": tested,
    }
