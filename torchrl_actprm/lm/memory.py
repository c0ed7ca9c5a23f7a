"""What a model's tokens take in memory, how many fit, and what to lower when memory runs out."""

import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import torch

from torchrl_actprm._errors import ActPRMWarning, ErrorHint
from torchrl_actprm.data.reply import Tokens

CACHES = "lower --num-envs, --num-thoughts or --max-tokens"
GRAPH = "lower --tree-tokens"
SHARED = "lower --max-tokens or --steps-per-update"
GIB = 2**30
_TREE_TOKENS = {"cpu": 512, "cuda": 2048}
_FEWEST_TREE_TOKENS = 128
# Shares of the free memory. A run holds two caches, or else one and the other two of these.
_CACHE_SHARE, _SHARED_SHARE, _SEGMENT_SHARE = 0.42, 0.28, 0.22


def free_memory(device: torch.device, weights: int) -> int | None:
    """The bytes that are free beside a loaded model, whose weights take ``weights`` bytes.

    A CPU counts all its other memory, so that a run does not depend on its neighbours.
    """
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + unused
    if device.type == "cpu" and hasattr(os, "sysconf"):
        return max(0, os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") - weights)
    return None


@dataclass(frozen=True)
class TokenCosts:
    """The bytes that one token takes, estimated from a model's sizes.

    Args:
        cached: its keys, values and last hidden state.
        shared: those, and their gradient in fp32, while later segments of a tree read them.
        trained: its activations, while its segment is trained.
    """

    cached: int
    shared: int
    trained: int

    @classmethod
    def of(cls, config: Any, dtype: torch.dtype) -> Self:
        config = config.get_text_config()
        # Where layers differ in size, as Gemma 4's do, the first stands for all.
        layer = (
            config.per_layer_config[0] if getattr(config, "per_layer_attributes", ()) else config
        )

        def size(name: str, usual: int) -> int:
            return value if isinstance(value := getattr(layer, name, None), int) else usual

        hidden, layers = size("hidden_size", 1), size("num_hidden_layers", 1)
        heads = size("num_attention_heads", 1)
        dim = size("head_dim", hidden // heads)
        queries, keys = heads * dim, size("num_key_value_heads", heads) * dim
        inner = size("moe_intermediate_size", size("intermediate_size", 4 * hidden))
        inner *= size("num_experts_per_tok", 1)
        kinds = getattr(config, "layer_types", None) or ["full_attention"] * layers
        states = 2 * keys * sum(kind not in ("conv", "linear_attention") for kind in kinds) + hidden
        activations = layers * (6 * hidden + 4 * queries + 5 * keys + 4 * inner)
        width = dtype.itemsize
        return cls(states * width, states * (width + 4), activations * width)


@dataclass(frozen=True)
class MemoryBudget:
    """How many tokens fit beside the weights. ``None`` is no limit.

    Args:
        costs: of a token.
        free: the bytes that were free once the model was loaded.
        tree_tokens: in a segment of a training tree.
        cache_tokens: in one cache. A call that needs more is run in parts.
        shared_tokens: that the segments of a tree share. An update that needs more is split.
    """

    costs: TokenCosts
    free: int | None
    tree_tokens: int
    cache_tokens: int | None
    shared_tokens: int | None

    @classmethod
    def of(cls, config: Any, dtype: torch.dtype, device: torch.device, weights: int) -> Self:
        costs, free = TokenCosts.of(config, dtype), free_memory(device, weights)
        tree_tokens = _TREE_TOKENS.get(device.type, _TREE_TOKENS["cuda"])
        if free is None:
            return cls(costs, None, tree_tokens, None, None)
        while (
            tree_tokens > _FEWEST_TREE_TOKENS
            and tree_tokens * costs.trained > _SEGMENT_SHARE * free
        ):
            tree_tokens //= 2
        cached, shared = _CACHE_SHARE * free / costs.cached, _SHARED_SHARE * free / costs.shared
        return cls(costs, free, tree_tokens, int(cached), int(shared))

    def rows(self, length: int, most: int) -> int:
        """How many sequences of this length one cache holds, up to ``most``."""
        fitting = most if self.cache_tokens is None else self.cache_tokens // max(1, length)
        return max(1, min(most, fitting))

    def cache_parts(self, prompts: Sequence[Tokens], replies: Sequence[int]) -> list[list[int]]:
        """Indices of the prompts, in parts that each fit one cache. Equal prompts stay together."""
        lanes: dict[Tokens, list[int]] = {}
        for index, prompt in enumerate(prompts):
            lanes.setdefault(prompt, []).append(index)
        length = max(len(p) + sum(replies[i] for i in members) for p, members in lanes.items())
        if (size := self.rows(length, len(lanes))) < len(lanes):
            message = "the contexts do not fit in memory at once, so each turn reads them anew"
            warnings.warn(f"{message}; {CACHES}", ActPRMWarning, stacklevel=1)
        members = list(lanes.values())
        starts = range(0, len(members), size)
        return [sorted(i for lane in members[at : at + size] for i in lane) for at in starts]

    def peak(self, length: int, *, rows: int, contexts: int, caches: int, tree_tokens: int) -> int:
        """The bytes beside the weights for an update on ``contexts`` of ``length`` tokens.

        ``rows`` of them are sampled at once, in one cache or, with frozen hindsight proposals, two.
        """
        costs = self.costs
        cache = self.rows(length, rows) * length * costs.cached
        shared = contexts * length
        if self.shared_tokens is not None:
            shared = min(shared, max(length, self.shared_tokens))
        training = shared * costs.shared + min(tree_tokens, contexts * length) * costs.trained
        # Only the base model's cache outlives the start of an update.
        return max(caches * cache, max(0, caches - 1) * cache + training)


@contextmanager
def advising(advice: str) -> Iterator[None]:
    """The error keeps its type, and gains a note. On a CPU, torch raises a plain RuntimeError."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        ran_out = isinstance(error, MemoryError | torch.OutOfMemoryError)
        ran_out |= "DefaultCPUAllocator" in str(error)
        if ran_out and not ErrorHint.given(error):
            error.add_note(ErrorHint(f"Memory ran out: {advice}."))
        raise
