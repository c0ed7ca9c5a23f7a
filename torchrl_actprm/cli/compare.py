"""The commands that judge runs: ``compare`` and ``report``."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm.cli import options, reading
from torchrl_actprm.cli.config import configurable
from torchrl_actprm.cli.flags import Given, flags, settings_flags
from torchrl_actprm.cli.learn import checked
from torchrl_actprm.settings.actprm import ActPRMSettings
from torchrl_actprm.settings.compare import CompareSettings
from torchrl_actprm.settings.recipe import Recipe
from torchrl_actprm.settings.relabel import RelabelSettings
from torchrl_actprm.settings.sft import SFTSettings


def _plan(given: Given) -> CompareSettings:
    lists: Given = {}
    if (arms := given.get("arms")) is not None:
        lists["arms"] = tuple(arm.strip() for arm in arms.split(","))
    if (rates := given.get("learning_rates")) is not None:
        try:
            lists["learning_rates"] = tuple(map(float, rates.split(",")))
        except ValueError as error:
            raise ActPRMError(f"learning_rates must be like 1e-4,3e-4, not {rates!r}") from error
    return CompareSettings(**given | lists)


def _print_table(rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print("", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows), sep="\n")


@configurable(ActPRMSettings, RelabelSettings, SFTSettings)
@flags("how", reading.LogFlags, "Reading logs")
@flags("loading", options.TraineeFlags, "Model")
@flags("study", settings_flags(CompareSettings))
def compare(
    logs: reading.Logs,
    live: Annotated[str | None, typer.Argument(metavar="[ENV]", help=options.ENV_HELP)] = None,
    *,
    out: options.OutRun,
    model: options.StartModel = None,
    from_run: options.FromRun = None,
    preset: options.Preset = None,
    all_episodes: reading.AllEpisodes = False,
    max_episodes: options.MaxEpisodes = None,
    resume: options.Resume = False,
    recipe: Recipe | None,
    changes: Given,
    notes: Given,
    study: Given,
    loading: Given,
    how: Given,
) -> None:
    """Find out whether thoughts beat cloning the actions alone."""
    if options.under_torchrun():
        raise ActPRMError("start compare without torchrun; several that --resume share the work")
    changes |= {} if live is None else {"env": live}
    recipe, plan = checked((recipe or Recipe([ActPRMSettings()])).replace(**changes)), _plan(study)
    episodes = reading.read_episodes(logs, how, all_episodes=all_episodes, limit=max_episodes)

    from torchrl_actprm import comparison
    from torchrl_actprm.comparison import summary

    start = options.open_run(model, from_run)
    options.note_settings_not_kept(start, recipe, changes)
    episodes = reading.fitting(episodes, how, options.source_of(model, start), loading, recipe)
    results = comparison.compare(
        options.source_of(model, start),
        episodes,
        out,
        settings=recipe,
        plan=plan,
        load=partial(options.load_learner, start, loading),
        resume=resume,
        notes=notes,
        progress=True,
    )
    print(summary.scope(results))
    for rows in summary.tables(results):
        _print_table(rows)
    print("", *summary.verdicts(results), sep="\n")
    report(out)


def report(
    run: Annotated[Path, typer.Argument(help="A run or a comparison, finished or not.")],
) -> None:
    """Write a run's report.html, a page that works offline."""
    from torchrl_actprm.report import write_report

    print(f"Wrote {write_report(run)}; open it in a browser.")
