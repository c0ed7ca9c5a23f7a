"""What the page shows of one run."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import pairwise
from typing import Any, TypeVar

from torchrl_actprm._progress import duration
from torchrl_actprm.data.values import Record
from torchrl_actprm.report.charts import Chart, axis, chart
from torchrl_actprm.report.grids import grids
from torchrl_actprm.runs.loggers import Curves
from torchrl_actprm.trainers import Run

T = TypeVar("T")
_KINDS = {"relabel": "Labelling", "sft": "Cloning", "actprm": "Act-PRM", "rl": "Online RL"}
THOUGHT_CHECKS = "Are the thoughts real?"
_HEADLINES = {
    "Live success": {"validation/success_rate": "validation", "train/episode_success": "training"},
    "Held-out actions that are right": {
        "validation/accuracy": "exactly",
        "validation/name_accuracy": "the tool",
    },
    "Held-out likelihood": {
        "validation/likelihood_state": "state thought",
        "validation/likelihood_no_thought": "no thought",
        "validation/likelihood_swapped": "another step's",
        "validation/likelihood_hindsight": "hindsight",
        "validation/likelihood_logged": "logged reply",
    },
    THOUGHT_CHECKS: {
        "validation/thought_true": "true",
        "validation/thought_dependence": "needed",
        "validation/thought_borrowed": "borrowed",
        "validation/thought_invented": "invented",
    },
    "Reward": {"train/reward": "candidates", "train/reward_no_thought": "no thought"},
    "Loss": {"train/loss_actprm": "Act-PRM", "train/loss_sft": "cloning"},
    "The critic": {"train/value": "mean value", "train/explained_variance": "explained variance"},
    "Effective group size": {"train/effective_size": "1: one thought has all the reward"},
    "Signs of decay": {
        "train/thought_diversity": "diversity",
        "train/thought_repetition": "repetition",
        "train/thought_sameness": "sameness",
    },
}
_TURN_PIXELS = 16


def _spread(by_update: Mapping[int, T], most: int) -> dict[int, T]:
    """The first, the last, and some that lie evenly between."""
    updates = sorted(by_update)
    places = {round(n * (len(updates) - 1) / (most - 1)) for n in range(most)} if updates else ()
    return {updates[place]: by_update[updates[place]] for place in sorted(places)}


def _kept(samples: Mapping[int, Record], key: str, most: int) -> dict[int, Any]:
    return _spread({update: each[key] for update, each in samples.items() if key in each}, most)


def _headlines(curves: Curves) -> list[Chart]:
    found = {
        title: {label: [curves[name]] for name, label in labels.items() if name in curves}
        for title, labels in _HEADLINES.items()
    }
    return [chart(title, own) for title, own in found.items() if own]


def _ranked(step: Record) -> Record:
    weights = step["weights"] or [None] * len(step["thoughts"])
    columns = enumerate(zip(step["thoughts"], step["likelihoods"], weights, strict=True))
    candidates = [
        {"text": text, "likelihood": likelihood, "weight": weight, "chosen": i == step["chosen"]}
        for i, (text, likelihood, weight) in columns
    ]
    return step | {"candidates": sorted(candidates, key=lambda each: -each["likelihood"])}


def _fixed_steps(validations: Mapping[int, Record]) -> list[Record]:
    """States that come up at each validation: held-out steps, or else the episodes' openings."""
    timelines = defaultdict(list)
    for update, steps in _kept(validations, "steps", 8).items():
        for place, step in enumerate(steps):
            thought = {"thought": step["thoughts"][0], "likelihood": step["likelihoods"][0]}
            timelines[place, step["task"], step["seen"]].append(step | thought | {"update": update})
    for update, episodes in ({} if timelines else _kept(validations, "episodes", 8)).items():
        for place, episode in enumerate(episodes):
            for turn in episode["turns"][:1]:
                timelines[place, turn["task"], turn["seen"]].append(turn | {"update": update})
    return [{"state": each[0], "times": each} for each in timelines.values()]


def played(title: str, env: str | None, episodes: list[Record]) -> Record:
    return {"title": title, "episodes": [each | {"grids": grids(env, each)} for each in episodes]}


def _episodes(run: Run, validations: Mapping[int, Record]) -> list[Record]:
    """The most telling come first."""
    env = run.record["data"].get("env") or run.recipe().options().get("env")
    tests = [
        played(f"Test tasks, update {update}: {each['result']}", each["env"], each["episodes"])
        for update, each in run.samples("test").items()
    ]
    return tests + [
        played(f"Validation tasks, update {update}", env, episodes)
        for update, episodes in reversed(_kept(validations, "episodes", 4).items())
    ]


def _estimates(turns: list[Record]) -> Record:
    """An update's turns side by side. A value's line is broken wherever its episode is."""
    width = _TURN_PIXELS * len(turns)
    values = [turn[key] for turn in turns for key in ("value", "next_value") if key in turn]
    joined = [a["end"] is None and a["episode"] == b["episode"] for a, b in pairwise(turns)]
    return {
        "turns": [
            turn | {"x": 60 + _TURN_PIXELS * place, "joined": goes_on}
            for place, (turn, goes_on) in enumerate(zip(turns, [*joined, False], strict=True))
        ],
        "width": width + 68,
        "values": axis([0, *values], 125, 30) if values else None,
        "advantages": axis([0, *(turn["advantage"] for turn in turns)], 255, 168),
    }


def progress(run: Run, curves: Curves) -> str:
    done = max((curve[-1][0] for curve in curves.values()), default=0)
    if run.record.get("finished"):
        return f"{run.record['updates']} updates in {duration(run.record['seconds'])}"
    planned = run.recipe().updates
    return f"unfinished, at update {done}" + ("" if planned is None else f" of {planned}")


def run_view(run: Run) -> Record:
    record, curves = run.record, run.metrics()
    trained, validations = run.samples("train"), run.samples("validation")
    skipped = {index for index, stage in enumerate(record.get("stages", [])) if "skipped" in stage}
    kinds = (stage.kind for index, stage in enumerate(run.recipe().stages) if index not in skipped)
    stages = ", then ".join(_KINDS[kind] for kind in kinds)
    facts = [stages, record["model"]["base"], progress(run, curves)]
    if best := record.get("best"):
        facts.append(f"best model from update {best['update']}, by {best['picked_by']}")
    if labelling := record.get("labelling"):
        facts.append(f"{labelling['kept']} of {labelling['steps']} labelled steps kept")
    ended = (
        stage for stage in record.get("stages", [])[: record.get("stage")] if "updates" in stage
    )
    facts += (f"{_KINDS[stage['stage']]} until update {stage['updates']}" for stage in ended)
    steps = _kept(trained, "steps", 16)
    return {
        "facts": facts,
        "charts": _headlines(curves),
        "all_charts": [chart(name, {"": [curve]}) for name, curve in curves.items()],
        "steps": {update: list(map(_ranked, each)) for update, each in steps.items()},
        "fixed": _fixed_steps(validations),
        "plays": _episodes(run, validations),
        "estimates": {u: _estimates(turns) for u, turns in _kept(trained, "turns", 8).items()},
    }
