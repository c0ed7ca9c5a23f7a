"""Learn the thoughts behind action-only logs (Act-PRM), as TorchRL parts.

As in TorchRL, the parts live in subpackages: ``data``, ``lm``, ``envs``, ``modules``,
``objectives``, ``collectors``, ``trainers``, ``worlds``, ``comparison`` and ``report``. Each one's
``__all__`` is its public interface.
"""

from torchrl_actprm._errors import ActPRMError, ActPRMWarning

__version__ = "0.1.0"
__all__ = ["ActPRMError", "ActPRMWarning"]
