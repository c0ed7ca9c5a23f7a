"""TextWorld's challenges, and users' games."""

import shutil

import pytest

import games
from torchrl_actprm import ActPRMError, ActPRMWarning
from torchrl_actprm.envs import make_env
from torchrl_actprm.trainers import collect_logs
from torchrl_actprm.worlds.base import ExpertError
from torchrl_actprm.worlds.textworld.games import Challenge
from torchrl_actprm.worlds.textworld.world import TextWorld

pytest.importorskip("textworld")
pytestmark = pytest.mark.slow


def text(conversation):
    return "\n".join(message.content for message in conversation.messages[1:])


@pytest.mark.parametrize("challenge", ["coin_collector", "treasure_hunter"])
def test_the_task_names_its_target_and_not_the_way(challenge):
    world = TextWorld(challenge, level=4)
    start = world.reset(0)
    hinted = TextWorld(challenge, level=4, hints=True).reset(0)
    assert len(hinted.messages[1].content) > 100
    assert hinted.messages[1].content not in text(start)
    assert all(games.do(world, cheat).invalid for cheat in ("goal", "save", "undo", "look. goal"))
    steps = games.follow(world, 20)
    assert start.messages[1].content.startswith(
        f"Find the {steps[-1][0].content[5:]}, and take it."
    )
    assert steps[-1][1].success
    assert not any(">" in o.observation or "RESTART" in o.observation for _, o in steps)


def test_the_cook_reads_the_recipe_and_opens_the_fridge_once():
    (world := TextWorld("cooking")).reset(4680)
    steps = games.follow(world, 60)
    commands = [action.content for action, _ in steps]
    assert commands.index("examine cookbook") < commands.index("open fridge")
    assert (commands.count("open fridge"), sum("from fridge" in c for c in commands)) == (1, 2)
    assert sum(outcome.reward for _, outcome in steps) == pytest.approx(1)
    assert steps[-1][1].success

    world.reset(4680)
    for command in commands[: commands.index("open fridge") + 2]:
        outcome = games.do(world, command)
    meal = next(a for a in outcome.admissible if a.content.startswith("eat "))
    lost = world.step(meal)
    assert (lost.terminated, lost.success) == (True, False)
    with pytest.raises(ExpertError, match="no walkthrough"):
        world.expert()


def test_a_game_is_generated_once_for_its_settings_and_seed(monkeypatch):
    path = Challenge("coin_collector", {"level": 4}).game(0)
    assert sorted(file.name for file in path.parent.iterdir()) == ["game.json", "game.z8"]
    monkeypatch.setattr(Challenge, "_compile", lambda *arguments: 1 / 0)
    assert Challenge("coin_collector", {"level": 4}).game(0) == path
    for level, seed in ((5, 0), (4, 3)):
        with pytest.raises(ZeroDivisionError):
            Challenge("coin_collector", {"level": level}).game(seed)


def test_a_users_game_files(tmp_path):
    made = Challenge("coin_collector", {"level": 4}).game(0).parent
    for name in "abc":
        shutil.copytree(made, tmp_path / name)
    logs = collect_logs(make_env(f"textworld:{tmp_path}", split="all", max_episodes=3))
    assert sorted(log.task_id for log in logs) == [f"{name}/game.z8" for name in "abc"]
    assert logs[0].messages[1].content == "Find the coin, and take it."
    with pytest.warns(ActPRMWarning, match="none is held out"):
        assert make_env(f"textworld:{tmp_path}/a/game.z8").tasks == ["game.z8"]
    (tmp_path / "b/game.json").unlink()
    with pytest.raises(ActPRMError, match=r"b/game.z8 must be a .z8 game with the .json"):
        make_env(f"textworld:{tmp_path}")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("textworld", "use textworld:CHALLENGE"),
        ("textworld:cook", "neither a challenge"),
        ("textworld:cooking,level=2", "no option level"),
        ("textworld:cooking,hints=no", "true or false"),
        ("textworld:cooking,go=2", "1, 6, 9 or 12"),
        ("textworld:cooking,cut=no", "such as true"),
        ("textworld:coin_collector,level=0", "between 1 and 300"),
    ],
)
def test_mistakes(name, cause):
    with pytest.raises(ActPRMError, match=cause):
        make_env(name)
