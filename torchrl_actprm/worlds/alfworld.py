"""ALFWorld's text games (Shridhar et al., 2021), from a user's data folder."""

import json
import os
import random
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from torchrl_actprm._errors import ActPRMError, check_choice, require
from torchrl_actprm.data.conversation import Conversation, Message
from torchrl_actprm.worlds.base import ExpertError, Outcome, Split, World
from torchrl_actprm.worlds.game_files import GameFiles
from torchrl_actprm.worlds.moves import match, say

Expert = Literal["planner", "handcoded"]
TaskType = Literal[
    "pick_and_place_simple",
    "look_at_obj_in_light",
    "pick_clean_then_place_in_recep",
    "pick_heat_then_place_in_recep",
    "pick_cool_then_place_in_recep",
    "pick_two_obj_and_place",
]
_GAME = "game.tw-pddl"
_TASK = "Your task is to:"
_FORMS = (
    "go to X; open X; close X; take X from Y; {put}; use X; heat X with Y; cool X with Y; "
    "clean X with Y; examine X; inventory; look"
)


def _task_type(game: Path) -> str:
    """It begins the name of the folder that holds a task's trials."""
    return game.parent.parent.name.partition("-")[0]


def _solvable(game: Path) -> bool:
    try:
        return json.loads(game.read_bytes()).get("solvable", True)
    except (ValueError, AttributeError) as error:
        raise ActPRMError(f"{game} is not a game ({error}); get it again, or remove it") from error


def _modern(command: str) -> str:
    return re.sub(r"^put (.+) in/on ", r"move \1 to ", command)


def _old(command: str) -> str:
    return re.sub(r"^move (.+) to ", r"put \1 in/on ", command)


class ALFWorld(World):
    """A won game pays 1. Every game is loaded into one env, because each new env leaks memory."""

    parallel = "processes"
    replayable = states_success = True
    max_turns = 50

    def __init__(
        self,
        folder: str | None = None,
        *,
        expert: Expert = "planner",
        task_types: str | Sequence[str] = (),
    ) -> None:
        require("alfworld")
        check_choice("expert", expert, Expert)
        listed = isinstance(task_types, list | tuple)
        self._types = task_types if listed else str(task_types).split("+")
        for name in self._types:
            check_choice("a task type", name, TaskType)
        if folder is None:
            folder = os.environ.get("ALFWORLD_DATA", "~/.cache/alfworld")
        self._root, self._expert = Path(folder).expanduser().resolve(), expert
        self._game: Any = None

    @cached_property
    def _files(self) -> GameFiles:
        games = [g for g in self._root.rglob(_GAME) if not re.search("movable|Sliced", g.parts[-3])]
        if not games:
            raise ActPRMError(
                f"there is no ALFWorld game ({_GAME}) in {self._root}; get the data with: "
                f"alfworld-download --data-dir {self._root}"
            )
        return GameFiles(self._root, games)

    @property
    def unsplit(self) -> bool:
        return self._files.unsplit

    def tasks(self, split: Split) -> list[str]:
        games = {name: self._root / name for name in self._files.of(split)}
        wanted = [n for n, g in games.items() if not self._types or _task_type(g) in self._types]
        if not (names := [name for name in wanted if _solvable(games[name])]):
            kinds = f" of {' or '.join(self._types)}" if self._types else ""
            raise ActPRMError(f"{self._root} has no solvable game{kinds} in the split {split!r}")
        return names

    def reset(self, task: str) -> Conversation:
        import textworld
        from alfworld.agents.environment.alfred_tw_env import AlfredDemangler

        path = self._root / task
        if self._game is None:
            infos = textworld.EnvInfos(facts=self._expert == "handcoded")
            self._game = textworld.start(str(path), infos, wrappers=[AlfredDemangler])
        else:
            self._game.load(str(path))
        self._state = state = self._game.reset()
        self._path, self._plan = path, list[str]()
        self._history: list[tuple[Any, str]] = [(state, "")]
        self._searcher: Any = None
        room, _, goal = state.feedback.partition(_TASK)
        old = any("in/on" in form for form in state["command_templates"])
        forms = _FORMS.format(put="put X in/on Y" if old else "move X to Y")
        messages = (
            Message("system", f"You are in a house. Each turn, give one command: {forms}."),
            Message("user", f"{_TASK}{goal.rstrip()}\n{room.rpartition('=-')[2].strip()}"),
        )
        return Conversation(messages, admissible=self._admissible())

    def _admissible(self) -> tuple[Message, ...]:
        return tuple(map(say, self._state["admissible_commands"]))

    def step(self, action: Message) -> Outcome:
        kind = _task_type(self._path)
        if (command := match(action, self._state["admissible_commands"])) is None:
            return Outcome(observation="Nothing happens.", invalid=True, goals={kind: False})
        self._plan = self._plan[1:] if self._plan[:1] == [command] else []
        self._state = self._game.step(command)[0]
        self._history.append((self._state, command))
        won = bool(self._state["won"])
        return Outcome(
            observation=self._state.feedback.strip(),
            reward=float(won),
            terminated=won,
            success=won,
            admissible=self._admissible(),
            goals={kind: won},
        )

    def _planned(self) -> list[str]:
        """Asked for as an info, a plan would be made at every step, and for every policy."""
        game = self._game.unwrapped
        return game._pddl_state.replan(game._entity_infos)

    def _searched(self) -> list[str]:
        """Show the hand-coded expert the turns that it has not seen, and take its last advice."""
        from alfworld.agents.expert import HandCodedAgentTimeout, HandCodedTWAgent

        advice = "look"
        for state, command in self._history:
            if self._searcher is None:
                random.seed(self._path.parent.name)  # It draws from the global generator.
                self._searcher = HandCodedTWAgent(max_steps=200)
                self._searcher.reset(str(self._path))
                self._searcher.observe(state["feedback"])
                continue
            # It gives its advice in the modern grammar, but follows only the old one.
            own = {_modern(each): each for each in state["admissible_commands"]}
            shown = dict(state) | {"admissible_commands": list(own)}
            try:
                advice = own.get(self._searcher.act(shown, 0, False, _old(command)), "look")
            except HandCodedAgentTimeout as error:
                raise ExpertError("the hand-coded expert gave up its search") from error
        self._history = []
        return [advice]

    def expert(self) -> Message:
        if not self._plan:
            self._plan = self._planned() if self._expert == "planner" else self._searched()
        if not self._plan or self._plan[0] not in self._state["admissible_commands"]:
            raise ExpertError(f"the planner has no admissible plan: {self._plan[:1]}")
        return say(self._plan[0])
