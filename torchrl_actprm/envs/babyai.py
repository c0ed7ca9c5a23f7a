"""BabyAI (Chevalier-Boisvert et al., 2019) as text, with its bot as the expert."""

import difflib
import io
import json
from contextlib import redirect_stdout
from functools import partial
from typing import Any, Literal

import gymnasium
from minigrid.core.actions import Actions
from minigrid.utils.baby_ai_bot import BabyAIBot, DisappearedBoxError

from torchrl_actprm._errors import ActPRMError, check_choice
from torchrl_actprm.data.conversation import Conversation, Message, ToolCall
from torchrl_actprm.envs.babyai_text import describe
from torchrl_actprm.envs.world import Outcome, Split, WorldEnv

ActionForm = Literal["commands", "tools"]
_COMMANDS = {
    "turn left": (Actions.left, "Turn to your left."),
    "turn right": (Actions.right, "Turn to your right."),
    "go forward": (Actions.forward, "Take one step forward."),
    "pick up": (Actions.pickup, "Pick up the object in front of you."),
    "drop": (Actions.drop, "Put what you carry down in front of you."),
    "toggle": (Actions.toggle, "Open or close the door or box in front of you."),
}
_EFFECTS = {
    Actions.left: "You turned left.",
    Actions.right: "You turned right.",
    Actions.forward: "You moved.",
    Actions.pickup: "You picked it up.",
    Actions.drop: "You dropped it.",
    Actions.toggle: "You toggled it.",
}
_MOST_SUBGOALS = 1000


def _level_id(level: str) -> str:
    ids = {name.split("-")[1]: name for name in gymnasium.registry if name.startswith("BabyAI-")}
    if level not in ids:
        close = difflib.get_close_matches(level, ids) or ["GoToObj", "GoToLocal", "PickupLoc"]
        raise ActPRMError(f"BabyAI has no level {level!r}; try {', '.join(close)}")
    return ids[level]


def _tool(name: str, description: str) -> str:
    parameters = {"type": "object", "properties": {}}
    function = {"name": name, "description": description, "parameters": parameters}
    return json.dumps({"type": "function", "function": function})


class _Plan(list[Any]):
    """The bot's subgoals. On some seeds it adds to them for ever, inside one call."""

    def append(self, subgoal: Any) -> None:
        if len(self) >= _MOST_SUBGOALS:
            raise OverflowError("its plan grows without end")
        super().append(subgoal)


class BabyAIWorld:
    """One BabyAI level. A success pays 1, and invalid actions count towards its time limit."""

    def __init__(self, level: str, actions: ActionForm) -> None:
        check_choice("actions", actions, ActionForm)
        self._name = level
        self._level: Any = gymnasium.make(_level_id(level)).unwrapped
        self._as_tools = actions == "tools"
        names = [name.replace(" ", "_") if self._as_tools else name for name in _COMMANDS]
        self._moves = dict(zip(names, (move for move, _ in _COMMANDS.values()), strict=True))
        self._listing = f"{', '.join(names[:-1])} or {names[-1]}"

    def _action(self, name: str) -> Message:
        if self._as_tools:
            return Message("assistant", tool_calls=(ToolCall(name),))
        return Message("assistant", name)

    def _move(self, action: Message) -> Actions | None:
        if self._as_tools:
            calls = action.tool_calls
            return self._moves.get(calls[0].name) if len(calls) == 1 else None
        text = "" if action.tool_calls else action.content or ""
        return self._moves.get(" ".join(text.lower().split()).removesuffix("."))

    def _snapshot(self) -> tuple[object, ...]:
        """All that an action can change."""
        level = self._level
        ahead = level.grid.get(*level.front_pos)
        return (*level.agent_pos, level.agent_dir, ahead, getattr(ahead, "is_open", None))

    def reset(self, seed: int) -> Conversation:
        with redirect_stdout(io.StringIO()):  # The generator prints each layout that it rejects.
            self._level.reset(seed=seed)
        self._seed, self._turns = seed, 0
        self._bot: Any = None
        self._advice: Message | None = None
        self._last_move: Actions | None = None
        how = "call one tool" if self._as_tools else "take one action"
        messages = (
            Message("system", f"You are in a grid world. Each turn, {how}: {self._listing}."),
            Message("user", f"Mission: {self._level.mission}"),
            Message("user", describe(self._level)),
        )
        tools = map(_tool, self._moves, (description for _, description in _COMMANDS.values()))
        admissible = tuple(map(self._action, self._moves))
        return Conversation(messages, tools=tuple(tools) * self._as_tools, admissible=admissible)

    def step(self, action: Message) -> Outcome:
        self._turns += 1
        truncated = self._turns >= self._level.max_steps
        if (move := self._move(action)) is None:
            text = f"Invalid action. Use one of {self._listing}.\n{describe(self._level)}"
            return Outcome(observation=text, truncated=truncated, invalid=True)
        if self._advice is None:  # A bot that misses a step loses track, so a new one will plan.
            self._bot = None
        self._advice, self._last_move = None, move
        before = self._snapshot()
        _, reward, terminated, _, _ = self._level.step(move)
        effect = "Nothing happened." if self._snapshot() == before else _EFFECTS[move]
        return Outcome(
            observation=f"{effect}\n{describe(self._level)}",
            reward=float(reward > 0),
            terminated=terminated,
            truncated=truncated,
            success=reward > 0,
        )

    def expert(self) -> Message:
        if self._advice is not None:
            return self._advice
        failure = f"the BabyAI bot cannot solve {self._name} with task seed {self._seed}"
        try:
            if self._bot is None:
                self._bot, self._last_move = BabyAIBot(self._level), None
                self._bot.stack = _Plan(self._bot.stack)
            move = self._bot.replan(self._last_move)
        except (AssertionError, DisappearedBoxError, OverflowError) as error:
            raise ActPRMError(f"{failure} ({error!r}); try another level") from error
        name = next((name for name, known in self._moves.items() if known == move), None)
        if name is None:
            raise ActPRMError(f"{failure} (it gave up); try another level")
        self._advice = self._action(name)
        return self._advice


class BabyAIEnv(WorldEnv):
    """A BabyAI level as text.

    Beside the entries of every text env it gives the flags ``success`` and ``invalid``. A success
    pays 1. An invalid action gets a short message and uses up a turn, and changes nothing else.

    Args:
        level: minigrid's name for it, without ``BabyAI-`` and the version.
        num_envs: how many episodes are played at once.
        rollouts: how many times each task is played, for a group baseline. It multiplies the rows.
        actions: whether the six actions are short plain commands or tools.
        split: which of three disjoint sets of seeds the tasks come from.
        max_turns: truncate an episode after this many actions, or at the level's own limit.
        max_episodes: deal this many episodes, after which rows idle. By default, never stop.
        seed: decides the tasks, within the split.

    Examples:
        >>> from torchrl_actprm.modules import ExpertPolicy
        >>> env = BabyAIEnv("GoToObj")
        >>> env.rollout(64, ExpertPolicy(env))["next", "success"][0, -1].item()
        True
    """

    def __init__(
        self,
        level: str = "GoToObj",
        *,
        num_envs: int = 1,
        rollouts: int = 1,
        actions: ActionForm = "commands",
        split: Split = "train",
        max_turns: int | None = None,
        max_episodes: int | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(
            partial(BabyAIWorld, level, actions),
            name=f"babyai:{level}",
            num_envs=num_envs,
            rollouts=rollouts,
            split=split,
            max_turns=max_turns,
            max_episodes=max_episodes,
            seed=seed,
        )
