"""Keeps a sampler's weights up to date, and refuses samples that its model would not give."""

import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchrl_actprm._errors import ActPRMError, ActPRMWarning
from torchrl_actprm.lm.loaded import LoadedModel
from torchrl_actprm.lm.sampling.base import Request, Sampler, SamplerError
from torchrl_actprm.lm.spans import Sample, Sampling, Span
from torchrl_actprm.lm.weights import checksums

Score = Callable[[Sequence[Span]], list[Tensor]]
_TRIAL_TEXTS = ("Once upon a time", "The best way to", "1. Open the", "Why does")
_TRIAL_TOKENS, _TRIAL_TEMPERATURE = 12, 0.7
_TOLERANCE = 0.15  # In nats a token.


class CheckedSampler:
    """A sampler that is loaded whenever the weights change, and closed when its model is gone."""

    def __init__(self, sampler: Sampler) -> None:
        self.sampler, self._loads = sampler, 0
        self._loaded: tuple[int, list[int]] | None = None
        self.close = weakref.finalize(self, sampler.close)

    def __reduce__(self) -> tuple[Any, ...]:
        return CheckedSampler, (self.sampler,)

    def update(self, lm: LoadedModel, score: Score) -> None:
        """Load the weights if they are new. ``score`` gives the model's own log-probs."""
        if (weights := (lm.version, checksums(lm.trainable_parameters()))) == self._loaded:
            return
        self.sampler.load(lm)
        # A new adapter changes nothing, so only later trials can show that it is being applied.
        if (self._loads + 1).bit_count() == 1:
            self._check_agreement(lm, score)
        self._loaded, self._loads = weights, self._loads + 1

    def sample(self, lm: LoadedModel, score: Score, requests: Sequence[Request]) -> list[Sample]:
        """After a failure, it loads the sampler again, and makes the same requests once more."""
        try:
            self.update(lm, score)
            return self._draw(lm, requests)
        except SamplerError as error:
            warnings.warn(f"{error}; trying once more", ActPRMWarning, stacklevel=2)
        self._loaded = None
        self.update(lm, score)
        return self._draw(lm, requests)

    def _draw(self, lm: LoadedModel, requests: Sequence[Request]) -> list[Sample]:
        samples, version = list(self.sampler.sample(requests)), lm.version
        if len(samples) != len(requests):
            raise ActPRMError(f"the sampler gave {len(samples)} samples, not {len(requests)}")
        for request, sample in zip(requests, samples, strict=True):
            if sample.version != version:
                raise ActPRMError(
                    f"the sampler drew with version {sample.version} of the weights, not {version}"
                )
            if not 0 < len(sample.tokens) == len(sample.log_probs) <= request.max_tokens:
                raise ActPRMError("a sample needs 1 to max_tokens tokens, and a log-prob for each")
            is_met = request.stop.is_met(sample.tokens, lm.chat.decode)
            if sample.stopped != is_met or not (is_met or len(sample.tokens) == request.max_tokens):
                raise ActPRMError("a sample must end where its stop is met, or else at max_tokens")
        return samples

    def _check_agreement(self, lm: LoadedModel, score: Score) -> None:
        """Compare log-probs at a temperature, and with the likeliest first tokens banned."""
        prompts = [
            tuple(lm.chat.tokenizer.encode(text, add_special_tokens=False)) for text in _TRIAL_TEXTS
        ]

        def draw(max_tokens: int, sampling: Sampling) -> list[Sample]:
            options: dict[str, Any] = {"max_tokens": max_tokens, "sampling": sampling}
            requests = [Request(prompt=p, seed=i, **options) for i, p in enumerate(prompts)]
            return self._draw(lm, requests)

        likeliest = {sample.tokens[0] for sample in draw(1, Sampling(temperature=0))}
        sampling = Sampling(temperature=_TRIAL_TEMPERATURE, banned=tuple(sorted(likeliest)))
        samples = draw(_TRIAL_TOKENS, sampling)
        spans = [
            Span(p, s.tokens, sampling=sampling) for p, s in zip(prompts, samples, strict=True)
        ]
        theirs = torch.tensor([value for sample in samples for value in sample.log_probs])
        if not (gap := float((torch.cat(score(spans)).cpu() - theirs).abs().mean())) <= _TOLERANCE:
            raise ActPRMError(
                f"the sampler's log-probs are {gap:.2f} nats a token from the model's. It must run "
                f"{lm.model.name_or_path or 'the same model'} with our adapter, and give log-probs "
                "after the temperature, which vLLM does with --logprobs-mode processed_logprobs"
            )
