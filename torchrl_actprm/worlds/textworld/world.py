"""TextWorld (Côté et al., 2018): its three challenges, or a user's games.

Only admissible commands reach the interpreter. Others could save to disk, undo a move, or have the
game recite its solution.
"""

import re
from collections.abc import Sequence
from itertools import dropwhile
from pathlib import Path
from typing import Any

from torchrl_actprm._errors import ActPRMError, require
from torchrl_actprm.data.conversation import Conversation, Message
from torchrl_actprm.worlds.base import SPLITS, ExpertError, Outcome, Split, World
from torchrl_actprm.worlds.game_files import GameFiles
from torchrl_actprm.worlds.moves import match, say
from torchrl_actprm.worlds.textworld.games import CHALLENGES, Challenge

_GAMES = {"train": 10_000, "validation": 100, "test": 100}
_SLOT = re.compile(r"\{.*?\}")
_PROMPT_AND_STATUS = re.compile(r"\n>[^\n]*\Z")


def _tidy(text: str) -> str:
    lines = _PROMPT_AND_STATUS.sub("", text.rstrip()).splitlines()
    return "\n".join(" ".join(line.split()) for line in lines if line.strip())


def _form(template: str) -> str:
    return _SLOT.sub("Y", _SLOT.sub("X", template, count=1))


def _objective(game: Any) -> str:
    """In two of the challenges, the game's own objective lists every command of the solution."""
    kind = game.metadata.get("desc")
    if kind not in ("Coin Collector", "Treasure Hunter"):
        return game.objective
    target = game.walkthrough[-1].removeprefix("take ").partition(" from ")[0]
    risk = " Taking the wrong thing loses the game." if kind == "Treasure Hunter" else ""
    return f"Find the {target}, and take it.{risk}"


def _own_games(source: str) -> GameFiles:
    path = Path(source).expanduser().resolve()
    games = [path] if path.is_file() else list(path.rglob("*.z[1-8]"))
    if not games:
        raise ActPRMError(
            f"{source} is neither a challenge ({', '.join(CHALLENGES)}), nor a .z8 game or a "
            "folder of them"
        )
    for game in games:
        if not re.fullmatch(r"\.z[1-8]", game.suffix) or not game.with_suffix(".json").is_file():
            raise ActPRMError(f"{game} must be a .z8 game with the .json that tw-make wrote by it")
    return GameFiles(path.parent if path.is_file() else path, games)


class TextWorld(World):
    """Points are paid as shares of the game's maximum, so a won game returns 1."""

    parallel = "processes"
    replayable = states_success = True
    max_turns = 100

    def __init__(self, source: str, *, hints: bool = False, **settings: Any) -> None:
        require("textworld")
        if not isinstance(hints, bool):
            raise ActPRMError(f"hints must be true or false, not {hints!r}")
        self._games = Challenge(source, settings) if source in CHALLENGES else _own_games(source)
        if settings and source not in CHALLENGES:
            raise ActPRMError(f"a game file has no option {', '.join(settings)}")
        self.unsplit = isinstance(self._games, GameFiles) and self._games.unsplit
        self._hints = hints
        self._game: Any = None

    def tasks(self, split: Split) -> Sequence[str | int]:
        if isinstance(self._games, GameFiles):
            return self._games.of(split)
        if split == "all":
            return [seed for each in _GAMES for seed in self.tasks(each)]  # type: ignore[arg-type]
        return range(SPLITS.index(split), len(SPLITS) * _GAMES[split], len(SPLITS))

    def reset(self, task: Any) -> Conversation:
        import textworld

        self.close()
        games = self._games
        path = games.root / task if isinstance(games, GameFiles) else games.game(task)
        wanted = "game description admissible_commands command_templates score max_score won lost"
        infos = textworld.EnvInfos(**dict.fromkeys(wanted.split(), True))
        self._game = textworld.start(str(path), infos)
        self._game.seed(1)
        self._state = state = self._game.reset()
        self._walkthrough: list[str] = list(state.game.walkthrough or ())
        forms = "; ".join(dict.fromkeys(map(_form, state.command_templates)))
        system = f"You are playing a text game. Each turn, give one command: {forms}."
        messages = (
            Message("system", system),
            Message("user", state.game.objective if self._hints else _objective(state.game)),
            Message("user", _tidy(state.description)),
        )
        return Conversation(messages, admissible=tuple(map(say, state.admissible_commands)))

    def step(self, action: Message) -> Outcome:
        before = self._state
        if (command := match(action, before.admissible_commands)) is None:
            return Outcome(observation="Invalid command: you can't do that here.", invalid=True)
        self._state = state = self._game.step(command)[0]
        rest = self._walkthrough[1:] if self._walkthrough[:1] == [command] else []
        # Cooking's walkthrough opens the fridge once for each thing in it.
        self._walkthrough = list(dropwhile(lambda c: c not in state.admissible_commands, rest))
        text = _tidy(state.feedback).partition("\nWould you like to RESTART")[0]
        return Outcome(
            observation=text,
            reward=(state.score - before.score) / max(1, state.max_score),
            terminated=state.won or state.lost,
            success=state.won,
            admissible=tuple(map(say, state.admissible_commands)),
        )

    def expert(self) -> Message:
        if not self._walkthrough:
            raise ExpertError("the game has no walkthrough from here")
        return say(self._walkthrough[0])

    def close(self) -> None:
        if self._game is not None:
            self._game.close()
            self._game = None
