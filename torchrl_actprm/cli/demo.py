"""``demo``: cloning against a thinking agent on the same logs, sized for a small CPU."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import typer

from torchrl_actprm._files import check_unused
from torchrl_actprm._progress import note
from torchrl_actprm.cli import options
from torchrl_actprm.cli.compare import report
from torchrl_actprm.cli.flags import Given
from torchrl_actprm.cli.summary import print_summary
from torchrl_actprm.data import write_logs
from torchrl_actprm.settings.common import EVAL_TEMPERATURE
from torchrl_actprm.settings.default_recipe import default_recipe
from torchrl_actprm.settings.recipe import INITIAL, Recipe
from torchrl_actprm.settings.sft import SFTSettings


@dataclass(frozen=True)
class _World:
    env: str
    logs: int
    tests: int
    max_turns: int | None = None


_WORLDS = {
    "lookup": _World("lookup", logs=100, tests=100),
    "babyai": _World("babyai:GoToObj", logs=100, tests=16, max_turns=14),
}
_AGENTS = {"thoughtless": "Cloning the actions", "thinking": "The thinking agent"}


def _babyai_recipe(changes: Given) -> Recipe:
    """There is nothing to quote there, so the model writes its thoughts after worked examples."""
    preset = Recipe.from_preset("babyai", examples="babyai", scorer="policy", weighting="em")
    preset = preset.replace(temperature=0.7, thought_tokens=32, eval_every=40, eval_steps=8)
    cloning = SFTSettings.from_some(preset.options(), think=False)
    stages = [cloning, preset.stages[0].replace(start=INITIAL)]
    return preset.with_stages(stages, **{"updates": 80} | changes)


def demo(
    world: Annotated[
        Literal["lookup", "babyai"],
        typer.Argument(help="Lookup needs thought. In BabyAI, cloning does as well."),
    ] = "lookup",
    *,
    out: Annotated[
        Path | None, typer.Option(help="The folder to create. [default: runs/demo]")
    ] = None,
    model: Annotated[str, typer.Option(help="A hub name or a folder.")] = options.SMALL_MODEL,
    teacher: Annotated[
        str | None, typer.Option(help="On lookup: also learn from this local model.")
    ] = None,
    precision: Annotated[
        Literal["auto", "fp32", "bf16"], typer.Option(help="Auto is bf16 where it is fast.")
    ] = "auto",
    updates: Annotated[
        int | None, typer.Option(min=1, help="The most updates, for both agents together.")
    ] = None,
    episodes: Annotated[
        int | None, typer.Option(min=1, help="Test tasks. [default: 100, or 16]")
    ] = None,
    seed: options.Seed = 0,
) -> None:
    """Teach a small model to think and act, from an expert's actions alone."""
    out, chosen = options.free_folder("demo") if out is None else out, _WORLDS[world]
    check_unused(out)
    given = {"teacher": teacher, "examples": teacher and world, "updates": updates, "seed": seed}
    changes = {name: value for name, value in given.items() if value is not None}
    recipe = default_recipe(changes) if world == "lookup" else _babyai_recipe(changes)

    from torchrl_actprm import trainers
    from torchrl_actprm.envs import make_env
    from torchrl_actprm.evaluation.validation import unseen_tasks_env
    from torchrl_actprm.modules import Agent
    from torchrl_actprm.runs.samples import episode_samples

    note(f"Recording the expert's actions in {chosen.logs} tasks, without any reasoning.")
    env = make_env(chosen.env, num_envs=16, max_episodes=chosen.logs, seed=seed)
    logs, loading = trainers.collect_logs(env), {"precision": precision}
    lm = options.load_trainee(model, None, recipe.context | loading, seed=seed, out=out)
    print_summary(run := trainers.run_recipe(lm, logs, out, recipe=recipe, progress=True))
    write_logs(logs, out / "logs.jsonl")

    tests = episodes or chosen.tests
    print(f"\nOf {tests} unseen tasks:")
    for name in filter(run.record.__contains__, _AGENTS):
        lm = options.load_model(out / name, loading)
        agent = Agent(lm, think=name == "thinking", temperature=EVAL_TEMPERATURE, seed=seed)
        env = unseen_tasks_env(
            chosen.env,
            run.trained_on,
            episodes=tests,
            rows=32,
            split="test",
            max_turns=chosen.max_turns,
        )
        result = trainers.evaluate(env, agent, progress=True)
        true = result.thought_true
        thoughts = "" if true is None else f", and {true:.0%} of its thoughts were true"
        print(f"  {_AGENTS[name]} won {result.successes}{thoughts}.")
        samples = {"env": chosen.env, "result": str(result)}
        played = episode_samples(result.transcripts)
        run.keep_samples("test", samples | {"episodes": played}, run.record[name]["update"])
    if (turn := played[0]["turns"][0])["thought"] is not None:
        print("\nThe first test task:", *turn["task"].splitlines(), sep="\n  ")
        print(f"The agent thinks: {turn['thought']}\nThe agent does:   {turn['action']}")
    report(out)
