"""TorchRL's own collectors, set up safely for conversations."""

from torchrl_actprm.collectors.episodes import episode_statistics
from torchrl_actprm.collectors.stock import make_collector
from torchrl_actprm.envs.flags import check_batch

__all__ = ["check_batch", "episode_statistics", "make_collector"]
