"""A user's function, named as ``package.module:function``."""

import importlib
import os
import sys
from collections.abc import Callable
from typing import Any

from torchrl_actprm._errors import ActPRMError


def import_callable(module: str, attribute: str, *, missing: str, usage: str) -> Callable[..., Any]:
    """``missing`` opens the message of an error, and ``usage`` gives the forms of a name."""
    if not attribute.isidentifier() or not module or module.startswith("."):
        raise ActPRMError(f"{missing}; use {usage}")
    if os.getcwd() not in sys.path:  # An installed command does not look there by itself.
        sys.path.append(os.getcwd())
    try:
        imported = importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        raise ActPRMError(f"{missing}, as no module is {module}; use {usage}") from error
    found = getattr(imported, attribute, None)
    if not callable(found):
        raise ActPRMError(f"the module {module} has no function or class {attribute}")
    return found
