"""The settings of online RL."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from torchrl_actprm._choices import Decoding
from torchrl_actprm._errors import ActPRMError, check_range
from torchrl_actprm._imports import import_callable
from torchrl_actprm.settings.common import (
    SamplingSettings,
    check_unused,
)

CPU_SIZES = {"turns_per_update": 32, "minibatch_size": 16, "eval_episodes": 16, "eval_every": 20}


def load_reward(name: str) -> Callable[..., float]:
    module, _, function = name.partition(":")
    missing = f"there is no reward {name!r}"
    return import_callable(module, function, missing=missing, usage="package.module:function")


@dataclass(frozen=True, kw_only=True)
class RLSettings(SamplingSettings):
    """How to learn online. ``actprm rl --help`` describes each field.

    Examples:
        >>> RLSettings(estimator="vtrace", workers=2, asynchronous=True).frames_per_batch
        128
    """

    estimator: Annotated[
        Literal["gae", "vtrace", "group"],
        "Where advantages come from. Group needs no critic, and plays each task several times.",
    ] = "gae"
    reward: Annotated[
        str | None,
        "Add a reward of your own: package.module:function, given each finished conversation.",
    ] = None
    gamma: Annotated[float, "The discount a turn."] = 0.95
    rho_thresh: Annotated[float, "V-trace's clip on a turn's own ratio."] = 1.0
    c_thresh: Annotated[float, "V-trace's clip on the ratios of its trace."] = 1.0
    group_size: Annotated[int, "Plays of each task, for the group estimator."] = 4
    normalize: Annotated[bool, "Standardise each update's advantages."] = True
    think: Annotated[bool, "Think before each action."] = True
    decoding: Annotated[
        Decoding,
        "Generate actions, or choose among the env's. Auto chooses if it can.",
    ] = "auto"
    temperature: Annotated[float, "At which the agent explores."] = 1.0
    max_turns: Annotated[int | None, "Truncate an episode after this many turns."] = None
    num_envs: Annotated[int, "Tasks played at once, by each worker."] = 8
    turns_per_update: Annotated[int, "Turns collected for an update. On a CPU, 32."] = 128
    asynchronous: Annotated[bool, "Let the workers go on while the learner works."] = False
    max_lag: Annotated[
        int | None, "The most updates by which they may fall behind. By default, twice the workers."
    ] = None
    clip_epsilon: Annotated[float, "How far a token's ratio may move from 1."] = 0.2
    entropy_coeff: Annotated[float, "Weighs a reply's entropy."] = 0.0
    kl_coeff: Annotated[float, "Weighs a reply's KL to the policy that the run began with."] = 0.01
    critic_warmup: Annotated[int, "The first updates, which train that head alone."] = 0
    updates: Annotated[int, "Batches to learn from."] = 100
    epochs: Annotated[int, "Passes over each batch."] = 1
    minibatch_size: Annotated[int, "Turns an optimizer step, at most. On a CPU, 16."] = 32
    eval_every: Annotated[
        int, "Updates between validations, which save the model. On a CPU, 20."
    ] = 10
    eval_episodes: Annotated[int, "Validation tasks played each time. On a CPU, 16."] = 64

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("group_size", self.group_size, 2)
        check_range("workers of asynchronous collection", self.workers, int(self.asynchronous))
        check_range("max_lag", self.max_lag, self.workers)
        if self.temperature == 0:
            raise ActPRMError("temperature must be above 0, or the agent explores nothing")
        if not self.asynchronous:
            check_unused(self, ("max_lag",), "asynchronous collection")
        if self.estimator != "gae":
            check_unused(self, ("lmbda",), "the gae estimator")
        if self.estimator != "vtrace":
            check_unused(self, ("rho_thresh", "c_thresh"), "the vtrace estimator")
        if self.estimator == "group":
            critic = ("critic_coeff", "critic_learning_rate", "critic_warmup")
            check_unused(self, critic, "a critic, and so gae or vtrace")
        else:
            check_unused(self, ("group_size",), "the group estimator")

    @classmethod
    def for_device(cls, device: str, **changes: Any) -> Self:
        """The defaults under ``changes``, with smaller updates and validations on ``"cpu"``."""
        sizes: dict[str, Any] = CPU_SIZES if device == "cpu" else {}
        return cls(**sizes | changes)

    @property
    def rollouts(self) -> int:
        """How many times each task is played."""
        return self.group_size if self.estimator == "group" else 1

    @property
    def frames_per_batch(self) -> int:
        """``turns_per_update``, rounded up so that every row of a batch has as many."""
        rows = self.num_envs * self.rollouts * (1 if self.asynchronous else max(1, self.workers))
        return -(-self.turns_per_update // rows) * rows
