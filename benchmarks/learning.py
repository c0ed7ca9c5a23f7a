"""Run a world's recipe, from the expert's logs to the test tasks. Run it again to resume.

A recipe is a TOML file in recipes/, and docs/recipes.md describes it.
"""

import argparse
import contextlib
import io
import json
import sys
import tarfile
import tempfile
import time
import tomllib
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

from torchrl_actprm import cli
from torchrl_actprm.data import read_logs
from torchrl_actprm.data.worked_examples import BUILT_IN

Table = dict[str, Any]
RECIPES = Path(__file__).parent / "recipes"
_VALIDATION_GAMES = 20
_TINY = {"updates": 1, "episodes": 3, "max_turns": 2, "num_thoughts": 2, "thought_tokens": 2}
_TINY |= {"steps_per_update": 2, "turns_per_update": 4, "num_envs": 1, "teacher_steps": 2}
_TINY |= {"eval_steps": 1, "eval_episodes": 1, "env_episodes": 1, "max_episodes": 3}


def _flags(table: Table) -> Iterator[str]:
    for name, value in table.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            yield f"--{flag}" if value else f"--no-{flag}"
        else:
            yield f"--{flag}={value}"


def _actprm(words: list[str]) -> str:
    """What the command prints."""
    print(f"$ actprm {' '.join(words)}", file=sys.stderr)
    with contextlib.redirect_stdout(printed := io.StringIO()):
        try:
            cli.main(words)
        except SystemExit as ended:
            if ended.code:
                raise
    print(printed.getvalue(), file=sys.stderr)
    return printed.getvalue()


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


class RecipeRun:
    """Runs each command once, and keeps what it printed in a file of the command's name."""

    def __init__(self, recipe: Table, options: argparse.Namespace) -> None:
        self.recipe, self.options, self.out = recipe, options, options.out
        self.env = options.env or recipe["env"]
        self.out.mkdir(parents=True, exist_ok=True)
        if self.env == "alfworld":
            if not (games := self.out / "games").is_dir():
                unpack_games(options.games, games)
            self.env = f"alfworld:{games}"
        self.env += recipe.get("env_options", "") + ",parallel=none" * options.tiny

    def _once(self, name: str, words: list[str], flags: Table) -> Table:
        if self.options.tiny:
            kept = ("max_turns",) if words[0] == "collect" else ()  # The expert must still win.
            flags = flags | {
                k: min(v, flags[k]) for k, v in _TINY.items() if k in flags.keys() - kept
            }
        words, path = [*words, *_flags(flags)], self.out / f"{name}.json"
        if not path.is_file():
            start = time.monotonic()
            record = {"command": words, "printed": _actprm(words)}
            record["seconds"] = time.monotonic() - start
            (partial := path.with_suffix(".partial")).write_text(json.dumps(record))
            partial.replace(path)
        if (record := json.loads(path.read_text()))["command"] != words:
            raise SystemExit(f"{path} is of another command than the recipe's; give a new --out")
        return record

    def _model(self, stage: str | None) -> Table:
        if stage is not None:
            return {"from": self.out / stage / "final"}
        return {"model": self.options.model} | self.recipe["context"]

    def collect(self) -> float:
        flags = self.recipe["collect"] | {"out": self.out / "logs.jsonl", "overwrite": True}
        return self._once("collect", ["collect", self.env], flags)["seconds"]

    def train(self, name: str) -> float:
        """The seconds that the stage took, with those of the stages that it builds on."""
        flags = dict(self.recipe["stages"][name])
        command, start, logs = (
            flags.pop("command"),
            flags.pop("from", None),
            flags.pop("logs", None),
        )
        earlier = [self.train(stage) for stage in (start, logs) if stage is not None]
        seconds = max(earlier) if earlier else self.collect()
        if flags.get("examples", "generic") not in BUILT_IN:
            flags["examples"] = self.options.recipe.parent / flags["examples"]
        if "teacher" in flags and self.options.teacher is not None:
            flags["teacher"] = self.options.teacher
        source = self.env if command == "rl" else str(self.out / f"{logs or 'logs'}.jsonl")
        out = self.out / (f"{name}.jsonl" if command == "relabel" else name)
        flags = self._model(start) | flags | {"out": out, "resume": True}
        return seconds + self._once(name, [command, source], flags)["seconds"]

    def test(self, stage: str | None) -> Table:
        name = f"{stage or 'untrained'}.{self.options.split}"
        transcripts = self.out / f"{name}.jsonl"
        flags = self._model(stage) | self.recipe["test"] | {"split": self.options.split}
        flags |= {"think": False} if stage is None else {}
        episodes = 1 if self.options.tiny else self.options.episodes
        flags |= {} if episodes is None else {"episodes": episodes}
        flags |= {"transcripts": transcripts, "overwrite": True, "json": True}
        record = self._once(name, ["eval", self.recipe.get("test_env", self.env)], flags)
        result = json.loads(record["printed"])
        thoughts = [m.thought for e in read_logs(transcripts) for m in e.messages if m.thought]
        names = ("success_rate", "ci95", "episodes", "faults", "thought_true", "goals")
        return {name: result[name] for name in names} | {
            "thought_words": fmean(len(t.split()) for t in thoughts) if thoughts else None,
            "thoughts_distinct": len(set(thoughts)) / len(thoughts) if thoughts else None,
            "test_seconds": record["seconds"],
        }

    def figures(self, stages: list[str]) -> Table:
        found = {}
        for name in stages:
            if name == "untrained":
                found[name] = self.test(None) | {"seconds": 0.0}
                continue
            seconds = self.train(name)
            if self.recipe["stages"][name]["command"] != "relabel":
                found[name] = self.test(name) | {"seconds": seconds}
        return found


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
    names = sorted(path.stem for path in RECIPES.glob("*.toml"))
    add = parser.add_argument
    add("name", help=f"{', '.join(names)}, or a recipe's file")
    add("--out", type=Path, help="by default, runs/learning/NAME")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--teacher", help="in place of the recipe's")
    add("--env", help="in place of the recipe's")
    add("--games", type=Path, default=Path("../shared/data/alfworld_games.tar.xz"))
    add("--stages", nargs="+", help="run only these, and those that they build on")
    add("--split", choices=["validation", "test"], default="test", help="tune on validation")
    add("--episodes", type=int, help="tasks that each stage plays, in place of the recipe's")
    add("--tiny", action="store_true", help="shrink every budget, to check that it runs")
    add("--json", action="store_true")
    options = parser.parse_args(arguments)
    options.recipe = (
        RECIPES / f"{options.name}.toml" if options.name in names else Path(options.name)
    )
    if not options.recipe.is_file():
        parser.error(f"there is no recipe {options.name}; use a file, or {', '.join(names)}")
    recipe = tomllib.loads(options.recipe.read_text(encoding="utf-8"))
    options.out = options.out or Path("runs/learning", options.recipe.stem)
    stages = ["untrained", *recipe["stages"]]
    if unknown := set(options.stages or ()) - set(stages):
        parser.error(f"the recipe has no stage {min(unknown)}; it has {', '.join(stages)}")
    if (options.env or recipe["env"]) == "alfworld" and not options.games.is_file():
        parser.error(f"there is no {options.games}; name ALFWorld's archive with --games")
    figures = RecipeRun(recipe, options).figures(options.stages or stages)
    if options.json:
        print(json.dumps({"name": options.recipe.stem, "split": options.split, "stages": figures}))
    else:
        _print(figures)


if __name__ == "__main__":
    main()
