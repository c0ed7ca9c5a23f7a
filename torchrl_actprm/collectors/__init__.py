"""TorchRL's own collectors, set up safely for conversations."""

from torchrl_actprm.collectors.stock import make_collector

__all__ = ["make_collector"]
