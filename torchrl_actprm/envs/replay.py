"""Logs as an env: the logged action is always taken, and the policy supplies its thought."""

from collections.abc import Sequence
from dataclasses import replace

from tensordict import TensorDictBase
from torchrl.data import NonTensor

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm._tensordicts import stack_objects
from torchrl_actprm.data.conversation import Conversation, Episode
from torchrl_actprm.data.reply import NO_ACTION, Candidates, Reply
from torchrl_actprm.envs.base import IDLE, Row, TextEnv


def steps_of(episode: Episode, *, calls_only: bool = False) -> list[int]:
    """The indices of the messages that are replayed as steps."""
    steps = episode.step_indices
    if calls_only:
        return [i for i in steps if episode.messages[i].tool_calls]
    for index in steps:
        if episode.messages[index].is_blank:
            name = "an episode" if episode.id is None else f"episode {episode.id!r}"
            raise ActPRMError(
                f"message {index + 1} of {name} is an action with no text and no call; remove it"
            )
    return steps


class LogReplayEnv(TextEnv):
    """Replays logged episodes, one action a step, without their thoughts and narration.

    Beside the entries of every text env it gives the step's ``logged_action``, which is not part
    of the ``observation``, and empty ``candidates`` for a sampler to replace. Of a reply it keeps
    the thought. Its reward is the ``chosen_reward`` that an ``ActionScorer`` wrote, or 0 without
    one. The end of the log terminates.

    Args:
        episodes: the logs. Each must have a step.
        num_envs: how many episodes are played at once.
        rollouts: how many adjacent rows play each of them in lockstep, each with its own thoughts.
        calls_only: whether only tool calls are steps. Plain replies then stay as context.
        thoughts: whether the log's own thoughts stay, in ``logged_action`` and in the context.
        shuffle: whether each pass over the episodes takes them in a new order.
        max_turns: truncate an episode after this many steps.
        max_episodes: deal this many episodes, after which rows idle. By default, never stop.
        seed: decides the order.

    Examples:
        >>> from torchrl_actprm.data import Episode, Message
        >>> from torchrl_actprm.envs import LogReplayEnv
        >>> log = Episode((Message("user", "Hello?"), Message("assistant", "Hi.")))
        >>> env = LogReplayEnv([log], num_envs=2)
        >>> env.rollout(5)["next", "terminated"].flatten().tolist()
        [True, True]
    """

    replayable = True

    def __init__(
        self,
        episodes: Sequence[Episode],
        *,
        num_envs: int = 1,
        rollouts: int = 1,
        calls_only: bool = False,
        thoughts: bool = False,
        shuffle: bool = True,
        max_turns: int | None = None,
        max_episodes: int | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(
            num_envs=num_envs,
            rollouts=rollouts,
            max_turns=max_turns,
            max_episodes=max_episodes,
            seed=seed,
        )
        self._logs = [
            (
                tuple(m.shown(thoughts=thoughts) for m in e.messages),
                steps_of(e, calls_only=calls_only),
                e.tools,
            )
            for e in episodes
        ]
        if not self._logs:
            raise ActPRMError("there are no episodes to replay")
        for number, (_, steps, _) in enumerate(self._logs, 1):
            if not steps:
                kind = "tool call" if calls_only else "action"
                raise ActPRMError(f"episode number {number} has no {kind} to replay; leave it out")
        self._shuffle = shuffle
        self._playing = [self._logs[0]] * self.batch_size[0]
        spec = self.observation_spec.clone()
        spec["logged_action"] = NonTensor(self.batch_size, example_data=NO_ACTION)
        # Declared here because a collector's buffers drop any object that no spec names.
        spec["candidates"] = NonTensor(self.batch_size, example_data=Candidates())
        self.observation_spec = spec

    def _check_reset(self, wanted: Sequence[bool]) -> None:
        for first in range(0, len(wanted), self.rollouts):
            if len(set(wanted[first : first + self.rollouts])) > 1:
                raise ActPRMError("the rollouts of one episode must be reset together")

    def _begin(self, index: int, episode: int) -> Conversation:
        size = len(self._logs)
        position = self._shuffled(episode, size) if self._shuffle else episode % size
        messages, steps, tools = self._playing[index] = self._logs[position]
        return Conversation(messages[: steps[0]], tools=tools)

    def _advance(self, index: int, row: Row, reply: Reply, tensordict: TensorDictBase) -> Row:
        messages, steps, _ = self._playing[index]
        last = row.turn == len(steps)
        action, *results = messages[steps[row.turn - 1] : None if last else steps[row.turn]]
        rewards = tensordict.get("chosen_reward", None)
        row = replace(
            row,
            observation=row.observation.extended(
                replace(action, thought=reply.message.thought), *results
            ),
            reward=0.0 if rewards is None else float(rewards[index]),
            terminated=last,
        )
        return self._concluded(row)

    def _observe(self, rows: Sequence[Row]) -> TensorDictBase:
        actions = [
            NO_ACTION if row.episode == IDLE or row.terminated else messages[steps[row.turn]]
            for row, (messages, steps, _) in zip(rows, self._playing, strict=True)
        ]
        entries = super()._observe(rows)
        entries["logged_action"] = stack_objects(actions, self.batch_size)
        return entries.set("candidates", stack_objects([Candidates()] * len(rows), self.batch_size))
