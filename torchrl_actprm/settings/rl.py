"""The settings of online RL."""

from collections.abc import Callable
from typing import Any, Literal, Self

from torchrl_actprm._choices import Decoding
from torchrl_actprm._errors import check_range
from torchrl_actprm._imports import import_callable
from torchrl_actprm.settings.base import Choice, Settings, group, option
from torchrl_actprm.settings.common import GAE, Name, TrainingSettings, VTrace, WithCritic, Workers

CPU_SIZES = {"turns_per_update": 32, "minibatch_size": 16, "eval_episodes": 16, "eval_every": 20}
_WARMUP = "The first updates, which train the critic's head alone."


def load_reward(name: str) -> Callable[..., float]:
    module, _, function = name.partition(":")
    missing = f"there is no reward {name!r}"
    return import_callable(module, function, missing=missing, usage="package.module:function")


class OnlineGAE(GAE):
    critic_warmup: int = option(0, _WARMUP, ge=0)


class OnlineVTrace(VTrace):
    critic_warmup: int = option(0, _WARMUP, ge=0)


class Group(Choice):
    value: Literal["group"] = "group"
    group_size: int = option(4, "Plays of each task.", ge=2)


class Asynchronous(Choice):
    value: Literal[True] = True
    meaning = "set"
    max_lag: int | None = option(
        None, "The most updates by which they may fall behind. By default, twice the workers."
    )


class OnlineWorkers(Workers):
    asynchronous: Asynchronous | None = option(
        False, "Let the workers go on while the learner works."
    )

    def check(self) -> None:
        if self.asynchronous is not None:
            check_range("max_lag", self.asynchronous.max_lag, self.value)


class Acting(Settings):
    title = "Playing"
    think: bool = option(True, "Think before each action.")
    decoding: Decoding = option(
        "auto", "Generate actions, or choose among the env's. Auto chooses if it can."
    )
    temperature: float = option(1.0, "The temperature at which the agent explores.", gt=0)
    max_turns: int | None = option(None, "Truncate an episode after this many turns.", ge=1)
    reward: Name | None = option(
        None, "Add a reward of your own: package.module:function, of each finished conversation."
    )


class PolicyUpdate(Settings):
    clip_epsilon: float = option(0.2, "How far a token's ratio may move from 1.", ge=0)
    entropy_coeff: float = option(0.0, "The weight of a reply's entropy.", ge=0)
    kl_coeff: float = option(0.01, "The weight of a reply's KL to the stage's first policy.", ge=0)
    epochs: int = option(1, "Passes over each batch.", ge=1)
    minibatch_size: int = option(32, "Turns an optimizer step, at most. On a CPU, 16.", ge=1)


class RLSettings(TrainingSettings):
    """A stage of online RL. Each flag of ``actprm rl`` that says how to train is a keyword.

    Examples:
        >>> from torchrl_actprm.trainers import RLSettings
        >>> RLSettings(estimator="vtrace", workers=2, asynchronous=True).frames_per_batch
        128
    """

    kind = "rl"
    title = "Training"
    estimator: OnlineGAE | OnlineVTrace | Group = option(
        "gae",
        "Where advantages come from. Group needs no critic, and plays each task several times.",
    )
    gamma: float = option(0.95, "The discount a turn.", ge=0, le=1)
    normalize: bool = option(True, "Standardise each update's advantages.")
    num_envs: int = option(8, "Tasks played at once, by each worker.", ge=1)
    turns_per_update: int = option(128, "Turns collected for an update. On a CPU, 32.", ge=1)
    acting: Acting = group()
    update: PolicyUpdate = group()
    eval_every: int = option(10, "Updates between validations. On a CPU, 20.", ge=1)
    eval_episodes: int = option(64, "Validation tasks played each time. On a CPU, 16.", ge=1)
    workers: OnlineWorkers | None = option(0, "Processes that collect. With 0, the learner does.")

    @classmethod
    def for_device(cls, device: str, **changes: Any) -> Self:
        """The defaults under ``changes``, with smaller updates and validations on ``"cpu"``."""
        sizes: dict[str, Any] = CPU_SIZES if device == "cpu" else {}
        return cls(**sizes | changes)

    @property
    def critic(self) -> WithCritic | None:
        return self.estimator if isinstance(self.estimator, WithCritic) else None

    @property
    def rollouts(self) -> int:
        """How many times each task is played."""
        return self.estimator.group_size if isinstance(self.estimator, Group) else 1

    @property
    def frames_per_batch(self) -> int:
        """``turns_per_update``, rounded up so that every row of a batch has as many."""
        rows = self.num_envs * self.rollouts
        if self.workers is not None and self.workers.asynchronous is None:
            rows *= self.workers.value
        return -(-self.turns_per_update // rows) * rows
