"""When an optional stage of a recipe cannot help, and is skipped."""

from torchrl_actprm.data.values import Record
from torchrl_actprm.runs.ranking import can_be_beaten
from torchrl_actprm.settings.actprm import ActPRMSettings
from torchrl_actprm.settings.common import StageSettings
from torchrl_actprm.settings.relabel import Quotes, RelabelSettings
from torchrl_actprm.settings.sft import SFTSettings
from torchrl_actprm.trainers.log_splits import logged_thoughts
from torchrl_actprm.trainers.stages.base import StageInputs

CONVERGED = ("patience", "min_loss")  # The endings of a stage that had stopped improving.


def reason_to_skip(stage: StageSettings, inputs: StageInputs, record: Record) -> str | None:
    """In words, or ``None`` if the stage may help. ``record`` is the run's so far."""
    best = record.get("best")
    if isinstance(stage, SFTSettings) and not stage.think and best is not None:
        if best.get("thinks"):
            return "an agent that thinks has beaten cloning"
        return "cloning has converged" if record["stages"][0].get("ended_by") in CONVERGED else None
    if best is not None and best["picked_by"] == "latest":
        return "too few steps are held out to tell whether it would help"
    if best is not None and not can_be_beaten(best):
        return "validation leaves no room for a gain"
    if isinstance(stage, ActPRMSettings) and best is not None and not best.get("thinks"):
        return "no agent that thinks has beaten cloning"
    if (logs := inputs.logs) is None:
        return None
    if isinstance(stage, RelabelSettings) and isinstance(stage.proposal, Quotes):
        has_own = 2 * len(logged_thoughts(logs.train, stage.steps)) >= logs.record["train_steps"]
        return "the logs have thoughts of their own" if has_own else None
    if isinstance(stage, SFTSettings) and stage.think:
        thoughts = logged_thoughts(inputs.labelled or logs.train, stage.steps)
        return None if thoughts else "there are no thoughts to learn"
    return None
