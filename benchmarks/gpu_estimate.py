"""Estimate what a GPU would do, without one: real model shapes on torch's meta device.

The library's own code runs, on tensors that have shapes and no numbers. Each operation is counted,
and each storage for as long as it lives. The allocator's rounding and fragments are not.
"""

import argparse
import json
import random
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

from speed import workloads
from torchrl_actprm.data import Context
from torchrl_actprm.lm import LanguageModel, Span, memory, weights
from torchrl_actprm.lm.engine import kernel, llama, pointwise, tree_engine
from torchrl_actprm.lm.memory import GIB

RUNTIME_GIB = 1.0  # For the CUDA context and the libraries' workspaces.
_NF4_BYTES = 0.5 + 4 / 64  # Four bits a weight, and an fp32 scale for each 64.


def _leaves(values: list[Any]) -> list[Any]:
    """Torch's own flattening makes reference cycles, which would keep dead tensors alive."""
    return [
        x for each in values for x in ((*each, "end") if isinstance(each, list | tuple) else [each])
    ]


def _signature(value: Any) -> Any:
    is_tensor = isinstance(value, torch.Tensor)
    return (value.shape, value.stride(), value.dtype) if is_tensor else value


def _each(change: Any, output: Any) -> Any:
    if isinstance(output, list | tuple):
        return type(output)(_each(change, part) for part in output)
    return change(output) if isinstance(output, torch.Tensor | _Blank) else output


class Meter(TorchDispatchMode):
    """Counts operations, and the bytes of the live storages on the meta device."""

    def __init__(self) -> None:
        super().__init__()
        self.live = self.peak = 0
        self.trace: list[Any] | None = None
        self._known: set[int] = set()
        self._outputs: dict[Any, Any] = {}

    def _free(self, key: int, size: int) -> None:
        self._known.discard(key)
        self.live -= size

    def _run(self, func: Any, args: Any, kwargs: Any, key: Any) -> Any:
        """Working out an output's shape is slow, and every layer asks the same."""
        if func.is_view or func._schema.is_mutable or "_unsafe_view" in func.__name__:
            return func(*args, **kwargs)
        if key not in self._outputs:
            output = func(*args, **kwargs)
            self._outputs[key] = _each(_Blank, output)
            return output
        return _each(_Blank.make, self._outputs[key])

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        leaves = _leaves([*args, *kwargs, *kwargs.values()])
        inputs = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        if not (any(leaf.is_meta for leaf in inputs) or str(kwargs.get("device")) == "meta"):
            return func(*args, **kwargs)
        output = self._run(func, args, kwargs, key := (func, *map(_signature, leaves)))
        if self.trace is not None:
            self.trace.append(key)
        old = {leaf.untyped_storage()._cdata for leaf in inputs}
        for tensor in (each for each in _leaves([output]) if isinstance(each, torch.Tensor)):
            storage = tensor.untyped_storage()
            if storage._cdata not in old and storage._cdata not in self._known:
                self._known.add(storage._cdata)
                self.live += storage.nbytes()
                weakref.finalize(storage, self._free, storage._cdata, storage.nbytes())
        self.peak = max(self.peak, self.live)
        return output


class _Blank:
    def __init__(self, tensor: torch.Tensor) -> None:
        self._like = tensor.shape, tensor.stride(), tensor.dtype, tensor.device

    def make(self) -> torch.Tensor:
        shape, stride, dtype, device = self._like
        return torch.empty_strided(shape, stride, dtype=dtype, device=device)


@contextmanager
def cuda_kernels(shapes: set[Any]) -> Iterator[None]:
    """On the meta device, torch would split these two into many small operations."""

    def efficient(q: Any, k: Any, v: Any, mask: Any, scale: float | None) -> Any:
        shapes.add((q.shape, k.shape))
        sdpa = torch.ops.aten._scaled_dot_product_efficient_attention
        return sdpa(q, k, v, mask.expand(*q.shape[:-1], -1), q.requires_grad, scale=scale)[0]

    class Norm(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Any, *_: Any) -> Any:
            ctx.save_for_backward(x)
            return torch.empty_like(x)

        @staticmethod
        def backward(ctx: Any, gradient: Any) -> Any:
            return gradient * ctx.saved_tensors[0], None, None, None

    with (
        patch.object(kernel, "scaled_dot_product_attention", efficient),
        patch.object(pointwise, "rms_norm", Norm.apply),
        patch.object(llama, "rms_norm", Norm.apply),
    ):
        yield


@contextmanager
def as_if_compiled(meter: Meter) -> Iterator[None]:
    """Count each part that would be compiled as one launch, which is the least that it takes."""

    def once(part: Any, *arguments: Any) -> Any:
        trace, meter.trace = meter.trace, None
        output = part(*arguments)
        meter.trace = trace if trace is None else [*trace, (torch.ops.aten.mul.Tensor, part)]
        return output

    parts = pointwise.Pointwise(*(partial(once, part) for part in pointwise.EAGER))
    with patch.object(pointwise, "EAGER", parts):
        yield


@contextmanager
def first_trees(count: int) -> Iterator[list[Any]]:
    """Run only this many of an update's trees, which are alike here. Yields a list of them all."""
    split, trees = tree_engine.split_groups, list[Any]()

    def first(*arguments: Any) -> list[Any]:
        trees[:] = split(*arguments)
        return trees[:count]

    with patch.object(tree_engine, "split_groups", first):
        yield trees


def load(options: argparse.Namespace) -> tuple[LanguageModel, float]:
    """The model as it would be on that card, and the bytes of its weights."""
    config = workloads.shape_config(options.model, options.layers)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    linear = sum(p.numel() for p in model.model.layers.parameters() if p.ndim == 2)
    size = sum(p.nbytes for p in model.parameters())
    size -= linear * {"none": 0, "int8": 1, "nf4": 2 - _NF4_BYTES}[options.quantize]
    tokenizer = workloads.word_tokenizer("system user assistant", 1000)
    saved = sum(p.nbytes for p in model.parameters()) - size  # What quantizing would free.
    with patch.object(memory, "capacity", lambda *_: (options.gib - RUNTIME_GIB) * GIB + saved):
        context = Context(max_tokens=options.tokens)
        lm = LanguageModel(model, tokenizer, context=context)
    lm._precision = nullcontext  # The meta device has no autocast.
    return lm, size


@torch.no_grad()
def decode(
    lm: LanguageModel, meter: Meter, prompts: list[Any], steps: int, **how: Any
) -> list[Any]:
    """The operations of each step of sampling, with made-up tokens."""
    engine, traces = lm._pick(frozen=how["frozen"]), []
    for part in lm.memory.cache_parts(prompts, [steps] * len(prompts)):
        decoding = engine.decode([prompts[i] for i in part], lm.tokens["inference"], how["cache"])
        next(decoding)
        for _ in range(steps):
            meter.trace = []
            decoding.send({row: row + 1 for row in range(len(part))})
            traces.append(tuple(meter.trace))
        meter.trace = None
    return traces


def launches(trace: Any) -> int:
    return sum(not (key[0].is_view or "_unsafe_view" in key[0].__name__) for key in trace)


def measure(options: argparse.Namespace) -> dict[str, Any]:
    draw, meter, shapes = random.Random(0), Meter(), set[Any]()

    def text(size: int) -> tuple[int, ...]:
        return tuple(draw.choices(range(1000), k=size))

    lm, size = load(options)
    length, thoughts = options.tokens - 256, options.thoughts
    prompts = [text(length) for _ in range(options.contexts)]
    groups = [[Span(p, text(160)) for _ in range(thoughts)] for p in prompts]
    at_once = [prompt for prompt in prompts[: options.envs] for _ in range(thoughts)]
    with cuda_kernels(shapes), first_trees(options.trees) as trees, meter:
        moments = [torch.empty_like(p) for p in lm.trainable_parameters() * 3]  # With the weights.
        decode(lm, meter, at_once, 2, frozen=True, cache="hindsight")
        with as_if_compiled(meter):
            *_, adapted = decode(lm, meter, at_once, 2, frozen=False, cache="state")
            *_, base = decode(lm, meter, at_once, 2, frozen=True, cache="hindsight")
        shapes.clear()
        traces = decode(lm, meter, at_once, options.steps, frozen=False, cache="state")[1:]
        lm.score([span for group in groups[: options.envs] for span in group])
        sampling_peak, sampling_shapes = meter.peak, len(shapes)
        lm.backward(groups, lambda _, scores: sum(score.log_probs.sum() for score in scores))
    estimate = lm.memory.peak(
        options.tokens,
        rows=options.envs,
        contexts=options.contexts,
        caches=2,
        tree_tokens=lm.tree_tokens,
    )
    estimate += 4 / 3 * sum(moment.nbytes for moment in moments)
    return {
        "tree_tokens": lm.tree_tokens,
        "trees_an_update": len(trees),
        "operations_a_token": len(traces[0]),
        "launches_a_token": launches(traces[0]),
        "when_compiled": launches(adapted),
        "and_without_an_adapter": launches(base),
        "decoding_steps": len(traces),
        "distinct_decoding_graphs": len(set(traces)),
        "attention_shapes_in_sampling": sampling_shapes,
        "attention_shapes_in_all": len(shapes),
        "weights_gib": size / GIB,
        "sampling_peak_gib": RUNTIME_GIB + (size + sampling_peak) / GIB,
        "peak_gib": RUNTIME_GIB + (size + meter.peak) / GIB,
        "estimate_before_the_run_gib": RUNTIME_GIB + (size + estimate) / GIB,
    }


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", choices=list(workloads.SHAPES), default=workloads.RANDOM_MODEL)
    add("--gib", type=float, default=24, help="the card's memory")
    add("--quantize", choices=["none", "nf4", "int8"], default="none")
    add("--contexts", type=int, default=16, help="of an update, which share nothing")
    add("--trees", type=int, default=2, help="how many of the update's trees to run")
    add("--tokens", type=int, default=8192, help="of a context")
    add("--envs", type=int, default=4, help="contexts that are sampled at once")
    add("--thoughts", type=int, default=4)
    add("--steps", type=int, default=8, help="decoded tokens to count operations in")
    add("--layers", type=int, help="fewer than the model's, for a quick look")
    add("--json", action="store_true")
    options = parser.parse_args(arguments)
    with patch.object(weights, "checksums", lambda _: []):  # There are no numbers to sum.
        found = measure(options)
    lines = (f"{name.replace('_', ' '):32}{value:8.5g}" for name, value in found.items())
    print(json.dumps(vars(options) | found) if options.json else "\n".join(lines))


if __name__ == "__main__":
    main()
