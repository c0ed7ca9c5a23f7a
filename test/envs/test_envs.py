"""The replay env and BabyAI, alone and under a stock collector."""

from dataclasses import replace

import gymnasium
import pytest
import torch
from minigrid.core.world_object import Ball, Door, Key, Wall
from torchrl.envs import check_env_specs

import tiny
from torchrl_actprm import ActPRMError
from torchrl_actprm.collectors import make_collector
from torchrl_actprm.data import Episode, Message, Reply, ToolCall
from torchrl_actprm.envs import LogReplayEnv, get_objects, make_env, stack_objects
from torchrl_actprm.evaluation.intervals import wilson_interval
from torchrl_actprm.modules import ExpertPolicy, UniformPolicy
from torchrl_actprm.trainers import collect_logs, evaluate
from torchrl_actprm.worlds.babyai.text import describe

LOGS = [tiny.episode("a", 2), tiny.episode("b", 3, calls=True), tiny.episode("c", 1)]


def act(env, step, *messages):
    step = step.clone().set("action", stack_objects([Reply(m) for m in messages], env.batch_size))
    return env.step(step)["next"]


def say(text):
    return Message("assistant", text)


@pytest.mark.parametrize("num_envs", [1, 3])
@pytest.mark.parametrize(
    "make",
    [
        lambda n: LogReplayEnv(LOGS, num_envs=n),
        lambda n: LogReplayEnv(LOGS, num_envs=n, rollouts=2),
        lambda n: make_env("babyai:GoToObj", num_envs=n),
        lambda n: make_env("babyai:GoToObj", num_envs=n, actions="tools", max_turns=2),
    ],
)
def test_specs(make, num_envs):
    check_env_specs(make(num_envs))
    check_env_specs(make(num_envs), break_when_any_done=False)


def test_replay_keeps_the_thought_and_takes_the_logged_action():
    log = replace(
        LOGS[1],
        messages=tuple(
            replace(m, thought="logged") if m.role == "assistant" else m for m in LOGS[1].messages
        ),
    )
    env = LogReplayEnv([log])
    step = env.reset()
    assert get_objects(step, "observation")[0].messages == log.messages[:2]
    (logged,) = get_objects(step, "logged_action")
    assert (logged.content, logged.thought, logged.tool_calls) == (
        None,
        None,
        log.messages[2].tool_calls,
    )
    step["chosen_reward"] = torch.tensor([[0.25]])
    after = act(env, step, Message("assistant", "something else", thought="mine"))
    assert get_objects(after, "observation")[0].messages[2:] == (
        replace(logged, thought="mine"),
        log.messages[3],
    )
    assert after["reward"].item() == 0.25


def test_calls_only_leaves_plain_replies_as_context():
    rollout = LogReplayEnv([LOGS[1]], calls_only=True).rollout(9)
    assert [bool(action.tool_calls) for action in get_objects(rollout, "logged_action")] == [
        True
    ] * 2
    assert say("do b1") in get_objects(rollout, "observation")[1].messages


def test_an_end_a_time_limit_and_a_cut_are_told_apart(lm):
    env = LogReplayEnv(LOGS, shuffle=False, max_turns=2)
    batches = iter(make_collector(env, tiny.policy(lm), frames_per_batch=3))
    flags = torch.cat([next(batches), next(batches)], 1)[0]["next"]
    columns = [
        flags[key].flatten().int().tolist() for key in ("terminated", "truncated", "episode_end")
    ]
    #                   a  a  b  b  c  a
    assert columns == [[0, 1, 0, 0, 1, 0], [0, 0, 1, 1, 0, 1], [0, 1, 0, 1, 1, 0]]
    assert (flags["done"] == flags["terminated"] | flags["truncated"]).all()
    assert get_objects(flags, "observation")[3].messages[-1].content == "then b1"


def test_a_partial_reset_leaves_the_other_rows_alone():
    rollout = LogReplayEnv(LOGS, num_envs=2, shuffle=False).rollout(4, break_when_any_done=False)
    assert rollout["episode"].squeeze(-1).tolist() == [[0, 0, 2, 3], [1, 1, 1, 4]]
    assert [len(o.messages) for o in get_objects(rollout, "observation")] == [
        2,
        4,
        2,
        2,
        2,
        4,
        6,
        2,
    ]


def test_each_pass_deals_every_episode_once_even_with_double_resets(lm):
    logs = [tiny.episode(name, 1) for name in "abcdef"]
    collector = make_collector(
        LogReplayEnv(logs, num_envs=2),
        tiny.policy(lm),
        frames_per_batch=2,
        total_frames=12,
        reset_at_each_iter=True,
    )
    tasks = [o.messages[1].content[-1] for b in collector for o in get_objects(b, "observation")]
    assert sorted(tasks[:6]) == sorted(tasks[6:]) == list("abcdef")
    assert tasks[:6] != tasks[6:]


def test_bad_use_is_refused():
    with pytest.raises(ActPRMError, match="message 2 of episode 'x' is an action with no text"):
        LogReplayEnv([Episode((Message("user", "hi"), say("")), id="x")])
    with pytest.raises(ActPRMError, match="no tool call"):
        LogReplayEnv(LOGS, calls_only=True)
    with pytest.raises(ActPRMError, match="max_turns must be at least 1"):
        make_env("babyai:GoToObj", max_turns=0)
    with pytest.raises(ActPRMError, match="try GoToObj"):
        make_env("babyai:GotoObj")
    with pytest.raises(ActPRMError, match="multiple of the batch's 2 rows"):
        make_collector(make_env("babyai:GoToObj", num_envs=2), UniformPolicy(), frames_per_batch=3)
    env = LogReplayEnv(LOGS, rollouts=2)
    with pytest.raises(ActPRMError, match="reset together"):
        env.reset(env.reset().set("_reset", torch.tensor([[True], [False]])))


def test_the_description_shows_what_the_agent_sees_and_no_more():
    level = gymnasium.make("BabyAI-GoToObj-v0").unwrapped
    level.reset(seed=0)
    for x in range(1, 7):
        for y in range(1, 7):
            level.grid.set(x, y, Wall() if y == 2 else None)
    level.agent_pos, level.agent_dir, level.carrying = (2, 5), 3, Key("blue")  # Facing up.
    level.grid.set(4, 4, Ball("red"))
    level.grid.set(3, 2, Door("green", is_locked=True))
    level.grid.set(2, 1, Ball("grey"))  # Behind the wall.
    level.grid.set(2, 6, Ball("yellow"))  # Behind the agent.
    assert describe(level).splitlines() == [
        "You carry a blue key.",
        "Walls: 3 steps forward, 2 steps left.",
        "You see a red ball 2 steps right and 1 step forward.",
        "You see a locked green door 1 step right and 3 steps forward.",
    ]


@pytest.mark.parametrize("actions", ["commands", "tools"])
@pytest.mark.parametrize("level", ["GoToObj", "PickupLoc", "PutNextLocal", "OpenDoor"])
def test_the_bots_logs_win_when_played_in_minigrid_itself(level, actions, capsys):
    logs = collect_logs(make_env(f"babyai:{level}", num_envs=2, actions=actions, max_episodes=5))
    assert capsys.readouterr().out == ""
    assert [log.reward for log in logs] == [1.0] * 5
    names = ["turn left", "turn right", "go forward", "pick up", "drop", "toggle"]
    for log in logs:
        game = gymnasium.make(f"BabyAI-{level}-v0")
        assert game.reset(seed=log.task_id)[0]["mission"] in log.messages[1].content
        for action in (log.messages[index] for index in log.action_indices):
            name = (
                action.tool_calls[0].name.replace("_", " ")
                if actions == "tools"
                else action.content
            )
            reward = game.step(names.index(name))[1]
        assert reward > 0


@pytest.mark.parametrize("actions", ["commands", "tools"])
def test_an_invalid_action_changes_nothing_for_later_ones(actions):
    (clean,) = collect_logs(make_env("babyai:GoToObj", actions=actions, max_episodes=1))
    env = make_env("babyai:GoToObj", actions=actions)
    step = env.reset()
    calls = [(ToolCall("fly"),), (ToolCall("turn_left"),) * 2]
    for index in clean.action_indices:
        for wrong in (say("fly"), say(""), *(Message("assistant", tool_calls=c) for c in calls)):
            step = act(env, step, wrong)
            assert (step["invalid"].item(), step["done"].item()) == (True, False)
            assert get_objects(step, "observation")[0].messages[-1].content.startswith("Invalid")
        step = act(env, step, *env.expert_actions())
        assert (
            get_objects(step, "observation")[0].messages[-1].content
            == clean.messages[index + 1].content
        )
    assert (step["reward"].item(), step["terminated"].item(), step["invalid"].item()) == (
        1,
        True,
        False,
    )


def test_an_observation_starts_with_what_the_action_did():
    env, effects = make_env("babyai:GoToObj"), []
    step = env.reset()
    for command in ["Turn  Left.", "drop", *["go forward"] * 6]:
        step = act(env, step, say(command))
        effects.append(get_objects(step, "observation")[0].messages[-1].content.splitlines()[0])
    assert effects[:3] == ["You turned left.", "Nothing happened.", "You moved."]
    assert effects[-1] == "Nothing happened."


def test_invalid_actions_cannot_go_on_for_ever():
    rollout = make_env("babyai:GoToObj").rollout(100)
    assert rollout.shape[1] == 64
    assert rollout["next", "truncated"][0, -1]


@pytest.mark.slow
def test_splits_share_no_seed_and_batching_changes_no_task():
    def logs(split, seed=0, num_envs=3):
        return collect_logs(
            make_env("babyai:GoToObj", split=split, seed=seed, num_envs=num_envs, max_episodes=7)
        )

    seeds = [
        log.task_id
        for split in ("train", "validation", "test")
        for seed in (0, 1)
        for log in logs(split, seed)
    ]
    assert len(set(seeds)) == 42
    assert logs("test", num_envs=1) == logs("test", num_envs=9)


@pytest.mark.slow
def test_evaluation_counts_each_episode_once():
    def result(num_envs):
        return evaluate(
            make_env("babyai:GoToObj", num_envs=num_envs, max_episodes=30, max_turns=14),
            UniformPolicy(),
        )

    found = result(7)
    assert found == result(30)
    turns = [len(episode.action_indices) for episode in found.transcripts]
    assert (len(turns), max(turns), found.mean_turns) == (30, 14, sum(turns) / 30)
    assert 0 < found.successes < 15
    env = make_env("babyai:GoToObj")
    with pytest.raises(ActPRMError, match="max_episodes"):
        evaluate(env, ExpertPolicy(env))


@pytest.mark.parametrize(("wins", "trials"), [(85, 100), (1, 7)])
def test_the_interval_is_where_the_score_test_stops_rejecting(wins, trials):
    for bound, sign in zip(wilson_interval(wins, trials), (1, -1), strict=True):
        z = (wins / trials - bound) / (bound * (1 - bound) / trials) ** 0.5
        assert z == pytest.approx(sign * 1.959964)
    assert (wilson_interval(0, trials)[0], wilson_interval(trials, trials)[1]) == (0, 1)
