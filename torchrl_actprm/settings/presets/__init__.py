"""The recipes that come with the package, one TOML file each."""

import tomllib
from pathlib import Path
from typing import Any

from torchrl_actprm._errors import ActPRMError

PRESETS = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.toml"))}


def read_preset(name: str) -> dict[str, Any]:
    if name not in PRESETS:
        raise ActPRMError(f"preset must be one of {', '.join(PRESETS)}, not {name!r}")
    return tomllib.loads(PRESETS[name].read_text(encoding="utf-8"))
