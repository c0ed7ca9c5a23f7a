"""ALFWorld, on a small problem of our own."""

import json
from pathlib import Path

import pytest

import games
from torchrl_actprm import ActPRMError
from torchrl_actprm.envs import make_env
from torchrl_actprm.modules import ExpertPolicy
from torchrl_actprm.trainers import evaluate
from torchrl_actprm.worlds.alfworld import ALFWorld

pytest.importorskip("alfworld")
pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _keep_argv(monkeypatch):
    """The planner overwrites it."""
    monkeypatch.setattr("sys.argv", [])


@pytest.mark.parametrize("expert", ["planner", "handcoded"])
@pytest.mark.parametrize("old", [False, True])
def test_both_experts_win_in_both_grammars(tmp_path, expert, old):
    game = games.alfworld_game(tmp_path, "train", 1, two=True, old=old)
    world = ALFWorld(str(tmp_path), expert=expert)
    start = world.reset(str(game.relative_to(tmp_path)))
    assert ("put X in/on Y" if old else "move X to Y") in start.messages[0].content
    assert start.messages[1].content.startswith("Your task is to: put two mug on desk.\nYou are in")
    steps = games.follow(world, 30)
    assert [outcome.reward for _, outcome in steps] == [0] * (len(steps) - 1) + [1]
    assert steps[-1][0].content.endswith("in/on desk 1" if old else "to desk 1")
    assert (len(steps) == 9) == (
        expert == "planner"
    )  # Four steps a mug, and one to open the drawer.


def test_the_planner_goes_on_from_wherever_the_agent_is(alfworld_folder):
    world = ALFWorld(str(alfworld_folder))
    world.reset(world.tasks("train")[0])
    world.expert()
    for command in ("go to desk 1", "go to drawer 1", "Open drawer 1."):
        assert not games.do(world, command).invalid
    assert [outcome.success for _, outcome in games.follow(world, 9)] == [False, False, True]


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="reads Linux's memory map")
def test_resets_map_no_new_copy_of_the_planner(alfworld_folder):
    world, mapped = ALFWorld(str(alfworld_folder)), []
    for task in world.tasks("train") * 2:
        world.reset(task)
        mapped.append(Path("/proc/self/maps").read_text().count("libdownward"))
    assert len(set(mapped)) == 1
    assert mapped[0] > 0


def test_splits_task_types_and_success_by_type(alfworld_folder):
    name = f"alfworld:{alfworld_folder}"
    for split, folder in {
        "train": "train",
        "validation": "valid_seen",
        "test": "valid_unseen",
    }.items():
        parts = [task.split("/") for task in make_env(name, split=split).tasks]
        assert [(p[1], p[3]) for p in parts] == [(folder, "trial_1"), (folder, "trial_2")]
    (task,) = make_env(f"{name},task_types=pick_two_obj_and_place+look_at_obj_in_light").tasks
    assert "pick_two" in task
    env = make_env(name, max_episodes=2, max_turns=5)
    assert evaluate(env, ExpertPolicy(env)).goals == dict(zip(games.KINDS, (1, 0), strict=True))


def test_a_folder_without_splits_is_divided_and_eval_plays_all_of_it(actprm):
    for trial in range(4):
        games.alfworld_game("data", "valid_seen", trial)
    parts = [make_env("alfworld:data", split=s).tasks for s in ("train", "validation", "test")]
    assert (list(map(len, parts)), len(set().union(*parts))) == ([2, 1, 1], 4)
    result = json.loads(actprm("eval alfworld:data --expert --num-envs 1 --json"))
    assert (result["split"], result["episodes"], result["successes"]) == ("all", 4, 4)


def test_mistakes(tmp_path):
    with pytest.raises(ActPRMError, match="alfworld-download --data-dir"):
        make_env(f"alfworld:{tmp_path}/absent")
    games.alfworld_game(tmp_path, "valid_seen", 1).write_text("{")
    games.alfworld_game(tmp_path, "train", 1)
    for options, cause in [
        ("split=test", "no test games; put them in test or valid_unseen"),
        ("split=validation", "is not a game"),
        ("task_types=look_at_obj_in_light", "no solvable game of look_at"),
        ("task_types=heat", "a task type must be one of"),
        ("expert=oracle", "planner, handcoded"),
    ]:
        with pytest.raises(ActPRMError, match=cause):
            make_env(f"alfworld:{tmp_path},{options}")
