"""Loading models, and the model folder: what transformers or peft saves, plus ``actprm.json``."""

import sys
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    BitsAndBytesConfig,
)
from transformers.utils import logging

from torchrl_actprm._choices import Quantize
from torchrl_actprm._errors import ActPRMError, check_choice, check_range, require
from torchrl_actprm._files import write_versioned
from torchrl_actprm.data.context import Context
from torchrl_actprm.data.files import read_versioned
from torchrl_actprm.data.values import Record
from torchrl_actprm.lm.bases import reading_base
from torchrl_actprm.lm.chat.encoding import Chat
from torchrl_actprm.lm.chat.versions import FORMS_VERSION
from torchrl_actprm.lm.engine import cpu

FORMAT_VERSION = 1
_UNLIMITED = 2**31
SETTINGS_FILE = "actprm.json"
Precision = Literal["auto", "fp32", "bf16"]


def pick_device(device: str | torch.device) -> torch.device:
    if device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        picked = torch.device(device)
    except RuntimeError as error:
        raise ActPRMError(f"{device!r} is no device; use auto, cpu, cuda or cuda:N") from error
    if picked.type == "cuda" and (picked.index or 0) >= torch.cuda.device_count():
        raise ActPRMError(f"torch finds no device {device}; use auto or cpu")
    return picked


def _is_fast_in_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and cpu.is_fast_in_bf16()


def pick_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    check_choice("precision", precision, Precision)
    halved = precision == "bf16" or (precision == "auto" and _is_fast_in_bf16(device))
    return torch.bfloat16 if halved else torch.float32


def context_limit(config: Any) -> int:
    return getattr(config.get_text_config(), "max_position_embeddings", None) or _UNLIMITED


def _load_tokenizer(source: str, base: str) -> Any:
    has_own = Path(source, "tokenizer_config.json").is_file()
    return AutoTokenizer.from_pretrained(source if has_own else base)


def _quantization(quantize: Quantize, dtype: torch.dtype, config: Any) -> dict[str, Any]:
    check_choice("quantize", quantize, Quantize)
    if quantize == "none":
        return {}
    require("bitsandbytes", extra="quantize")
    if getattr(config, "quantization_config", None) is not None:
        raise ActPRMError("the model is quantized already; leave out --quantize")
    options: dict[str, Any] = {"load_in_8bit": True}
    if quantize == "nf4":
        options = {
            "load_in_4bit": True,
            "bnb_4bit_quant_type": "nf4",
            "bnb_4bit_compute_dtype": dtype,
        }
    return {"quantization_config": BitsAndBytesConfig(**options)}


def load(
    source: str, dtype: torch.dtype, device: torch.device, quantize: Quantize = "none"
) -> tuple[Any, Any]:
    """A model and its tokenizer. For an adapter's folder, the model is the adapter's base."""
    with reading_base(source) as base:
        config = AutoConfig.from_pretrained(base)
        kind: Any = AutoModelForCausalLM
        is_causal = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
        if not is_causal and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            kind = AutoModelForImageTextToText  # Mistral 3, Qwen3-VL.
        options = _quantization(quantize, dtype, config)
        if options or device.type != "cpu":
            options["device_map"] = device
        # Kernels from the hub need a network, cannot be sent to a worker, and may have no gradient.
        model = kind.from_pretrained(base, dtype=dtype, use_kernels=False, **options)
        tokenizer = _load_tokenizer(source, base)
    for layer in model.modules():
        # On such a CPU, bitsandbytes would repack nf4 weights for a kernel with no gradient.
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False
    return model, tokenizer


def chat_of(model: Any, tokenizer: Any, context: Context, **options: Any) -> Chat:
    """How a loaded model renders conversations. The options are those of a ``Chat``."""
    limit, ends = context_limit(model.config), model.generation_config.eos_token_id
    check_range("max_tokens for this model", context.max_tokens, 1, limit)
    return Chat(
        tokenizer,
        context,
        max_tokens=context.max_tokens or limit,
        vocab_size=model.config.get_text_config().vocab_size,
        end_tokens=[ends] if isinstance(ends, int) else ends or (),
        **options,
    )


def load_chat(source: str) -> Chat:
    """How a model renders conversations, without its weights."""
    with reading_base(source) as base:
        config, tokenizer = AutoConfig.from_pretrained(base), _load_tokenizer(source, base)
    saved = read_settings(source)
    chat = Chat(
        tokenizer,
        saved.context,
        max_tokens=saved.context.max_tokens or context_limit(config),
        optional_thoughts=saved.optional_thoughts,
        forms_version=saved.forms_version,
    )
    chat.quoting = saved.quoting
    return chat


@dataclass(frozen=True)
class ModelMetadata:
    """What a model folder adds to the weights.

    Args:
        context: what the model sees.
        base: the model from which all its training began. If it is empty, that is the model
            itself, or the one under its adapter.
        optional_thoughts: whether it was trained to act after an empty thought too.
        quoting: whether it was trained to think in quotes of the context.
        forms_version: of the rules that chose its forms of thought and call.
        quantize: how the weights under its adapter were quantized in training.
        base_fingerprint: of the weights under its adapter, if they are known.
    """

    context: Context = field(default_factory=Context)
    base: str = ""
    optional_thoughts: bool = False
    quoting: bool = False
    forms_version: int = FORMS_VERSION
    quantize: Quantize = "none"
    base_fingerprint: str = ""


def read_settings(source: str) -> ModelMetadata:
    """The defaults, unless ``source`` is a folder that we saved."""
    if not (path := Path(source) / SETTINGS_FILE).is_file():
        return ModelMetadata()
    record = read_versioned(path, FORMAT_VERSION, fields={"context": dict, "base": str})
    stored: Record = {"forms_version": 1} | record | {"context": Context(**record["context"])}
    del stored["format_version"]
    if unknown := stored.keys() - {each.name for each in fields(ModelMetadata)}:
        raise ActPRMError(f"{path} holds {min(unknown)!r}; upgrade torchrl_actprm")
    if (forms := stored["forms_version"]) not in range(1, FORMS_VERSION + 1):
        raise ActPRMError(f"{path} has forms of version {forms!r}; upgrade torchrl_actprm")
    return ModelMetadata(**stored)


def write_settings(folder: Path, saved: ModelMetadata) -> None:
    write_versioned(folder / SETTINGS_FILE, FORMAT_VERSION, asdict(saved), private=False)


def hide_progress() -> None:
    """Stop transformers from drawing bars of its own, unless someone is watching a download."""
    if not sys.stderr.isatty():
        logging.disable_progress_bar()
