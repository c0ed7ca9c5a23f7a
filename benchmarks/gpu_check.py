"""Check and time the CUDA paths, with random weights and no network.

For each family of models, it loads a folder as a user's run does, compares log-probs and gradients
with those of the plain path, and stops if they differ. It does so for full fine-tuning too, and has
a worker collect a batch. It then times an Act-PRM iteration at Qwen3-4B's shape against the usual
way, with and without CUDA graphs, and measures the memory of a long update beside its estimate.
"""

import argparse
import json
import os
import random
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

os.environ["HF_HUB_OFFLINE"] = "1"
sys.path.append(str(Path(__file__).parents[1] / "test"))  # For its tiny models.

import torch

import tiny
from speed import baselines, common, ours, workloads
from torchrl_actprm.collectors import make_collector
from torchrl_actprm.envs import get_objects, make_env
from torchrl_actprm.lm import LanguageModel, Span
from torchrl_actprm.lm.memory import GIB
from torchrl_actprm.modules import Agent
from torchrl_actprm.modules.draws import plan_draws, read_draws

FAMILIES = ("qwen3", "gemma3", "gemma2", "gemma4", "gpt_oss", "lfm2", "qwen3_5")
_GRAPHED = ("qwen3", "gemma3", "gemma2")
_TOLERANCES = {"fp32": 2e-3, "bf16": 0.15}


def _error(found: torch.Tensor, wanted: torch.Tensor) -> float:
    return float((found.float().cpu() - wanted.float().cpu()).norm() / wanted.norm())


@contextmanager
def _stored(kind: str) -> Iterator[str]:
    """A tiny model's folder. A model that is built from its config skips what loading does."""
    with tempfile.TemporaryDirectory() as folder:
        tiny.model(kind).save_pretrained(folder)
        workloads.word_tokenizer("system user assistant", tiny.VOCAB - 2).save_pretrained(folder)
        yield folder


def exactness(
    kind: str, precision: str, device: str, *, graphs: bool = False, lora: int = 2
) -> dict[str, float]:
    """Relative errors against the plain path in fp32."""
    with _stored(kind) as folder:
        load = partial(LanguageModel.from_pretrained, folder, lora=lora, device=device)
        plain = load(precision="fp32", share_prefixes=False)
        rounded = load(precision=precision, share_prefixes=False)
        lm = load(precision=precision, tree_tokens=128, cuda_graphs=graphs)
    if not lm.shares_prefixes:
        raise SystemExit(f"{kind} fell to the plain path in {precision}")
    if lora:
        for each in (lm, plain, rounded):
            common.fill_adapter(each)
    trunk = tuple(random.Random(0).choices(range(300), k=300))
    prompts = [trunk, trunk, trunk[:40]]
    samples = lm.generate(prompts, seeds=range(3), max_tokens=12, stop=lambda tokens: False)
    spans = [Span(prompt, s.tokens) for prompt, s in zip(prompts, samples, strict=True)]
    wanted, scored = (torch.cat(each.score(spans)) for each in (plain, lm))
    for each in (lm, plain, rounded):
        each.backward([spans], lambda _, scores: sum(score.log_probs.sum() for score in scores))
    slope = tiny.gradient(plain)
    errors = {
        "samples": _error(torch.tensor([p for s in samples for p in s.log_probs]), wanted),
        "scores": _error(scored, wanted),
        "gradient": _error(tiny.gradient(lm), slope),
    }
    # Rounding alone moves the tiny Gemma 4's gradient by almost half, on the plain path too.
    rounding = _error(tiny.gradient(rounded), slope)
    limits = dict.fromkeys(errors, _TOLERANCES[precision])
    limits["gradient"] += rounding
    # In bf16, a router's near ties go either way, so a mixture of experts is checked in fp32 only.
    checked = kind != "gpt_oss" or precision == "fp32"
    if checked and not all(errors[name] < limits[name] for name in errors):
        raise SystemExit(f"{kind} in {precision} differs from the plain path: {errors}")
    return errors | {"gradient_of_the_plain_path": rounding}


def worker(device: str) -> dict[str, float]:
    """How far the log-probs of a worker process's replies are from the learner's."""
    with _stored("qwen3") as folder:
        lm = LanguageModel.from_pretrained(
            folder, lora=2, device=device, precision="fp32", context=tiny.CONTEXT
        )
    common.fill_adapter(lm)
    agent = Agent(lm, decoding="free")
    collector = make_collector(make_env("lookup"), agent, frames_per_batch=4, workers=1)
    try:
        batch = next(iter(collector)).reshape(-1)
    finally:
        collector.shutdown()
    frames = zip(get_objects(batch, "observation"), get_objects(batch, "action"), strict=True)
    draws = read_draws(lm, [plan_draws(lm.chat, state, reply) for state, reply in frames])
    wanted = torch.stack([each.log_probs.sum().detach() for each in draws])
    if (error := _error(batch["action_log_prob"][:, 0], wanted)) >= _TOLERANCES["fp32"]:
        raise SystemExit(f"a worker's log-probs differ from the learner's by {error}")
    return {"samples": error}


def _measured(options: Namespace, work: Any, *arguments: Any) -> dict[str, Any]:
    if options.device.startswith("cuda"):
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(options.device)
    return work(options, *arguments)


def speed(options: Namespace) -> dict[str, Any]:
    runs = {"ours": (own := _measured(options, ours.iteration, None))}
    runs["usual"] = _measured(options, baselines.usual, own)
    found = {"difference_from_usual": _error(own["log_rewards"], runs["usual"]["log_rewards"])}
    if options.device.startswith("cuda"):
        graphed = Namespace(**vars(options) | {"cuda_graphs": True})
        runs["ours_with_graphs"] = _measured(graphed, ours.iteration, None)
    figures = ("sampling", "training", "peak_gb")
    return found | {name: {key: run[key] for key in figures} for name, run in runs.items()}


def long_update(options: Namespace) -> dict[str, float]:
    lm, draw = LanguageModel.from_pretrained(options.model, device=options.device), random.Random(0)
    loaded, result = sum(p.nbytes for p in lm.parameters()), dict[str, float]()
    prompts = [tuple(draw.choices(range(300), k=options.long_tokens)) for _ in range(4)]
    with common.timed(result, "seconds"):
        groups = [[Span(prompt, (1,) * 64)] for prompt in prompts]
        lm.backward(groups, lambda _, scores: sum(score.log_probs.sum() for score in scores))
    sizes = {"rows": 1, "contexts": 4, "caches": 0, "tree_tokens": lm.tree_tokens}
    estimate = loaded + lm.memory.peak(options.long_tokens, **sizes)
    return result | {
        "peak_gib": common.peak_gb(options) * 1e9 / GIB,
        "estimate_gib": estimate / GIB,
    }


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--families", nargs="*", choices=FAMILIES, default=FAMILIES)
    parser.add_argument("--model", help="a folder to time, in place of Qwen3-4B's shape")
    parser.add_argument("--turns", type=int, default=workloads.TURNS["long"])
    parser.add_argument("--long-tokens", type=int, default=8000)
    options = parser.parse_args(arguments)
    on_gpu = options.device.startswith("cuda")
    if on_gpu and not torch.cuda.is_available():
        parser.error("torch finds no GPU; --device cpu tries this script out")

    def report(**record: Any) -> None:
        print(json.dumps(record), flush=True)  # At once, so that a later failure loses nothing.

    device = options.device
    for kind in options.families:
        for precision in _TOLERANCES:
            report(check=kind, precision=precision, **exactness(kind, precision, device))
        if on_gpu and kind in _GRAPHED:
            report(check=kind, graphs=True, **exactness(kind, "fp32", device, graphs=True))
    report(check="full fine-tuning", **exactness("qwen3", "bf16", device, lora=0))
    report(check="a worker", **worker(device))
    vars(options).update(workload="long", proposal="state", thoughts=8, prompt_tokens=300)
    vars(options).update(
        precision="bf16" if on_gpu else "fp32", tree_tokens=None, cuda_graphs=False, eager=False
    )
    with tempfile.TemporaryDirectory() as folder:
        if options.model is None:
            options.model = folder
            workloads.save_random_model(options)
        report(long_update=_measured(options, long_update))
        report(iteration=speed(options))


if __name__ == "__main__":
    main()
