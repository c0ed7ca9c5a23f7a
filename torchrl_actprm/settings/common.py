"""The groups of options that several stages have."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm.settings.base import Choice, Settings, group, option

# Not 0, at which an agent with a short history can repeat one mistake until the turn limit.
EVAL_TEMPERATURE = 0.7
EVAL_EPISODES = 100
EVAL_STEPS, EVAL_EVERY, STEPS_PER_UPDATE = 256, 25, 16
PLATEAU_PATIENCE = 4
_LARGEST_RATE = 1e37  # Above it, Adam's step overflows.

Name = Annotated[str, Field(min_length=1)]


class Limit(Settings):
    """The most that a stage, or a whole recipe, may spend.

    Examples:
        >>> from torchrl_actprm.trainers import Recipe
        >>> Recipe.from_preset("taught", time_limit=600).limit.time_limit
        600.0
    """

    title = "When to stop"
    updates: int | None = option(
        None,
        "Updates to make. By default, cloning goes on while it helps, Act-PRM makes one pass over "
        "the logs, and RL makes 100.",
        ge=1,
    )
    time_limit: float | None = option(None, "Start no update after this many seconds.", ge=0)
    token_limit: int | None = option(
        None, "Start no update after this many computed tokens, a teacher's included.", ge=1
    )


class Target(Choice):
    value: Literal[
        "success_rate",
        "mean_return",
        "score",
        "accuracy",
        "likelihood_state",
        "likelihood_logged",
        "thought_dependence",
    ]
    meaning = "given"
    target: float = option(1.0, "The value that it must reach.")


class Passes(Choice):
    value: float = Field(gt=0)
    meaning = "given"
    min_updates: int = option(1, "The fewest updates that those passes count as.", ge=1)


class Until(Limit):
    """When a stage ends: at the first of these conditions that holds.

    Examples:
        >>> from torchrl_actprm.settings import Until
        >>> from torchrl_actprm.trainers import SFTSettings
        >>> SFTSettings(until=Until(updates=50, patience=2)) == SFTSettings(updates=50, patience=2)
        True
    """

    share: float = option(1.0, "Spend at most this share of the recipe's limits.", gt=0, le=1)
    patience: int | None = option(
        None, "Stop after this many validations in a row with no gain.", ge=1
    )
    min_loss: float | None = option(
        None,
        "Stop at a validation with no gain, if the training loss is below this times the share "
        "of validation that fails.",
        ge=0,
    )
    target_metric: Target | None = option(None, "Stop once this validation metric reaches target.")


class LogUntil(Until):
    passes: Passes | None = option(None, "Stop after this many passes over the steps.")


class Optimization(Settings):
    title = "Optimizer"
    learning_rate: float | None = option(
        None,
        "Adam's. By default cloning finds one, and other stages take 1e-4, or 1e-5 without LoRA.",
        ge=0,
        le=_LARGEST_RATE,
    )
    schedule: Literal["linear", "plateau", "constant"] | None = option(
        None,
        "Linear lowers the learning rate to 0. Plateau halves it when validation stalls, and stops "
        "after --patience validations with no gain. By default, linear if the end is known.",
    )
    max_grad_norm: float = option(1.0, "Clip the gradient to this norm.", ge=0)
    keep_optimizer: bool = option(False, "Go on with the optimizer's state of the stage before.")


class Logging(Settings):
    title = "Checkpoints and logging"
    save_every: int = option(5, "Updates between checkpoints. A validation saves one too.", ge=1)
    logger: Literal["csv", "tensorboard", "wandb"] = option(
        "csv", "Where metrics go, beside the run's files."
    )


class Steps(Settings):
    title = "Steps to learn from"
    calls_only: bool = option(False, "Learn from tool calls only. Plain replies stay as context.")
    max_turns: int | None = option(None, "Use at most this many steps of an episode.", ge=1)


class LiveValidation(Choice):
    value: Name
    meaning = "given"
    env_episodes: int = option(32, "Episodes that a validation plays there.", ge=1)
    env_max_turns: int | None = option(None, "The turn limit of those episodes.", ge=1)


class Validation(Settings):
    title = "Validation"
    held_out: float | None = option(
        None, "The share of the tasks kept for it. By default 0.1, or more of few logs.", ge=0, le=1
    )
    eval_steps: int | None = option(
        None, f"Held-out steps that it scores. By default all, up to {EVAL_STEPS}.", ge=1
    )
    env: LiveValidation | None = option(
        None, "A live env, whose validation tasks pick the best model."
    )


class Workers(Choice):
    value: int = Field(ge=1)
    meaning = "1 or more"
    title = "Workers"
    ray: Name | None = option(None, "Run the workers on Ray: local, or a cluster's address.")


class WithCritic(Choice):
    critic_coeff: float = option(0.5, "The weight of the critic's squared error.", ge=0)
    critic_learning_rate: float = option(
        1e-2, "The learning rate of the critic's head.", ge=0, le=_LARGEST_RATE
    )


class GAE(WithCritic):
    value: Literal["gae"] = "gae"
    lmbda: float = option(0.95, "GAE's lambda.", ge=0, le=1)


class VTrace(WithCritic):
    value: Literal["vtrace"] = "vtrace"
    rho_thresh: float = option(1.0, "V-trace's clip on a turn's own ratio.", ge=0)
    c_thresh: float = option(1.0, "V-trace's clip on the ratios of its trace.", ge=0)


class StageSettings(Settings):
    """What every stage of a recipe has. ``kind`` names the stage in TOML and in ``run.json``."""

    kind: ClassVar[str]
    optional: bool = option(False, "Skip the stage where it cannot help.")


class TrainingSettings(StageSettings):
    """What every stage has that trains the model."""

    name: str | None = option(
        None, "Keep the stage's last model in the run, as stage-NAME.", pattern=r"^\w[\w-]*$"
    )
    start: Name | None = option(
        None, "Start from the model of this earlier stage, or from the initial one."
    )
    seed: int = option(
        0, "Decides the order of the tasks, the samples and a new adapter.", ge=0, lt=2**64
    )
    eval_every: int | None = option(
        None, f"Updates between validations. By default {EVAL_EVERY}, or to suit the logs.", ge=1
    )
    until: Until = group()
    optimization: Optimization = group()
    logging: Logging = group()

    @property
    def patience(self) -> int | None:
        if self.until.patience is None and self.optimization.schedule == "plateau":
            return PLATEAU_PATIENCE
        return self.until.patience

    @property
    def critic(self) -> WithCritic | None:
        """The estimator, if it has a critic."""
        return None


class LogSettings(TrainingSettings):
    """What every stage has that trains on logs."""

    steps_per_update: int | None = option(
        None, f"Logged steps an update. By default {STEPS_PER_UPDATE}, or to suit the logs.", ge=1
    )
    until: LogUntil = group()
    steps: Steps = group()
    validation: Validation = group()

    @property
    def batch_size(self) -> int:
        """The fewest logged steps that an update learns from."""
        return self.steps_per_update or STEPS_PER_UPDATE

    def check(self) -> None:
        watched = self.patience is not None or self.until.target_metric is not None
        if watched and self.validation.held_out == 0 and self.validation.env is None:
            raise ActPRMError(
                "patience, a target and the plateau schedule need something to validate on: "
                "held-out tasks, or an env"
            )
