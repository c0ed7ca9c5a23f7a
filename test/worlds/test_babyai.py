"""Every BabyAI level, and the mixed ones."""

import re
import sys

import pytest
from minigrid.utils.baby_ai_bot import BabyAIBot

import games
from torchrl_actprm import ActPRMWarning
from torchrl_actprm.data import read_logs
from torchrl_actprm.envs import make_env
from torchrl_actprm.modules import ExpertPolicy
from torchrl_actprm.trainers import collect_logs, evaluate
from torchrl_actprm.worlds.babyai.world import BabyAIWorld, level_ids

HELD_OUT = {"yellow box", "red key", "red door", "green ball", "grey door"}


@pytest.mark.slow
def test_the_bot_wins_a_task_of_every_level_but_one(capfd):
    assert len(level_ids()) == 96
    for level in level_ids().keys() - {"KeyInBox"}:
        (world := BabyAIWorld(level)).reset(1)
        assert games.follow(world, 2000)[-1][1].success, level
    assert capfd.readouterr().out == ""


@pytest.mark.slow
@pytest.mark.parametrize("level", ["MixedTrainLocal", "MixedTestLocal"])
def test_mixed_levels_have_five_kinds_of_mission_and_hold_their_targets_out(level):
    world = BabyAIWorld(level)
    missions = [world.reset(seed).messages[1].content for seed in range(300)]
    thing = r"(?:the|a) ((?:\w+ )?(?:ball|box|key|door))"
    named = {target for mission in missions for target in re.findall(thing, mission)}
    assert (
        named == HELD_OUT
        if level == "MixedTestLocal"
        else len(named - HELD_OUT) == len(named) == 20
    )
    assert {re.sub(thing, "X", mission).removeprefix("Mission: ") for mission in missions} == {
        "go to X",
        "pick up X",
        "open X",
        "put X next to X",
        "pick up X, then go to X",
        "go to X after you pick up X",
    }


@pytest.mark.slow
def test_a_seed_on_which_minigrid_never_places_the_agent_still_starts():
    first, second = (BabyAIWorld("SynthS5R2").reset(1741) for _ in range(2))
    assert first == second


def test_resets_in_threads_leave_stdout_as_it_was():
    before = sys.stdout
    (env := make_env("babyai:BossLevel,parallel=threads", num_envs=16)).reset()
    env.close()
    assert sys.stdout is before


@pytest.mark.slow
def test_a_bot_that_loops_costs_only_that_seed(monkeypatch):
    replan = BabyAIBot.replan

    def looping(bot, move):  # As minigrid 3.3's bot does on many seeds of UnlockToUnlock.
        while "ball" in bot.mission.mission:
            bot.stack.append(None)
        return replan(bot, move)

    def env():
        return make_env("babyai:GoToObj", num_envs=3, max_episodes=12)

    monkeypatch.setattr(BabyAIBot, "replan", looping)

    with pytest.warns(ActPRMWarning, match=r"task \d+.*plan grows without end") as said:
        logs = collect_logs(env())
    assert 0 < len(logs) == 12 - len(said)
    assert all(log.reward == 1 and log.action_indices for log in logs)
    with pytest.warns(ActPRMWarning):
        result = evaluate(tasks := env(), ExpertPolicy(tasks))
    assert (result.episodes, result.successes, result.faults) == (12, len(logs), len(said))


@pytest.mark.slow
def test_collect_writes_no_failed_demonstration_unasked(actprm):
    error = actprm("collect babyai:KeyInBox --episodes 2 --out logs.jsonl", status=2)
    assert "won none of 2 tasks" in error
    assert "every episode was lost" in actprm(
        "eval babyai:KeyInBox --expert --episodes 2", status=2
    )
    short = "collect babyai:GoToObj --episodes 9 --max-turns 4 --out logs.jsonl"
    assert "skipped" in actprm(short)
    assert "the expert did not win" in actprm.err
    won = read_logs("logs.jsonl")
    actprm(f"{short} --all-episodes --overwrite")
    every = read_logs("logs.jsonl")
    assert len(won) < len(every) == 9
    assert won == [log for log in every if log.reward == 1]
