"""A server's answers on disk, so that none is paid for twice. Neither prompts nor keys are kept."""

import hashlib
import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from torchrl_actprm._files import write_versioned
from torchrl_actprm.data.files import read_versioned

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Answer:
    """One reply of a server.

    Args:
        text: without the reasoning of a model that thinks by itself.
        cut: whether the length limit ended it.
        tokens: its share of the tokens that its request took.
    """

    text: str
    cut: bool
    tokens: float


def cache_file(request: object) -> Path:
    """Where the answers to a request, given as JSON values, are kept."""
    name = hashlib.sha256(json.dumps(request, sort_keys=True).encode()).hexdigest()
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(home, "torchrl_actprm", "answers", name[:2], f"{name}.json")


def read_answers(path: Path) -> list[Answer]:
    if not path.is_file():
        return []
    return [Answer(**each) for each in read_versioned(path, FORMAT_VERSION)["answers"]]


def write_answers(path: Path, answers: Sequence[Answer]) -> None:
    write_versioned(path, FORMAT_VERSION, {"answers": list(map(asdict, answers))})
