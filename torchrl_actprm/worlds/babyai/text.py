"""A minigrid agent's view, in words. It tells nothing that the agent cannot see."""

import re
from typing import Any

from torchrl_actprm.data.conversation import Conversation

_MISSION = re.compile(r"Mission: (?:go to|pick up) (?:the|a) (\w+ (?:ball|box|key))")
_PLACE = r"\d+ steps? (?:left|right|forward)(?: and \d+ steps? forward)?"
_SIGHTING = re.compile(rf"(\w+ (?:ball|box|key|door)) (?:is )?({_PLACE})")
_ABSENCE = re.compile(r"\b(?:no|not|nowhere|cannot|can't|don't|isn't)\b")
_BEARINGS = ((0, -1), (-1, 0), (1, 0))  # Forward, left and right, in the view's coordinates.


def _offset(right: int, forward: int) -> str:
    parts = ((-right, "left"), (right, "right"), (forward, "forward"))
    return " and ".join(f"{n} step{'s' if n > 1 else ''} {way}" for n, way in parts if n > 0)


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


def judge_thought(state: Conversation, thought: str) -> bool | None:
    """True if it gives the target's place as seen, or says rightly that the target is not in view.

    Any place that the view does not hold makes it false. Only missions with one target are judged.
    """
    missions = (_MISSION.fullmatch(message.content or "") for message in state.messages)
    if (mission := next(filter(None, missions), None)) is None:
        return None
    view, text = state.messages[-1].content or "", thought.lower()
    seen, stated = set(_SIGHTING.findall(view)), _SIGHTING.findall(text)
    if not set(stated) <= seen or len(re.findall(_PLACE, text)) > len(stated):
        return False
    denied = _ABSENCE.search(text) is not None
    if any(name == mission[1] for name, _ in seen):
        return not denied and any(name == mission[1] for name, _ in stated)
    return denied and mission[1] in text
