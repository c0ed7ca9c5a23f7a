"""What a Crafter player sees, and that in words."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any

Position = tuple[int, int]
DIRECTIONS = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}
VITALS = ("health", "food", "drink", "energy")
_WINDOW = list(product(range(-4, 5), range(-3, 4)))  # The cells that the game would draw.
_GROUND = ("grass", "sand", "path")


@dataclass(frozen=True)
class View:
    """The screen's contents. Places are relative to the player, with y pointing down."""

    ground: Mapping[Position, str]
    things: Mapping[Position, str]
    facing: Position
    inventory: Mapping[str, int]
    achieved: frozenset[str]
    sleeping: bool
    night: bool

    def at(self, place: Position) -> str:
        return self.things.get(place, self.ground[place])


def look(world: Any, player: Any) -> View:
    x, y = map(int, player.pos)
    cells = {(dx, dy): world[x + dx, y + dy] for dx, dy in _WINDOW}
    return View(
        ground={place: material or "edge" for place, (material, _) in cells.items()},
        things={
            place: "ripe plant" if getattr(thing, "ripe", False) else type(thing).__name__.lower()
            for place, (_, thing) in cells.items()
            if thing not in (None, player)
        },
        facing=player.facing,
        inventory=dict(player.inventory),
        achieved=frozenset(name for name, count in player.achievements.items() if count),
        sleeping=player.sleeping,
        night=bool(world.daylight < 0.5),
    )


def _offset(place: Position) -> str:
    steps = {way: place[0] * dx + place[1] * dy for way, (dx, dy) in DIRECTIONS.items()}
    return " and ".join(f"{count} {way}" for way, count in steps.items() if count > 0)


def describe(view: View) -> str:
    """The four adjacent cells, the nearest of each kind of thing, the vitals and the inventory."""
    nearest: dict[str, Position] = {}
    for place in sorted(view.ground, key=lambda place: abs(place[0]) + abs(place[1])):
        if place != (0, 0) and view.at(place) not in _GROUND:
            nearest.setdefault(view.at(place), place)
    facing = next(way for way, step in DIRECTIONS.items() if step == view.facing)
    beside = ", ".join(f"{way} {view.at(step)}" for way, step in DIRECTIONS.items())
    seen = ", ".join(f"{name} {_offset(place)}" for name, place in nearest.items())
    items = [f"{n} {item}" for item, n in view.inventory.items() if n and item not in VITALS]
    vitals = ", ".join(f"{name} {view.inventory[name]}" for name in VITALS)
    return "\n".join(
        [
            *(["You are asleep."] if view.sleeping else []),
            *(["It is night."] if view.night else []),
            f"You face {view.at(view.facing)} ({facing}). Beside you: {beside}.",
            f"Nearest: {seen or 'nothing'}.",
            f"Of 9: {vitals}.",
            f"Inventory: {', '.join(items).replace('_', ' ') or 'empty'}.",
        ]
    )
