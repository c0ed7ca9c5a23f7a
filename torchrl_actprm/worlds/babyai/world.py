"""BabyAI (Chevalier-Boisvert et al., 2019) as text, with its bot as the expert."""

import difflib
import io
import threading
from collections.abc import Callable
from contextlib import redirect_stdout
from itertools import count, product
from typing import Any

import gymnasium
from minigrid.core.actions import Actions
from minigrid.envs.babyai.core.verifier import PutNextInstr
from minigrid.utils.baby_ai_bot import BabyAIBot, DisappearedBoxError

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm.data.conversation import Conversation, Message
from torchrl_actprm.worlds.babyai.mixed import MIXED_LEVELS, mixed_level
from torchrl_actprm.worlds.babyai.text import describe, judge_thought
from torchrl_actprm.worlds.base import ExpertError, Outcome, World
from torchrl_actprm.worlds.moves import ActionForm, Moves

_MOVES = {  # minigrid's action, the tool's description, and the effect.
    "turn left": (Actions.left, "Turn to your left.", "You turned left."),
    "turn right": (Actions.right, "Turn to your right.", "You turned right."),
    "go forward": (Actions.forward, "Take one step forward.", "You moved."),
    "pick up": (Actions.pickup, "Pick up the object in front of you.", "You picked it up."),
    "drop": (Actions.drop, "Put what you carry down in front of you.", "You dropped it."),
    "toggle": (Actions.toggle, "Open or close the door or box in front of you.", "You toggled it."),
}
_MOST_SUBGOALS = 1000
_MOST_DRAWS = 100_000
_STDOUT = threading.Lock()  # Redirections that overlapped would restore each other's buffers.


def level_ids() -> dict[str, str]:
    """gymnasium's id of each of minigrid's BabyAI levels."""
    return {name.split("-")[1]: name for name in gymnasium.registry if name.startswith("BabyAI-")}


def level_names() -> list[str]:
    return [*level_ids(), *MIXED_LEVELS]


class _SubgoalStack(list[Any]):
    """The bot's subgoals. On some seeds it adds to them for ever, inside one call."""

    added = 0

    def append(self, subgoal: Any) -> None:
        self.added += 1
        if self.added > _MOST_SUBGOALS:
            raise ExpertError("the bot's plan grows without end")
        super().append(subgoal)


def _with_draw_limit(draw: Callable[[int, int], int]) -> Callable[[int, int], int]:
    """In a full room, minigrid draws places for the agent for ever. This makes it start again."""
    draws = count(1)

    def counted(low: int, high: int) -> int:
        if next(draws) % _MOST_DRAWS == 0:
            raise RecursionError("there is no place for the agent")
        return draw(low, high)

    return counted


class BabyAIWorld(World):
    """One BabyAI level. A success pays 1, and invalid actions count towards its time limit."""

    parallel = "none"
    replayable = states_success = True
    judge_thought = staticmethod(judge_thought)

    def __init__(self, level: str, *, actions: ActionForm = "commands") -> None:
        if level not in (names := level_names()):
            close = difflib.get_close_matches(level, names) or ["GoToObj", "GoToLocal", "PickupLoc"]
            raise ActPRMError(f"BabyAI has no level {level!r}; try {', '.join(close)}")
        self._name, self._id = level, level_ids().get(level)
        self._moves = Moves({move: text for move, (_, text, _) in _MOVES.items()}, actions)

    def _snapshot(self) -> tuple[object, ...]:
        """All that an action can change."""
        level = self._level
        ahead = level.grid.get(*level.front_pos)
        return (*level.agent_pos, level.agent_dir, ahead, getattr(ahead, "is_open", None))

    def view(self) -> str:
        """What the agent sees now."""
        return describe(self._level)

    def layout(self) -> dict[str, Any]:
        """The whole grid now, for drawing. The agent faces right, after its quarter turns."""
        level, (_, visible) = self._level, self._level.gen_obs_grid()
        cells = {xy: level.grid.get(*xy) for xy in product(range(level.width), range(level.height))}
        things = {xy: thing for xy, thing in cells.items() if thing is not None}
        return {
            "width": level.width,
            "height": level.height,
            "agent": (*map(int, level.agent_pos), level.agent_dir),
            "visible": [xy for xy in cells if (at := level.relative_coords(*xy)) and visible[at]],
            "walls": [xy for xy, thing in things.items() if thing.type == "wall"],
            "things": [
                (*xy, "open door" if getattr(thing, "is_open", False) else thing.type, thing.color)
                for xy, thing in things.items()
                if thing.type != "wall"
            ],
        }

    def reset(self, task: int) -> Conversation:
        made: Any = mixed_level(self._name, task) if self._id is None else gymnasium.make(self._id)
        self._level: Any = made.unwrapped
        self._level._rand_int = _with_draw_limit(self._level._rand_int)
        with _STDOUT, redirect_stdout(io.StringIO()):  # The generator prints what it rejects.
            self._level.reset(seed=task)
        self._turns = 0
        self._bot: Any = None
        self._expert_action: Message | None = None
        self._last_move: Actions | None = None
        messages = (
            Message("system", f"You are in a grid world. {self._moves.rule}"),
            Message("user", f"Mission: {self._level.mission}"),
            Message("user", self.view()),
        )
        return Conversation(messages, tools=self._moves.tools, admissible=self._moves.admissible)

    def step(self, action: Message) -> Outcome:
        self._turns += 1
        truncated = self._turns >= self._level.max_steps
        if (name := self._moves.read(action)) is None:
            text = f"{self._moves.refusal}\n{self.view()}"
            return Outcome(observation=text, truncated=truncated, invalid=True)
        if self._expert_action is None:  # A bot that misses a step loses track, so start a new one.
            self._bot = None
        move, _, effect = _MOVES[name]
        self._expert_action, self._last_move = None, move
        before = self._snapshot()
        _, reward, terminated, _, _ = self._level.step(move)
        effect = "Nothing happened." if self._snapshot() == before else effect
        return Outcome(
            observation=f"{effect}\n{self.view()}",
            reward=float(reward > 0),
            terminated=terminated,
            truncated=truncated,
            success=reward > 0,
        )

    def _new_bot(self) -> Any:
        bot, mission = BabyAIBot(self._level), self._level.instrs
        if isinstance(mission, PutNextInstr) and self._level.carrying in mission.desc_move.obj_set:
            del bot.stack[-2:]  # It would look for the object in its hands, to pick it up.
        return bot

    def expert(self) -> Message:
        if self._expert_action is not None:
            return self._expert_action
        if self._bot is None:
            self._bot, self._last_move = self._new_bot(), None
        self._bot.stack = _SubgoalStack(self._bot.stack)
        try:
            move = self._bot.replan(self._last_move)
        except (AssertionError, DisappearedBoxError) as error:
            raise ExpertError(f"the bot has no plan ({error!r})") from error
        name = next((name for name, (known, _, _) in _MOVES.items() if known == move), None)
        if name is None:
            raise ExpertError("the bot believes that it has finished")
        self._expert_action = self._moves.action(name)
        return self._expert_action
