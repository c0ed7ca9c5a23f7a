"""A causal LM that samples, scores and trains on token ids, computing each distinct token once."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any, Self

import torch
from peft import LoraConfig, PeftModel
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from torchrl_actprm._choices import Quantize
from torchrl_actprm._errors import ActPRMError, ActPRMWarning, check_range
from torchrl_actprm.data.context import Context
from torchrl_actprm.data.files import PathLike
from torchrl_actprm.data.reply import Tokens
from torchrl_actprm.lm import folders, integrity, memory, weights
from torchrl_actprm.lm.chat.encoding import Chat
from torchrl_actprm.lm.engine import fused, linear, tree
from torchrl_actprm.lm.engine.base import Engine, Features
from torchrl_actprm.lm.engine.logits import score_spans
from torchrl_actprm.lm.engine.plain import PlainEngine
from torchrl_actprm.lm.engine.sampling import sample
from torchrl_actprm.lm.engine.support import enable_tree, keep_soft_cap
from torchrl_actprm.lm.engine.tree_engine import TreeEngine
from torchrl_actprm.lm.spans import Sample, Sampling, Scores, Span, TokenCount


class LanguageModel(nn.Module):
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
        engine: given a transformers model, makes an :class:`Engine` of your own to run it.
        cuda_graphs: whether to replay decoding steps as CUDA graphs, on a GPU.

    Attributes:
        chat: renders conversations as token ids.
        tokens: the ``computed`` and ``unshared`` tokens so far, for ``"inference"`` and
            ``"training"``.
        hidden_size: the width of the last hidden state.
        memory: how many tokens fit beside the weights.
        longest: the most tokens of any sequence so far.
        folder: the local folder that it was loaded from, if any.

    Examples:
        >>> lm = LanguageModel.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> prompt = lm.chat.prompt(Conversation((Message("user", "Say yes."),)))
        >>> yes, no = (lm.chat.action_tokens(Message("assistant", a)) for a in ("Yes.", "No."))
        >>> yes_log_probs, no_log_probs = lm.score([Span(prompt, yes), Span(prompt, no)])
        >>> len(yes_log_probs) == len(yes)
        True
    """

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        *,
        lora: int | LoraConfig | PathLike = 16,
        context: Context | None = None,
        share_prefixes: bool = True,
        tree_tokens: int | None = None,
        autocast: bool = False,
        frozen: bool = False,
        engine: Callable[[PreTrainedModel], Engine] | None = None,
        cuda_graphs: bool = False,
    ) -> None:
        super().__init__()
        if isinstance(model, PeftModel):
            raise ActPRMError("pass the base model, and the adapter's folder as lora")
        check_range("lora", lora if isinstance(lora, int) else None, 0)
        check_range("tree_tokens", tree_tokens, 1)
        context = Context() if context is None else context
        config = model.config.get_text_config()
        limit = folders.context_limit(config)
        check_range("max_tokens for this model", context.max_tokens, 1, limit)
        self.hidden_size: int = model.get_output_embeddings().weight.shape[1]
        max_tokens = limit if context.max_tokens is None else context.max_tokens
        ends = model.generation_config.eos_token_id
        self.chat = Chat(
            tokenizer,
            context,
            max_tokens=max_tokens,
            vocab_size=config.vocab_size,
            end_tokens=[ends] if isinstance(ends, int) else ends or (),
        )
        self.tokens = {"inference": TokenCount(), "training": TokenCount()}
        self.memory = memory.MemoryBudget.of(config, model.dtype, model.device)
        self.tree_tokens = self.memory.tree_tokens if tree_tokens is None else tree_tokens
        self._autocast, self.longest = autocast, 0
        self._has_usual_adapter = isinstance(lora, int) and lora > 0 and not frozen
        self._quantize: Quantize = "none"
        if cuda_graphs and model.device.type != "cuda":
            raise ActPRMError("CUDA graphs need a GPU")
        if lora == 0 and not frozen and getattr(model, "is_quantized", False):
            raise ActPRMError("quantized weights cannot be trained; give a LoRA rank above 0")

        keep_soft_cap(model)
        share_prefixes &= engine is None
        if share_prefixes and (obstacle := enable_tree(model.eval(), max_tokens)) is not None:
            message = f"{type(model).__name__} shares no prefixes, and so is slow, as {obstacle}"
            warnings.warn(message, ActPRMWarning, stacklevel=2)
            share_prefixes = False
        self.shares_prefixes = share_prefixes
        on_tree = partial(TreeEngine, memory=self.memory, cuda_graphs=cuda_graphs)
        self._new_engine = engine or (on_tree if share_prefixes else PlainEngine)
        self._engine: Engine = self._new_engine(model)
        self.folder: Path | None = None
        self._origin: str = model.name_or_path
        self._loaded_vocab_size: int | None = None
        self._base: PreTrainedModel | None = None
        self._base_engine: Engine | None = None
        if frozen:
            if not isinstance(lora, int | LoraConfig):
                adapted = PeftModel.from_pretrained(model, lora)
                if not getattr(model, "is_quantized", False):  # Merging would round it away.
                    adapted.merge_and_unload()
            self.model = model.requires_grad_(False)
        elif lora == 0:
            self.model = model.requires_grad_(True)
        else:
            self._set_base(weights.frozen_copy(model.requires_grad_(False)))
            if isinstance(lora, int | LoraConfig):
                self.model = weights.add_lora(model, lora)
            else:
                with integrity.loading_adapter(lora):
                    self.model = PeftModel.from_pretrained(model, lora, is_trainable=True)
        if not frozen:  # A teacher mostly reads prompts, for which the stored layout is as fast.
            linear.lay_out_frozen(model.base_model)
        self._note_weights()

    def _note_weights(self) -> None:
        if self.shares_prefixes:
            fused.fuse(self.eval())
        self.eval()
        self._trainable = [p for p in self.model.parameters() if p.requires_grad]
        self._version, self._fingerprint = 0, weights.fingerprint(self._trainable)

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
        engine: Callable[[PreTrainedModel], Engine] | None = None,
        cuda_graphs: bool = False,
        quantize: Quantize | None = None,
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
            engine: as in the constructor.
            cuda_graphs: as in the constructor.
            quantize: store the frozen weights as ``"nf4"`` or ``"int8"``, with the ``quantize``
                extra. By default, as they were when an adapter was trained, or ``"none"``.
        """
        source, device = str(source), folders.pick_device(device)
        dtype = folders.pick_dtype(precision, device)
        adapter = source if folders.is_adapter(source) else lora
        autocast = adapter == 0 and dtype == torch.bfloat16 and not frozen
        saved = folders.read_settings(source)
        quantize = saved.quantize if quantize is None else quantize
        lm = cls(
            *folders.load(source, torch.float32 if autocast else dtype, device, quantize),
            lora=adapter,
            context=saved.context if context is None else context,
            share_prefixes=share_prefixes,
            tree_tokens=tree_tokens,
            autocast=autocast,
            frozen=frozen,
            engine=engine,
            cuda_graphs=cuda_graphs,
        )
        lm._quantize = quantize
        lm.chat.optional_thoughts = saved.optional_thoughts
        lm.chat.use_forms(saved.forms_version)
        lm.folder = Path(source).resolve() if Path(source).is_dir() else None
        lm._loaded_vocab_size = lm.model.config.get_text_config().vocab_size
        if saved.base:
            lm._origin = saved.base
        if lm._origin != lm.model.name_or_path:  # These weights were trained, so they are no base.
            lm._base = lm._base_engine = None
        return lm

    def save(self, folder: PathLike) -> None:
        """Write the adapter, or the whole model, with the tokenizer and the context."""
        weights.save(self.model, str(folder), self._loaded_vocab_size)
        self.chat.tokenizer.save_pretrained(str(folder))
        chat = self.chat
        saved = folders.ModelMetadata(
            chat.context, self._origin, chat.optional_thoughts, chat.forms_version, self._quantize
        )
        folders.write_settings(Path(folder), saved)

    @property
    def has_adapter(self) -> bool:
        """Whether an adapter is trained, and not all the weights."""
        return isinstance(self.model, PeftModel)

    def adapt_every_tower(self) -> None:
        """Replace a new adapter by one that covers a vision tower too, as version 0.1.0's did."""
        if self._has_usual_adapter and (config := self.model.active_peft_config).exclude_modules:
            self.model = weights.add_lora(self.model.unload(), config.r, towers=True)
            self._note_weights()

    def describe(self) -> dict[str, Any]:
        """What a run records of its model."""
        adapter = self.model.active_peft_config if self.has_adapter else None
        return {
            "base": self._origin,
            "lora_rank": getattr(adapter, "r", 0),
            "device": str(self.model.device),
            "dtype": str(torch.bfloat16 if self._autocast else self.model.dtype),
            "quantize": self._quantize,
            "shares_prefixes": self.shares_prefixes,
            "tree_tokens": self.tree_tokens,
            "context": asdict(self.chat.context),
            "template": self.chat.forms,
            "forms_version": self.chat.forms_version,
        }

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        for engine in filter(None, (self._engine, self._base_engine)):
            engine.forget()  # A cache on another device or in another dtype is of no use.
        return super()._apply(fn, recurse)

    def trainable_parameters(self) -> list[nn.Parameter]:
        """What to give the optimizer."""
        return list(self._trainable)

    @property
    def version(self) -> int:
        """Counts the changes of the trainable weights, however made. A change empties the cache."""
        if (fingerprint := weights.fingerprint(self._trainable)) != self._fingerprint:
            self._version, self._fingerprint = self._version + 1, fingerprint
            self._engine.forget()
        return self._version

    @version.setter
    def version(self, version: int) -> None:
        """A worker that has copied the learner's weights takes over their number."""
        self._version, self._fingerprint = version, weights.fingerprint(self._trainable)
        self._engine.forget()

    def forget(self) -> None:
        """Free the caches, but for that of frozen hindsight proposals, which no update voids."""
        self._engine.forget()
        if self._base_engine is not None:
            self._base_engine.forget(keep="hindsight")

    def _set_base(self, base: PreTrainedModel) -> Engine:
        self._base, self._base_engine = base, self._new_engine(base)
        return self._base_engine

    def keep_base(self) -> None:
        """Keep the base model for ``frozen`` calls and the KL. Free under LoRA, else a copy."""
        self._pick(frozen=True)

    def snapshot(self) -> Engine:
        """Today's policy, frozen, as a reference for ``kl``. It copies only what is trained."""
        inner = self.model.get_base_model() if self.has_adapter else self.model
        return self._new_engine(weights.frozen_copy(inner))

    def _pick(self, *, frozen: bool) -> Engine:
        if frozen and self._base_engine is not None:
            return self._base_engine
        version = self.version
        if not frozen:
            return self._engine
        if self._origin != self.model.name_or_path:
            base, _ = folders.load(
                self._origin, self.model.dtype, self.model.device, self._quantize
            )
            if self.shares_prefixes:
                enable_tree(base, self.chat.max_tokens)
            return self._set_base(base.eval().requires_grad_(False))
        if version > 0:
            raise ActPRMError("training has overwritten the base model; call keep_base() before it")
        return self._set_base(weights.frozen_copy(self.model))

    def _precision(self) -> AbstractContextManager[object]:
        return torch.autocast(self.model.device.type, torch.bfloat16, enabled=self._autocast)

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
    @memory.advising(memory.CACHES)
    def generate(
        self,
        prompts: Sequence[Tokens],
        *,
        seeds: Sequence[int],
        max_tokens: int,
        stop: Callable[[Sequence[int]], bool],
        sampling: Sampling | None = None,
        frozen: bool = False,
        cache: str = "state",
    ) -> list[Sample]:
        """Continue each prompt. Repeat a prompt to draw several branches of it.

        Args:
            prompts: token ids.
            seeds: one a prompt. A sample depends on its own prompt and seed alone.
            max_tokens: the most tokens to draw for one.
            stop: given the tokens drawn so far, says whether to end there.
            sampling: the distribution to draw from.
            frozen: whether the base model draws.
            cache: which cache to use. Each keeps the sequences of its last call.
        """
        check_range("max_tokens", max_tokens, 1)
        if len(seeds) != len(prompts) or not all(prompts):
            raise ActPRMError("each prompt needs one seed and at least one token")
        if not prompts:
            return []
        self._check_length(max(map(len, prompts)) + max_tokens)
        count = self.tokens["inference"]
        engine, drawn = self._pick(frozen=frozen), dict[int, Sample]()
        rule = {"max_tokens": max_tokens, "stop": stop, "sampling": sampling or Sampling()}
        for part in self.memory.cache_parts(prompts, [max_tokens] * len(prompts)):
            decoding = engine.decode([prompts[i] for i in part], count, cache)
            with self._precision(), fused.casting_once():
                drawn |= zip(part, sample(decoding, [seeds[i] for i in part], **rule), strict=True)  # type: ignore[arg-type]
        samples = [drawn[index] for index in range(len(prompts))]
        count.unshared += sum(map(len, prompts)) + sum(len(s.tokens) - 1 for s in samples)
        return samples

    @torch.no_grad()
    @memory.advising(memory.CACHES)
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

    def split(self, spans: Sequence[Span], *, extra: Sequence[int] = ()) -> list[list[int]]:
        """Indices of the spans, in microbatches of about ``tree_tokens`` that share the most.

        ``extra`` has, for each span, the tokens of any side branches that will go with it. This
        is for a loop that calls the model itself; :meth:`backward` repeats no prefix.
        """
        if self.shares_prefixes:
            return tree.split([span.inputs for span in spans], self.tree_tokens, extra)
        return [[index] for index in range(len(spans))]

    @memory.advising(memory.GRAPH)
    def forward(
        self, spans: Sequence[Span], *, kl: bool | Engine = False, entropy: bool = False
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

    @memory.advising(memory.GRAPH)
    def backward(
        self,
        groups: Sequence[Sequence[Span]],
        loss: Callable[[list[int], list[Scores]], Tensor],
        *,
        kl: bool | Engine = False,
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
        if not (spans and isinstance(self._engine, TreeEngine)):
            for index, group in enumerate(groups):
                loss([index], self(group, kl=kl, entropy=entropy)).backward()
            return
        with torch.no_grad(), self._precision():
            others = [self._packed(engine, spans) for engine in engines[1:]]
        starts = list(accumulate(map(len, groups), initial=0))

        def part(members: list[int], own: Features) -> Tensor:
            chosen = [i for member in members for i in range(starts[member], starts[member + 1])]
            rest = [each._replace(rows=[each.rows[i] for i in chosen]) for each in others]
            scores = self._scores([spans[i] for i in chosen], [own, *rest], engines, entropy)
            return loss(members, scores)

        self._pick(frozen=False)  # It drops a cache of other weights.
        count = self._count(spans, "training")
        self._engine.backward(groups, part, count, self.tree_tokens, self._precision)

    def _engines(self, kl: bool | Engine) -> list[Engine]:
        """The policy's, and that of any reference."""
        if kl is False:
            return [self._engine]
        return [self._engine, self._pick(frozen=True) if kl is True else kl]

    def _packed(self, engine: Engine, spans: Sequence[Span]) -> Features:
        with torch.set_grad_enabled(torch.is_grad_enabled() and engine is self._engine):
            return engine.packed(spans, self._count(spans, "training"), self.tree_tokens)

    def _scores(
        self, spans: Sequence[Span], passes: list[Features], engines: list[Engine], entropy: bool
    ) -> list[Scores]:
        with self._precision():
            return score_spans(spans, passes, engines, entropy=entropy)
