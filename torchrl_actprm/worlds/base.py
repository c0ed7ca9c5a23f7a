"""What a world is."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, SupportsFloat

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm._seeds import derive_seed
from torchrl_actprm.data.conversation import Conversation, Message

Split = Literal["train", "validation", "test", "all"]
SPLITS = ("train", "validation", "test")
Parallel = Literal["none", "threads", "processes"]


class ExpertError(Exception):
    """An expert cannot go on with this task."""


class WorldError(Exception):
    """Raise it, in a world or a tool, if something that it depends on has failed.

    The episode is then lost to a fault: it is not scored, logged or learned from.
    """


def split_of(task: str) -> str:
    """The split of a task, by its text. A tenth of all tasks each are for validation and test."""
    return {0: "test", 1: "validation"}.get(derive_seed("split", task) % 10, "train")


def check_messages(name: str, messages: object) -> None:
    if not isinstance(messages, tuple) or not all(isinstance(m, Message) for m in messages):
        raise ActPRMError(f"a world's {name} must be a tuple of Message, not {messages!r}")


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """What an action led to.

    Args:
        observation: what the agent is told: one text, or one for each of the action's calls. A
            ``Conversation`` replaces all that the agent has seen so far.
        reward: for this action.
        terminated: the task is over, won or lost.
        truncated: the world's own time is up, although the task could go on.
        success: whether the episode is won, should it end here. A world that never says has no
            success rate, and is judged by its return.
        invalid: the action was refused, and changed nothing.
        admissible: the actions accepted next. By default, the same as before.
        goals: named results as they stand, such as achievements. Evaluation gives a rate for each.

    Examples:
        >>> from torchrl_actprm.worlds import Outcome
        >>> Outcome(observation="The door opens.", reward=1, terminated=True, success=True).invalid
        False
    """

    observation: str | tuple[str, ...] | Conversation
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False
    success: bool | None = None
    invalid: bool = False
    admissible: tuple[Message, ...] | None = None
    goals: Mapping[str, bool] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not isinstance(self.reward, SupportsFloat) or not math.isfinite(self.reward):
            raise ActPRMError(f"a world's reward must be a finite number, not {self.reward!r}")
        if self.admissible is not None:
            check_messages("admissible", self.admissible)


class World(ABC):
    """One game at a time. Subclass it, and give the class to ``WorldEnv``.

    An env makes one for each row, and one more to read these attributes. So keep the constructor
    light, and load games in ``reset``.

    Attributes:
        parallel: where an env runs it by default: ``"threads"``, ``"processes"`` if it computes a
            lot or is not thread-safe, or ``"none"`` if it is too quick to gain from either.
        max_turns: the turn limit of an env that is given none.
        replayable: whether the task and the actions decide an episode, and taking them again does
            no harm. A resumed run then replays its episodes in flight, and otherwise drops them.
        states_success: whether its episodes are won or lost. It need not be set, as any outcome's
            ``success`` shows that, but then training reports no rate before its first win.
        ids_match_logs: whether logs from elsewhere name its tasks as it does, as a benchmark's do.
            Validation and tests then leave out the tasks that a model was trained on.

    Examples:
        >>> from torchrl_actprm.data import Conversation, Message
        >>> from torchrl_actprm.envs import WorldEnv
        >>> from torchrl_actprm.worlds import Outcome, World
        >>> class Echo(World):
        ...     def reset(self, task):
        ...         return Conversation((Message("user", "Say hello."),))
        ...
        ...     def step(self, action):
        ...         won = action.content == "hello"
        ...         return Outcome(observation="Bye.", reward=won, terminated=True, success=won)
        >>> WorldEnv(Echo, num_envs=2).rollout(3).shape
        torch.Size([2, 1])
    """

    parallel: Parallel = "threads"
    max_turns: int | None = None
    replayable: bool = False
    states_success: bool = False
    ids_match_logs: bool = False

    def tasks(self, split: Split) -> Sequence[str | int] | None:
        """The tasks of a split, if there is a fixed list. Otherwise a task is a seed."""
        return None

    @abstractmethod
    def reset(self, task: Any) -> Conversation:
        """Start a task: a seed, or one of :meth:`tasks`. Nothing else may decide the episode."""

    @abstractmethod
    def step(self, action: Message) -> Outcome:
        """Take an action."""

    def last_step(self, action: Message) -> Outcome:
        """Take the last action that the turn limit allows. A world may grade the episode here."""
        return self.step(action)

    def expert(self) -> Message:
        """What an expert would do now. An exception gives up the episode."""
        raise ActPRMError(f"{type(self).__name__} has no expert; give it an expert() method")

    @staticmethod
    def score(rates: Mapping[str, float]) -> float | None:
        """One figure from the success rates of the goals, if the world defines one."""
        return None

    @staticmethod
    def judge_thought(state: Conversation, thought: str) -> bool | None:
        """Whether a thought is true of this state, or ``None`` if the world cannot tell.

        The verdict is only reported. Nothing is trained on it or picked by it.
        """
        return None

    def interrupt(self) -> None:  # noqa: B027
        """Make the call that is under way return. Another thread calls this, to close the world."""

    def close(self) -> None:  # noqa: B027
        """Release what the world holds."""
