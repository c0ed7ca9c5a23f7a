"""A minigrid agent's view, in words. It tells nothing that the agent cannot see."""

from typing import Any

_BEARINGS = ((0, -1), (-1, 0), (1, 0))  # Forward, left and right, in the view's coordinates.


def _offset(right: int, forward: int) -> str:
    parts = ((-right, "left"), (right, "right"), (forward, "forward"))
    return " and ".join(f"{n} step{'s' * (n > 1)} {way}" for n, way in parts if n > 0)


def _name(thing: Any) -> str:
    if thing.type != "door":
        return f"a {thing.color} {thing.type}"
    state = "an open" if thing.is_open else "a locked" if thing.is_locked else "a closed"
    return f"{state} {thing.color} door"


def describe(level: Any) -> str:
    """What is carried, the walls straight ahead and to each side, and every visible object."""
    grid, visible = level.gen_obs_grid()
    here_x, here_y = grid.width // 2, grid.height - 1
    things = {
        (x, y): grid.get(x, y)
        for y in reversed(range(grid.height))
        for x in range(grid.width)
        if visible[x, y] and grid.get(x, y) is not None and (x, y) != (here_x, here_y)
    }
    offsets = {(x, y): _offset(x - here_x, here_y - y) for x, y in things}
    walls = []
    for dx, dy in _BEARINGS:
        line = ((here_x + dx * n, here_y + dy * n) for n in range(1, grid.height))
        nearest = next((place for place in line if place in things), None)
        if nearest is not None and things[nearest].type == "wall":
            walls.append(offsets[nearest])
    objects = [f"{_name(t)} {offsets[place]}" for place, t in things.items() if t.type != "wall"]
    lines = [] if level.carrying is None else [f"You carry {_name(level.carrying)}."]
    lines.append(f"Walls: {', '.join(walls) or 'none'}.")
    return "\n".join(lines + [f"You see {seen}." for seen in objects or ["no objects"]])
