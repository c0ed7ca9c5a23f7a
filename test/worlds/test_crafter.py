"""Crafter as text, its expert, and long episodes."""

import math
import random
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

import games
import tiny
from torchrl_actprm import ActPRMError
from torchrl_actprm.envs import make_env
from torchrl_actprm.modules import ExpertPolicy
from torchrl_actprm.trainers import evaluate
from torchrl_actprm.worlds.crafter.text import describe, look
from torchrl_actprm.worlds.crafter.world import CrafterWorld

crafter = pytest.importorskip("crafter")
pytestmark = pytest.mark.slow


def test_a_seed_gives_the_same_thousand_steps_whatever_was_played_before():
    def played(world):
        moves, draw, outcomes = world.reset(7).admissible, random.Random(0), []
        for _ in range(1000):
            world._game._player.inventory.update(health=9, food=9, drink=9)
            outcomes.append(world.step(draw.choice(moves)))
        return outcomes, [(type(each), *each.pos) for each in world._game._world.objects]

    outcomes, creatures = played(world := CrafterWorld())
    assert any("night" in o.observation and "zombie" in o.observation for o in outcomes)
    assert played(world) == (outcomes, creatures)


def test_the_text_shows_the_screen_and_no_more():
    world = crafter.engine.World((20, 20), crafter.constants.materials, (12, 12))
    world.daylight = 1
    for place in np.ndindex(20, 20):
        world[place] = "grass"
    world.add(player := crafter.objects.Player(world, (3, 10)))
    world.add(crafter.objects.Cow(world, (3, 11)))
    world[7, 7], world[2, 10], world[5, 10] = "iron", "tree", "tree"
    world[8, 10], world[3, 14] = "diamond", "lava"  # Just off the screen.
    player.inventory.update(food=4, wood_pickaxe=1)
    assert describe(look(world, player)).splitlines() == [
        "You face cow (down). Beside you: left tree, right grass, up grass, down cow.",
        "Nearest: tree 1 left, cow 1 down, edge 4 left, iron 4 right and 3 up.",
        "Of 9: health 9, food 4, drink 9, energy 9.",
        "Inventory: 1 wood pickaxe.",
    ]


def test_the_expert_makes_a_stone_pickaxe_and_knows_where_it_is_without_being_told():
    (world := CrafterWorld("make_stone_pickaxe", actions="tools")).reset(3)
    steps = games.follow(world, 200)
    assert steps[-1][0].tool_calls[0].name == "make_stone_pickaxe"
    assert [outcome.reward for _, outcome in steps] == [0] * (len(steps) - 1) + [1]
    assert world._expert._here == tuple(world._game._player.pos - 32)


def test_death_terminates():
    (world := CrafterWorld()).reset(0)
    while not (outcome := games.do(world, "noop")).terminated:
        assert "health 0" not in outcome.observation
    assert outcome.observation.startswith("You died.")
    assert (outcome.truncated, outcome.success) == (False, False)


def test_the_open_game_has_the_official_score():
    env = make_env("crafter", max_episodes=2, max_turns=25)
    result = evaluate(env, ExpertPolicy(env))
    told = ["\n".join(m.content for m in episode.messages) for episode in result.transcripts]
    rates = {
        name: sum(f"Achieved: {name.replace('_', ' ')}." in text for text in told) / 2
        for name in crafter.constants.achievements
    }
    assert (result.goals, len(rates), rates["collect_wood"]) == (rates, 22, 1)
    assert result.score == pytest.approx(
        math.prod(1 + 100 * r for r in rates.values()) ** (1 / 22) - 1
    )
    with pytest.raises(ActPRMError, match="no goal 'wood'; it has collect_coal"):
        make_env("crafter:wood")


def test_a_long_episode_stays_in_its_context_and_seldom_loses_its_prefix():
    chat = tiny.language_model(context=replace(tiny.CONTEXT, max_tokens=4000)).chat
    world = CrafterWorld()
    state, prompts = world.reset(1), []
    for action, outcome in games.follow(world, 200):
        state = state.extended(action, replace(action, role="user", content=outcome.observation))
        prompts.append(chat.prompt(state))
    moved = sum(after[: len(before)] != before for before, after in pairwise(prompts))
    assert len(prompts) > 150
    assert max(map(len, prompts)) < 4000
    assert 0 < moved < len(prompts) / 4


def test_each_task_draws_one_of_several_goals_which_make_no_official_score():
    env = make_env("crafter:collect_wood+place_table", max_episodes=4, parallel="none")
    result = evaluate(env, ExpertPolicy(env))
    goals = [episode.messages[1].content for episode in result.transcripts]
    assert set(goals) == {"Goal: collect wood.", "Goal: place table."}
    for goal, episode in zip(goals, result.transcripts, strict=True):
        assert episode.messages[-1].content.startswith(goal.replace("Goal", "Achieved"))
    assert (result.goals, result.score) == ({"goal collect_wood": 1, "goal place_table": 1}, None)
