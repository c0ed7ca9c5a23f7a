"""The settings of a comparison."""

from typing import Annotated, Literal

from pydantic import Field

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm.settings.base import Settings, option

Arm = Literal["base", "action-only", "actprm", "relabelled", "logged", "uniform", "teacher"]
Match = Literal["updates", "tokens", "best"]


class CompareSettings(Settings):
    """What a comparison trains and tests. Each field is a flag of ``actprm compare``.

    Examples:
        >>> from torchrl_actprm.comparison import CompareSettings
        >>> CompareSettings(arms=("action-only", "actprm")).seeds
        3
    """

    title = "The comparison"
    arms: tuple[Arm, ...] | None = option(
        None,
        "Some of base, action-only, actprm, relabelled, logged, uniform and teacher. By default, "
        "all that the logs and the recipe allow.",
        min_length=1,
    )
    match: Match | None = option(
        None,
        "Give every arm the same updates, or Act-PRM's tokens, or train each until it stops "
        "improving. By default updates, or best for a recipe that ends on a plateau.",
    )
    seeds: int = option(3, "How many times each arm is trained, from --seed on.", ge=1)
    learning_rates: tuple[Annotated[float, Field(ge=0)], ...] = option(
        (), "Such as 1e-4,3e-4. Each arm tries them on the first seed."
    )
    test_episodes: int | None = option(
        None, "The env's test tasks to play. By default, each listed one, or 100.", ge=1
    )
    test_share: float = option(0.1, "The share of the logs' tasks kept for testing.", ge=0, le=1)

    def check(self) -> None:
        if self.match == "tokens" and self.arms is not None:
            if "actprm" not in self.arms:
                raise ActPRMError("to match its tokens, the arms must include actprm")
            if "relabelled" in self.arms:
                raise ActPRMError(
                    "the arm relabelled builds on Act-PRM's run, and so takes more tokens than it; "
                    "leave that arm out, or match something else"
                )
