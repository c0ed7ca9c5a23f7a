"""``demo``: cloning against a thinking agent on the same logs, sized for a small CPU."""

from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import Annotated, Literal

import typer

from torchrl_actprm._files import check_unused
from torchrl_actprm._progress import note
from torchrl_actprm.cli import options
from torchrl_actprm.cli.compare import report
from torchrl_actprm.cli.flags import Given
from torchrl_actprm.data import write_logs
from torchrl_actprm.data.files import read_versioned
from torchrl_actprm.runs.record import RUN_FORMAT
from torchrl_actprm.settings.compare import CompareSettings
from torchrl_actprm.settings.recipe import Recipe

_TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"


@dataclass(frozen=True)
class _Demo:
    preset: str
    logs: int
    tests: int
    options: Given


_DEMOS = {
    "lookup": _Demo(
        "taught",
        logs=400,
        tests=100,
        options={"env": "lookup", "teacher": _TEACHER, "examples": "lookup", "updates": 50}
        | {"teacher_steps": 72, "eval_steps": 16, "env_episodes": 16}
        | {"thought_tokens": 28, "action_tokens": 8},
    ),
    "babyai": _Demo(
        "babyai",
        logs=100,
        tests=16,
        options={"env": "babyai:GoToObj", "examples": "babyai", "updates": 40, "eval_every": 40}
        | {"scorer": "policy", "weighting": "em", "temperature": 0.7, "thought_tokens": 32}
        | {"eval_steps": 8, "env_episodes": 1, "env_max_turns": 14},
    ),
}
_ARMS = {"action-only": "Cloning the actions", "actprm": "The thinking agent"}


def _free_folder() -> Path:
    names = (Path("runs", "demo" if n == 1 else f"demo-{n}") for n in count(1))
    return next(name for name in names if not name.exists())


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
        str | None, typer.Option(help=f"On lookup: a local model. [default: {_TEACHER}]")
    ] = None,
    precision: Annotated[
        Literal["auto", "fp32", "bf16"], typer.Option(help="Auto is bf16 where it is fast.")
    ] = "auto",
    updates: Annotated[
        int | None, typer.Option(min=1, help="Updates to make. [default: 50, or 40]")
    ] = None,
    episodes: Annotated[
        int | None, typer.Option(min=1, help="Test tasks. [default: 100, or 16]")
    ] = None,
    seed: options.Seed = 0,
) -> None:
    """Teach a small model to think and act, from an expert's actions alone."""
    out, chosen = _free_folder() if out is None else out, _DEMOS[world]
    check_unused(out)
    given = {"teacher": teacher, "updates": updates, "seed": seed}
    changes = chosen.options | {name: value for name, value in given.items() if value is not None}
    recipe, tests = Recipe.from_preset(chosen.preset, **changes), episodes or chosen.tests

    from torchrl_actprm import comparison, trainers
    from torchrl_actprm.comparison.results import score_file
    from torchrl_actprm.envs import make_env

    note(f"Recording the expert's actions in {chosen.logs} tasks, without any reasoning.")
    env = make_env(chosen.options["env"], num_envs=16, max_episodes=chosen.logs, seed=seed)
    logs = trainers.collect_logs(env, progress=True)
    plan = CompareSettings(
        arms=("action-only", "actprm"), seeds=1, test_episodes=tests, test_share=0
    )
    load = partial(options.load_model, given=recipe.context | {"precision": precision})
    results = comparison.compare(
        model, logs, out, settings=recipe, plan=plan, load=load, progress=True
    )
    write_logs(logs, out / "logs.jsonl")

    turn = read_versioned(score_file(out, "actprm", seed), RUN_FORMAT)["episodes"][0]["turns"][0]
    print("\nThe first test task:", *turn["task"].splitlines(), sep="\n  ")
    print(f"The agent thinks: {turn['thought']}\nThe agent does:   {turn['action']}")
    print(f"\nOf {tests} unseen tasks:")
    for arm, name in _ARMS.items():
        figures = results["arms"][arm]
        true = figures["thought_true"]
        thoughts = "" if true is None else f", and {true:.0%} of its thoughts were true"
        print(f"  {name} won {round(figures['success']['value'] * tests)}{thoughts}.")
    report(out)
