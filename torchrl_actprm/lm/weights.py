"""Adapters, frozen copies of a model, and noticing that weights have changed."""

import copy
import re
from collections.abc import Sequence

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from torchrl_actprm._errors import ActPRMError


def _other_towers(model: PreTrainedModel) -> str | None:
    """A pattern for the modules outside the text decoder, if the model reads more than text."""
    if model.config.get_text_config() is model.config:
        return None
    decoder = next(name for name, module in model.named_modules() if module is model.get_decoder())
    return rf"(?!{re.escape(decoder)}\.).*"


def add_lora(model: PreTrainedModel, lora: int | LoraConfig, *, towers: bool = False) -> PeftModel:
    """A rank means that rank on the text decoder's linear layers, with alpha twice the rank.

    With ``towers``, those of a vision or audio tower are adapted too.
    """
    if isinstance(lora, int):
        lora = LoraConfig(
            r=lora,
            lora_alpha=2 * lora,
            target_modules="all-linear",
            exclude_modules=None if towers else _other_towers(model),
            task_type="CAUSAL_LM",
            fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        )
    try:
        return get_peft_model(model, lora)
    except ValueError as error:
        raise ActPRMError(f"cannot add LoRA ({error}); give a LoraConfig, or rank 0") from error


def save(model: PreTrainedModel | PeftModel, folder: str, base_vocab_size: int | None) -> None:
    """Write a model or its adapter. ``base_vocab_size`` is that of the stored base, if known."""
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    adapted = any(isinstance(layer, BaseTunerLayer) for layer in layers)
    same_size = model.config.get_text_config().vocab_size == base_vocab_size
    if isinstance(model, PeftModel) and same_size and not adapted:
        # Unless it is told, peft asks the hub at every save whether the embeddings were resized.
        model.save_pretrained(folder, save_embedding_layers=False)
    else:
        model.save_pretrained(folder)


def frozen_copy(model: PreTrainedModel) -> PreTrainedModel:
    """A frozen copy that shares what isn't trained. No later update or adapter shows in it."""
    shared = {id(p): p for p in model.parameters() if not p.requires_grad}
    shared |= {id(buffer): buffer for buffer in model.buffers()} if shared else {}
    for layer in model.modules():  # An int8 layer holds its weights outside its parameters too.
        state = getattr(layer, "state", None)
        shared |= {
            id(kept): kept
            for name in ("CB", "SCB")
            if (kept := getattr(state, name, None)) is not None
        }
    return copy.deepcopy(model, shared).requires_grad_(False)


def unshared(copied: nn.Module, original: nn.Module) -> list[Tensor]:
    """The weights that a frozen copy does not share with its original."""
    shared = set(map(id, original.parameters()))
    return [parameter for parameter in copied.parameters() if id(parameter) not in shared]


def fingerprint(parameters: Sequence[Tensor]) -> list[int]:
    """Checksums of each tensor's bits: of all of them, and of a third, which notices a reordering.

    A tensor's version counter misses writes through ``.data`` and from other processes. The words
    have 64 bits because halving every float of a tensor can leave a 32-bit sum as it was.
    """
    sums = []
    for parameter in parameters:
        raw = parameter.detach().reshape(-1).view(torch.uint8)
        aligned = len(raw) % 8 == 0 and raw.storage_offset() % 8 == 0
        words = raw.view(torch.int64) if aligned else raw
        sums += [words.sum(), words[::3].sum()]
    return torch.stack(sums).tolist() if sums else []
