"""A causal LM that samples, scores and trains on token ids, computing each distinct token once."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, zip_longest
from typing import Self

import torch
from peft import LoraConfig
from torch import Tensor
from transformers import PreTrainedModel

from torchrl_actprm._choices import Quantize
from torchrl_actprm._errors import ActPRMError, ActPRMWarning, check_range
from torchrl_actprm._files import PathLike
from torchrl_actprm.data.context import Context
from torchrl_actprm.data.reply import Tokens
from torchrl_actprm.lm import bases, folders, integrity, memory
from torchrl_actprm.lm.constraint import Constraint
from torchrl_actprm.lm.engine.base import Features, Learner
from torchrl_actprm.lm.engine.logits import score_spans
from torchrl_actprm.lm.engine.plain import PlainEngine
from torchrl_actprm.lm.engine.tree_engine import TreeEngine
from torchrl_actprm.lm.loaded import LoadedModel
from torchrl_actprm.lm.sampling import local
from torchrl_actprm.lm.sampling.base import Request, Sampler
from torchrl_actprm.lm.sampling.checked import CheckedSampler
from torchrl_actprm.lm.spans import Sample, Sampling, Scores, Span, Stop, TokenCount


class LanguageModel(LoadedModel):
    """Any Hugging Face causal LM, with its chat rendering and its caches.

    Dropout is always off, so that a sampled log-prob is the one that training computes.

    Args:
        model: a transformers model. It is changed in place.
        tokenizer: its tokenizer.
        lora: the rank of a new adapter, a peft ``LoraConfig``, the folder of a saved adapter, or
            0 to train all the weights.
        context: what the model sees of a conversation.
        share_prefixes: ``False`` takes the plain path, which computes whole sequences.
        tree_tokens: the tokens whose activations training holds at once. By default, 512 on a
            CPU and 2,048 on a GPU, or fewer if memory is short. The gradients don't depend on it.
        autocast: whether to compute in bf16 over weights of a higher precision.
        frozen: whether the model is only read, as a teacher is. It gets no new adapter.
        learner: given a transformers model, makes a :class:`Learner` of your own to train it.
        cuda_graphs: whether to replay decoding steps as CUDA graphs, on a GPU.
        optional_thoughts: as for a :class:`Chat`. Training with thought dropout needs it.

    Attributes:
        chat: renders conversations as token ids.
        tokens: the ``computed`` and ``unshared`` tokens so far, for ``"inference"`` and
            ``"training"``.
        hidden_size: the width of the last hidden state.
        memory: how many tokens fit beside the weights.
        longest: the most tokens of any sequence so far.
        folder: the local folder that it was loaded from, if any.

    Examples:
        >>> from torchrl_actprm.data import Conversation, Message
        >>> from torchrl_actprm.lm import LanguageModel, Span
        >>> lm = LanguageModel.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> prompt = lm.chat.prompt(Conversation((Message("user", "Say yes."),)))
        >>> yes, no = (lm.chat.action_tokens(Message("assistant", a)) for a in ("Yes.", "No."))
        >>> yes_log_probs, no_log_probs = lm.score([Span(prompt, yes), Span(prompt, no)])
        >>> len(yes_log_probs) == len(yes)
        True
    """

    _sampler: CheckedSampler | None = None

    @classmethod
    def from_pretrained(
        cls,
        source: PathLike,
        *,
        lora: int | LoraConfig = 16,
        context: Context | None = None,
        device: str | torch.device = "auto",
        precision: folders.Precision = "auto",
        share_prefixes: bool = True,
        tree_tokens: int | None = None,
        frozen: bool = False,
        learner: Callable[[PreTrainedModel], Learner] | None = None,
        cuda_graphs: bool = False,
        quantize: Quantize | None = None,
        optional_thoughts: bool = False,
        quoting: bool | None = None,
    ) -> Self:
        """Load a hub name, a model folder or an adapter's folder.

        Args:
            source: what to load. An adapter is trained further, whatever ``lora`` says.
            lora: as in the constructor.
            context: by default, the one that the folder was saved with.
            device: by default, CUDA where there is one.
            precision: by default, bf16 where the device has it. Trained weights stay in fp32.
            share_prefixes: as in the constructor.
            tree_tokens: as in the constructor.
            frozen: as in the constructor.
            learner: as in the constructor.
            cuda_graphs: as in the constructor.
            quantize: store the frozen weights as ``"nf4"`` or ``"int8"``, with the ``quantize``
                extra. By default, as they were when an adapter was trained, or ``"none"``.
            optional_thoughts: as in the constructor. A model that was saved with it keeps it.
            quoting: whether its thoughts can only be quotes of the context. By default they can
                only be that if it was trained on quotes.
        """
        source, device = str(source), folders.pick_device(device)
        dtype = folders.pick_dtype(precision, device)
        adapter = source if integrity.is_adapter(source) else lora
        autocast = adapter == 0 and dtype == torch.bfloat16 and not frozen
        saved = folders.read_settings(source)
        quantize = saved.quantize if quantize is None else quantize
        base = "" if adapter == 0 else bases.checked_base(source, saved.base_fingerprint)
        lm = cls(
            *folders.load(source, torch.float32 if autocast else dtype, device, quantize),
            lora=adapter,
            context=saved.context if context is None else context,
            share_prefixes=share_prefixes,
            tree_tokens=tree_tokens,
            autocast=autocast,
            frozen=frozen,
            learner=learner,
            cuda_graphs=cuda_graphs,
            optional_thoughts=optional_thoughts or saved.optional_thoughts,
        )
        lm.chat.quoting = saved.quoting if quoting is None else quoting
        lm._note_source(source, replace(saved, quantize=quantize, base_fingerprint=base))
        return lm

    @property
    def sampler(self) -> Sampler | None:
        """What draws this model's samples, unless it draws them itself."""
        return None if self._sampler is None else self._sampler.sampler

    def use_sampler(self, sampler: Sampler | None) -> None:
        """Have ``sampler`` draw from now on, after a check that its log-probs agree with ours.

        It is given the weights whenever they have changed. Any earlier sampler is closed.

        Args:
            sampler: ``None`` has the model draw its own samples again.
        """
        if self._sampler is not None:
            self._sampler.close()
        self._sampler = None
        if sampler is not None:
            (checked := CheckedSampler(sampler)).update(self, self._score_apart)
            self._sampler = checked

    @torch.no_grad()
    def _score_apart(self, spans: Sequence[Span]) -> list[Tensor]:
        """Log-probs that leave no trace in the caches or the counts."""
        with self._precision():
            features = self._engine.packed(spans, TokenCount(), self.tree_tokens)
            return [each.log_probs for each in score_spans(spans, [features], [self._engine])]

    def _check_length(self, length: int) -> None:
        if length > self.chat.max_tokens:
            raise ActPRMError(f"{length} tokens exceed the context of {self.chat.max_tokens}")
        self.longest = max(self.longest, length)

    def _count(self, spans: Sequence[Span], phase: str) -> TokenCount:
        for span in spans:
            self._check_length(len(span.prompt) + len(span.tokens))
            self.tokens[phase].unshared += len(span.prompt) + len(span.tokens) - 1
        return self.tokens[phase]

    @torch.no_grad()
    @memory.out_of_memory_hint(memory.CACHES)
    def generate(
        self,
        prompts: Sequence[Tokens],
        *,
        seeds: Sequence[int],
        max_tokens: int | Sequence[int],
        stop: Stop | Callable[[Sequence[int]], bool],
        sampling: Sampling | None = None,
        constraints: Sequence[Constraint] = (),
        frozen: bool = False,
        cache: str = "state",
    ) -> list[Sample]:
        """Continue each prompt. Repeat a prompt to draw several branches of it.

        Args:
            prompts: token ids.
            seeds: one a prompt. A sample depends on its own prompt and seed alone.
            max_tokens: the most tokens to draw for one, or that number for each prompt.
            stop: where a sample ends. It may also be a function of the tokens drawn so far, but
                no :attr:`sampler` can follow one.
            sampling: the distribution to draw from.
            constraints: none, or one a prompt. The log-probs are those under the constraint.
            frozen: whether the base model draws.
            cache: which cache to use. Each keeps the sequences of its last call.
        """
        limits = [max_tokens] * len(prompts) if isinstance(max_tokens, int) else max_tokens
        check_range("max_tokens", min(limits, default=None), 1)
        if len(seeds) != len(prompts) or not all(prompts):
            raise ActPRMError("each prompt needs one seed and at least one token")
        if len(constraints) not in (0, len(prompts)):
            raise ActPRMError("give one constraint for each prompt, or none at all")
        if not prompts:
            return []
        self._check_length(max(len(p) + n for p, n in zip(prompts, limits, strict=True)))
        rule = stop if isinstance(stop, Stop) else Stop()
        ask = partial(Request, stop=rule, sampling=sampling or Sampling(), frozen=frozen)
        requests = [
            ask(prompt=tuple(prompt), seed=seed, max_tokens=limit, constraint=constraint)
            for prompt, seed, limit, constraint in zip_longest(prompts, seeds, limits, constraints)
        ]
        samples = self._draw_on_sampler(requests) if isinstance(stop, Stop) else None
        if samples is None:
            ends = partial(stop.is_met, decode=self.chat.decode) if isinstance(stop, Stop) else stop
            samples = self._draw_here(requests, ends, cache)
        unshared = sum(map(len, prompts)) + sum(len(s.tokens) - 1 for s in samples)
        self.tokens["inference"].unshared += unshared
        return samples

    def _draw_on_sampler(self, requests: Sequence[Request]) -> list[Sample] | None:
        """``None`` if there is no sampler, or it cannot do all that the requests ask."""
        if self._sampler is None:
            return None
        lacks_base = requests[0].frozen and self._has_trained_base
        if lacks_base or not all(map(self._sampler.sampler.accepts, requests)):
            message = "the sampler cannot follow some requests, so the model draws those itself"
            warnings.warn(message, ActPRMWarning, stacklevel=2)
            return None
        samples = self._sampler.sample(self, self._score_apart, requests)
        read = sum(map(len, {request.prompt for request in requests}))
        self.tokens["inference"].computed += read + sum(len(s.tokens) - 1 for s in samples)
        return samples

    def _draw_here(
        self, requests: Sequence[Request], stop: Callable[[Sequence[int]], bool], cache: str
    ) -> list[Sample]:
        learner, drawn = self._pick(frozen=requests[0].frozen), dict[int, Sample]()
        engine = learner if isinstance(learner, TreeEngine) else PlainEngine(learner.model)
        prompts, limits = [r.prompt for r in requests], [r.max_tokens for r in requests]
        for part in self.memory.cache_parts(prompts, limits):
            decoding = engine.decode([prompts[i] for i in part], self.tokens["inference"], cache)
            with self._precision():
                found = local.sample(decoding, [requests[i] for i in part], stop)
            drawn |= zip(part, found, strict=True)
        return [drawn[index] for index in range(len(requests))]

    @torch.no_grad()
    @memory.out_of_memory_hint(memory.CACHES)
    def score(
        self, spans: Sequence[Span], *, frozen: bool = False, cache: str = "state"
    ) -> list[Tensor]:
        """Each span's token log-probs, through the cache and without gradients."""
        if not spans:
            return []
        engine, count = self._pick(frozen=frozen), self._count(spans, "inference")
        scores: dict[int, Scores] = {}
        for part in self.memory.cache_parts(
            [s.prompt for s in spans], [len(s.tokens) for s in spans]
        ):
            own = [spans[index] for index in part]
            with self._precision():
                found = score_spans(own, [engine.cached(own, count, cache)], [engine])
            scores |= zip(part, found, strict=True)
        return [scores[index].log_probs for index in range(len(spans))]

    @memory.out_of_memory_hint(memory.GRAPH)
    def forward(
        self, spans: Sequence[Span], *, kl: bool | Learner = False, entropy: bool = False
    ) -> list[Scores]:
        """Each span's token ``log_probs`` with gradients, from one pass over their prefix tree.

        Args:
            spans: what to score.
            kl: also gives the exact KL at every token: to the base model, or to a :meth:`snapshot`.
            entropy: also gives the entropy at every token.
        """
        if not spans:
            return []
        if torch.is_grad_enabled():
            self._engine.forget()  # The coming update will void it, and the graph needs the room.
        engines = self._engines(kl)
        with self._precision():
            passes = [self._packed(engine, spans) for engine in engines]
        return self._scores(spans, passes, engines, entropy)

    @memory.out_of_memory_hint(memory.GRAPH)
    def backward(
        self,
        groups: Sequence[Sequence[Span]],
        loss: Callable[[list[int], list[Scores]], Tensor],
        *,
        kl: bool | Learner = False,
        entropy: bool = False,
    ) -> None:
        """Add the gradient of a sum over groups of spans, ``tree_tokens`` tokens at a time.

        Args:
            groups: the spans whose scores one term of the sum needs together.
            loss: given the indices of some groups and the scores of all their spans, in order,
                returns the sum of their terms. Every group is in one call.
            kl: as in a call of the model.
            entropy: likewise.
        """
        engines, spans = self._engines(kl), [span for group in groups for span in group]
        if not spans:
            return
        starts = list(accumulate(map(len, groups), initial=0))
        # On a tree, a reference reads all the spans at once. A plain pass would hold their logits.
        with self._precision():
            ahead = [self._packed(e, spans) for e in engines[1:] if isinstance(e, TreeEngine)]

        def part(members: list[int], own: Features) -> Tensor:
            chosen = [i for member in members for i in range(starts[member], starts[member + 1])]
            read = [spans[i] for i in chosen]
            rest = [each._replace(rows=[each.rows[i] for i in chosen]) for each in ahead]
            with self._precision():
                rest = rest or [self._packed(engine, read) for engine in engines[1:]]
            return loss(members, self._scores(read, [own, *rest], engines, entropy))

        self._pick(frozen=False)  # It drops a cache of other weights.
        count = self._count(spans, "training")
        self._engine.backward(groups, part, count, self.tree_tokens, self._precision)

    def _engines(self, kl: bool | Learner) -> list[Learner]:
        """The policy's, and that of any reference."""
        if kl is False:
            return [self._engine]
        return [self._engine, self._pick(frozen=True) if kl is True else kl]

    def _packed(self, engine: Learner, spans: Sequence[Span]) -> Features:
        with torch.set_grad_enabled(torch.is_grad_enabled() and engine is self._engine):
            return engine.packed(spans, self._count(spans, "training"), self.tree_tokens)

    def _scores(
        self, spans: Sequence[Span], passes: list[Features], engines: list[Learner], entropy: bool
    ) -> list[Scores]:
        with self._precision():
            return score_spans(spans, passes, engines, entropy=entropy)
