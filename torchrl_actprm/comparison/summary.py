"""A comparison's results as a table and as sentences, for the terminal and the report alike."""

from collections.abc import Iterator

from torchrl_actprm._progress import duration
from torchrl_actprm.comparison.results import BASELINE, rivals
from torchrl_actprm.data.values import Record

NAMES = {
    "base": "The starting model",
    "action-only": "Action-only cloning",
    "actprm": "Act-PRM",
    "relabelled": "Cloning on relabelled traces",
    "logged": "Cloning on the logs' thoughts",
    "uniform": "The uniform control",
    "teacher": "Cloning the teacher's unscored thoughts",
}
# For each measure: its title, the forms of a value and of a difference, and the difference's unit.
_FORMS = {
    "success": ("Live success", "{percent:.1f}%", "{percent:+.1f}", "points"),
    "accuracy": ("Action accuracy", "{percent:.1f}%", "{percent:+.1f}", "points"),
    "perplexity": ("Action perplexity", "{value:.4g}", "{value:.2f}", "times"),
}
_MATCHES = {
    "tokens": " Each arm was given Act-PRM's tokens, with a teacher's weighted by its size.",
    "best": " Each arm trained until validation stopped improving, or to a limit if one was set.",
}
_COSTLIER = 1.5  # An arm that wins with this many times the baseline's tokens gets a caveat.


def _span(figure: Record | None, form: str, unit: str = "") -> str:
    if figure is None:
        return ""
    numbers = [figure["value"], *(figure["ci95"] or ())]
    value, *ends = (form.format(value=number, percent=100 * number) for number in numbers)
    text = f"{value} {unit}".strip()
    return f"{text} ({' to '.join(ends)})" if ends else text


def title(measure: str) -> str:
    return _FORMS[measure][0]


def measures(results: Record) -> list[str]:
    """The measures that the results have, with the most informative first."""
    return [name for name in _FORMS if any(name in arm for arm in results["arms"].values())]


def tables(results: Record) -> list[list[list[str]]]:
    """A table for each measure, and one of the compute. The first row of each has the headings."""
    arms, found = results["arms"], []
    for name in measures(results):
        _, form, gap, unit = _FORMS[name]
        rows = [[title(name), "Mean (95% interval)", "Against action-only", "By seed"]]
        for arm, figures in arms.items():
            own = figures[name]
            seeds = ", ".join(form.format(value=x, percent=100 * x) for x in own["by_seed"])
            difference = _span(own.get("difference"), gap, unit)
            rows.append([NAMES[arm], _span(own, form), difference, seeds])
        found.append(rows)
    judged = {arm: own["thought_true"] for arm, own in arms.items()}
    if rows := [[NAMES[arm], f"{x:.1%}"] for arm, x in judged.items() if x is not None]:
        found.append([["True thoughts in live play", "Mean"], *rows])
    costs = [
        [NAMES[arm], duration(figures["seconds"]), f"{figures['tokens']:,.0f}"]
        for arm, figures in arms.items()
        if arm != "base"
    ]
    return [*found, [["Compute a seed", "Time", "Tokens"], *costs]] if costs else found


def _is_negligible(measure: str, value: float) -> bool:
    """Whether a difference would be shown as 1.00 times, or as 0.0 points."""
    return round(value, 2) == 1 if measure == "perplexity" else round(100 * value, 1) == 0


def _lead(measure: str, difference: Record) -> int:
    """1 if the arm is better beyond noise and rounding, -1 if it is worse, and otherwise 0."""
    if _is_negligible(measure, difference["value"]):
        return 0
    low, high = difference["ci95"]
    return (high < 1) - (low > 1) if measure == "perplexity" else (low > 0) - (high < 0)


def _verdict(arm: str, other: str, measure: str, difference: Record) -> str:
    *_, gap, unit = _FORMS[measure]
    size, rival = f"{title(measure).lower()}, {_span(difference, gap, unit)}", NAMES[other].lower()
    if all(_is_negligible(measure, end) for end in difference["ci95"]):
        return f"{NAMES[arm]} has the same {title(measure).lower()} as {rival}."
    if (lead := _lead(measure, difference)) == 0:
        return f"{NAMES[arm]}: its difference from {rival} is within noise: {size}."
    return f"{NAMES[arm]} is {'better' if lead > 0 else 'worse'} than {rival}: {size}."


def verdicts(results: Record) -> list[str]:
    """What the results say, and what they cannot. With an env, only live success is judged."""
    arms, taken = results["arms"], measures(results)
    judged = taken[:1] if "success" in taken else taken
    said = [
        _verdict(arm, other, name, figures[name][key])
        for arm, figures in arms.items()
        for key, other in rivals(arm).items()
        for name in judged
        if key in figures[name] and figures[name]["ci95"]
    ]
    costly = () if results["match"] == "best" else _costly_wins(arms, judged)
    return [*said, *costly, *_caveats(results)]


def _costly_wins(arms: Record, judged: list[str]) -> Iterator[str]:
    budget = arms[BASELINE]["tokens"] if BASELINE in arms else 0
    for arm, figures in arms.items():
        gaps = {name: figures[name].get("difference") for name in judged if figures[name]["ci95"]}
        won = any(gap and _lead(name, gap) > 0 for name, gap in gaps.items())
        if won and figures["tokens"] >= _COSTLIER * budget > 0:
            yield (
                f"{NAMES[arm]} computed {figures['tokens'] / budget:.1f} times the tokens of "
                "action-only cloning, which may do as well or better with more updates."
            )


def _caveats(results: Record) -> Iterator[str]:
    arms, tested, planned = (results[key] for key in ("arms", "tested", "planned"))
    if tested < planned:
        yield f"Unfinished: {tested} of {planned} models have been tested."
    if any(not figures[name]["ci95"] for figures in arms.values() for name in measures(results)):
        yield "One test task gives no interval; raise test_share or test_episodes."
    if BASELINE not in arms:
        yield "There is no action-only result to judge against."
    if any(len(figures["seeds"]) == 1 for arm, figures in arms.items() if arm != "base"):
        yield "With one seed, an interval covers the choice of tasks but not the luck of training."
    if faults := sum(figures["faults"] for figures in arms.values()):
        yield f"{faults} test episodes were lost to faults, and their tasks count for no arm."
    if leaked := max((figures["in_logs"] for figures in arms.values()), default=0):
        yield f"{leaked} test tasks seem to be in the logs, and count for no arm."
    if results["env"] is None:
        yield "With no env, these figures show fit to the logs, and fit is not skill."


def scope(results: Record) -> str:
    """What every arm was tested on."""
    first = next(iter(results["arms"].values()))
    parts = {"success": f"test tasks of {results['env']}", "accuracy": "logged steps of test tasks"}
    sizes = (f"{first[name]['units']} {text}" for name, text in parts.items() if name in first)
    matched = _MATCHES.get(results["match"], "")
    return f"Each model was tested on the same {' and '.join(sizes)}.{matched}"
