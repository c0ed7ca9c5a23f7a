"""Which of a folder's games belong to a split."""

import math
import warnings
from collections.abc import Iterable
from pathlib import Path

from torchrl_actprm._errors import ActPRMError, ActPRMWarning
from torchrl_actprm._seeds import derive_seed
from torchrl_actprm.worlds.base import SPLITS, Split

_FOLDERS = {
    "train": ("train",),
    "validation": ("validation", "valid", "valid_seen"),
    "test": ("test", "valid_unseen"),
}
_HELD_OUT = 0.1


class GameFiles:
    """Games, named by their paths below ``root``.

    Where they lie in the folders of at least two splits, those decide. Otherwise a tenth of the
    games each, picked by their names, are for validation and test.
    """

    def __init__(self, root: Path, paths: Iterable[Path]) -> None:
        self.root = root
        self.names = sorted(path.relative_to(root).as_posix() for path in paths)
        self._own = {
            split: [name for name in self.names if set(name.split("/")[:-1]) & set(folders)]
            for split, folders in _FOLDERS.items()
        }
        self.unsplit = sum(map(bool, self._own.values())) < 2

    def of(self, split: Split) -> list[str]:
        if split == "all":
            return self.names
        if not self.unsplit:
            if not self._own[split]:
                folders = " or ".join(_FOLDERS[split])
                raise ActPRMError(f"{self.root} has no {split} games; put them in {folders}")
            return self._own[split]
        if len(self.names) < len(SPLITS):
            warnings.warn(
                f"there are too few games to split in {self.root}, so none is held out",
                ActPRMWarning,
                stacklevel=2,
            )
            return self.names
        # Only the last parts count, so that it does not matter which parent folder was named.
        order = sorted(self.names, key=lambda name: derive_seed(*(self.root / name).parts[-2:]))
        size = math.ceil(_HELD_OUT * len(order))
        parts = {"test": order[:size], "validation": order[size : 2 * size]}
        return sorted(parts.get(split, order[2 * size :]))
