"""The commands that make a model: ``train``, ``sft``, ``rl`` and ``export``."""

import os
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from torchrl_actprm._files import check_unused
from torchrl_actprm._progress import duration, note
from torchrl_actprm.cli import options, reading
from torchrl_actprm.cli.config import configurable
from torchrl_actprm.cli.flags import Given, flags
from torchrl_actprm.data import read_examples
from torchrl_actprm.settings.actprm import ActPRMSettings
from torchrl_actprm.settings.recipe import Recipe
from torchrl_actprm.settings.relabel import RelabelSettings
from torchrl_actprm.settings.rl import CPU_SIZES, RLSettings, load_reward
from torchrl_actprm.settings.sft import SFTSettings

if TYPE_CHECKING:
    from torchrl_actprm.trainers import Run

_FEW_UPDATES = 10
_ENDINGS = {
    "updates": "its updates were made",
    "patience": "validation stopped improving",
    "target": "validation reached its target",
    "time_limit": "its time was up",
    "token_limit": "its tokens were spent",
}


def _describe_stage(stage: Given) -> str:
    if stage["stage"] != "relabel":
        ending = f", when {_ENDINGS[stage['ended_by']]}" if "ended_by" in stage else ""
        return f"Stage {stage['stage']} ended at update {stage['updates']}{ending}."
    true = stage["kept_true"]
    return (
        f"Labelled {stage['steps']} steps in {duration(stage['seconds'])}, for "
        f"{stage['tokens']:,} tokens weighted by size, and kept {stage['kept']}"
    ) + ("." if true is None else f", of which {true:.0%} have true thoughts.")


def print_summary(run: "Run") -> None:
    if options.under_torchrun() and os.environ["RANK"] != "0":
        return
    record, context = run.record, run.record["context"]
    updates = record["updates"]
    print(
        f"Trained {updates} update{'' if updates == 1 else 's'} in {duration(record['seconds'])}."
    )
    if len(record["stages"]) > 1:
        print(*map(_describe_stage, record["stages"]), sep="\n")
    if (run.recipe().updates or _FEW_UPDATES) < _FEW_UPDATES:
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


def checked(recipe: Recipe) -> Recipe:
    """Refuse missing files and libraries, before the logs are read and torch is imported."""
    recipe.check_extras()
    read_examples(recipe.options().get("examples", "generic"))
    for stage in recipe.stages:
        if isinstance(stage, RLSettings) and stage.acting.reward is not None:
            load_reward(stage.acting.reward)
    return recipe


def _run_options(resume: bool, notes: Given) -> Given:
    distributed = options.under_torchrun()
    return {"resume": resume, "notes": notes, "distributed": distributed, "progress": True}


@configurable(ActPRMSettings, RelabelSettings, SFTSettings)
@flags("how", reading.LogFlags, "Reading logs")
@flags("loading", options.TraineeFlags, "Model")
def train(
    logs: reading.Logs,
    *,
    out: options.OutRun,
    model: options.StartModel = None,
    from_run: options.FromRun = None,
    preset: options.Preset = None,
    labels: Annotated[
        str | None,
        typer.Option(
            help="Where the teacher's labels are kept, for other runs too. [default: OUT/labels]"
        ),
    ] = None,
    all_episodes: reading.AllEpisodes = False,
    max_episodes: options.MaxEpisodes = None,
    resume: options.Resume = False,
    recipe: Recipe | None,
    changes: Given,
    notes: Given,
    loading: Given,
    how: Given,
) -> None:
    """Learn to think before the logged actions, by Act-PRM or by a recipe of several stages."""
    recipe = checked((recipe or Recipe([ActPRMSettings()])).replace(**changes))
    episodes = reading.read_episodes(logs, how, all_episodes=all_episodes, limit=max_episodes)

    from torchrl_actprm.trainers import run_recipe

    start = options.open_run(model, from_run)
    options.note_settings_not_kept(start, recipe, changes)
    episodes = reading.fitting(episodes, how, options.source_of(model, start), loading, recipe)
    lm = options.load_trainee(model, start, loading, seed=recipe.options()["seed"], out=out)
    run = run_recipe(lm, episodes, out, recipe=recipe, labels=labels, **_run_options(resume, notes))
    print_summary(run)


@configurable(SFTSettings)
@flags("how", reading.LogFlags, "Reading logs")
@flags("loading", options.TraineeFlags, "Model")
def sft(
    logs: reading.Logs,
    *,
    out: options.OutRun,
    model: options.StartModel = None,
    from_run: options.FromRun = None,
    all_episodes: reading.AllEpisodes = False,
    max_episodes: options.MaxEpisodes = None,
    resume: options.Resume = False,
    recipe: Recipe | None,
    changes: Given,
    notes: Given,
    loading: Given,
    how: Given,
) -> None:
    """Clone the logs' thoughts and actions, or their actions alone."""
    recipe = checked((recipe or Recipe([SFTSettings()])).replace(**changes))
    episodes = reading.read_episodes(logs, how, all_episodes=all_episodes, limit=max_episodes)

    from torchrl_actprm.trainers import run_recipe

    start = options.open_run(model, from_run)
    episodes = reading.fitting(episodes, how, options.source_of(model, start), loading, recipe)
    lm = options.load_trainee(model, start, loading, seed=recipe.options()["seed"], out=out)
    print_summary(run_recipe(lm, episodes, out, recipe=recipe, **_run_options(resume, notes)))


@configurable(RLSettings)
@flags("loading", options.TraineeFlags, "Model")
def rl(
    env: options.Env,
    *,
    out: options.OutRun,
    model: options.StartModel = None,
    from_run: options.FromRun = None,
    actions: options.RunActions = None,
    resume: options.Resume = False,
    recipe: Recipe | None,
    changes: Given,
    notes: Given,
    loading: Given,
) -> None:
    """Improve an agent by playing a live env."""
    chosen = checked((recipe or Recipe([RLSettings()])).replace(**changes))

    from torchrl_actprm.envs import make_env
    from torchrl_actprm.lm.folders import pick_device
    from torchrl_actprm.modules import Critic
    from torchrl_actprm.trainers import run_recipe

    start = options.open_run(model, from_run)
    if recipe is None:
        device = pick_device(loading.get("device", "auto")).type
        chosen = Recipe([RLSettings.for_device(device, **options.way_of_acting(start) | changes)])
        if device == "cpu" and (sized := [name for name in CPU_SIZES if name not in changes]):
            sizes = (f"--{name.replace('_', '-')} {CPU_SIZES[name]}" for name in sized)
            note(f"Sized for a CPU: {' '.join(sizes)}")
    make = partial(make_env, env, **options.action_form(env, actions, start))
    make(split="validation").close()
    lm, critic = (
        options.load_trainee(model, start, loading, seed=chosen.options()["seed"], out=out),
        None,
    )
    if start is not None and start.has_critic_for(env) and "critic_coeff" in chosen.options():
        (critic := Critic(lm)).load(start.model)
    carried = _run_options(resume, notes)
    print_summary(run_recipe(lm, (), out, recipe=chosen, env=make, critic=critic, **carried))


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
    gguf: Annotated[
        bool, typer.Option("--gguf", help="Add model.gguf, with llama.cpp's converter from PATH.")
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
        gguf=gguf,
    )
    print(f"Wrote the model to {out}. Its README.md has the commands that serve it.")
