"""Record a world's expert, run the world's recipe, and test each named stage's model.

Run it from the repository's root, and again to resume. worlds.toml lists the worlds.
"""

import argparse
import json
import tarfile
import tempfile
import tomllib
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from torchrl_actprm.data import Context, read_logs, write_logs
from torchrl_actprm.envs import make_env
from torchrl_actprm.lm import LanguageModel
from torchrl_actprm.modules import Agent
from torchrl_actprm.trainers import Recipe, Run, collect_logs, evaluate, run_recipe

Table = dict[str, Any]
HERE = Path(__file__).parent
WORLDS = tomllib.loads((HERE / "worlds.toml").read_text(encoding="utf-8"))
_VALIDATION_GAMES = 20
_TINY = {"updates": 1, "num_thoughts": 2, "steps_per_update": 2, "turns_per_update": 4}
_TINY |= {"num_envs": 1, "teacher_steps": 2, "eval_steps": 1, "held_out": 0}


def unpack_games(archive: Path, folder: Path) -> None:
    """ALFWorld's valid_seen games are the test. Of valid_train's, a few are for validation."""
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch, tarfile.open(archive) as tar:
        tar.extractall(scratch, filter="data")
        root = next(Path(scratch).rglob("valid_train")).parent
        (root / "valid_seen").rename(root / "test")
        tasks = sorted((root / "valid_train").rename(root / "train").iterdir())
        (root / "validation").mkdir()
        for task in tasks[:: max(2, len(tasks) // _VALIDATION_GAMES)]:
            task.rename(root / "validation" / task.name)
        root.rename(folder)


def load_recipe(options: argparse.Namespace, env: str, test: Table) -> Recipe:
    recipe = Recipe.from_file(options.recipe or HERE / "recipes" / f"{options.name}.toml")
    if any(stage.kind == "rl" for stage in recipe.stages):
        recipe = recipe.replace(env=env, env_episodes=2, env_max_turns=test.get("max_turns"))
    stages = list(recipe.stages)
    for index, stage in enumerate(stages):
        own = stage.options()
        changes = _TINY | ({"max_turns": 2} if stage.kind == "rl" else {}) if options.tiny else {}
        if options.teacher is not None and own.get("teacher") is not None:
            changes["teacher"] = options.teacher
        stages[index] = stage.replace(**{k: v for k, v in changes.items() if k in own})
    return recipe.with_stages(stages, **({"thought_tokens": 2} if options.tiny else {}))


def seconds_to_reach(run: Run) -> dict[str, float]:
    """The time that each named stage took, with that of the stages which it builds on."""
    reached, trained, labelled, total = {"initial": 0.0}, 0.0, 0.0, 0.0
    for stage, summary in zip(run.recipe().stages, run.record["stages"], strict=True):
        if stage.kind == "relabel":
            labelled = summary["seconds"]
            continue
        total = reached.get(stage.start, total) + summary["seconds"] - trained
        if stage.kind == "sft" and stage.think:
            total, labelled = total + labelled, 0.0
        reached[stage.name], trained = total, summary["seconds"]
    return reached


def play(agent: Agent, env: str, test: Table, transcripts: Path) -> Table:
    rows = min(32, test["max_episodes"])
    result = evaluate(make_env(env, num_envs=rows, **test), agent, progress=True)
    write_logs(result.transcripts, transcripts, overwrite=True)
    thoughts = [m.thought for e in result.transcripts for m in e.messages if m.thought]
    names = ("success_rate", "ci95", "episodes", "faults", "thought_true", "goals")
    return {name: getattr(result, name) for name in names} | {
        "thought_words": fmean(len(text.split()) for text in thoughts) if thoughts else None,
        "thoughts_distinct": len(set(thoughts)) / len(thoughts) if thoughts else None,
    }


def measure(options: argparse.Namespace) -> Table:
    world, out = WORLDS[options.name], options.out
    out.mkdir(parents=True, exist_ok=True)
    if "{games}" in world["env"] and not (out / "games").is_dir():
        unpack_games(options.games, out / "games")
    suffix = ",parallel=none" if options.tiny else ""
    env = world["env"].format(games=out / "games") + suffix
    test_env = world["test_env"] + suffix if "test_env" in world else env
    collect, test = {"num_envs": 16} | world["collect"], world["test"] | {"split": options.split}
    if options.tiny:
        collect |= {"max_episodes": 3, "num_envs": 1}
        test |= {"max_episodes": 1, "max_turns": 2}
    test["max_episodes"] = options.episodes or test["max_episodes"]

    recipe = load_recipe(options, env, test)
    if not (logs := out / "logs.jsonl").is_file():
        write_logs(collect_logs(make_env(env, **collect), progress=True), logs)
    context = Context(**recipe.context)
    torch.manual_seed(recipe.options()["seed"])
    lm = LanguageModel.from_pretrained(options.model, context=context)
    run = run_recipe(lm, read_logs(logs), out / "run", recipe=recipe, resume=True, progress=True)

    figures = {}
    for name, seconds in seconds_to_reach(run).items():
        model = options.model if name == "initial" else run.folder / f"stage-{name}"
        label = "untrained" if name == "initial" else name
        if not (path := out / f"{label}.{options.split}.json").is_file():
            think = name != "initial" and Run(model).settings().options().get("think", True)
            lm = LanguageModel.from_pretrained(model, context=context)
            agent = Agent(lm, think=think, temperature=0.7)
            found = play(agent, test_env, test, path.with_suffix(".jsonl"))
            path.write_text(json.dumps(found | {"seconds": seconds}))
        figures[label] = json.loads(path.read_text())
    return figures


def _print(stages: Table) -> None:
    print(
        f"{'':14}{'success_rate':>13}{'95% interval':>14}{'true':>7}{'distinct':>10}{'minutes':>9}"
    )
    for name, row in stages.items():
        interval = "{:.0%} to {:.0%}".format(*row["ci95"])
        true, distinct = (
            "" if row[key] is None else f"{row[key]:.0%}"
            for key in ("thought_true", "thoughts_distinct")
        )
        print(
            f"{name:14}{row['success_rate']:13.0%}{interval:>14}{true:>7}{distinct:>10}"
            f"{row['seconds'] / 60:9.0f}"
        )


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("name", choices=list(WORLDS))
    add("--recipe", type=Path, help="a file of your own, in place of recipes/NAME.toml")
    add("--out", type=Path, help="by default, runs/learning/NAME")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--teacher", help="in place of the recipe's")
    add("--games", type=Path, default=Path("../shared/data/alfworld_games.tar.xz"))
    add("--split", choices=["validation", "test"], default="test", help="tune on validation")
    add("--episodes", type=int, help="tasks that each stage plays, in place of the world's")
    add("--tiny", action="store_true", help="shrink every budget, to check that it runs")
    add("--json", action="store_true")
    options = parser.parse_args(arguments)
    options.out = options.out or Path("runs/learning", options.name)
    if options.name == "alfworld" and not options.games.is_file():
        parser.error(f"there is no {options.games}; name ALFWorld's archive with --games")
    figures = measure(options)
    if options.json:
        print(json.dumps({"name": options.name, "split": options.split, "stages": figures}))
    else:
        _print(figures)


if __name__ == "__main__":
    main()
