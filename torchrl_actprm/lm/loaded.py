"""A language model's weights: the adapter, its version, the frozen base, and saving."""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from peft import LoraConfig, PeftModel
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from torchrl_actprm._choices import Quantize
from torchrl_actprm._errors import ActPRMError, ActPRMWarning, check_range
from torchrl_actprm._files import PathLike
from torchrl_actprm.data.context import Context
from torchrl_actprm.lm import folders, integrity, memory, weights
from torchrl_actprm.lm.chat.encoding import Chat
from torchrl_actprm.lm.engine import fused, linear
from torchrl_actprm.lm.engine.base import Engine
from torchrl_actprm.lm.engine.plain import PlainEngine
from torchrl_actprm.lm.engine.support import enable_tree, keep_soft_cap
from torchrl_actprm.lm.engine.tree_engine import TreeEngine
from torchrl_actprm.lm.fingerprints import fingerprint_of
from torchrl_actprm.lm.spans import TokenCount


class LoadedModel(nn.Module):
    """The part of ``LanguageModel`` that holds the weights, and an engine for each set of them."""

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
        size = sum(parameter.nbytes for parameter in model.parameters())
        self.memory = memory.MemoryBudget.of(config, model.dtype, model.device, size)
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

    def fingerprint(self) -> str:
        """Name the weights as they are now, base and adapter, by their content.

        It is the same on any device, in fp32 and bf16, and with or without an untrained adapter.
        A ``frozen`` model's adapter is merged into its base, which gives other weights.
        """
        return fingerprint_of([dict(self.model.named_parameters())])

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
