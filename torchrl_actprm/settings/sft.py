"""The settings of cloning."""

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm.settings.base import option
from torchrl_actprm.settings.common import LogSettings

THOUGHT_DROPOUT = "The share of the loss that trains the action with no thought, for --no-think."


class SFTSettings(LogSettings):
    """A stage that clones the logs, or the labels of an earlier stage.

    Each flag of ``actprm sft`` that says how to train is a keyword.

    Examples:
        >>> from torchrl_actprm.trainers import SFTSettings
        >>> SFTSettings(think=False, updates=50).until.updates
        50
    """

    kind = "sft"
    title = "Training"
    think: bool | None = option(
        None, "Train thoughts too. By default sft does if there are any, and train if they help."
    )
    thought_dropout: float = option(0.0, THOUGHT_DROPOUT, ge=0, le=1)
    num_envs: int = option(4, "Episodes that are worked on at once.", ge=1)

    def check(self) -> None:
        super().check()
        if self.think is False and self.thought_dropout:
            raise ActPRMError("thought_dropout has no effect unless thoughts are trained")
