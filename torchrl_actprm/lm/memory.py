"""What a model's tokens take in memory, how many fit, and what to lower when memory runs out."""

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar, Self
from weakref import WeakSet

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
_COPY_SHARE = 0.12  # It lives as long as the caches.
_OPTIMIZER_COPIES = 3  # A trained weight's gradient, and Adam's two moments.


def size_on(device: torch.device, sizes: Mapping[str, int]) -> int:
    """The size for this type of device. One that has none of its own takes CUDA's."""
    return sizes.get(device.type, sizes["cuda"])


def capacity(device: torch.device, loaded: int) -> int | None:
    """The bytes that this process's models may take, of which their weights have ``loaded``.

    A CPU counts all its memory, so that a run does not depend on its neighbours.
    """
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + unused + loaded
    if device.type == "cpu" and hasattr(os, "sysconf"):
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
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


class MemoryBudget:
    """How many tokens fit on a device beside a model. ``None`` is no limit.

    The limits follow what else needs the device: the process's other models, such as a teacher,
    the workers' copies of this one, and its gradients and optimizer.

    Args:
        costs: of a token.
        device: where the model is.
        weights: the bytes that its weights take.

    Attributes:
        trained: the bytes of the weights that are trained.
        workers: the processes that each run a copy of the model on this device.
    """

    _in_process: ClassVar[WeakSet["MemoryBudget"]] = WeakSet()

    def __init__(self, costs: TokenCosts, device: torch.device, weights: int) -> None:
        self.costs, self.device, self.weights = costs, device, weights
        self.trained = self.workers = 0
        self._capacity = capacity(device, weights + sum(other.weights for other in self._others()))
        self._in_process.add(self)

    def _others(self) -> list["MemoryBudget"]:
        return [
            each for each in self._in_process if each.device == self.device and each is not self
        ]

    @property
    def free(self) -> int | None:
        """The bytes that are left beside all the weights, and the other models' optimizers."""
        if self._capacity is None:
            return None
        others = sum(each.weights + _OPTIMIZER_COPIES * each.trained for each in self._others())
        return max(0, self._capacity - others - self.weights * (1 + self.workers))

    @property
    def fits_a_copy(self) -> bool:
        """Whether a second copy of the weights would take little of the free memory."""
        return self.free is not None and self.weights * (1 + self.workers) < _COPY_SHARE * self.free

    def _tokens(self, share: float, cost: int) -> int | None:
        if (free := self.free) is None:
            return None
        own = max(0, free - _OPTIMIZER_COPIES * self.trained) / (1 + self.workers)
        return int(share * own / cost)

    @property
    def cache_tokens(self) -> int | None:
        """The tokens in one cache. A call that needs more is run in parts."""
        return self._tokens(_CACHE_SHARE, self.costs.cached)

    @property
    def shared_tokens(self) -> int | None:
        """The tokens that the segments of a tree share. An update that needs more is split."""
        return self._tokens(_SHARED_SHARE, self.costs.shared)

    @property
    def tree_tokens(self) -> int:
        """The tokens in a segment of a training tree."""
        tokens = size_on(self.device, _TREE_TOKENS)
        fitting = self._tokens(_SEGMENT_SHARE, self.costs.trained)
        while fitting is not None and tokens > max(fitting, _FEWEST_TREE_TOKENS):
            tokens //= 2
        return tokens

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
def out_of_memory_hint(advice: str) -> Iterator[None]:
    """The error keeps its type, and gains a note. On a CPU, torch raises a plain RuntimeError."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        ran_out = isinstance(error, MemoryError | torch.OutOfMemoryError)
        ran_out |= "DefaultCPUAllocator" in str(error)
        if ran_out and not ErrorHint.given(error):
            error.add_note(ErrorHint(f"Memory ran out: {advice}."))
        raise
