"""The files of a model's folder: whether they are whole, and whether they have changed."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from peft import PeftConfig
from safetensors import SafetensorError, safe_open

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm._files import PathLike

_ADAPTER_CONFIG = "adapter_config.json"
_SETTINGS = (_ADAPTER_CONFIG, "config.json", "tokenizer_config.json", "tokenizer.json")


def _weight_files(folder: Path) -> list[Path]:
    return sorted([*folder.glob("*.safetensors"), *folder.glob("*model*.bin")])


def check_files(source: PathLike) -> None:
    """Name a damaged file, which the libraries' own errors do not. A hub name passes."""
    folder = Path(source)
    for path in (folder / name for name in _SETTINGS if (folder / name).is_file()):
        try:
            if not isinstance(json.loads(path.read_bytes()), dict):
                raise ValueError("it holds no JSON object")
            if (
                path.name == _ADAPTER_CONFIG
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
    if (folder / _ADAPTER_CONFIG).is_file() and not any(folder.glob("adapter_model.*")):
        raise ActPRMError(f"{folder / 'adapter_model.safetensors'} is missing")


@contextmanager
def loading_adapter(folder: PathLike) -> Iterator[None]:
    """Name the adapter whose settings do not suit its weights, or its base model."""
    check_files(folder)
    try:
        yield
    except (ValueError, TypeError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "size mismatch" not in str(error):
            raise
        cause = " ".join(str(error).strip().splitlines()[:2])
        path = Path(folder, _ADAPTER_CONFIG)
        raise ActPRMError(f"{path} does not suit the weights or their base ({cause})") from error


def weights_digest(*sources: PathLike | None) -> str:
    """Of the weight files in those of these sources that are local folders."""
    total = hashlib.sha256()
    for folder in dict.fromkeys(Path(source).resolve() for source in sources if source):
        for path in _weight_files(folder):
            with path.open("rb") as file:
                total.update(hashlib.file_digest(file, "sha256").digest())
    return total.hexdigest()
