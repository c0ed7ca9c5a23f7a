"""The batched text env.

Episodes are dealt in one order that depends on the seed alone, and none is skipped: a row that is
reset before its first step keeps its episode.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.data import Categorical, Composite, NonTensor, Unbounded
from torchrl.envs import EnvBase

from torchrl_actprm._errors import ActPRMError, check_range
from torchrl_actprm._seeds import derive_seed
from torchrl_actprm._tensordicts import get_objects, stack_objects
from torchrl_actprm.data.conversation import Conversation
from torchrl_actprm.data.reply import NO_REPLY, Reply

IDLE = -1


@dataclass(frozen=True)
class Row:
    """The state of one row of the batch, and the outcome of the step that led to it."""

    observation: Conversation = field(default_factory=Conversation)
    episode: int = IDLE
    turn: int = 0
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False
    success: bool = False
    invalid: bool = False

    @property
    def ended(self) -> bool:
        return self.terminated or self.truncated


class TextEnv(EnvBase):
    """An env whose ``observation`` is a ``Conversation`` and whose ``action`` is a ``Reply``.

    Its other entries, each ``[..., 1]``:

    - ``episode``: the episode's number in the order dealt, or -1 in a row that idles.
    - ``episode_id``: tells episodes apart across envs with different seeds, and seeds sampling.
    - ``rollout``: which of the rows that play this episode this one is.
    - ``turn``: the actions taken so far.
    - ``episode_end``: the episode really ended. Unlike ``done``, no collector sets it.

    Args:
        num_envs: how many episodes are played at once.
        rollouts: how many rows play each of them.
        max_turns: truncate an episode after this many actions.
        max_episodes: deal this many episodes, after which rows idle. By default, never stop.
        seed: decides the episodes and their order.
    """

    batch_locked = True
    _flags: tuple[str, ...] = ()  # The fields of Row that a subclass also observes.

    def __init__(
        self,
        *,
        num_envs: int,
        rollouts: int = 1,
        max_turns: int | None,
        max_episodes: int | None,
        seed: int,
    ) -> None:
        check_range("num_envs", num_envs, 1)
        check_range("rollouts", rollouts, 1)
        check_range("max_turns", max_turns, 1)
        check_range("max_episodes", max_episodes, 1)
        size = num_envs * rollouts
        super().__init__(batch_size=(size,))
        self.rollouts, self.max_turns, self.max_episodes = rollouts, max_turns, max_episodes
        self._rows = [Row()] * size
        self._set_seed(seed)
        counter = Unbounded((size, 1), dtype=torch.int64)
        flag = Categorical(2, (size, 1), dtype=torch.bool)
        self.observation_spec = Composite(
            {key: counter.clone() for key in ("episode", "episode_id", "rollout", "turn")}
            | {key: flag.clone() for key in ("episode_end", *self._flags)}
            | {"observation": NonTensor((size,), example_data=Conversation())},
            shape=(size,),
        )
        self.action_spec = NonTensor((size,), example_data=NO_REPLY)
        self.reward_spec = Unbounded((size, 1))
        self.done_spec = Composite(
            {key: flag.clone() for key in ("done", "terminated", "truncated")}, shape=(size,)
        )

    @abstractmethod
    def _begin(self, index: int, episode: int) -> Conversation:
        """Start an episode in a row."""

    @abstractmethod
    def _advance(self, index: int, row: Row, reply: Reply, tensordict: TensorDictBase) -> Row:
        """The row after ``reply``, with its new observation and the step's outcome."""

    @property
    def exhausted(self) -> bool:
        """Whether ``max_episodes`` have been played to their end."""
        finished = all(row.episode == IDLE or row.ended for row in self._rows)
        return finished and self._dealt == self.max_episodes

    def _set_seed(self, seed: int | None) -> None:
        self._seed, self._dealt, self._reseeded = 0 if seed is None else seed, 0, True

    def _reset(self, tensordict: TensorDictBase | None = None, **kwargs: Any) -> TensorDictBase:
        mask = None if tensordict is None else tensordict.get("_reset", None)
        wanted = [True] * len(self._rows) if mask is None else mask.reshape(-1).tolist()
        for first in range(0, len(self._rows), self.rollouts):
            group = range(first, first + self.rollouts)
            if len({wanted[index] for index in group}) > 1:
                raise ActPRMError("the rollouts of one episode must be reset together")
            row = self._rows[first]
            if wanted[first] and (self._reseeded or row.episode == IDLE or row.turn > 0):
                self._deal(group)
        self._reseeded = False
        return self._observe(
            [
                Row(row.observation, row.episode, row.turn) if reset else row
                for row, reset in zip(self._rows, wanted, strict=True)
            ]
        )

    def _deal(self, group: range) -> None:
        more = self._dealt != self.max_episodes
        for index in group:
            self._rows[index] = Row(self._begin(index, self._dealt), self._dealt) if more else Row()
        self._dealt += more

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        rows = list(self._rows)
        for index, reply in enumerate(get_objects(tensordict, "action")):
            row = rows[index]
            if row.episode == IDLE:
                continue
            if not isinstance(reply, Reply):
                raise ActPRMError(f"an action must be a Reply, not {type(reply).__name__}")
            if row.ended:
                raise ActPRMError(f"the episode in row {index} has ended; reset it first")
            row = self._advance(
                index, Row(row.observation, row.episode, row.turn + 1), reply, tensordict
            )
            out_of_turns = row.truncated or row.turn == self.max_turns
            rows[index] = replace(row, truncated=out_of_turns and not row.terminated)
        self._rows = rows
        return self._observe(rows).set(
            "reward", _column([row.reward for row in rows], torch.float32)
        )

    def _observe(self, rows: Sequence[Row]) -> TensorDictBase:
        counters = {
            "episode": [row.episode for row in rows],
            "episode_id": [derive_seed(self._seed, row.episode) for row in rows],
            "rollout": [index % self.rollouts for index in range(len(rows))],
            "turn": [row.turn for row in rows],
        }
        fields = {"episode_end": "ended", "done": "ended"}
        fields |= {name: name for name in ("terminated", "truncated", *self._flags)}
        return TensorDict(
            {key: _column(values, torch.int64) for key, values in counters.items()}
            | {k: _column([getattr(r, f) for r in rows], torch.bool) for k, f in fields.items()}
            | {"observation": stack_objects([row.observation for row in rows], self.batch_size)},
            batch_size=self.batch_size,
        )


def _column(values: Sequence[float], dtype: torch.dtype) -> torch.Tensor:
    return torch.tensor(values, dtype=dtype)[:, None]
