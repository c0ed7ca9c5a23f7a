"""Long runs of a tiny random model: under SIGKILL, and for their memory. Linux only.

kills    kills runs at random moments, every other time while they save, and resumes them.
memory   reports the resident size over a run's updates.
"""

import argparse
import contextlib
import multiprocessing
import os
import random
import sys
import tempfile
import time
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1] / "test"))

import tiny
from torchrl_actprm import cli
from torchrl_actprm.trainers import Run

_COMMON = "--model model --lora-rank 2 --thought-tokens 3 --history 1 --num-envs 2"
_LINES = {
    "train": "train logs.jsonl --mode bandit --steps-per-update 2 --num-thoughts 2 --eval-steps 2",
    "sft": "sft logs.jsonl --steps-per-update 2 --eval-steps 2",
    "rl": "rl babyai:GoToObj --turns-per-update 4 --max-turns 5 --eval-episodes 1",
}
_SAVES = ("checkpoints/.checkpoint-*", ".*.new")


def start(line: str) -> multiprocessing.Process:
    """Forked, which saves importing torch each time."""

    def work() -> None:
        with (
            open("output.txt", "w") as file,
            contextlib.redirect_stdout(file),
            contextlib.redirect_stderr(file),
        ):
            cli.main(line.split())

    (process := multiprocessing.get_context("fork").Process(target=work)).start()
    return process


def finish(process: multiprocessing.Process) -> None:
    process.join()
    if process.exitcode != 0:
        raise SystemExit(f"a run ended with {process.exitcode}:\n{Path('output.txt').read_text()}")


def saving(run: Path) -> bool:
    return any(any(run.glob(pattern)) for pattern in _SAVES)


def attempts(run: Path) -> int:
    return 1 + Run(run).record.get("resumes", 0) if (run / "run.json").exists() else 0


def outcome(run: Path) -> tuple[dict, dict]:
    weights = {p.relative_to(run): p.read_bytes() for p in run.glob("[bf]*/*.safetensors")}
    curves = Run(run).metrics()
    return weights, {k: v for k, v in curves.items() if "seconds" not in k and "tokens" not in k}


def kills(name: str, options: argparse.Namespace) -> None:
    updates, rng = options.updates or 60, random.Random(options.seed)
    line = f"{_LINES[name]} {_COMMON} --updates {updates} --save-every 2 --eval-every 5 --resume"
    finish(start(f"{line} --out {name}"))
    seconds, wanted = Run(name).record["seconds"], outcome(Path(name))
    killed = in_save = finished = 0
    while True:
        run = Path(f"{name}-{finished}")
        before, process = attempts(run), start(f"{line} --out {run}")
        if killed < options.kills:
            while process.is_alive() and attempts(run) == before:  # It is still loading.
                time.sleep(0.002)
            process.join(rng.uniform(0, min(0.5, 2 / options.kills) * seconds))
            while killed % 2 and process.is_alive() and not saving(run):
                time.sleep(0.001)
            process.kill()
            process.join()
            if process.exitcode == -9:
                killed, in_save = killed + 1, in_save + saving(run)
                continue
        finish(process)
        if outcome(run) != wanted:
            raise SystemExit(f"{name} ended with other weights or metrics after {killed} kills")
        finished += 1
        if killed == options.kills:
            break
    resumed = sum(Run(f"{name}-{n}").record.get("resumes", 0) for n in range(finished))
    print(
        f"{name}: {killed} kills, {in_save} of which left a save half done; {resumed} resumes; "
        f"{finished} of {finished} runs ended with the same weights and metrics"
    )


def memory(name: str, options: argparse.Namespace) -> None:
    updates = options.updates or 1000
    process = start(
        f"{_LINES[name]} {_COMMON} --updates {updates} --eval-every 50 --save-every 50 --out {name}"
    )
    logged, sizes = Path(name, "metrics/scalars/train/seconds.csv"), {}
    for update in (updates * tenths // 10 for tenths in (1, 3, 5, 7, 9)):
        while process.is_alive() and not (
            logged.exists() and logged.read_text().count("\n") >= update
        ):
            time.sleep(0.05)
        if process.is_alive():
            pages = int(Path(f"/proc/{process.pid}/statm").read_text().split()[1])
            sizes[update] = pages * os.sysconf("SC_PAGE_SIZE") / 1e6
    finish(process)
    print(f"{name}: " + ", ".join(f"{size:.1f} MB at update {u}" for u, size in sizes.items()))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("trial", choices=["kills", "memory"])
    parser.add_argument("--commands", nargs="+", choices=list(_LINES), default=list(_LINES))
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--updates", type=int, help="by default, 60 and 1,000")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)  # Threads do not survive a fork.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        tiny.model("llama").save_pretrained("model")
        tiny.tokenizer().save_pretrained("model")
        finish(start("collect babyai:GoToObj --episodes 10 --out logs.jsonl"))
        for name in options.commands:
            (kills if options.trial == "kills" else memory)(name, options)


if __name__ == "__main__":
    main()
