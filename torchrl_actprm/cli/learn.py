"""The commands that make a model: ``train``, ``sft``, ``rl`` and ``export``."""

from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import typer

from torchrl_actprm._files import check_unused
from torchrl_actprm._progress import note
from torchrl_actprm.cli import options, reading
from torchrl_actprm.cli.config import configurable
from torchrl_actprm.cli.flags import Given, flags
from torchrl_actprm.cli.summary import print_summary
from torchrl_actprm.data import read_examples
from torchrl_actprm.settings.actprm import ActPRMSettings
from torchrl_actprm.settings.default_recipe import default_recipe
from torchrl_actprm.settings.recipe import Recipe
from torchrl_actprm.settings.relabel import RelabelSettings
from torchrl_actprm.settings.rl import CPU_SIZES, RLSettings, load_reward
from torchrl_actprm.settings.sft import SFTSettings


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
    """Make the best agent that the logs allow: clone them, and learn to think if that helps."""
    recipe = checked(default_recipe(changes) if recipe is None else recipe.replace(**changes))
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
