"""What ``actprm train``, with no flags, makes of each task's logs, beside cloning.

pip install reasoning-gym textworld-express
python benchmarks/suite.py [TASK ...] [--logs N] [--seeds N ...]
python benchmarks/suite.py --table

The first stage of ``train`` is ``actprm sft`` itself, and the run keeps its best model. So one run
gives both agents. Each finished row is stored in ``--records``, and a stopped one resumes.
"""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import torch
from tasks import TASKS

from torchrl_actprm.data import Episode
from torchrl_actprm.envs import make_env
from torchrl_actprm.lm import LanguageModel
from torchrl_actprm.modules import Agent
from torchrl_actprm.trainers import Recipe, evaluate, evaluate_logs, run_recipe

# Other tasks have 100.
LOGS = {"support_bot": 60, "lookup_tools": 40, "babyai_local": 40, "map_reader": 40}
TESTS = {"support_bot": 40, "map_reader": 40}
# These are tested by their wins in a live env, and the others by their actions on test logs.
LIVE = {
    "lookup": ("lookup", {}),
    "lookup_tools": ("lookup,actions=tools", {}),
    "babyai_local": ("babyai:GoToLocal", {"max_turns": 12}),
}
AGENTS = ["sft", "train", "thinking", "unconstrained"]
COLUMNS = ["Task", "Logs", "Seeds", "`sft`", "`train`", "Thinking", "Unconstrained", "Tokens"]


def score(task: str, tests: Sequence[Episode], folder: Path, quoting: bool | None = None) -> float:
    """The share of wins, or of right actions, of an agent that takes the likeliest tokens."""
    lm = LanguageModel.from_pretrained(folder, quoting=quoting)
    agent = Agent(lm, think=folder.name == "thinking", temperature=0)
    if task in LIVE:
        name, options = LIVE[task]
        env = make_env(name, split="test", num_envs=32, max_episodes=len(tests), **options)
        return evaluate(env, agent).success_rate
    rates = evaluate_logs(tests, agent, num_envs=32)
    right = [rates[name] for name in ("argument_match", "reply_match") if name in rates]
    return sum(rate.hits for rate in right) / sum(rate.steps for rate in right)


def measure(task: str, logs: int, seed: int, options: argparse.Namespace) -> dict:
    folder = options.out / f"{task}-{logs}-{seed}"
    train, tests = TASKS[task](logs, seed, tests=options.tests or TESTS.get(task, 100))
    torch.manual_seed(seed)
    lm, recipe = LanguageModel.from_pretrained(options.model), Recipe.from_preset("auto", seed=seed)
    record = run_recipe(lm, train, folder, recipe=recipe, resume=True, progress=True).record
    row = {"task": task, "logs": logs, "seed": seed, "stages": record["stages"]}
    row["sft"] = score(task, tests, folder / "thoughtless")
    if "thinking" in record:
        row["thinking"] = score(task, tests, folder / "thinking")
        row["unconstrained"] = score(task, tests, folder / "thinking", quoting=False)
    return row | {"train": row["thinking" if record["best"]["thinks"] else "sft"]}


def table(rows: Sequence[dict]) -> str:
    """Means over the seeds. Tokens are in thousands: those of cloning, and of all later stages."""
    lines = [COLUMNS, ["---"] * len(COLUMNS)]
    for task, logs in sorted({(row["task"], row["logs"]) for row in rows}):
        own = [row for row in rows if (row["task"], row["logs"]) == (task, logs)]
        shares = ([row[agent] for row in own if agent in row] for agent in AGENTS)
        cells = (f"{100 * fmean(each):.0f}" if each else "" for each in shares)
        tokens = [[stage.get("tokens", 0) / 1000 for stage in row["stages"]] for row in own]
        cloning, later = fmean(each[0] for each in tokens), fmean(sum(each[1:]) for each in tokens)
        lines.append(
            [f"`{task}`", str(logs), str(len(own)), *cells, f"{cloning:.0f} + {later:.0f}"]
        )
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS))
    parser.add_argument("--logs", type=int)
    parser.add_argument("--tests", type=int)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--out", type=Path, default=Path("runs/suite"))
    parser.add_argument("--records", type=Path, default=Path(__file__).parent / "suite.jsonl")
    parser.add_argument("--table", action="store_true", help="Only print the stored rows.")
    options = parser.parse_args(arguments)
    if unknown := set(options.tasks) - TASKS.keys():
        parser.error(f"there is no task {min(unknown)}; use {', '.join(TASKS)}")

    def stored() -> list[dict]:
        lines = options.records.read_text().splitlines() if options.records.exists() else []
        return list(map(json.loads, lines))

    for task in () if options.table else options.tasks:
        logs = LOGS.get(task, 100) if options.logs is None else options.logs
        for seed in options.seeds:
            if (task, logs, seed) not in [(r["task"], r["logs"], r["seed"]) for r in stored()]:
                row = measure(task, logs, seed, options)
                with options.records.open("a") as file:
                    print(json.dumps(row), file=file)
    print(table(stored()))


if __name__ == "__main__":
    main()
