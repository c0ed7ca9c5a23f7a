"""Crafter (Hafner, 2022) as text: the open game, or one achievement as a task."""

import math
import random
from collections.abc import Mapping
from functools import cache
from statistics import fmean
from typing import Any

from torchrl_actprm._errors import ActPRMError, require
from torchrl_actprm.data.conversation import Conversation, Message
from torchrl_actprm.worlds.base import Outcome, World
from torchrl_actprm.worlds.crafter.expert import OPEN_GAME, Expert
from torchrl_actprm.worlds.crafter.text import describe, look
from torchrl_actprm.worlds.moves import ActionForm, Moves

_MILESTONE = "make_stone_pickaxe"  # The open game has no win of its own.
_GOAL_TURNS = 500
_GOAL = "goal "  # Marks the rate of a goal that was set, which is no part of the official score.
_RULES = (
    "You are in a survival game, seen from above. Moving also turns you. 'do' collects, drinks, "
    "eats or attacks what you face. Keep food, drink and energy above 0, and keep off lava."
)


def _words(name: str) -> str:
    return name.replace("_", " ")


@cache
def _game_class() -> Any:
    import crafter

    class Reproducible(crafter.Env):
        def _obs(self) -> None:
            """Drawing is slow, and at night it takes numbers from the world's generator."""

        def _balance_chunk(self, chunk: Any, objects: set[Any]) -> None:
            super()._balance_chunk(chunk, sorted(objects, key=lambda each: tuple(each.pos)))

    return Reproducible


def _description(action: str, rules: Any) -> str:
    verb, _, thing = action.partition("_")
    sentence = _words(action).capitalize()
    if verb not in ("place", "make"):
        return {"noop": "Wait.", "do": "Act on what you face."}.get(action, f"{sentence}.")
    rule = getattr(rules, verb)[thing]
    needs = [f"{n} {item}" for item, n in rule["uses"].items()]
    needs += [f"a {station} beside you" for station in rule.get("nearby", ())]
    return f"{sentence}: needs {', '.join(needs)}."


class CrafterWorld(World):
    """The open game pays Crafter's own reward. A goal pays 1, and ends the episode.

    Of several goals, joined by ``+``, each task draws one.
    """

    parallel = "processes"
    replayable = states_success = True

    def __init__(self, goal: str | None = None, *, actions: ActionForm = "commands") -> None:
        require("crafter")
        from crafter import constants

        self._goals, self._rules = [] if goal is None else goal.split("+"), constants
        for name in self._goals:
            if name not in constants.achievements:
                raise ActPRMError(
                    f"Crafter has no goal {name!r}; it has {', '.join(constants.achievements)}"
                )
        self.max_turns = 10_000 if goal is None else _GOAL_TURNS
        texts = {_words(name): _description(name, constants) for name in constants.actions}
        self._moves = Moves(texts, actions)
        recipes = [text for text in texts.values() if "needs" in text and not self._moves.tools]
        self._system = " ".join([_RULES, *recipes, self._moves.rule])

    def reset(self, task: int) -> Conversation:
        self._goal = random.Random(task).choice(self._goals) if self._goals else None
        self._game = _game_class()(seed=task, length=None)  # A world depends on the reset count.
        self._game.reset()
        self._view = look(self._game._world, self._game._player)
        goals = OPEN_GAME if self._goal is None else (self._goal,)
        self._expert = Expert(self._rules, goals, self._view)
        aim = f"survive, and do each of these once: {', '.join(self._rules.achievements)}"
        messages = (
            Message("system", self._system),
            Message("user", f"Goal: {_words(self._goal or aim)}."),
            Message("user", describe(self._view)),
        )
        return Conversation(messages, tools=self._moves.tools, admissible=self._moves.admissible)

    def step(self, action: Message) -> Outcome:
        news, reward, dead = [self._moves.refusal], 0.0, False
        if (move := self._moves.read(action)) is not None:
            name, before = move.replace(" ", "_"), self._view.achieved
            _, reward, _, info = self._game.step(self._rules.actions.index(name))
            self._view = look(self._game._world, self._game._player)
            self._expert.saw(name, self._view)
            dead = info["discount"] == 0
            news = [f"Achieved: {_words(new)}." for new in sorted(self._view.achieved - before)]
        achieved, open_game = self._view.achieved, self._goal is None
        won = (self._goal or _MILESTONE) in achieved
        goals = {name: name in achieved for name in self._rules.achievements if open_game}
        if len(self._goals) > 1:
            goals = {f"{_GOAL}{self._goal}": won}
        return Outcome(
            observation="\n".join([*news, *(["You died."] if dead else []), describe(self._view)]),
            reward=float(reward if open_game else won),
            terminated=dead or (won and not open_game),
            success=won,
            invalid=move is None,
            goals=goals,
        )

    def view(self) -> str:
        """What the player sees now, in words."""
        return describe(self._view)

    def layout(self) -> dict[str, Any]:
        """The same, for a picture. Places are relative to the player."""
        view = self._view
        return {
            "ground": [(*place, name) for place, name in view.ground.items()],
            "things": [(*place, name) for place, name in view.things.items()],
            "facing": view.facing,
            "night": view.night,
        }

    def expert(self) -> Message:
        return self._moves.action(_words(self._expert.act()))

    @staticmethod
    def score(rates: Mapping[str, float]) -> float | None:
        """The official score, in percent: a geometric mean of the achievements' rates."""
        if any(name.startswith(_GOAL) for name in rates):
            return None
        return math.expm1(fmean(math.log1p(100 * rate) for rate in rates.values()))
