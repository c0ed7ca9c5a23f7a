"""Whether thoughts help: several ways to learn from the same logs, tested on the same tasks."""

from torchrl_actprm.comparison.study import compare
from torchrl_actprm.settings.compare import CompareSettings

__all__ = ["CompareSettings", "compare"]
