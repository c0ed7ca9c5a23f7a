"""The batched text env.

Episodes are dealt in one order that depends on the seed alone, and none is skipped: a row that is
reset before its first step keeps its episode. Each rollout of an episode goes to the next free row.
"""

import random
import warnings
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.data import Categorical, Composite, NonTensor, Unbounded
from torchrl.envs import EnvBase, TransformedEnv

from torchrl_actprm._errors import ActPRMError, ActPRMWarning, check_range
from torchrl_actprm._process_group import ALONE, ProcessGroup
from torchrl_actprm._seeds import derive_seed
from torchrl_actprm._tensordicts import get_objects, stack_objects
from torchrl_actprm.data.conversation import Conversation, Message
from torchrl_actprm.data.reply import NO_REPLY, Reply
from torchrl_actprm.envs.serialization import pack, unpack
from torchrl_actprm.envs.snapshot import EpisodeSnapshot

IDLE = -1
POSITION = "position"
_COUNTERS = ("episode", "episode_id", "rollout", "rollouts", "row_id", "turn")


@dataclass(frozen=True)
class Row:
    """The state of one row of the batch, and the outcome of the step that led to it."""

    observation: Conversation = field(default_factory=Conversation)
    episode: int = IDLE
    rollout: int = 0
    turn: int = 0
    episode_return: float = 0.0
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False
    success: bool = False
    invalid: bool = False
    fault: bool = False
    waiting: bool = False

    @property
    def ended(self) -> bool:
        return self.terminated or self.truncated

    @property
    def episode_end(self) -> bool:
        return self.ended and not self.fault

    def without_outcome(self) -> "Row":
        return Row(self.observation, self.episode, self.rollout, self.turn, self.episode_return)


class TextEnv(EnvBase):
    """An env whose ``observation`` is a ``Conversation`` and whose ``action`` is a ``Reply``.

    Its other entries, each ``[..., 1]``:

    - ``episode``: the episode's number in the order dealt, or -1 in a row that idles.
    - ``episode_id``: tells episodes apart across envs with different seeds, and seeds sampling.
    - ``rollout``: which of the episode's ``rollouts`` this one is.
    - ``row_id``: tells rows apart, across workers too.
    - ``turn``: the actions taken so far.
    - ``episode_return``: the sum of the rewards so far.
    - ``episode_end``: the episode really ended. Unlike ``done``, no collector sets it.
    - ``fault``: its world failed, so that the last action has no outcome.

    Its ``state_dict`` holds its position among the episodes.

    Args:
        num_envs: how many episodes are played at once.
        rollouts: how many times each is played. There are ``num_envs * rollouts`` rows.
        max_turns: truncate an episode after this many actions.
        max_episodes: deal this many episodes, after which rows idle. By default, never stop.
        seed: decides the episodes and their order.
    """

    batch_locked = True
    # If not, a row whose world is slow looks idle until it answers. ``LateTurns`` mends the batch.
    lockstep = True
    longest_wait: float | None = None  # Out of lockstep, a step may then return no answer at all.
    replayable = False  # Whether an episode's actions may be taken again, to the same effect.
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
        self._shard, self._ranks = (0, 1), ALONE
        self._order: tuple[int | None, list[int]] = (None, [])
        self.resuming: Mapping[int, EpisodeSnapshot] = {}
        self._dealt_before = 0
        self._owed = 0  # The episodes that later ranks have dealt since this one did.
        self._set_seed(seed)
        counter = Unbounded((size, 1), dtype=torch.int64)
        flag = Categorical(2, (size, 1), dtype=torch.bool)
        self.observation_spec = Composite(
            {key: counter.clone() for key in _COUNTERS}
            | {"episode_return": Unbounded((size, 1))}
            | {key: flag.clone() for key in ("episode_end", "fault", *self._flags)}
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
        """Take ``reply``. A row that has the outcome at once goes through ``_concluded``."""

    def _settle(self, started: Sequence[int], *, stepping: bool) -> None:
        """Collect into ``_rows`` the results of asynchronous resets or steps of these rows."""

    def _concluded(self, row: Row) -> Row:
        out_of_turns = row.truncated or row.turn == self.max_turns
        return replace(
            row,
            episode_return=row.episode_return + row.reward,
            truncated=out_of_turns and not row.terminated,
        )

    def _shuffled(self, episode: int, size: int) -> int:
        """An episode's place in a list that each pass takes in a new order."""
        epoch, position = divmod(episode, size)
        if self._order[0] != (seed := derive_seed(self._seed, "order", epoch)):
            self._order = seed, random.Random(seed).sample(range(size), size)
        return self._order[1][position]

    @property
    def exhausted(self) -> bool:
        """Whether ``max_episodes`` have been played to their end."""
        finished = all(row.episode == IDLE or row.ended for row in self._rows)
        return finished and self._upcoming() is None

    def shard(self, index: int, count: int) -> None:
        """Start again, and deal only every ``count``-th episode, from number ``index`` on."""
        check_range("index", index, 0, count - 1)
        self._shard = (index, count)
        self._set_seed(self._seed)

    def spread(self, ranks: ProcessGroup) -> None:
        """Start again as this rank's rows of one larger env, which all ranks step together.

        The episodes go to the same rows as they would if one process held them all.
        """
        self._ranks = ranks
        self._set_seed(self._seed)

    def _take_turn_to_deal(self, count: int) -> None:
        """Before dealing ``count`` episodes, pass over those that other ranks deal."""
        counts, rank = self._ranks.gather(count), self._ranks.rank
        self._dealt += self._owed + sum(counts[:rank])
        self._owed = sum(counts[rank + 1 :])

    def state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """The env's position. If it is not ``replayable``, episodes under way are left out."""
        rows = {name: self.resuming[name] for name in self.row_ids() if name in self.resuming}
        for name, row in zip(self.row_ids(), self._rows, strict=True):
            if row.episode != IDLE and not self._reseeded:
                goes_on = not (row.ended or row.waiting) and (self.replayable or row.turn == 0)
                numbers = (row.episode, row.rollout, row.turn, row.episode_return)
                rows[name] = EpisodeSnapshot(*numbers, row.observation if goes_on else None)
        dealt = max(self._dealt, self._dealt_before)
        return {POSITION: {"rows": pack(rows), "dealt": dealt, "seed": self._seed}}

    def load_state_dict(self, state_dict: Mapping[str, Any], **kwargs: Any) -> None:
        """Have the next reset go on from a :meth:`state_dict`, with the seed that it had."""
        if (position := state_dict.get(POSITION)) is None:
            message = (
                "the state holds no position of the env, so episodes will repeat; collect with "
                "make_collector, or also save the state_dict() of the env under any transforms"
            )
            warnings.warn(message, ActPRMWarning, stacklevel=2)
            return
        if "seed" in position:
            self.set_seed(position["seed"])
            if not position["rows"].keys() <= set(self.row_ids()):
                raise ActPRMError("the state is of other rows; give the same num_envs and shard")
        self.resume(unpack(position["rows"]), dealt=position["dealt"])

    def resume(self, places: Mapping[int, EpisodeSnapshot], *, dealt: int = 0) -> None:
        """Make the next reset resume from these snapshots, by ``row_id``, in every shard."""
        self.resuming, self._dealt_before = dict(places), dealt
        self._set_seed(self._seed)

    def row_ids(self, shard: tuple[int, int] | None = None) -> list[int]:
        """The ``row_id`` of each row, in this env or in its copy with another ``shard``."""
        prefix, size = (self._seed, *(shard or self._shard)), len(self._rows)
        return [derive_seed(*prefix, self._ranks.rank * size + index) for index in range(size)]

    def _restore(self) -> list[int]:
        """Replay the episodes that were in flight, and return the rows that have none."""
        own = {i: self.resuming[r] for i, r in enumerate(self.row_ids()) if r in self.resuming}
        stride = self._shard[1]
        ends = (p.episode // stride * self.rollouts + p.rollout + 1 for p in own.values())
        self._dealt = max(self._ranks.gather(max([self._dealt_before, *ends])))
        goals = {i: (p, p.observation.messages) for i, p in own.items() if p.observation}
        lockstep, self.lockstep = self.lockstep, True
        for index, (snapshot, _) in goals.items():
            self._rows[index] = Row(
                self._begin(index, snapshot.episode), snapshot.episode, snapshot.rollout
            )
        self._settle(list(goals), stepping=False)
        while behind := [i for i, goal in goals.items() if self._is_behind(i, *goal)]:
            for index in behind:
                reply = Reply(goals[index][1][len(self._rows[index].observation.messages)])
                self._take_turn(index, reply, TensorDict())
            self._settle(behind, stepping=True)
        for index, (snapshot, _) in goals.items():
            self._rows[index] = replace(self._rows[index], episode_return=snapshot.episode_return)
        self.lockstep = lockstep
        return [index for index in range(len(self._rows)) if index not in goals]

    def _is_behind(
        self, index: int, snapshot: EpisodeSnapshot, wanted: tuple[Message, ...]
    ) -> bool:
        row = self._rows[index]
        found, behind = row.observation.messages, row.turn < snapshot.turn
        if row.ended or found != wanted[: len(found)] or behind != (len(found) < len(wanted)):
            raise ActPRMError(
                f"episode {snapshot.episode} went otherwise when it was replayed, by turn "
                f"{row.turn}; to resume with new episodes, set the world's replayable to False"
            )
        return behind

    def _set_seed(self, seed: int | None) -> None:
        self._seed, self._dealt, self._reseeded = 0 if seed is None else seed, 0, True
        self._owed = 0

    def _reset(self, tensordict: TensorDictBase | None = None, **kwargs: Any) -> TensorDictBase:
        mask = None if tensordict is None else tensordict.get("_reset", None)
        wanted = [True] * len(self._rows) if mask is None else mask.reshape(-1).tolist()
        self._check_reset(wanted)
        if self.resuming or self._dealt_before:  # Until a step, further resets change nothing.
            started = self._restore() if self._reseeded else []
        else:
            started = [
                index
                for index, row in enumerate(self._rows)
                if wanted[index] and (self._reseeded or row.episode == IDLE or row.turn > 0)
            ]
        if self._reseeded:
            self._take_turn_to_deal(len(started))
        for index in started:
            self._rows[index] = self._deal(index)
        self._reseeded = False
        self._settle(started, stepping=False)
        return self._observe(self._rows)

    def _check_reset(self, wanted: Sequence[bool]) -> None:
        """Refuse rows that cannot be reset without others."""

    def _upcoming(self) -> tuple[int, int] | None:
        """The episode and the rollout to deal next, if any is left."""
        (number, rollout), (first, stride) = divmod(self._dealt, self.rollouts), self._shard
        episode = first + number * stride
        over = self.max_episodes is not None and episode >= self.max_episodes
        return None if over else (episode, rollout)

    def _deal(self, index: int) -> Row:
        if (upcoming := self._upcoming()) is None:
            return Row()
        self._dealt += 1
        return Row(self._begin(index, upcoming[0]), *upcoming)

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        replies = get_objects(tensordict, "action")
        acting = {i: r for i, r in enumerate(self._rows) if r.episode != IDLE and not r.waiting}
        for index, row in acting.items():
            if not isinstance(reply := replies[index], Reply):
                raise ActPRMError(f"an action must be a Reply, not {type(reply).__name__}")
            if row.ended:
                raise ActPRMError(f"the episode in row {index} has ended; reset it first")
        self.resuming, self._dealt_before = {}, 0
        for index in acting:
            self._take_turn(index, replies[index], tensordict)
        self._settle(list(acting), stepping=True)
        self._take_turn_to_deal(sum(row.ended for row in self._rows))
        rewards = _column([row.reward for row in self._rows], torch.float32)
        return self._observe(self._rows).set("reward", rewards)

    def _take_turn(self, index: int, reply: Reply, tensordict: TensorDictBase) -> None:
        row = self._rows[index].without_outcome()
        self._rows[index] = self._advance(index, replace(row, turn=row.turn + 1), reply, tensordict)

    def _observe(self, rows: Sequence[Row]) -> TensorDictBase:
        rows = [Row() if row.waiting else row for row in rows]
        counters = {
            "episode": [row.episode for row in rows],
            "episode_id": [derive_seed(self._seed, row.episode) for row in rows],
            "rollout": [row.rollout for row in rows],
            "rollouts": [self.rollouts] * len(rows),
            "row_id": self.row_ids(),
            "turn": [row.turn for row in rows],
        }
        flags = ("episode_end", "terminated", "truncated", "fault", *self._flags)
        fields = {name: name for name in flags} | {"done": "ended"}
        return TensorDict(
            {key: _column(values, torch.int64) for key, values in counters.items()}
            | {k: _column([getattr(r, f) for r in rows], torch.bool) for k, f in fields.items()}
            | {"episode_return": _column([row.episode_return for row in rows], torch.float32)}
            | {"observation": stack_objects([row.observation for row in rows], self.batch_size)},
            batch_size=self.batch_size,
        )


def base_env(env: EnvBase) -> TextEnv:
    """The env under any transforms. A wrapper reads its attributes, but does not set them."""
    while isinstance(env, TransformedEnv):
        env = env.base_env
    return env


def _column(values: Sequence[float], dtype: torch.dtype) -> torch.Tensor:
    return torch.tensor(values, dtype=dtype)[:, None]
