"""LoRA adapters: which layers a new one covers, and loading, merging and saving one."""

import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm._files import PathLike
from torchrl_actprm.lm.integrity import ADAPTER_CONFIG, check_files

# Of the rules in usual_config. A resumed run needs the layers that it began with.
ADAPTER_VERSION = 3
# As a share of a row's length. In SmolLM2, <|im_end|> is 0.014 from its nearest neighbour before
# chat training, and 0.14 after it.
_TWIN_DISTANCE = 0.05
_ROWS_AT_ONCE = 4096


@torch.no_grad()
def _has_untrained_row(head: Tensor, tokens: Iterable[int]) -> bool:
    """Tokens that training never saw get all but the same row, so no hidden state can pick one."""
    rows = head[[token for token in tokens if token < len(head)]].float()
    distances = [torch.cdist(rows, part.float()) for part in head.split(_ROWS_AT_ONCE)]
    is_near = torch.cat(distances, 1) <= _TWIN_DISTANCE * rows.norm(dim=1, keepdim=True)
    return bool((is_near.sum(1) > 1).any())


def usual_config(
    model: PreTrainedModel, rank: int, markup: Iterable[int], version: int = ADAPTER_VERSION
) -> LoraConfig:
    """LoRA on the text decoder's linear layers and experts, with alpha twice the rank.

    Args:
        model: a model without an adapter.
        rank: of each linear layer. The experts that are active for a token share one such rank.
        markup: the control tokens that replies hold. If the model never learned one of them, the
            output layer is adapted too.
        version: 2 leaves out the experts and the output layer, and 1 also covers a vision tower.
    """
    names = {module: name for name, module in model.named_modules()}
    text, head = model.config.get_text_config(), model.get_output_embeddings()
    options: dict[str, Any] = {"target_modules": "all-linear"}
    if version > 1 and text is not model.config:
        decoder, output = re.escape(names[model.get_decoder()]), re.escape(names[head])
        options["exclude_modules"] = rf"(?!{decoder}\.|{output}$).*"
    experts = {
        f"experts.{name.rpartition('.')[2]}"
        for name, weight in model.get_decoder().named_parameters()
        if ".experts." in name and weight.ndim == 3 and weight.is_floating_point()
    }
    if version > 2 and experts:
        each = max(1, rank // getattr(text, "num_experts_per_tok", 1))
        options["target_parameters"] = sorted(experts)
        options["rank_pattern"] = dict.fromkeys(sorted(experts), each)
        options["alpha_pattern"] = dict.fromkeys(sorted(experts), 2 * each)
    if version > 2 and not head.weight.is_meta and _has_untrained_row(head.weight, markup):
        linear = (name for module, name in names.items() if isinstance(module, nn.Linear | Conv1D))
        options["target_modules"] = list(linear)
    transposed = any(isinstance(module, Conv1D) for module in names)
    return LoraConfig(
        r=rank, lora_alpha=2 * rank, task_type="CAUSAL_LM", fan_in_fan_out=transposed, **options
    )


@contextmanager
def _allowing_tied_layers() -> Iterator[None]:
    """Drop peft's warning that a merge would go wrong, which :func:`merge` prevents."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Model has `tie_word_embeddings=True`")
        yield


def add(model: PreTrainedModel, config: LoraConfig) -> PeftModel:
    """Put a new adapter on the model, in place."""
    try:
        with _allowing_tied_layers():
            return get_peft_model(model, config)
    except ValueError as error:
        raise ActPRMError(f"cannot add LoRA ({error}); give a LoraConfig, or rank 0") from error


def load(model: PreTrainedModel, folder: PathLike, *, trainable: bool = False) -> PeftModel:
    """Put a saved adapter on the model, in place."""
    check_files(folder)
    try:
        # Left to itself, peft would read the weights onto the default GPU, in every process.
        with _allowing_tied_layers():
            return PeftModel.from_pretrained(
                model, folder, is_trainable=trainable, torch_device="cpu"
            )
    except (ValueError, TypeError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "size mismatch" not in str(error):
            raise
        cause = " ".join(str(error).strip().splitlines()[:2])
        path = Path(folder, ADAPTER_CONFIG)
        raise ActPRMError(f"{path} does not suit the weights or their base ({cause})") from error


def merge(model: PreTrainedModel, folder: PathLike) -> PreTrainedModel:
    """Add a saved adapter to the model's own weights, in place."""
    table, head = model.get_input_embeddings(), model.get_output_embeddings()
    adapted = load(model, folder)
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    if head.weight is table.weight and layers != (table, head):
        # What is added to one of two tied layers would change the other too.
        head.weight = nn.Parameter(head.weight.detach().clone(), requires_grad=False)
        model.config.tie_word_embeddings = False
        model.config.get_text_config().tie_word_embeddings = False
    return adapted.merge_and_unload()


def save(model: PeftModel, folder: PathLike, base_vocab_size: int | None) -> None:
    """Write an adapter. ``base_vocab_size`` is that of the stored base, if it is known."""
    # Unless it is told, peft asks the hub at every save whether the embeddings were resized.
    same_size = model.config.get_text_config().vocab_size == base_vocab_size
    model.save_pretrained(str(folder), save_embedding_layers=False if same_size else "auto")
