"""The weights under an adapter: where they are, and whether they are still the same.

An adapter is worthless on any other base. Its folder therefore records the base's fingerprint. A
base that we trained ourselves is replaced whenever its run goes on, so the folder keeps that too.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from peft import PeftConfig
from transformers.modeling_utils import load_state_dict
from transformers.utils import cached_file
from transformers.utils.hub import get_checkpoint_shard_files

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm._files import PathLike, write_folder
from torchrl_actprm.lm.integrity import ADAPTER_CONFIG, check_files, is_adapter
from torchrl_actprm.lm.weights import fingerprint_of

KEPT_BASE = "actprm_base"


def base_of(source: PathLike) -> str:
    """What holds the weights under an adapter, or else ``source`` itself. A folder is absolute."""
    base = str(source)
    if is_adapter(source):
        kept = Path(source, KEPT_BASE)
        named = PeftConfig.from_pretrained(base).base_model_name_or_path
        if not (base := str(kept) if kept.is_dir() else named or ""):
            raise ActPRMError(f"the adapter in {source} does not name its base model")
    return str(Path(base).resolve()) if Path(base).is_dir() else base


def _remedy(adapter: PathLike) -> str:
    path = Path(adapter, ADAPTER_CONFIG)
    return f"put that model back, or set base_model_name_or_path in {path} to a copy of it"


@contextmanager
def reading_base(source: PathLike) -> Iterator[str]:
    """Yields :func:`base_of`, and names the cause if it cannot be read."""
    check_files(source)
    check_files(base := base_of(source))
    try:
        yield base
    except ActPRMError:
        raise
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0]
        remedy = _remedy(source) if is_adapter(source) else "give a causal LM's hub name or folder"
        raise ActPRMError(f"cannot load {base!r}; {remedy} ({cause})") from error


def _weight_files(name: str) -> list[str]:
    """The files that transformers would load. Those of a hub model are downloaded, once."""
    cached_file(name, "config.json")  # Its error says why a name cannot be reached.
    for file in ("model.safetensors", "pytorch_model.bin"):
        if whole := cached_file(name, file, _raise_exceptions_for_missing_entries=False):
            return [whole]
        listing = f"{file}.index.json"
        if index := cached_file(name, listing, _raise_exceptions_for_missing_entries=False):
            return get_checkpoint_shard_files(name, index)[0]
    raise OSError("it holds no weights")


def stored_fingerprint(source: PathLike) -> str:
    """Name a stored model's weights by their content, without loading the model.

    This is the model's ``LanguageModel.fingerprint()`` too, unless loading rearranges its tensors,
    as it does for quantized, multimodal and mixture-of-experts models.

    Args:
        source: a hub name, a model folder or an adapter's folder, whose base counts too.

    Examples:
        >>> from torchrl_actprm.lm import stored_fingerprint
        >>> before = stored_fingerprint("runs/shop/best")  # doctest: +SKIP
    """
    with reading_base(source) as base:
        files = _weight_files(base)
    if is_adapter(source):
        files.append(str(max(Path(source).glob("adapter_model.*"))))
    return fingerprint_of(map(load_state_dict, files))


def checked_base(source: PathLike, expected: str) -> str:
    """The fingerprint of the base, which must be the ``expected`` one unless that is empty."""
    with reading_base(source) as base:
        found = fingerprint_of(map(load_state_dict, _weight_files(base)))
    if expected and found != expected:
        raise ActPRMError(
            f"the adapter in {source} was trained on other weights than {base} now holds; "
            + _remedy(source)
        )
    return found


def link_model(source: PathLike, target: Path) -> None:
    """Copy a model folder. The weights are hard links where they can be, which take no room."""
    with write_folder(target) as new:
        for path in Path(source).iterdir():
            if path.suffix in (".json", ".jinja"):
                shutil.copy(path, new)
            elif path.suffix == ".safetensors":
                try:
                    os.link(path, new / path.name)
                except OSError:  # It is on another file system, or on one that has no links.
                    shutil.copy(path, new)
