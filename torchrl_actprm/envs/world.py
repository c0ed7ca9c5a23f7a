"""A live env: one world a row, each in its own thread or process if that helps.

Every episode that is dealt ends in one frame, with ``episode_end`` or else with ``fault``.
"""

import time
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, replace
from typing import Any

from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from torchrl_actprm._errors import ActPRMError, ActPRMWarning, check_choice, check_range
from torchrl_actprm.data.conversation import Conversation, Message
from torchrl_actprm.data.reply import NO_ACTION, Reply
from torchrl_actprm.envs.base import IDLE, Row, TextEnv
from torchrl_actprm.worlds.base import SPLITS, Outcome, Parallel, Split
from torchrl_actprm.worlds.gym import as_world
from torchrl_actprm.worlds.hosting.restarting_worker import RestartingWorker
from torchrl_actprm.worlds.hosting.runners import Fault

_TASKS_A_SPLIT = 2**32 // len(SPLITS)  # Many generators take no larger seed.
_EPISODES_A_SEED = 10_000_019
_LOSSES_A_ROW = 8


@dataclass
class _WorldState:
    """What an env knows of a row's world."""

    worker: RestartingWorker
    pending: Future[tuple[Any, Any]] | None = None
    action: Message | None = None  # None while the pending call is a reset.
    expert_action: Message | Fault | None = None
    fault: Fault | None = None  # It ends the episode at the row's next step.

    def set_expert_action(self, action: Message | Fault | None) -> None:
        self.expert_action = action
        self.fault = action if isinstance(action, Fault) and action.broken else None


def _extended(row: Row, action: Message, seen: object) -> Conversation:
    calls = tuple(
        replace(call, id=f"call_{row.turn}_{number}") if call.id is None else call
        for number, call in enumerate(action.tool_calls)
    )
    count = max(1, len(calls))
    texts: Any = (seen,) * count if isinstance(seen, str) else seen
    is_complete = isinstance(texts, tuple) and len(texts) == count
    if not is_complete or not all(isinstance(text, str) for text in texts):
        raise ActPRMError(f"an observation must be a text, or a tuple of one a call, not {seen!r}")
    results = [Message("tool", t, tool_call_id=c.id) for c, t in zip(calls, texts, strict=False)]
    return row.observation.extended(
        replace(action, tool_calls=calls), *(results or [Message("user", texts[0])])
    )


def _after(row: Row, action: Message, outcome: Outcome) -> Row:
    if not isinstance(observation := outcome.observation, Conversation):
        observation = _extended(row, action, observation)
    if outcome.admissible is not None:
        observation = replace(observation, admissible=outcome.admissible)
    flags = ("terminated", "truncated", "success", "invalid")
    return replace(
        row,
        observation=observation,
        reward=float(outcome.reward),
        **{name: bool(getattr(outcome, name)) for name in flags},
    )


class WorldEnv(TextEnv):
    """A batched env of a ``World``, of a gymnasium env of texts, or of a TorchRL ``ChatEnv``.

    Beside the entries of every text env it gives the flags ``success`` and ``invalid``.
    A world that raises, hangs or dies is replaced, with a warning. Its episode stops on a frame
    that has ``fault`` and ``truncated``, but not ``episode_end``, and that is never learned from.
    So does an episode whose policy gives a ``Reply`` with a ``fault``.

    Args:
        make_world: makes one of those. A ``ChatEnv`` needs a batch size of 1 and a data loader.
        name: for messages and run folders. By default, the world's class name.
        num_envs: how many episodes are played at once.
        rollouts: how many times each task is played, for a group baseline. It multiplies the rows.
        split: which of three disjoint sets the tasks come from, or ``"all"`` of a world's list.
        max_turns: truncate an episode after this many actions. By default, the world's limit.
        max_episodes: deal this many episodes, after which rows idle. By default, never stop.
        seed: decides the tasks, within the split.
        parallel: ``"threads"``, ``"processes"`` or ``"none"``. By default, the world's choice.
        timeout: the seconds that a world in a thread or process has for a call, or ``None``.

    Attributes:
        tasks: the split's tasks, if the world lists them. Each pass deals them in a new order.
        states_success: whether the world has said that it tells wins from losses. Until then, the
            ``success`` flag means nothing.
        replaces_observations: whether the world has given a whole conversation as an observation.
        goals: by episode and rollout, the named results of an env that has ``max_episodes``.
        score: the world's own, which makes one figure of the goals' rates.
        judge_thought: the world's own, which says whether a thought is true of a state.

    Examples:
        >>> from torchrl_actprm.envs import WorldEnv
        >>> from torchrl_actprm.modules import ExpertPolicy
        >>> from torchrl_actprm.trainers import evaluate
        >>> from torchrl_actprm.worlds import ToolTask, ToolWorld
        >>> def task(seed):
        ...     return ToolTask("Say yes.", tools=[], check=lambda r: r == "yes", solution=["yes"])
        >>> env = WorldEnv(lambda: ToolWorld(task), num_envs=4, max_episodes=10)
        >>> evaluate(env, ExpertPolicy(env)).successes
        10
    """

    _flags = ("success", "invalid")

    def __init__(
        self,
        make_world: Callable[[], object],
        *,
        name: str | None = None,
        num_envs: int = 1,
        rollouts: int = 1,
        split: Split = "train",
        max_turns: int | None = None,
        max_episodes: int | None = None,
        seed: int = 0,
        parallel: Parallel | None = None,
        timeout: float | None = 300,
    ) -> None:
        check_choice("split", split, Split)
        check_range("seed", seed, 0)
        check_range("timeout", timeout, 0.001)
        if isinstance(made := make_world(), EnvBase):
            from torchrl_actprm.envs.chat import chat_world_factory  # TorchRL's LLM stack is large.

            make_world = chat_world_factory(make_world, made)
            made = make_world()
        world = as_world(made)
        try:
            tasks = world.tasks(split)
        finally:
            world.close()
        name = type(world).__name__ if name is None else name
        parallel = world.parallel if parallel is None else parallel
        check_choice("parallel", parallel, Parallel)
        if tasks is None and split == "all":
            raise ActPRMError(f"{name} has no list of tasks; choose one of {', '.join(SPLITS)}")
        if tasks is not None and not tasks:
            raise ActPRMError(f"{name} has no task in the split {split!r}")
        super().__init__(
            num_envs=num_envs,
            rollouts=rollouts,
            max_turns=world.max_turns if max_turns is None else max_turns,
            max_episodes=max_episodes,
            seed=seed,
        )
        self.name, self.tasks, self._split = name, tasks, split
        self.score, self.replayable = world.score, bool(world.replayable)
        self._ids_match_logs, self.states_success = world.ids_match_logs, world.states_success
        self.judge_thought = type(world).judge_thought
        self._worker_options = (make_world, parallel, timeout)
        self._states: dict[int, _WorldState] = {}
        self.goals: dict[tuple[int, int], Mapping[str, bool]] = {}
        self.replaces_observations = False
        self._asks_expert, self._lost_in_a_row = False, 0
        self._policy_seconds, self._handed_over = deque([0.0], maxlen=2), time.monotonic()

    def __getstate__(self) -> dict[str, Any]:
        """A copy has no worlds yet, and starts from the first episode."""
        fresh = {"_states": {}, "_rows": [Row()] * len(self._rows), "_dealt": 0}
        return super().__getstate__() | fresh

    def close(self, *, raise_if_closed: bool = True) -> None:
        """Close the worlds. Episodes under way are lost, and a reset starts new ones."""
        for state in self._states.values():
            state.worker.close()
        self._states, self._rows = {}, [Row()] * len(self._rows)
        super().close(raise_if_closed=raise_if_closed)

    def task(self, episode: int) -> str | int:
        """An episode's task: a listed one, or a seed whose value modulo 3 gives the split."""
        if self.tasks is not None:
            return self.tasks[self._shuffled(episode, len(self.tasks))]
        number = (self._seed * _EPISODES_A_SEED + episode) % _TASKS_A_SPLIT
        return number * len(SPLITS) + SPLITS.index(self._split)

    def leave_out(self, is_trained: Callable[[str], bool]) -> int:
        """Drop the tasks whose ids were trained on, if the world's ids match those of logs.

        Call it before the first reset. It returns how many were dropped.
        """
        if self.tasks is None or not self._ids_match_logs:
            return 0
        if not (kept := [task for task in self.tasks if not is_trained(str(task))]):
            raise ActPRMError(
                f"the logs hold every {self._split} task of {self.name}; train only on the logs of "
                "its train split"
            )
        dropped, self.tasks = len(self.tasks) - len(kept), kept
        return dropped

    def expert_actions(self) -> list[Message]:
        """What the expert would do now, in each row. From now on, it plans along with each step."""
        states = {
            index: self._states[index]
            for index, row in enumerate(self._rows)
            if row.episode != IDLE and not (row.waiting or row.ended)
        }
        unasked = [
            state
            for state in states.values()
            if state.expert_action is None and state.fault is None
        ]
        for state, asked in [(state, state.worker.submit(("expert",))) for state in unasked]:
            state.set_expert_action(asked.result()[0])
        self._asks_expert = True
        actions = (states[i].expert_action if i in states else None for i in range(len(self._rows)))
        return [action if isinstance(action, Message) else NO_ACTION for action in actions]

    def _begin(self, index: int, episode: int) -> Conversation:
        if index not in self._states:
            self._states[index] = _WorldState(worker := RestartingWorker(*self._worker_options))
            weakref.finalize(self, worker.close)
        if (state := self._states[index]).pending is not None:
            wait([state.pending])
        state.action = None
        state.pending = state.worker.submit(
            ("reset", self.task(episode)), ask_expert=self._asks_expert
        )
        return Conversation()

    def _advance(self, index: int, row: Row, reply: Reply, tensordict: TensorDictBase) -> Row:
        state = self._states[index]
        if state.fault is not None:
            return self._give_up(row, state.fault)
        if reply.fault is not None:
            return self._give_up(row, Fault(reply.fault))
        if isinstance(state.expert_action, Fault) and reply.message == NO_ACTION:
            return self._give_up(row, state.expert_action)
        state.action, action = reply.message, self._world_action(reply)
        if row.turn == self.max_turns:
            state.pending = state.worker.submit(("last_step", action))
        else:
            state.pending = state.worker.submit(("step", action), ask_expert=self._asks_expert)
        return row

    def _world_action(self, reply: Reply) -> Message | Reply:
        """What a world's ``step`` is given."""
        return reply.message

    def _settle(self, started: Sequence[int], *, stepping: bool) -> None:
        pending = {i: p.pending for i, p in self._states.items() if p.pending is not None}
        own = [pending[index] for index in started if index in pending]
        if stepping and started:
            self._policy_seconds.append(time.monotonic() - self._handed_over)
        if self.lockstep:
            wait(own)
        else:
            if stepping and len(own) == len(started):
                wait(pending.values(), self.longest_wait, return_when=FIRST_COMPLETED)
            # Waiting longer than a turn of the policy would cost more than another turn does.
            wait(own, timeout=min(self._policy_seconds))
        for index in pending if stepping else [index for index in started if index in pending]:
            if pending[index].done():
                self._rows[index] = self._receive(self._states[index], self._rows[index])
            else:
                self._rows[index] = replace(self._rows[index], waiting=True)
        self._handed_over = time.monotonic()

    def _receive(self, state: _WorldState, row: Row) -> Row:
        assert state.pending is not None
        (answer, expert_action), state.pending = state.pending.result(), None
        state.set_expert_action(expert_action)
        row = replace(row, waiting=False)
        if isinstance(answer, Fault):
            state.fault = answer
            return row if state.action is None else self._give_up(row, answer)
        if state.action is None:
            return replace(row, observation=answer)
        self.states_success |= answer.success is not None
        self.replaces_observations |= isinstance(answer.observation, Conversation)
        if answer.goals and self.max_episodes is not None:
            self.goals[row.episode, row.rollout] = answer.goals
        row = self._concluded(_after(row, state.action, answer))
        if row.ended:
            self._lost_in_a_row = 0
        return row

    def _give_up(self, row: Row, fault: Fault) -> Row:
        self.goals.pop((row.episode, row.rollout), None)
        self._lost_in_a_row += 1
        if self.max_episodes is None and self._lost_in_a_row >= _LOSSES_A_ROW * len(self._rows):
            raise ActPRMError(f"{self.name} fails in every episode; lately, {fault.cause}")
        where = f"episode {row.episode} (task {self.task(row.episode)}) at turn {row.turn}"
        warnings.warn(f"{self.name} lost {where}: {fault.cause}", ActPRMWarning, stacklevel=2)
        return replace(row, truncated=True, fault=True)
