"""What goes into the model and what comes out, in token ids."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass

from torch import Tensor

from torchrl_actprm._errors import ActPRMError, check_range
from torchrl_actprm.data.reply import Tokens


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """A distribution over the next token. The default is the model's own.

    Nothing else shapes it, not even a model's ``generation_config``.

    Args:
        temperature: divides the logits. At 0 the likeliest token has probability 1.
        banned: tokens that have probability 0.

    Examples:
        >>> from torchrl_actprm.lm import LanguageModel, Sampling, Span
        >>> lm = LanguageModel.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> lm.score([Span((1, 2), (3,), sampling=Sampling(banned=(3,)))])
        [tensor([-inf])]
    """

    temperature: float = 1.0
    banned: Tokens = ()

    def __post_init__(self) -> None:
        check_range("temperature", self.temperature, 0)


@dataclass(frozen=True, kw_only=True)
class Stop:
    """Where a sample ends, given as data, so that a server can follow it.

    Args:
        tokens: it ends with any of these.
        texts: it ends with the token that completes any of these.

    Examples:
        >>> from torchrl_actprm.lm import Stop
        >>> Stop(texts=("ab",)).is_met([97, 98], lambda tokens: bytes(tokens).decode())
        True
    """

    tokens: Tokens = ()
    texts: tuple[str, ...] = ()

    def is_met(self, drawn: Sequence[int], decode: Callable[[Sequence[int]], str]) -> bool:
        """Whether a sample ends with the last of the tokens ``drawn``. Ask after each token."""
        # A token has at least one byte, so no text spans more tokens than it has bytes.
        return drawn[-1] in self.tokens or any(
            text in decode(drawn[-len(text.encode()) - 1 :]) for text in self.texts
        )


@dataclass(frozen=True)
class Span:
    """Tokens to score: ``tokens[start:]``, after ``prompt`` and ``tokens[:start]``.

    Spans with one prompt are branches of it, and share one copy of it in the cache.

    Args:
        prompt: the tokens that several spans may share.
        tokens: those that follow it.
        start: how many of them are only context.
        sampling: the distribution under which the rest are scored.
        allowed: for the first scored tokens, the only tokens that could have been drawn there, as
            a :class:`Constraint` gives them. An empty entry allows any.

    Examples:
        >>> from torchrl_actprm.lm import Span
        >>> Span((1, 2), (3, 4, 5), start=1).targets
        (4, 5)
    """

    prompt: Tokens
    tokens: Tokens
    _: KW_ONLY
    start: int = 0
    sampling: Sampling = Sampling()
    allowed: tuple[Tokens, ...] = ()

    def __post_init__(self) -> None:
        if not self.prompt:
            raise ActPRMError("a prompt needs at least one token")
        if not 0 <= self.start < len(self.tokens):
            raise ActPRMError("there are no tokens to score: an action must not be empty")

    @property
    def targets(self) -> Tokens:
        """The scored tokens."""
        return self.tokens[self.start :]

    @property
    def inputs(self) -> Tokens:
        """What the model reads. The last token predicts nothing, so it is never computed."""
        return self.prompt + self.tokens[:-1]


@dataclass(frozen=True)
class Sample:
    """Generated tokens.

    Args:
        tokens: all that were drawn.
        log_probs: of each, under the distribution that it was drawn from.
        stopped: whether a stop rule ended them, and not the length limit.
        version: of the weights that drew them, which a :class:`Sampler` must give.

    Examples:
        >>> from torchrl_actprm.lm import Sample
        >>> sum(Sample((5, 2), (-1.5, -0.5), stopped=True, version=0).log_probs)
        -2.0
    """

    tokens: Tokens
    log_probs: tuple[float, ...]
    stopped: bool
    version: int | None = None


@dataclass(frozen=True)
class Scores:
    """What a pass found for one span. All but ``hidden`` have one value a scored token.

    Args:
        log_probs: under the span's sampling.
        hidden: the model's last hidden state just before the first scored token.
        entropy: of the distribution that the token is drawn from, if asked for.
        kl: from the policy's own distribution to the reference's, if there is a reference.
        reference_log_probs: the reference's ``log_probs``.
    """

    log_probs: Tensor
    hidden: Tensor
    entropy: Tensor | None = None
    kl: Tensor | None = None
    reference_log_probs: Tensor | None = None


@dataclass
class TokenCount:
    """Tokens put through the model, and those that one pass a sequence would have needed."""

    computed: int = 0
    unshared: int = 0
