"""Training from start to end: the stages, the recipes that join them, and measuring the result."""

from torchrl_actprm.evaluation.live import Evaluation, collect_logs, evaluate
from torchrl_actprm.evaluation.offline import Rate, evaluate_logs
from torchrl_actprm.relabeling.relabeller import relabel
from torchrl_actprm.runs.folder import Run
from torchrl_actprm.settings.actprm import ActPRMSettings
from torchrl_actprm.settings.recipe import Recipe
from torchrl_actprm.settings.relabel import RelabelSettings
from torchrl_actprm.settings.rl import RLSettings
from torchrl_actprm.settings.sft import SFTSettings
from torchrl_actprm.trainers.training import run_recipe, train_actprm, train_rl, train_sft

__all__ = [
    "ActPRMSettings",
    "Evaluation",
    "RLSettings",
    "Rate",
    "Recipe",
    "RelabelSettings",
    "Run",
    "SFTSettings",
    "collect_logs",
    "evaluate",
    "evaluate_logs",
    "relabel",
    "run_recipe",
    "train_actprm",
    "train_rl",
    "train_sft",
]
