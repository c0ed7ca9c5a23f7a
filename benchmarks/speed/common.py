"""What every contender shares: the model, its adapter, the clock and the memory gauge."""

import resource
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

Result = dict[str, Any]
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def lora() -> LoraConfig:
    targets = ["q_proj", "k_proj", "v_proj", "o_proj"]
    return LoraConfig(r=8, lora_alpha=16, target_modules=targets, task_type="CAUSAL_LM")


def trainable(model: torch.nn.Module) -> list[torch.nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def fill_adapter(model: torch.nn.Module) -> None:
    """The same weights for everyone. In a new adapter, half of the gradient would be 0."""
    generator = torch.Generator().manual_seed(0)
    for parameter in trainable(model):
        parameter.data.copy_(0.01 * torch.randn(parameter.shape, generator=generator))


def stock_model(options: Namespace) -> tuple[Any, Any]:
    """The model as transformers and peft give it, warmed up, and its tokenizer."""
    base = AutoModelForCausalLM.from_pretrained(options.model, dtype=DTYPES[options.precision])
    model = get_peft_model(base.to(options.device), lora()).eval()
    fill_adapter(model)
    model(torch.arange(32, device=options.device)[None]).logits.sum().backward()
    model.zero_grad()
    return model, AutoTokenizer.from_pretrained(options.model)


def flat_gradient(model: torch.nn.Module) -> torch.Tensor:
    return torch.cat([parameter.grad.flatten() for parameter in trainable(model)]).cpu()


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


@contextmanager
def timed(result: Result, name: str) -> Iterator[None]:
    """Add a block's, or a function's, wall time to ``result[name]``."""
    start = now()
    yield
    result[name] = result.get(name, 0.0) + now() - start


def peak_gb(options: Namespace) -> float:
    """Of this process: allocated on CUDA, and otherwise resident."""
    if options.device.startswith("cuda"):
        return torch.cuda.max_memory_allocated(options.device) / 1e9
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9
