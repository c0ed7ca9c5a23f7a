"""What a stage's loop is given, and what the driver asks of it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from torchrl_actprm._process_group import ProcessGroup
from torchrl_actprm.data import Episode
from torchrl_actprm.envs.world import WorldEnv
from torchrl_actprm.evaluation.validation import live_rows, play_validation, validation_env
from torchrl_actprm.lm import LanguageModel
from torchrl_actprm.modules import Agent, Critic, Proposer, ThoughtReward
from torchrl_actprm.objectives import TurnGAE, TurnVTrace
from torchrl_actprm.runs.samples import MetricsAndSamples
from torchrl_actprm.settings.common import (
    EVAL_TEMPERATURE,
    GAE,
    LiveValidation,
    LogSettings,
    VTrace,
    WithCritic,
)
from torchrl_actprm.trainers.log_splits import LogSplits, trained_steps
from torchrl_actprm.trainers.optimizer import Optimizer

Updates = Generator[MetricsAndSamples, None, None]


class Stateful(Protocol):
    def state_dict(self) -> Any:
        """Cheap to take after every update, and unchanged by later ones."""

    def load_state_dict(self, state: Any) -> None: ...


@dataclass(frozen=True, kw_only=True)
class StageInputs:
    """What a run hands to a stage.

    Args:
        lm: the model in training.
        process_group: the ranks.
        attempt: how many times the run has been resumed.
        logs: the run's logs, if it has any.
        labelled: what the latest relabel stage kept of them, if there was one.
        live: the env that every stage validates in, if the run has one.
        env: makes the env that RL plays.
        critic: the user's, to go on training.
        proposer: the user's, in place of the one that the settings describe.
        reward: likewise.
    """

    lm: LanguageModel
    process_group: ProcessGroup
    attempt: int
    logs: LogSplits | None
    labelled: Sequence[Episode] | None
    live: LiveValidation | None
    env: Callable[..., WorldEnv] | None
    critic: Critic | None
    proposer: Proposer | None
    reward: ThoughtReward | None

    def play(self, **acting: Any) -> MetricsAndSamples:
        """Play the validation tasks of the run's env, if it has one."""
        if self.live is None or self.logs is None:
            return MetricsAndSamples()
        tools, rows = self.logs.record["tools"], live_rows(self.lm)
        env = validation_env(self.live, tools=tools, trained=self.logs.train, rows=rows)
        agent = Agent(self.lm, temperature=EVAL_TEMPERATURE, **acting)
        return play_validation(agent, env, self.process_group)


class Loop(ABC):
    """One stage's training.

    Attributes:
        parts: by name, what each rank must get back to go on from between two updates.
        optional_parts: names that a checkpoint may hold or lack, whatever ``parts`` has.
        critic: trained and saved beside the model.
        constants: weights that a resumed run could not make again.
        repeatable: whether its env may be given the same actions again.
        updates_per_pass: how many updates go through its logs once.
    """

    parts: dict[str, Stateful]
    optional_parts: Sequence[str] = ()
    critic: Critic | None = None
    constants: Sequence[Tensor] = ()
    repeatable = True
    updates_per_pass = math.inf

    @abstractmethod
    def updates(self, optimizer: Optimizer, done: int) -> Updates:
        """Make and measure the updates that follow the stage's first ``done``, without end."""

    @abstractmethod
    def validate(self, update: int) -> MetricsAndSamples:
        """Measure the model, after this many updates of the run. The ranks share the work."""

    def close(self) -> None:  # noqa: B027
        """Let go of its worlds."""


def updates_per_pass(episodes: Sequence[Episode], settings: LogSettings) -> float:
    lengths = [len(trained_steps(episode, settings.steps)) for episode in episodes]
    if settings.options().get("estimator") != "group":
        return sum(lengths) / settings.batch_size
    updates = held = 0
    for length in lengths:  # Without a critic, an update of rollouts takes whole episodes.
        held += length
        if held >= settings.batch_size:
            updates, held = updates + 1, 0
    return updates + (held > 0)


def make_estimator(
    critic: Critic, settings: WithCritic | None, gamma: float
) -> TurnGAE | TurnVTrace:
    if isinstance(settings, VTrace):
        rho, c = settings.rho_thresh, settings.c_thresh
        return TurnVTrace(critic, gamma=gamma, rho_thresh=rho, c_thresh=c)
    assert isinstance(settings, GAE)
    return TurnGAE(critic, gamma=gamma, lmbda=settings.lmbda)
