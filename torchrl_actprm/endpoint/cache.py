"""A server's answers on disk, so that none is paid for twice. Neither prompts nor keys are kept."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from torchrl_actprm._files import cache_folder, write_versioned
from torchrl_actprm.data.files import read_versioned

if TYPE_CHECKING:
    from torchrl_actprm.endpoint.client import Client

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


class AnswerCache:
    """The answers of a client's model, by request. One that is not ``enabled`` holds none."""

    def __init__(self, client: "Client", *, enabled: bool) -> None:
        self._client, self._enabled = client, enabled

    def _file(self, request: Sequence[object]) -> Path:
        key = json.dumps([self._client.url, self._client.model, *request], sort_keys=True)
        name = hashlib.sha256(key.encode()).hexdigest()
        return cache_folder() / "answers" / name[:2] / f"{name}.json"

    def read(self, request: Sequence[object]) -> list[Answer]:
        """The stored answers, unless the server now lists another model under the same name."""
        if not self._enabled or not (path := self._file(request)).is_file():
            return []
        stored = read_versioned(path, FORMAT_VERSION)
        if (author := stored.get("served_model")) and self._client.served_model not in (
            None,
            author,
        ):
            return []
        return [Answer(**each) for each in stored["answers"] if each["text"]]

    def write(self, request: Sequence[object], answers: Sequence[Answer]) -> None:
        if self._enabled:
            fields = {"served_model": self._client.served_model, "answers": [*map(asdict, answers)]}
            write_versioned(self._file(request), FORMAT_VERSION, fields)
