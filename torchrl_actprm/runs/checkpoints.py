"""A run's checkpoints: TorchRL's, with a payload that is flushed, checksummed and safe to load.

TorchRL's default payload is memory-mapped, so that a full disk would kill the process with SIGBUS,
and nothing in it would show a flipped bit.
"""

import os
import pickle
import re
import shutil
import warnings
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torchrl.checkpoint import Checkpoint, CheckpointAdapter, CheckpointError, CheckpointRotation

from torchrl_actprm._errors import ActPRMError, ActPRMWarning
from torchrl_actprm._files import write_folder
from torchrl_actprm.runs.migrations import upgrade_checkpoint
from torchrl_actprm.runs.record import read_record

FORMAT_VERSION = 2
FOLDER = "checkpoints"
_KEPT = 2
_PAYLOAD = "state.pt"
State = dict[str, Any]


class _Payload(CheckpointAdapter):
    adapter_id = "torchrl_actprm.state"

    def save(self, component: State, path: Path, **_: Any) -> None:
        path.mkdir(parents=True)
        with (path / _PAYLOAD).open("wb") as file:
            torch.save(component, file)
            file.flush()
            os.fsync(file.fileno())

    def load(self, component: None, path: Path, **_: Any) -> State:
        with zipfile.ZipFile(path / _PAYLOAD) as archive:
            if (member := archive.testzip()) is not None:
                raise zipfile.BadZipFile(f"the checksum of {member} is wrong")
        try:
            return torch.load(path / _PAYLOAD, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            raise ValueError("it holds objects that no checkpoint has") from error


def check_claimed(stored: Iterable[str], claimed: Iterable[str]) -> None:
    """Refuse a checkpoint's entry that nothing would load, as its state would be lost."""
    if unknown := sorted(set(stored) - set(claimed)):
        raise ActPRMError(
            f"the checkpoint holds {', '.join(unknown)}, which this run has no use for; resume it "
            "with the release that wrote it, or begin a new run with --from"
        )


def _holding(state: State | None) -> Checkpoint:
    return Checkpoint().register("state", state, adapter=_Payload())


def _read(path: Path) -> State:
    version = Checkpoint.manifest(path)["metadata"]["format_version"]
    if version > FORMAT_VERSION:
        raise ActPRMError(f"{path} has format {version}; upgrade torchrl_actprm to read it")
    state = _holding(None).load(path).values["state"]
    return upgrade_checkpoint(state, read_record(path.parents[1])) if version == 1 else state


def save(run: Path, update: int, state: State) -> None:
    """Write a checkpoint atomically, and then delete the oldest one."""
    rotation = CheckpointRotation(run / FOLDER, keep_last=_KEPT)
    try:
        rotation.save(_holding(state), step=update, metadata={"format_version": FORMAT_VERSION})
    except RuntimeError as error:
        if isinstance(error.__context__, OSError):  # Torch hides a failed write behind its own.
            raise error.__context__ from None
        raise


def load(run: Path) -> State | None:
    """The newest whole one. Damaged ones that are newer still are set aside."""
    folder = run / FOLDER
    for leftover in folder.glob(".*checkpoint-*"):
        shutil.rmtree(leftover)
    found = [path for path in folder.glob("*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    damaged: dict[Path, Exception] = {}
    for path in sorted(found, key=lambda path: -int(path.name.partition("-")[2])):
        try:
            state = _read(path)
        except (CheckpointError, OSError, KeyError, TypeError, UnicodeDecodeError) as error:
            cause = error.__cause__ or error
            if isinstance(cause, MemoryError | PermissionError) or "Allocator" in str(cause):
                raise cause from None  # The fault is not the checkpoint's.
            damaged[path] = error
            continue
        for bad, cause in damaged.items():
            aside = bad.with_name(f"damaged-{bad.name}-{bad.stat().st_mtime_ns}")
            bad.rename(aside)
            message = (
                f"{bad} is damaged ({cause}), and is now {aside.name}; going on from {path.name}"
            )
            warnings.warn(message, ActPRMWarning, stacklevel=2)
        return state
    if damaged:
        bad, cause = next(iter(damaged.items()))
        raise ActPRMError(
            f"{bad} is damaged ({cause}), and no earlier one is whole; remove {folder} to start "
            "over, or begin a new run with --from"
        )
    return None


def save_start(run: Path, name: str, weights: list[torch.Tensor]) -> None:
    """Keep the trainable weights that a later stage starts from."""
    with write_folder(run / FOLDER / f"start-{name}") as folder:
        torch.save(weights, folder / _PAYLOAD)


def load_start(run: Path, name: str) -> list[torch.Tensor]:
    return torch.load(run / FOLDER / f"start-{name}" / _PAYLOAD, "cpu", weights_only=True)
