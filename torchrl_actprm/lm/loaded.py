"""A language model's weights: the adapter, its version, the frozen base, and saving."""

import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeAlias

import torch
from peft import LoraConfig, PeftModel
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from torchrl_actprm._errors import ActPRMError, ActPRMWarning, check_range
from torchrl_actprm._files import PathLike, write_folder
from torchrl_actprm.data.context import Context
from torchrl_actprm.lm import adapters, bases, folders, memory, weights
from torchrl_actprm.lm.engine.base import Learner
from torchrl_actprm.lm.engine.llama import is_llama_like
from torchrl_actprm.lm.engine.plain import PlainEngine
from torchrl_actprm.lm.engine.support import enable_tree, keep_soft_cap
from torchrl_actprm.lm.engine.tree_engine import TreeEngine
from torchrl_actprm.lm.spans import TokenCount

Lora: TypeAlias = int | LoraConfig | PathLike
_WORTH_COMPILING = {"cpu": 1e13, "cuda": 3e15}  # Tokens times parameters.


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def _for_reading(model: PreTrainedModel, lora: Lora) -> PreTrainedModel:
    """The model with any saved adapter in it, and nothing to train."""
    if not isinstance(lora, int | LoraConfig):
        is_quantized = getattr(model, "is_quantized", False)  # Merging would round it away.
        (adapters.load if is_quantized else adapters.merge)(model, lora)
    return model.requires_grad_(False)


class LoadedModel(nn.Module):
    """The part of ``LanguageModel`` that holds the weights, and an engine for each set of them."""

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        *,
        lora: Lora = 16,
        context: Context | None = None,
        share_prefixes: bool = True,
        tree_tokens: int | None = None,
        autocast: bool = False,
        frozen: bool = False,
        learner: Callable[[PreTrainedModel], Learner] | None = None,
        cuda_graphs: bool = False,
        optional_thoughts: bool = False,
    ) -> None:
        super().__init__()
        if isinstance(model, PeftModel):
            raise ActPRMError("pass the base model, and the adapter's folder as lora")
        check_range("lora", lora if isinstance(lora, int) else None, 0)
        check_range("tree_tokens", tree_tokens, 1)
        if cuda_graphs and model.device.type != "cuda":
            raise ActPRMError("CUDA graphs need a GPU")
        if lora == 0 and not frozen and getattr(model, "is_quantized", False):
            raise ActPRMError("quantized weights cannot be trained; give a LoRA rank above 0")
        context = Context() if context is None else context
        self.chat = folders.chat_of(model, tokenizer, context, optional_thoughts=optional_thoughts)
        self.hidden_size: int = model.get_output_embeddings().weight.shape[1]
        self.tokens = {"inference": TokenCount(), "training": TokenCount()}
        self.longest, self._autocast = 0, autocast
        self.folder: Path | None = None
        self._saved = folders.ModelMetadata(base=model.name_or_path)
        self._stored_vocab_size: int | None = None
        costs = memory.TokenCosts.of(model.config, model.dtype)
        self.memory = memory.MemoryBudget(costs, model.device, _bytes(model.parameters()))

        keep_soft_cap(model)
        shares = share_prefixes and learner is None
        own = shares and is_llama_like(model)
        own = own and enable_tree(model.eval(), self.chat.max_tokens, own_decoder=True) is None
        self.shares_prefixes = own or (shares and self._enable_tree(model))
        on_tree = partial(TreeEngine, memory=self.memory, cuda_graphs=cuda_graphs, own_decoder=own)
        self._new_engine = learner or (on_tree if self.shares_prefixes else PlainEngine)
        self._engine: Learner = self._new_engine(model)
        self._base: PreTrainedModel | None = None
        self._base_engine: Learner | None = None
        self._adapter_version: int | None = None  # Only if our rules chose the adapter's layers.
        self._adopt(_for_reading(model, lora) if frozen else self._for_training(model, lora))
        self.tree_tokens = self.memory.tree_tokens if tree_tokens is None else tree_tokens

    def _enable_tree(self, model: PreTrainedModel) -> bool:
        if (obstacle := enable_tree(model.eval(), self.chat.max_tokens)) is not None:
            message = f"{type(model).__name__} shares no prefixes, and so is slow, as {obstacle}"
            warnings.warn(message, ActPRMWarning, stacklevel=3)
        return obstacle is None

    def _for_training(self, model: PreTrainedModel, lora: Lora) -> PreTrainedModel | PeftModel:
        if lora == 0:
            return model.requires_grad_(True)
        self._set_base(weights.frozen_copy(model.requires_grad_(False)))
        if isinstance(lora, int):
            self._adapter_version = adapters.ADAPTER_VERSION
            return adapters.add(model, adapters.usual_config(model, lora, self.chat.reply_markup))
        if isinstance(lora, LoraConfig):
            return adapters.add(model, lora)
        return adapters.load(model, lora, trainable=True)

    def _adopt(self, model: PreTrainedModel | PeftModel) -> None:
        self.model: Any = model
        self.eval()
        self.forget()
        if isinstance(self._engine, TreeEngine):
            self._engine.decoder()  # It joins weights, which is best done before memory is in use.
        self._trainable = [p for p in model.parameters() if p.requires_grad]
        self._version, self._checksums = 0, weights.checksums(self._trainable)
        self.memory.weights = _bytes(self.parameters())
        self.memory.trained = _bytes(self._trainable)

    def _note_source(self, source: str, saved: folders.ModelMetadata) -> None:
        """Take on what the folder records beside the weights."""
        self.folder = Path(source).resolve() if Path(source).is_dir() else None
        self.chat.use_forms(saved.forms_version)
        self._stored_vocab_size = self.model.config.get_text_config().vocab_size
        self._saved = replace(saved, base=saved.base or self.model.name_or_path)
        if self._has_trained_base:
            self._base = self._base_engine = None

    @property
    def _has_trained_base(self) -> bool:
        """Whether the weights that were loaded are not those from which all training began."""
        return self._saved.base != self.model.name_or_path

    def restore_rules(self, description: Mapping[str, Any]) -> None:
        """Take the chat forms, and the adapted layers, with which a run that resumes began.

        Args:
            description: what :meth:`describe` gave then.
        """
        self.chat.use_forms(description.get("forms_version", 1))
        version = description.get("adapter_version", 2 if "forms_version" in description else 1)
        if self._adapter_version is None or version in (None, self._adapter_version):
            return
        rank = self.model.active_peft_config.r
        usual = partial(adapters.usual_config, self._unadapted(), rank, self.chat.reply_markup)
        if (config := usual(version)) != usual(self._adapter_version):
            self._adopt(adapters.add(self.model.unload(), config))
        self._adapter_version = version

    def _unadapted(self) -> PreTrainedModel:
        """The model under the adapter. It shares its weights with this one."""
        return weights.frozen_copy(self.model).unload()

    def save(self, folder: PathLike) -> None:
        """Write the adapter, or the whole model, with the tokenizer and the context."""
        chat = self.chat
        saved = replace(
            self._saved,
            context=chat.context,
            optional_thoughts=chat.optional_thoughts,
            quoting=chat.quoting,
            forms_version=chat.forms_version,
        )
        if not self.has_adapter:
            self.model.save_pretrained(str(folder))
        else:
            self.save_adapter(folder)
            if self._has_trained_base:
                kept = Path(folder, bases.KEPT_BASE).resolve()
                saved = replace(saved, base_fingerprint=self._store_base(kept))
            else:  # The adapter's own config names the base, and is the one place to change it.
                saved = replace(saved, base="")
        chat.tokenizer.save_pretrained(str(folder))
        folders.write_settings(Path(folder), saved)

    def save_adapter(self, folder: PathLike) -> None:
        """Write only peft's files of the adapter, for a server that holds the base model."""
        adapters.save(self.model, folder, self._stored_vocab_size)

    def _store_base(self, folder: Path) -> str:
        """Put the weights under the adapter into a folder. Returns their fingerprint."""
        source, expected = Path(self.model.name_or_path), self._saved.base_fingerprint
        if source == folder:
            return expected
        if source.is_dir() and bases.stored_fingerprint(source) == expected:
            bases.link_model(source, folder)
            return expected
        model = self._unadapted()  # Its folder was replaced while this adapter was in training.
        if self._saved.quantize != "none":
            model = model.dequantize()
        with write_folder(folder) as new:
            model.save_pretrained(new)
            self.chat.tokenizer.save_pretrained(new)
            folders.write_settings(new, replace(self._saved, quantize="none", base_fingerprint=""))
        return bases.stored_fingerprint(folder)

    @property
    def has_adapter(self) -> bool:
        """Whether an adapter is trained, and not all the weights."""
        return isinstance(self.model, PeftModel)

    def describe(self) -> dict[str, Any]:
        """What a run records of its model."""
        adapter = self.model.active_peft_config if self.has_adapter else None
        return {
            "base": self._saved.base,
            "lora_rank": getattr(adapter, "r", 0),
            "device": str(self.model.device),
            "dtype": str(torch.bfloat16 if self._autocast else self.model.dtype),
            "quantize": self._saved.quantize,
            "shares_prefixes": self.shares_prefixes,
            "tree_tokens": self.tree_tokens,
            "context": asdict(self.chat.context),
            "template": self.chat.forms,
            "forms_version": self.chat.forms_version,
            "adapter_version": self._adapter_version,
        }

    def fingerprint(self) -> str:
        """Name the weights as they are now, base and adapter, by their content.

        It is the same on any device, in fp32 and bf16, and with or without an untrained adapter.
        A ``frozen`` model's adapter is merged into its base, which gives other weights.
        """
        return weights.fingerprint_of([dict(self.model.named_parameters())])

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.forget()  # A cache on another device or in another dtype is of no use.
        return super()._apply(fn, recurse)

    def trainable_parameters(self) -> list[nn.Parameter]:
        """What to give the optimizer."""
        return list(self._trainable)

    @property
    def version(self) -> int:
        """Counts the changes of the trainable weights, however made. A change empties the cache."""
        if (checksums := weights.checksums(self._trainable)) != self._checksums:
            self._version, self._checksums = self._version + 1, checksums
            self._engine.forget()
        return self._version

    @version.setter
    def version(self, version: int) -> None:
        """A worker that has copied the learner's weights takes over their number."""
        self._version, self._checksums = version, weights.checksums(self._trainable)
        self.forget()

    def forget(self) -> None:
        """Free the caches. What is cached changes rounding, so a run does this at every update."""
        self._engine.forget()
        if self._base_engine is not None:
            self._base_engine.forget()

    def compile(self) -> None:
        """From now on, run a model of the Llama family with ``torch.compile``. Others stay as is.

        A run calls this itself where it :meth:`pays_to_compile`. Only rounding changes.
        """
        if isinstance(self._engine, TreeEngine):
            self._engine.compiled = True

    def pays_to_compile(self, tokens: float) -> bool:
        """Whether computing so many tokens takes some minutes, and so repays the compiler's time.

        Args:
            tokens: those that are still to be computed.
        """
        work = _WORTH_COMPILING.get(self.model.device.type, math.inf)
        return tokens * self.model.num_parameters() >= work

    def _set_base(self, base: PreTrainedModel) -> Learner:
        self._base, self._base_engine = base, self._new_engine(base)
        self.memory.weights = _bytes(self.parameters())
        return self._base_engine

    def keep_base(self) -> None:
        """Keep the base model for ``frozen`` calls and the KL. Free under LoRA, else a copy."""
        self._pick(frozen=True)

    def snapshot(self) -> Learner:
        """Today's policy, frozen, as a reference for ``kl``. It copies only what is trained."""
        inner = self.model.get_base_model() if self.has_adapter else self.model
        return self._new_engine(weights.frozen_copy(inner))

    def _pick(self, *, frozen: bool) -> Learner:
        if frozen and self._base_engine is not None:
            return self._base_engine
        version = self.version
        if not frozen:
            return self._engine
        if self._has_trained_base:
            base, _ = folders.load(
                self._saved.base, self.model.dtype, self.model.device, self._saved.quantize
            )
            if self.shares_prefixes:
                enable_tree(base, self.chat.max_tokens)
            return self._set_base(base.eval().requires_grad_(False))
        if version > 0:
            raise ActPRMError("training has overwritten the base model; call keep_base() before it")
        return self._set_base(weights.frozen_copy(self.model))

    def _precision(self) -> AbstractContextManager[object]:
        return torch.autocast(self.model.device.type, torch.bfloat16, enabled=self._autocast)
