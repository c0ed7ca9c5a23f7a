"""The least time that the distinct tokens could take: their FLOPs, at the best matrix rate."""

from argparse import Namespace
from collections.abc import Sequence
from typing import Any

import torch

from speed.common import DTYPES, Result, now
from torchrl_actprm.lm.engine import cpu


def matrix_rate(options: Namespace) -> Result:
    """FLOPs a second on large square matrices, by the fastest kernel that any contender uses."""
    size = 2048 if options.device == "cpu" else 8192
    x = torch.randn(size, size, dtype=DTYPES[options.precision], device=options.device)
    kernels = {"stock": torch.nn.functional.linear}
    if options.device == "cpu" and cpu.prefers_onednn() and options.precision == "fp32":
        kernels["oneDNN"] = cpu.product
    rates = dict.fromkeys(kernels, 0.0)
    for name, kernel in [*kernels.items()] * 64:
        start = now()
        kernel(x, x)
        rates[name] = max(rates[name], 2 * size**3 / (now() - start))
    return {"flops_per_second": max(rates.values()), "by_kernel": rates}


def flops(model: Any, sequences: Sequence[tuple[Sequence[int], int]], *, train: bool) -> float:
    """For sequences that each come with how many of their last tokens need logits.

    A frozen matrix takes one product forward and one backward. Attention takes two and four.
    """
    nodes: dict[tuple[int, int], int] = {}
    scored, pairs = set(), 0
    for tokens, logits in sequences:
        node = -1
        for depth, token in enumerate(tokens, 1):
            pairs += depth * ((node, token) not in nodes)
            node = nodes.setdefault((node, token), len(nodes))
            if depth > len(tokens) - logits:
                scored.add(node)
    config, head = model.config, model.get_output_embeddings().weight
    tables = (head, model.get_input_embeddings().weight)
    weights = sum(
        p.numel() for p in model.parameters() if p.ndim == 2 and all(p is not t for t in tables)
    )
    products = 2 * (weights * len(nodes) + head.numel() * len(scored))
    attention = 4 * pairs * config.num_hidden_layers * config.num_attention_heads * config.head_dim
    return 2 * products + 3 * attention if train else products + attention
