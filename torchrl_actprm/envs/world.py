"""A live env from a *world*: one game at a time in plain Python, which knows no TensorDict."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, Protocol, get_args

from tensordict import TensorDictBase

from torchrl_actprm._errors import check_choice, check_range
from torchrl_actprm.data.conversation import Conversation, Message
from torchrl_actprm.data.reply import NO_ACTION, Reply
from torchrl_actprm.envs.base import IDLE, Row, TextEnv

Split = Literal["train", "validation", "test"]
_EPISODES_A_SEED = 2**32


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """What an action led to."""

    observation: str
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False
    success: bool = False
    invalid: bool = False


class World(Protocol):
    def reset(self, seed: int) -> Conversation:
        """Start the task that ``seed`` names."""

    def step(self, action: Message) -> Outcome:
        """Take an action. An invalid one must change nothing."""

    def expert(self) -> Message:
        """What an expert would do now."""


class WorldEnv(TextEnv):
    """One world a row. It adds the flags ``success`` and ``invalid`` to a text env's entries.

    Attributes:
        name: what the command line calls it.
    """

    _flags = ("success", "invalid")

    def __init__(
        self,
        make_world: Callable[[], World],
        *,
        name: str,
        num_envs: int,
        rollouts: int = 1,
        split: Split,
        max_turns: int | None,
        max_episodes: int | None,
        seed: int,
    ) -> None:
        check_choice("split", split, Split)
        check_range("seed", seed, 0)
        super().__init__(
            num_envs=num_envs,
            rollouts=rollouts,
            max_turns=max_turns,
            max_episodes=max_episodes,
            seed=seed,
        )
        self.name, self._split = name, split
        self._worlds = [make_world() for _ in range(num_envs * rollouts)]

    def task_seed(self, episode: int) -> int:
        """The seed of an episode's task. Each split has its own remainder, so none is shared."""
        splits = get_args(Split)
        return (self._seed * _EPISODES_A_SEED + episode) * len(splits) + splits.index(self._split)

    def expert_actions(self) -> list[Message]:
        """What the expert would do now, in each row."""
        rows = zip(self._worlds, self._rows, strict=True)
        return [NO_ACTION if row.episode == IDLE else world.expert() for world, row in rows]

    def _begin(self, index: int, episode: int) -> Conversation:
        return self._worlds[index].reset(self.task_seed(episode))

    def _advance(self, index: int, row: Row, reply: Reply, tensordict: TensorDictBase) -> Row:
        outcome = self._worlds[index].step(reply.message)
        calls = tuple(
            replace(call, id=f"call_{row.turn}_{number}") if call.id is None else call
            for number, call in enumerate(reply.message.tool_calls)
        )
        results = [Message("tool", outcome.observation, tool_call_id=call.id) for call in calls]
        observation = row.observation.extended(
            replace(reply.message, tool_calls=calls),
            *(results or [Message("user", outcome.observation)]),
        )
        return replace(row, **{**vars(outcome), "observation": observation})
