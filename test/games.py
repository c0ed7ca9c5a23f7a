"""A small ALFWorld problem of our own, and helpers for playing a world directly."""

import json
from pathlib import Path

from torchrl_actprm.worlds.moves import say

KINDS = ("pick_and_place_simple", "pick_two_obj_and_place")
PROBLEM = """(define (problem tidy) (:domain alfred)
(:objects agent1 - agent  Mug_bar_1 Mug_bar_2 - object  Desk_bar_1 Drawer_bar_1 - receptacle
  hall_bar_1 loc_bar_1 loc_bar_2 - location  MugType - otype  DeskType DrawerType - rtype)
(:init (atLocation agent1 hall_bar_1)
  (receptacleAtLocation Desk_bar_1 loc_bar_1) (receptacleAtLocation Drawer_bar_1 loc_bar_2)
  (receptacleType Desk_bar_1 DeskType) (receptacleType Drawer_bar_1 DrawerType)
  (canContain DeskType MugType) (canContain DrawerType MugType) (openable Drawer_bar_1)
  (objectType Mug_bar_1 MugType) (pickupable Mug_bar_1) (inReceptacle Mug_bar_1 Drawer_bar_1)
  (objectType Mug_bar_2 MugType) (pickupable Mug_bar_2) (inReceptacle Mug_bar_2 Drawer_bar_1))
(:goal (%s (inReceptacle Mug_bar_1 Desk_bar_1) (inReceptacle Mug_bar_2 Desk_bar_1))))"""


def alfworld_game(folder, split, trial, *, two=False, old=False, solvable=True):
    from alfworld.info import ALFRED_PDDL_PATH, ALFRED_TWL2_PATH

    grammar = Path(ALFRED_TWL2_PATH).read_text()
    grammar = grammar.replace("UNKNOWN GOAL", f"put {'two' if two else 'a'} mug on desk")
    if old:
        grammar = grammar.replace("move {o} to {r}", "put {o} in/on {r}")
    game = {"pddl_domain": Path(ALFRED_PDDL_PATH).read_text(), "grammar": grammar}
    game |= {"pddl_problem": PROBLEM % ("and" if two else "or"), "solvable": solvable}
    place = Path(folder, "json_2.1.1", split, f"{KINDS[two]}-Mug-None-Desk-1", f"trial_{trial}")
    place.mkdir(parents=True)
    (place / "game.tw-pddl").write_text(json.dumps(game))
    targets = {"object_target": "Mug", "parent_target": "Desk", "toggle_target": ""}
    record = {"task_type": KINDS[two], "pddl_params": targets}
    (place / "traj_data.json").write_text(json.dumps(record))
    return place / "game.tw-pddl"


def follow(world, turns):
    """The expert's actions, with their outcomes, until the end or for this many turns."""
    steps = []
    while len(steps) < turns and not (steps and steps[-1][1].terminated):
        steps.append((action := world.expert(), world.step(action)))
    return steps


def do(world, command):
    return world.step(say(command))
