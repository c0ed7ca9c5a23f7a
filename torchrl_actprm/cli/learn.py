"""The commands that make a model of logs: ``train``, ``sft`` and ``export``."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from torchrl_actprm._files import check_unused
from torchrl_actprm._progress import duration
from torchrl_actprm.cli import options, reading
from torchrl_actprm.cli.config import configurable
from torchrl_actprm.settings import ActPRMSettings, SFTSettings, check_extras

if TYPE_CHECKING:
    from torchrl_actprm.trainers import Run

_FEW_UPDATES = 10


def describe_labelling(labelling: options.Given) -> str:
    true = labelling["kept_true"]
    return (
        f"Labelled {labelling['steps']} steps in {duration(labelling['seconds'])}, for "
        f"{labelling['tokens']:,} tokens weighted by size, and kept {labelling['kept']}"
    ) + ("." if true is None else f", of which {true:.0%} have true thoughts.")


def print_summary(run: "Run") -> None:
    if options.under_torchrun() and os.environ["RANK"] != "0":
        return
    record, context = run.record, run.record["context"]
    updates = record["updates"]
    print(f"Trained {updates} update{'s' * (updates != 1)} in {duration(record['seconds'])}.")
    if (labelling := record.get("labelling")) is not None:
        print(describe_labelling(labelling))
    if (handover := record.get("handover")) is not None:
        print(f"After update {handover} it learned from its own thoughts.")
    if (record["settings"]["updates"] or _FEW_UPDATES) < _FEW_UPDATES:
        print("So few updates teach little; ask for more with --updates.")
    for name, curve in run.metrics().items():
        if name.startswith("validation/likelihood_"):
            kind = name.removeprefix("validation/likelihood_").replace("_", " ")
            print(f"Held-out likelihood, {kind}: {curve[0][1]:.3f} -> {curve[-1][1]:.3f}")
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


@configurable
@options.flags("how", reading.LogFlags)
@options.flags("loading", options.ModelFlags)
@options.flags("changes", ActPRMSettings)
def train(
    logs: reading.Logs,
    *,
    out: options.OutRun,
    model: options.StartModel = None,
    from_run: options.FromRun = None,
    preset: options.PresetFlag = None,
    labels: Annotated[
        str | None,
        typer.Option(
            help="Where the teacher's labels are kept, for other runs too. [default: OUT]"
        ),
    ] = None,
    lora_rank: options.LoraRank = None,
    tree_tokens: options.TreeTokens = None,
    all_episodes: reading.AllEpisodes = False,
    max_episodes: options.MaxEpisodes = None,
    resume: options.Resume = False,
    notes: options.Given,
    changes: options.Given,
    loading: options.Given,
    how: options.Given,
) -> None:
    """Learn to think before the logged actions, by Act-PRM."""
    settings, loading = options.with_preset(preset, changes, loading)
    episodes = reading.read_episodes(logs, how, all_episodes=all_episodes, limit=max_episodes)

    from torchrl_actprm.trainers import train_actprm

    start = options.open_run(model, from_run)
    options.note_settings_not_kept(start, settings, changes)
    episodes = reading.fitting(episodes, how, options.source_of(model, start), loading, settings)
    lm = options.load_trainee(model, start, loading, settings.seed, lora_rank, tree_tokens)
    carry: options.Given = {
        "resume": resume,
        "distributed": options.under_torchrun(),
        "progress": True,
    }
    run = train_actprm(lm, episodes, out, settings=settings, labels=labels, notes=notes, **carry)
    print_summary(run)


@configurable
@options.flags("how", reading.LogFlags)
@options.flags("loading", options.ModelFlags)
@options.flags("changes", SFTSettings)
def sft(
    logs: reading.Logs,
    *,
    out: options.OutRun,
    model: options.StartModel = None,
    from_run: options.FromRun = None,
    lora_rank: options.LoraRank = None,
    tree_tokens: options.TreeTokens = None,
    all_episodes: reading.AllEpisodes = False,
    max_episodes: options.MaxEpisodes = None,
    resume: options.Resume = False,
    notes: options.Given,
    changes: options.Given,
    loading: options.Given,
    how: options.Given,
) -> None:
    """Clone the logs' thoughts and actions, or their actions alone."""
    settings = SFTSettings(**changes)
    check_extras(settings)
    episodes = reading.read_episodes(logs, how, all_episodes=all_episodes, limit=max_episodes)

    from torchrl_actprm.trainers import train_sft

    start = options.open_run(model, from_run)
    episodes = reading.fitting(episodes, how, options.source_of(model, start), loading, settings)
    lm = options.load_trainee(model, start, loading, settings.seed, lora_rank, tree_tokens)
    carry = {"resume": resume, "distributed": options.under_torchrun(), "progress": True}
    print_summary(train_sft(lm, episodes, out, settings=settings, notes=notes, **carry))


def export(
    run: Annotated[Path, typer.Argument(help="A run, for its best model, or RUN/final.")],
    *,
    out: Annotated[Path, typer.Option(help="The model folder to create.")],
    precision: Annotated[Literal["fp32", "bf16"], typer.Option(help="Of its weights.")] = "fp32",
    template: Annotated[
        Literal["trained", "stock"],
        typer.Option(help="The chat template: one that prompts as training did, or the model's."),
    ] = "trained",
    adapter_only: Annotated[
        bool, typer.Option("--adapter-only", help="Write the adapter, and no merged weights.")
    ] = False,
) -> None:
    """Write a run's model for transformers, llama.cpp and other servers."""
    check_unused(out)

    from torchrl_actprm.lm import export_model, folders
    from torchrl_actprm.trainers import Run

    folders.hide_progress()
    think = options.way_of_acting(trained := Run(run)).get("think", True)
    export_model(
        trained.model,
        out,
        precision=precision,
        template=template,
        adapter_only=adapter_only,
        think=think,
    )
    print(f"Wrote the model to {out}. Its README.md has the commands that serve it.")
