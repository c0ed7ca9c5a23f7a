"""What a sampler is asked, and what it must answer."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm.data.reply import Tokens
from torchrl_actprm.lm.constraint import Constraint
from torchrl_actprm.lm.loaded import LoadedModel
from torchrl_actprm.lm.spans import Sample, Sampling, Stop


class SamplerError(ActPRMError):
    """A sampler has failed in a way that loading it again may mend, as when its server died."""


@dataclass(frozen=True, kw_only=True)
class Request:
    """One sample to draw, described by data alone.

    Args:
        prompt: token ids.
        seed: decides the draws.
        max_tokens: the most tokens to draw.
        stop: where to end before that. The token that meets it belongs to the sample.
        sampling: the distribution to draw from, and to give the log-probs of.
        constraint: if given, it narrows that distribution at each token.
        frozen: whether the base model draws, without the adapter.

    Examples:
        >>> from torchrl_actprm.lm import Request, Stop
        >>> Request(prompt=(1, 2), seed=0, max_tokens=8, stop=Stop(tokens=(2,))).frozen
        False
    """

    prompt: Tokens
    seed: int
    max_tokens: int
    stop: Stop = field(default_factory=Stop)
    sampling: Sampling = field(default_factory=Sampling)
    constraint: Constraint | None = None
    frozen: bool = False


class Sampler(ABC):
    """Draws a :class:`LanguageModel`'s samples in its place, as a server does.

    Write :meth:`load` and :meth:`sample`, and give it to :meth:`LanguageModel.use_sampler`. To be
    used by collector workers it must pickle. Each copy is then loaded anew.

    Examples:
        >>> from torchrl_actprm.lm import Sampler, VLLMSampler
        >>> issubclass(VLLMSampler, Sampler)
        True
    """

    @abstractmethod
    def load(self, lm: LoadedModel) -> None:
        """Take on the present weights. It is called before the first sample, and after a change.

        Args:
            lm: has the weights as ``model`` and their ``version``, and can ``save`` them.
        """

    @abstractmethod
    def sample(self, requests: Sequence[Request]) -> Sequence[Sample]:
        """One finished sample a request, each with the ``version`` of the weights that drew it."""

    def accepts(self, request: Request) -> bool:
        """Whether it can do all that a request asks. If not, the model draws that call itself.

        By default, it takes those that have no constraint and are not for the base model.
        """
        return request.constraint is None and not request.frozen

    def close(self) -> None:  # noqa: B027
        """Free what it holds."""
