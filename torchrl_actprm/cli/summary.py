"""What a training command says at its end: what it did, and how good the agent is."""

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from torchrl_actprm._progress import duration
from torchrl_actprm.cli import options
from torchrl_actprm.data.values import Record
from torchrl_actprm.evaluation.intervals import wilson_interval

if TYPE_CHECKING:
    from torchrl_actprm.trainers import Run

_FEW_UPDATES, _FEW_STEPS = 10, 1000
_POOR = 0.7  # A lower share of right actions, or of wins, earns advice.
_ENDINGS = {
    "updates": "its updates were made",
    "patience": "validation stopped improving",
    "min_loss": "the logs had nothing left to teach",
    "target": "validation reached its target",
    "time_limit": "its time was up",
    "token_limit": "its tokens were spent",
}
# Each share, by the metric that counts what it is a share of.
_SHARES = {
    "success_rate": ("episodes", "validation episodes were won"),
    "accuracy": ("steps", "held-out actions were exactly right"),
    "name_accuracy": ("calls", "held-out calls had the right tool"),
    "argument_match": ("calls", "held-out calls had the right tool and arguments"),
}


def _describe_stage(stage: Record) -> str:
    if "skipped" in stage:
        return f"Stage {stage['stage']} was skipped: {stage['skipped']}."
    if stage["stage"] != "relabel":
        ending = f", when {_ENDINGS[stage['ended_by']]}" if "ended_by" in stage else ""
        return f"Stage {stage['stage']} ended at update {stage['updates']}{ending}."
    true = stage["kept_true"]
    return (
        f"Labelled {stage['steps']} steps in {duration(stage['seconds'])}, for "
        f"{stage['tokens']:,} tokens weighted by size, and kept {stage['kept']}"
    ) + ("." if true is None else f", of which {true:.0%} have true thoughts.")


def _work(record: Record) -> Iterator[str]:
    updates, context = record["updates"], record["context"]
    yield f"Trained {updates} update{'' if updates == 1 else 's'} in {duration(record['seconds'])}."
    yield from map(_describe_stage, record["stages"])
    for phase, count in record["tokens"].items():
        computed, unshared = count["computed"], count["unshared"]
        ratio = f" ({unshared / computed:.1f} times as many)" if computed else ""
        yield f"Tokens for {phase}: {computed:,} computed, {unshared:,} if unshared{ratio}"
    if context["windowed"] or context["shortened"]:
        yield (
            f"To fit the context, {context['windowed']} of {context['prompts']} prompts dropped "
            f"old turns, and {context['shortened']} observations were shortened."
        )


def _results(best: Record, untrained: Record) -> Iterator[str]:
    for name, (counted, text) in _SHARES.items():
        if name in best and (count := round(best.get(counted, 0))):
            low, high = wilson_interval(hits := round(best[name] * count), count)
            before = f" Before training: {untrained[name]:.0%}." if name in untrained else ""
            interval = f"95% interval {low:.0%} to {high:.0%}"
            yield f"{hits} of {count} {text}: {best[name]:.0%} ({interval}).{before}"
    for name in (each for each in best if each.startswith("likelihood_")):
        kind = name.removeprefix("likelihood_").replace("_", " ")
        before = f"{untrained[name]:.3f} -> " if name in untrained else ""
        yield f"Held-out likelihood, {kind}: {before}{best[name]:.3f}"


def _on_thinking(record: Record) -> Iterator[str]:
    if "thoughtless" not in record:
        return
    if "thinking" not in record:
        reasons = (stage["skipped"] for stage in record["stages"] if "skipped" in stage)
        yield f"Thinking was not tried: {next(reasons, 'the run ended first')}."
        return
    name = record["best"]["picked_by"]
    if name in record["thinking"] and name in record["thoughtless"]:
        own, other = record["thinking"][name], record["thoughtless"][name]
        figures = f"{own:.3g} with thoughts, and {other:.3g} without"
        if name in _SHARES:
            points = f"{100 * (own - other):+.0f} points"
            figures = f"{own:.0%} with thoughts, and {other:.0%} without ({points})"
        verdict = "helped" if record["best"]["thinks"] else "did not help"
        clearly = " beyond chance" if own > other and not record["best"]["thinks"] else ""
        yield f"Thinking {verdict}{clearly}: {name.replace('_', ' ')} is {figures}."


def _advice(run: "Run") -> Iterator[str]:
    record, best = run.record, run.record["best"]
    if (run.recipe().updates or _FEW_UPDATES) < _FEW_UPDATES:
        yield "So few updates teach little; ask for more with --updates."
    if best["picked_by"] == "latest":
        yield "Too little was held out to tell how good it is; add logs, or give --env."
    if best["picked_by"] not in _SHARES or best[best["picked_by"]] >= _POOR:
        return
    remedies, data = [], record["data"]
    if not record["stopped_early"]:
        remedies.append("longer training")
    if data.get("train_steps", _FEW_STEPS) < _FEW_STEPS:
        remedies.append(f"more logs than these {data['train_steps']} steps")
    remedies.append("a larger --model")
    if record["kind"] == "sft":
        remedies.append("actprm train, which can learn to think")
    elif "thinking" in record and run.recipe().options().get("teacher") is None:
        remedies.append("a --teacher")
    yield f"That is a poor result. Try {', or '.join(remedies)}."
    if best["picked_by"] == "accuracy" and best["steps"] > best.get("calls", 0):
        yield "A reply counts only if it has the logged words. To judge by results, give --env."


def print_summary(run: "Run") -> None:
    if options.under_torchrun() and os.environ["RANK"] != "0":
        return
    record, best, curves = run.record, run.record["best"], run.metrics().items()
    untrained = {
        name.removeprefix("validation/"): curve[0][1] for name, curve in curves if curve[0][0] == 0
    }
    lines = [*_work(record), "", *_results(best, untrained), *_on_thinking(record), *_advice(run)]
    kind = "thinks before it acts" if best.get("thinks") else "acts without thinking"
    kind = f" It {kind}." if "thinks" in best else ""
    picked = f"update {best['update']}, by {best['picked_by']}"
    print(*lines, f"Best model: {run.best} ({picked}).{kind}", sep="\n")
