"""An engine turns spans into *features*, one row a predicted token, and those into logits."""

from collections.abc import Generator, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor
from transformers import PreTrainedModel

from torchrl_actprm.data.reply import Tokens
from torchrl_actprm.lm.spans import Span, TokenCount

# Yields the live sequences' next logits, and is sent the next token of each that goes on.
DecodeSteps = Generator[Tensor, dict[int, int], None]


class Features(NamedTuple):
    """What an :class:`Engine` computes for some spans.

    Attributes:
        features: ``[rows, width]``, which the engine's ``head`` turns into logits.
        hidden: ``[rows, hidden_size]``, the last hidden states, for the critic.
        rows: for each span, the row of both tensors that predicts each of its targets.

    Examples:
        >>> import torch
        >>> from torchrl_actprm.lm import Features
        >>> Features(torch.zeros(3, 50), torch.zeros(3, 8), [[0, 1], [0, 2]]).rows[1]
        [0, 2]
    """

    features: Tensor
    hidden: Tensor
    rows: Sequence[Sequence[int]]


class Engine(Protocol):
    """Runs a transformers model for a :class:`LanguageModel`. Write these methods for your own.

    It adds what it computes to ``tokens.computed``. ``cache`` names one of several uses, such as
    state and hindsight prompts, that an engine may cache apart.

    Examples:
        >>> from torchrl_actprm.lm import LanguageModel
        >>> from torchrl_actprm.lm.engine.plain import PlainEngine
        >>> name = "HuggingFaceTB/SmolLM2-135M-Instruct"
        >>> LanguageModel.from_pretrained(name, engine=PlainEngine).has_adapter
        True
    """

    model: PreTrainedModel

    def head(self, features: Tensor) -> Tensor:
        """Logits."""

    def packed(self, spans: Sequence[Span], tokens: TokenCount, budget: int) -> Features:
        """Features with a graph. Over ``budget`` tokens, activations are recomputed."""

    def cached(self, spans: Sequence[Span], tokens: TokenCount, cache: str) -> Features:
        """Features without a graph."""

    def decode(self, prompts: Sequence[Tokens], tokens: TokenCount, cache: str) -> DecodeSteps:
        """A generator of the live prompts' next logits. It is sent ``{prompt number: token}``."""

    def forget(self) -> None:
        """Free whatever is cached."""
