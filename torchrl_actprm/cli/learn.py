"""The commands that work on logs: ``train`` and ``relabel``."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm._progress import duration, note
from torchrl_actprm.cli import options
from torchrl_actprm.data import Episode, read_examples, read_logs, successful, write_logs
from torchrl_actprm.data.files import check_unused, check_writable
from torchrl_actprm.settings import ActPRMSettings

if TYPE_CHECKING:
    from torchrl_actprm.trainers import Run

_AllEpisodes = Annotated[
    bool, typer.Option("--all-episodes", help="Use the episodes that failed, too.")
]


def _episodes(logs: Path, *, all_episodes: bool, limit: int | None) -> list[Episode]:
    episodes = read_logs(logs)
    kept = episodes if all_episodes else successful(episodes)
    if not kept:
        raise ActPRMError(f"no episode in {logs} has a reward above 0; pass --all-episodes")
    failed = len(episodes) - len(kept)
    why = f"; {failed} failed, and --all-episodes would keep them" if failed else ""
    note(f"Using {len(kept[:limit])} of {len(episodes)} episodes{why}.")
    return kept[:limit]


def print_summary(run: "Run") -> None:
    record, context = run.record, run.record["context"]
    print(f"Trained {record['updates']} updates in {duration(record['seconds'])}.")
    for name, curve in run.metrics().items():
        if name.startswith("validation/likelihood_"):
            kind = name.removeprefix("validation/likelihood_").replace("_", " ")
            print(f"Held-out action likelihood, {kind}: {curve[0][1]:.3f} -> {curve[-1][1]:.3f}")
        elif name == "validation/success_rate":
            print(f"Validation success: {', '.join(f'{v:.0%} at update {u}' for u, v in curve)}")
    for phase, count in record["tokens"].items():
        computed, unshared = count["computed"], count["unshared"]
        ratio = f" ({unshared / computed:.1f} times as many)" if computed else ""
        print(f"Tokens for {phase}: {computed:,} computed, {unshared:,} if unshared{ratio}")
    if context["windowed"] or context["shortened"]:
        print(
            f"To fit the context, {context['windowed']} of {context['prompts']} prompts dropped "
            f"old turns, and {context['shortened']} observations were shortened."
        )
    best = record["best"]
    print(f"Best model: {run.best} (update {best['update']}, by {best['picked_by']})")


@options.flags("loading", options.ModelFlags)
@options.flags("changes", ActPRMSettings)
def train(
    logs: options.Logs,
    *,
    out: options.OutRun,
    model: options.StartModel = None,
    from_run: options.FromRun = None,
    preset: Annotated[
        Literal["bandit", "nobandit"] | None,
        typer.Option(help="The paper's settings. Other flags go on top."),
    ] = None,
    lora_rank: options.LoraRank = None,
    tree_tokens: options.TreeTokens = 2048,
    all_episodes: _AllEpisodes = False,
    max_episodes: options.MaxEpisodes = None,
    changes: options.Given,
    loading: options.Given,
) -> None:
    """Learn to think before the logged actions, by Act-PRM."""
    settings = (
        ActPRMSettings(**changes)
        if preset is None
        else ActPRMSettings.from_preset(preset, **changes)
    )
    read_examples(settings.examples)
    check_unused(out)
    episodes = _episodes(logs, all_episodes=all_episodes, limit=max_episodes)

    from torchrl_actprm.trainers import train_actprm

    start = options.open_run(model, from_run)
    lm = options.load_trainee(model, start, loading, settings.seed, lora_rank, tree_tokens)
    print_summary(train_actprm(lm, episodes, out, settings=settings, progress=True))


@options.flags("loading", options.ModelFlags)
def relabel(
    logs: options.Logs,
    *,
    from_run: Annotated[Path, typer.Option("--from", help="The run whose best model to use.")],
    out: options.OutFile,
    proposal: Annotated[
        Literal["hindsight", "state"], typer.Option(help="Whether proposals see the logged action.")
    ] = "hindsight",
    num_thoughts: Annotated[
        int | None, typer.Option(help="Candidates a step. [default: the run's]")
    ] = None,
    all_episodes: Annotated[
        bool,
        typer.Option("--all-episodes/--successful-only", help="Whether to keep failed episodes."),
    ] = True,
    max_episodes: options.MaxEpisodes = None,
    num_envs: options.NumEnvs = 4,
    seed: options.Seed = 0,
    overwrite: options.Overwrite = False,
    loading: options.Given,
) -> None:
    """Write the logs again, with the best thought before each action."""
    episodes = _episodes(logs, all_episodes=all_episodes, limit=max_episodes)
    if out.exists() and out.samefile(logs):
        raise ActPRMError(f"{out} is the input; name another file")
    check_writable(out, overwrite=overwrite)

    from torchrl_actprm import trainers
    from torchrl_actprm.trainers.parts import make_sampler, make_scorer

    run = trainers.Run(from_run)
    saved = run.settings()
    settings = replace(saved if isinstance(saved, ActPRMSettings) else ActPRMSettings(), seed=seed)
    lm = options.load_model(None, run, loading, seed=seed)
    count = settings.num_thoughts if num_thoughts is None else num_thoughts
    labelled = trainers.relabel(
        episodes,
        make_sampler(lm, settings, proposal=proposal, num_thoughts=count),
        make_scorer(lm, settings),
        num_envs=num_envs,
        calls_only=settings.calls_only,
        progress=True,
    )
    print(f"Wrote {write_logs(labelled, out, overwrite=overwrite)} episodes to {out}.")
