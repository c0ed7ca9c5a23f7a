"""TextWorld's challenges, generated from a seed and cached on disk."""

import json
from importlib.metadata import version
from pathlib import Path
from typing import Any

from torchrl_actprm._errors import ActPRMError, check_range
from torchrl_actprm._files import cache_folder, locked, write_folder

CHALLENGES: dict[str, dict[str, Any]] = {
    "coin_collector": {"level": 5},
    "treasure_hunter": {"level": 15},
    "cooking": {"recipe": 2, "take": 2, "go": 6}
    | {"open": True, "cook": True, "cut": True, "drop": False},
}
_HIGHEST_LEVEL = {"coin_collector": 300, "treasure_hunter": 30}
_ATTEMPTS = 100
_SEEDS_AN_ATTEMPT = 3_000_000  # Far above any task's seed.


class Challenge:
    """One challenge with its settings, which are those of ``tw-make``."""

    def __init__(self, name: str, settings: dict[str, Any]) -> None:
        defaults = CHALLENGES[name]
        for key, value in settings.items():
            if key not in defaults:
                raise ActPRMError(f"{name} has no option {key}; it has {', '.join(defaults)}")
            if type(value) is not type(defaults[key]):
                example = json.dumps(defaults[key])
                raise ActPRMError(f"{key} must be a value such as {example}, not {value!r}")
        self._name, self._settings = name, (chosen := defaults | settings)
        if name in _HIGHEST_LEVEL:
            check_range("level", chosen["level"], 1, _HIGHEST_LEVEL[name])
        else:
            check_range("recipe", chosen["recipe"], 1, 5)
            if "take" not in settings:
                chosen["take"] = chosen["recipe"]
            check_range("take", chosen["take"], 0, chosen["recipe"])
            if chosen["go"] not in (1, 6, 9, 12):
                raise ActPRMError(f"go must be 1, 6, 9 or 12 rooms, not {chosen['go']}")
        label = "-".join([name, *(f"{key}{int(value)}" for key, value in chosen.items())])
        self._folder = cache_folder() / f"textworld-{version('textworld')}" / label

    def game(self, seed: int) -> Path:
        """The game's file. One process makes it, and any others wait."""
        path = self._folder / str(seed) / "game.z8"
        if not path.is_file():
            with locked(path.parent, wait=True):
                if not path.is_file():
                    with write_folder(path.parent, private=False) as folder:
                        self._compile(seed, folder / path.name)
        return path

    def _compile(self, seed: int, path: Path) -> None:
        import textworld.challenges
        from textworld.generator import QuestGenerationError, compile_game

        _, make, _ = textworld.challenges.CHALLENGES[f"tw-{self._name}"]
        for attempt in range(_ATTEMPTS):
            options = textworld.GameOptions()
            options.seeds, options.path = seed + attempt * _SEEDS_AN_ATTEMPT, str(path)
            try:
                game = make(self._settings | {"recipe_seed": 0, "split": None}, options)
            except QuestGenerationError:  # This map has no room for so long a quest.
                continue
            except ValueError as error:
                raise ActPRMError(f"TextWorld cannot make this {self._name}: {error}") from error
            compile_game(game, options)
            path.with_suffix(".ni").unlink()
            return
        raise ActPRMError(f"TextWorld found no quest on {_ATTEMPTS} maps; lower the level")
