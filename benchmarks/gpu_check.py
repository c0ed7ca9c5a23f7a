"""Check and time the CUDA paths, with random weights and no network.

It first compares log-probs and gradients with those of the plain path, for each family of models,
and stops if they differ. It then times an Act-PRM iteration at Qwen3-4B's shape against the usual
way, with and without CUDA graphs, and measures the memory of a long update beside its estimate.
"""

import argparse
import json
import os
import random
import sys
import tempfile
from argparse import Namespace
from pathlib import Path
from typing import Any

os.environ["HF_HUB_OFFLINE"] = "1"
sys.path.append(str(Path(__file__).parents[1] / "test"))  # For its tiny models.

import torch

import tiny
from speed import baselines, common, ours, workloads
from torchrl_actprm.lm import LanguageModel, Span
from torchrl_actprm.lm.memory import GIB

FAMILIES = ("qwen3", "gemma3", "gemma2", "gemma4", "gpt_oss", "lfm2", "qwen3_5")
_GRAPHED = ("qwen3", "gemma3", "gemma2")
_TOLERANCES = {torch.float32: 2e-3, torch.bfloat16: 0.15}


def _error(found: torch.Tensor, wanted: torch.Tensor) -> float:
    return float((found.float().cpu() - wanted.float().cpu()).norm() / wanted.norm())


def exactness(kind: str, dtype: torch.dtype, device: str, *, graphs: bool) -> dict[str, float]:
    """Relative errors against the plain path in fp32."""
    tokenizer = workloads.word_tokenizer("system user assistant", tiny.VOCAB - 2)
    plain = LanguageModel(tiny.model(kind).to(device), tokenizer, lora=2, share_prefixes=False)
    model = tiny.model(kind).to(device, dtype)
    lm = LanguageModel(model, tokenizer, lora=2, tree_tokens=128, cuda_graphs=graphs)
    if not lm.shares_prefixes:
        raise SystemExit(f"{kind} fell to the plain path in {dtype}")
    rounded = LanguageModel(
        tiny.model(kind).to(device, dtype), tokenizer, lora=2, share_prefixes=False
    )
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
    limits = dict.fromkeys(errors, _TOLERANCES[dtype])
    limits["gradient"] += rounding
    # In bf16, a router's near ties go either way, so a mixture of experts is checked in fp32 only.
    checked = kind != "gpt_oss" or dtype == torch.float32
    if checked and not all(errors[name] < limits[name] for name in errors):
        raise SystemExit(f"{kind} in {dtype} differs from the plain path: {errors}")
    return errors | {"gradient_of_the_plain_path": rounding}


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

    for kind in options.families:
        for dtype in _TOLERANCES:
            report(
                check=kind, dtype=str(dtype), **exactness(kind, dtype, options.device, graphs=False)
            )
    for kind in (kind for kind in options.families if on_gpu and kind in _GRAPHED):
        report(
            check=kind, graphs=True, **exactness(kind, torch.float32, options.device, graphs=True)
        )
    vars(options).update(workload="long", proposal="state", thoughts=8, prompt_tokens=300)
    vars(options).update(
        precision="bf16" if on_gpu else "fp32", tree_tokens=None, cuda_graphs=False
    )
    with tempfile.TemporaryDirectory() as folder:
        if options.model is None:
            options.model = folder
            workloads.save_random_model(options)
        report(long_update=_measured(options, long_update))
        report(iteration=speed(options))


if __name__ == "__main__":
    main()
