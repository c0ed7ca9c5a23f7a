"""Learn the thoughts behind action-only logs (Act-PRM), as TorchRL parts.

As in TorchRL, the parts live in subpackages, and each one's ``__all__`` is its public interface.
A subpackage is imported when it is first used, so ``import torchrl_actprm as actprm`` is enough.
"""

import importlib
from importlib.util import find_spec
from types import ModuleType

from torchrl_actprm._errors import ActPRMError, ActPRMWarning

__version__ = "0.3.0"
__all__ = ["ActPRMError", "ActPRMWarning"]


def __getattr__(name: str) -> ModuleType:
    if not name.isalpha() or find_spec(f"{__name__}.{name}") is None:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
