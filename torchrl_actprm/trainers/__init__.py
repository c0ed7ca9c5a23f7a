"""Short loops over the other parts, and the folder that a run leaves."""

from torchrl_actprm.settings import ActPRMSettings, RLSettings
from torchrl_actprm.trainers.actprm import train_actprm
from torchrl_actprm.trainers.live import Evaluation, collect_logs, evaluate
from torchrl_actprm.trainers.relabel import relabel
from torchrl_actprm.trainers.rl import train_rl
from torchrl_actprm.trainers.run import Run

__all__ = [
    "ActPRMSettings",
    "Evaluation",
    "RLSettings",
    "Run",
    "collect_logs",
    "evaluate",
    "relabel",
    "train_actprm",
    "train_rl",
]
