"""The files of a model's folder, and whether they are whole."""

import json
from pathlib import Path

from peft import PeftConfig
from safetensors import SafetensorError, safe_open

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm._files import PathLike

ADAPTER_CONFIG = "adapter_config.json"
_SETTINGS = (ADAPTER_CONFIG, "config.json", "tokenizer_config.json", "tokenizer.json")


def is_adapter(source: PathLike) -> bool:
    return Path(source, ADAPTER_CONFIG).is_file()


def check_files(source: PathLike) -> None:
    """Name a damaged file, which the libraries' own errors do not. A hub name passes."""
    folder = Path(source)
    for path in (folder / name for name in _SETTINGS if (folder / name).is_file()):
        try:
            if not isinstance(json.loads(path.read_bytes()), dict):
                raise ValueError("it holds no JSON object")
            if (
                path.name == ADAPTER_CONFIG
                and not PeftConfig.from_pretrained(str(folder)).peft_type
            ):
                raise ValueError("it has no 'peft_type'")
        except (ValueError, TypeError, KeyError) as error:
            raise ActPRMError(f"{path} is damaged ({error})") from error
    for path in folder.glob("*.safetensors"):
        try:
            safe_open(path, "pt")
        except SafetensorError as error:
            raise ActPRMError(f"{path} is damaged ({error})") from error
    if is_adapter(folder) and not any(folder.glob("adapter_model.*")):
        raise ActPRMError(f"{folder / 'adapter_model.safetensors'} is missing")
