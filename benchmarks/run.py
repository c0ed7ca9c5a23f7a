"""Time this library beside the usual ways, each in a process of its own, one after another.

The workloads and the contenders are in speed/, and docs/results.md has the figures.
"""

import argparse
import json
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from multiprocessing import get_context
from operator import itemgetter
from pathlib import Path
from typing import Any

from speed import workloads

Result = dict[str, Any]
_PHASES = ("sampling", "training", "acting")
_TOLERANCES = {"fp32": 1e-3, "bf16": 0.2}


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--workload", choices=list(workloads.TURNS), required=True)
    add(
        "--against", nargs="*", choices=["usual", "trl", "wrapper"], help="by default, all that fit"
    )
    add("--proposal", choices=["state", "hindsight"], default="state")
    add(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help=f"or {workloads.RANDOM_MODEL}",
    )
    add("--device", default="cpu")
    add("--precision", choices=list(_TOLERANCES), default="fp32")
    add("--threads", type=int, help="by default, torch's choice")
    add("--turns", type=int, help="by default, the workload's")
    add("--thoughts", type=int, default=8, help="G")
    add("--prompt-tokens", type=int, default=300, help="of short and long")
    add("--logs", default="../shared/data/logs/tau_bench_airline.json", help="of real")
    add("--episode", type=int, default=0, help="which of them, from 0")
    add("--envs", type=int, default=8, help="of agent")
    add("--tree-tokens", type=int, help="by default, the library's")
    add("--eager", action="store_true", help="do not compile, as a short job would not")
    add("--cuda-graphs", action="store_true")
    add("--llama-server", action="store_true", help="also time it at drawing the thoughts")
    add("--llama-bits", type=int, choices=[16, 32], default=16)
    add("--trl-batch", type=int, default=1, help="TRL's sequences a backward pass")
    add("--json", action="store_true")
    options = parser.parse_args()
    fitting = ["wrapper"] if options.workload == "agent" else ["usual", "trl"]
    options.against = fitting if options.against is None else options.against
    options.turns = workloads.TURNS[options.workload] if options.turns is None else options.turns
    if set(options.against) - set(fitting):
        parser.error(f"{options.workload} runs against {' and '.join(fitting)} only")
    if min(options.turns, options.thoughts, options.prompt_tokens, options.envs) < 1:
        parser.error("--turns, --thoughts, --prompt-tokens and --envs must be at least 1")
    if options.llama_server and (options.workload == "agent" or options.thoughts < 2):
        parser.error("--llama-server needs a workload with several thoughts a step")
    if "trl" in options.against and (options.thoughts < 2 or options.thoughts % options.trl_batch):
        parser.error("TRL needs at least 2 --thoughts, and a --trl-batch that divides them")
    if options.workload == "real" and not Path(options.logs).is_file():
        parser.error(f"there is no {options.logs}; name tau-bench's airline logs with --logs")
    return options


def _call(name: str, threads: int | None, *arguments: Any) -> Any:
    import torch

    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Only the results go to stdout.
    if threads is not None:
        torch.set_num_threads(threads)
    module, function = name.split(".")
    result = getattr(import_module(f"speed.{module}"), function)(*arguments) or {}
    # Shared tensors would not outlive this process.
    return {k: v.numpy() if isinstance(v, torch.Tensor) else v for k, v in result.items()}


def _alone(name: str, options: argparse.Namespace, *arguments: Any) -> Result:
    print(f"Running {name}.", file=sys.stderr)
    with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as pool:
        return pool.submit(_call, name, options.threads, options, *arguments).result()


def _differences(ours: Result, usual: Result, precision: str) -> dict[str, float]:
    found = {}
    for name in ("log_rewards", "gradient"):
        error = (((ours[name] - usual[name]) ** 2).sum() / (usual[name] ** 2).sum()) ** 0.5
        if not error < _TOLERANCES[precision]:
            raise SystemExit(f"ours and usual disagree on the {name}, by {error:.1e} of their size")
        found[name] = float(error)
    return found


def measure(options: argparse.Namespace) -> Result:
    acts = options.workload == "agent"
    rate = _alone("limit.matrix_rate", options)
    ours = _alone("ours.agent" if acts else "ours.iteration", options, None)
    runs = {"ours": ours} | {n: _alone(f"baselines.{n}", options, ours) for n in options.against}
    # A rate that reads too low, as it can on a shared machine, would flatter us.
    rate = max(rate, _alone("limit.matrix_rate", options), key=itemgetter("flops_per_second"))
    report: Result = {"matrix_rate": rate, "contenders": {}}
    for name, run in runs.items():
        seconds = {phase: run[phase] for phase in _PHASES if phase in run}
        figures = seconds | {"seconds": sum(seconds.values())}
        report["contenders"][name] = figures | {key: run[key] for key in ("peak_gb", "loaded_gb")}
        if acts:
            rows = options.envs * options.turns
            report["contenders"][name]["turns_per_second"] = rows / run["acting"]
    own = report["contenders"]["ours"]
    for name in options.against:
        report[f"ratios_of_{name}"] = {k: v / own[k] for k, v in report["contenders"][name].items()}
        report[f"speedup_vs_{name}"] = report[f"ratios_of_{name}"]["seconds"]
    if options.llama_server:
        served = _alone("llama_server.sample", options, ours)
        report["drawing_seconds"] = {"ours": ours["drawing"], "llama-server": served["drawing"]}
    if "usual" in runs:
        report["relative_difference"] = _differences(ours, runs["usual"], options.precision)
    if not acts:
        report |= {key: ours[key] for key in ("turns", "longest_prompt", "warming_up")}
        report["share_of_limit"] = {
            phase: ours[f"{phase}_flops"] / rate["flops_per_second"] / ours[phase]
            for phase in ("prefill", "training")
        }
    return report


def _print(report: Result) -> None:
    columns = list(report["contenders"]["ours"])
    print(f"{'':16}" + "".join(f"{column:>18}" for column in columns))
    for name, figures in report["contenders"].items():
        print(f"{name:16}" + "".join(f"{figures[column]:18.2f}" for column in columns))
        if ratios := report.get(f"ratios_of_{name}"):
            print(f"{'  over ours':16}" + "".join(f"{ratios[c]:17.1f}x" for c in columns))
    print(f"Matrix rate: {report['matrix_rate']['flops_per_second'] / 1e9:,.0f} GFLOP/s")
    if "warming_up" in report:
        print(f"Compiling and warming up, not counted above: {report['warming_up']:.0f} s")
    for phase, share in report.get("share_of_limit", {}).items():
        print(f"Share of the limit, {phase}: {share:.0%}")
    for name, seconds in report.get("drawing_seconds", {}).items():
        print(f"Drawing the thoughts, {name}: {seconds:.1f} s")
    for name, error in report.get("relative_difference", {}).items():
        print(f"Relative difference from usual, {name}: {error:.1e}")


def main() -> None:
    options = _arguments()
    settings = dict(vars(options))
    with tempfile.TemporaryDirectory() as folder:
        if options.model == workloads.RANDOM_MODEL:
            options.model = folder
            _alone("workloads.save_random_model", options)
        report = measure(options)
    if options.json:
        print(json.dumps({"settings": settings} | report))
    else:
        _print(report)


if __name__ == "__main__":
    main()
