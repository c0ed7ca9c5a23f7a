"""Loading models, and the model folder: what transformers or peft saves, plus ``actprm.json``."""

import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch
from peft import PeftConfig
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    BitsAndBytesConfig,
)
from transformers.modeling_utils import load_state_dict
from transformers.utils import cached_file, logging
from transformers.utils.hub import get_checkpoint_shard_files

from torchrl_actprm._choices import Quantize
from torchrl_actprm._errors import ActPRMError, check_choice, require
from torchrl_actprm._files import PathLike, write_versioned
from torchrl_actprm.data.context import Context
from torchrl_actprm.data.files import read_versioned
from torchrl_actprm.lm.chat.encoding import Chat
from torchrl_actprm.lm.chat.forms import FORMS_VERSION
from torchrl_actprm.lm.engine import cpu
from torchrl_actprm.lm.fingerprints import fingerprint_of
from torchrl_actprm.lm.integrity import check_files

FORMAT_VERSION = 1
_UNLIMITED = 2**31
_SETTINGS = "actprm.json"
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


def is_adapter(source: str) -> bool:
    return (Path(source) / "adapter_config.json").is_file()


def context_limit(config: Any) -> int:
    return getattr(config.get_text_config(), "max_position_embeddings", None) or _UNLIMITED


def base_of(source: str) -> str:
    """What holds the weights under an adapter, or else ``source`` itself."""
    base = (
        PeftConfig.from_pretrained(source).base_model_name_or_path if is_adapter(source) else source
    )
    if not base:
        raise ActPRMError(f"the adapter in {source} does not name its base model")
    # An adapter records this name, and must load from any directory.
    return str(Path(base).resolve()) if Path(base).is_dir() else base


def _weight_files(source: str) -> list[str]:
    """The files that transformers would load. Those of a hub model are downloaded, once."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        if whole := cached_file(source, name, _raise_exceptions_for_missing_entries=False):
            return [whole]
        listing = f"{name}.index.json"
        if index := cached_file(source, listing, _raise_exceptions_for_missing_entries=False):
            return get_checkpoint_shard_files(source, index)[0]
    raise OSError("it holds no weights")


def stored_fingerprint(source: PathLike) -> str:
    """Name a stored model's weights by their content, without loading the model.

    This is the model's ``LanguageModel.fingerprint()`` too, unless loading rearranges its tensors,
    as it does for quantized, multimodal and mixture-of-experts models.

    Args:
        source: a hub name, a model folder or an adapter's folder, whose base counts too.

    Examples:
        >>> from torchrl_actprm.lm import stored_fingerprint
        >>> len(stored_fingerprint("HuggingFaceTB/SmolLM2-135M-Instruct"))
        64
    """
    check_files(source)
    check_files(base := base_of(str(source)))
    try:
        files = _weight_files(base)
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0]
        raise ActPRMError(
            f"cannot load {base!r}; give a causal LM's hub name or folder ({cause})"
        ) from error
    if is_adapter(str(source)):
        files.append(str(max(Path(source).glob("adapter_model.*"))))
    return fingerprint_of(map(load_state_dict, files))


def _load_with_tokenizer(source: str, load_base: Callable[[str], Any]) -> tuple[Any, Any]:
    check_files(source)
    if Path(base := base_of(source)).is_dir() and is_adapter(source):
        check_files(base)
    has_tokenizer = (Path(source) / "tokenizer_config.json").is_file()
    try:
        return load_base(base), AutoTokenizer.from_pretrained(source if has_tokenizer else base)
    except ActPRMError:
        raise
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0]
        raise ActPRMError(
            f"cannot load {base!r}; give a causal LM's hub name or folder ({cause})"
        ) from error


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

    def load_base(name: str) -> Any:
        config = AutoConfig.from_pretrained(name)
        sees = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        only_so = sees and type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING  # Mistral 3, Qwen3-VL.
        kind = AutoModelForImageTextToText if only_so else AutoModelForCausalLM
        options = _quantization(quantize, dtype, config)
        # Straight onto the device, since transformers picks kernels for where the model is then.
        options |= {"device_map": device} if options or device.type != "cpu" else {}
        model = kind.from_pretrained(name, dtype=dtype, **options)
        for layer in model.modules():
            # On such a CPU, bitsandbytes would repack nf4 weights for a kernel with no gradient.
            if hasattr(layer, "support_avx512bf16_for_cpu"):
                layer.support_avx512bf16_for_cpu = False
        return model

    return _load_with_tokenizer(source, load_base)


def load_chat(source: str) -> Chat:
    """How a model renders conversations, without its weights."""
    config, tokenizer = _load_with_tokenizer(source, AutoConfig.from_pretrained)
    saved = read_settings(source)
    limit = saved.context.max_tokens or context_limit(config)
    return Chat(tokenizer, saved.context, max_tokens=limit, forms_version=saved.forms_version)


@dataclass(frozen=True)
class ModelMetadata:
    """What a model folder adds to the weights.

    Args:
        context: what the model sees.
        base: the model from which all its training began.
        optional_thoughts: whether it was trained to act after an empty thought too.
        forms_version: of the rules that chose its forms of thought and call.
        quantize: how the weights under its adapter were quantized in training.
    """

    context: Context = field(default_factory=Context)
    base: str = ""
    optional_thoughts: bool = False
    forms_version: int = FORMS_VERSION
    quantize: Quantize = "none"


def read_settings(source: str) -> ModelMetadata:
    """The defaults, unless ``source`` is a folder that we saved."""
    if not (path := Path(source) / _SETTINGS).is_file():
        return ModelMetadata()
    record = read_versioned(path, FORMAT_VERSION, fields={"context": dict, "base": str})
    optional, forms = record.get("optional_thoughts", False), record.get("forms_version", 1)
    if forms not in range(1, FORMS_VERSION + 1):
        raise ActPRMError(f"{path} has forms of version {forms!r}; upgrade torchrl_actprm")
    quantize = record.get("quantize", "none")
    return ModelMetadata(Context(**record["context"]), record["base"], optional, forms, quantize)


def write_settings(folder: Path, saved: ModelMetadata) -> None:
    write_versioned(folder / _SETTINGS, FORMAT_VERSION, asdict(saved), private=False)


def hide_progress() -> None:
    """Stop transformers from drawing bars of its own, unless someone is watching a download."""
    if not sys.stderr.isatty():
        logging.disable_progress_bar()
