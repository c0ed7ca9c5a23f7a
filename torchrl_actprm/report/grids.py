"""BabyAI's grid or Crafter's view at each turn of an episode, from playing it again."""

from importlib.util import find_spec

from torchrl_actprm.data.values import Record
from torchrl_actprm.envs.registry import parse_name
from torchrl_actprm.worlds.babyai.world import BabyAIWorld, level_names
from torchrl_actprm.worlds.crafter import CrafterWorld
from torchrl_actprm.worlds.moves import say


def grids(env: str | None, episode: Record) -> list[Record]:
    """Before each turn and after the last, for as long as the replay shows what the agent saw."""
    kind, level, _ = parse_name(env or "")
    world: BabyAIWorld | CrafterWorld
    if not isinstance(episode["task_id"], int):
        return []
    if kind == "babyai" and level in level_names():
        world = BabyAIWorld(level)
    elif kind == "crafter" and find_spec("crafter") is not None:
        world = CrafterWorld()  # A goal changes when the game ends, and not what happens in it.
    else:
        return []
    found = []
    world.reset(episode["task_id"])
    for turn in [*episode["turns"], episode["last"]]:
        if not turn["seen"].endswith(world.view()):
            break
        found.append(world.layout())
        if "action" in turn:
            world.step(say(turn["action"].partition("(")[0].replace("_", " ")))  # Also a tool's.
    return found
