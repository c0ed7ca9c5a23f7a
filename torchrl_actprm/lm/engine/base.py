"""A learner turns spans into *features*, one row a predicted token, and those into logits."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

from torch import Tensor
from transformers import PreTrainedModel

from torchrl_actprm.lm.spans import Span, TokenCount

# Yields the live sequences' next logits, and is sent the next token of each that goes on.
DecodeSteps = Generator[Tensor, dict[int, int], None]


class Features(NamedTuple):
    """What a :class:`Learner` computes for some spans.

    Attributes:
        features: ``[rows, width]``, which the learner's ``head`` turns into logits.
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


class Learner(ABC):
    """Scores spans and finds their gradients, for a :class:`LanguageModel`.

    A subclass needs only :meth:`packed`. Each method adds what it computes to ``tokens.computed``.

    Args:
        model: the transformers model to run.

    Examples:
        >>> from torchrl_actprm.lm import LanguageModel
        >>> from torchrl_actprm.lm.engine.plain import PlainEngine
        >>> name = "HuggingFaceTB/SmolLM2-135M-Instruct"
        >>> LanguageModel.from_pretrained(name, learner=PlainEngine).has_adapter
        True
    """

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model

    @abstractmethod
    def packed(self, spans: Sequence[Span], tokens: TokenCount, budget: int) -> Features:
        """Features with a graph. Over ``budget`` tokens, activations may be recomputed."""

    def head(self, features: Tensor) -> Tensor:
        """Logits. By default, those of the model's output layer."""
        return self.model.get_output_embeddings()(features)

    def cached(self, spans: Sequence[Span], tokens: TokenCount, cache: str) -> Features:
        """Features without a graph. ``cache`` names a use whose prompts may be cached apart."""
        return self.packed(spans, tokens, 0)

    def backward(
        self,
        groups: Sequence[Sequence[Span]],
        loss: Callable[[list[int], Features], Tensor],
        tokens: TokenCount,
        budget: int,
        precision: Callable[[], AbstractContextManager[object]],
    ) -> None:
        """Add the gradient of every group's loss to the model. By default, one group at a time.

        Args:
            groups: the spans that one term of the loss needs together.
            loss: given the indices of some groups and their spans' features, sums their terms.
            tokens: the count.
            budget: how many tokens' activations fit at once.
            precision: makes the autocast context for a forward pass.
        """
        for index, group in enumerate(groups):
            with precision():
                features = self.packed(group, tokens, budget)
            loss([index], features).backward()

    def forget(self) -> None:  # noqa: B027
        """Free whatever is cached."""
