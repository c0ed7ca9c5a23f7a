"""What holds of every world, with its real library."""

import json
from pathlib import Path

import pytest
import torch
from torchrl.envs import check_env_specs

import toy
from torchrl_actprm.collectors import check_batch, make_collector
from torchrl_actprm.data import Message, Reply, ToolCall, read_logs
from torchrl_actprm.envs import get_objects, make_env, stack_objects
from torchrl_actprm.modules import ExpertPolicy, UniformPolicy
from torchrl_actprm.trainers import Run, collect_logs

WORLDS = {
    "babyai": "babyai:MixedTrainLocal",
    "textworld": "textworld:treasure_hunter,level=3",
    "alfworld": "alfworld:FOLDER",
    "crafter": "crafter:place_table",
    "gym": "04_your_own_world:GuessTheNumber,highest=500",
    "tools": "04_your_own_world:shop",
}


@pytest.fixture(params=WORLDS)
def name(request, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    if request.param in ("textworld", "alfworld", "crafter"):
        pytest.importorskip(request.param)
    if request.param == "alfworld":
        return f"alfworld:{request.getfixturevalue('alfworld_folder')}"
    return WORLDS[request.param]


class Stubborn(UniformPolicy):
    """Always calls a tool that no world has."""

    def forward(self, tensordict):
        reply = Reply(Message("assistant", tool_calls=(ToolCall("fly"),)))
        return tensordict.set(
            "action", stack_objects([reply] * tensordict.numel(), tensordict.shape)
        )


@pytest.mark.slow
def test_specs_and_partial_resets(name):
    env = make_env(name, num_envs=2)
    check_env_specs(env, break_when_any_done=False)
    step = env.step(Stubborn()(env.reset()))["next"].exclude("reward")
    after = env.reset(step.clone().set("_reset", torch.tensor([[True], [False]])))
    assert after["turn"].flatten().tolist() == [0, 1]
    assert after["episode"][0] > step["episode"].max()
    assert get_objects(after, "observation")[1] == get_objects(step, "observation")[1]
    assert env.step(Stubborn()(after))["next", "turn"].flatten().tolist() == [1, 2]
    env.close()


@pytest.mark.slow
def test_a_seed_decides_the_episodes_and_splits_share_no_task(name):
    one, two = (collect_logs(make_env(name, num_envs=n, max_episodes=2)) for n in (1, 2))
    assert one == two
    assert len({log.messages for log in one}) == 2
    envs = [make_env(name, split=split) for split in ("train", "validation", "test")]
    tasks = [{env.task(episode) for episode in range(50)} for env in envs]
    assert len(set.union(*tasks)) == sum(map(len, tasks))


@pytest.mark.slow
def test_a_win_terminates_a_limit_truncates_and_an_invalid_action_changes_nothing(name):
    def flags(rollout):
        keys = ("terminated", "truncated", "success", "episode_end")
        return [rollout["next", key][0, -1].item() for key in keys]

    env = make_env(name)
    clean = env.rollout(99, ExpertPolicy(env))
    assert flags(clean) == [True, False, True, True]
    assert clean["next", "episode_return"][0, -1].item() == pytest.approx(1)
    assert not clean["next", "invalid"].any()

    env.set_seed(0)
    step = env.reset()
    for reply, expected in zip(
        *(get_objects(clean, k) for k in ("action", ("next", "observation"))), strict=True
    ):
        step = env.step(Stubborn()(step))["next"]
        assert step["invalid"].item()
        step = env.step(step.set("action", stack_objects([reply], [1])))["next"]
        assert (
            get_objects(step, "observation")[0].messages[-1].content
            == expected.messages[-1].content
        )
    assert step["success"].item()
    env.close()

    env = make_env(name, max_turns=2)
    stopped = env.rollout(99, Stubborn())
    assert (stopped.shape[1], flags(stopped)) == (2, [False, True, False, True])
    env.close()


def turns(batches):
    found = {}
    for batch in batches:
        check_batch(batch)
        for frame in batch.reshape(-1).unbind(0):
            if frame["episode"] >= 0:
                key = (int(frame["episode"]), int(frame["turn"]))
                assert key not in found
                found[key] = (frame["observation"], frame["next", "observation"])
    return found


@pytest.mark.slow
def test_every_collector_gives_the_same_turns(name):
    def played(**options):
        env = make_env(name, num_envs=2, max_turns=3, max_episodes=2)
        policy = Stubborn() if "shop" in name else UniformPolicy()
        collector = make_collector(env, policy, frames_per_batch=4, **options)
        return turns(toy.take(collector, 5 if options.get("asynchronous") else 2))

    expected = played()
    assert {episode for episode, _ in expected} == {0, 1}
    # Both kinds of worker get a world in the same way, and each takes seconds to start.
    assert played(workers=1, asynchronous=name.startswith(("babyai", "alfworld", "04"))) == expected


@pytest.mark.slow
def test_collect_eval_and_rl(name, actprm, model_folder):
    def run(line):
        return actprm(line.replace("ENV", name))

    assert run("collect ENV --episodes 2 --out logs.jsonl") == (
        "Wrote 2 episodes to logs.jsonl; 2 succeeded.\n"
    )
    assert [log.reward for log in read_logs("logs.jsonl")] == [1, 1]
    small = "--thought-tokens 2 --action-tokens 4 --turns-per-update 2 --eval-episodes 1"
    run(f"rl ENV --model {model_folder} --out run --max-turns 2 --num-envs 1 --updates 1 {small}")
    assert Run("run").metrics()["train/turns"] == [(1, 2)]
    result = json.loads(run("eval ENV --from run --episodes 1 --max-turns 1 --json"))
    assert (result["episodes"], result["mean_turns"], result["faults"]) == (1, 1, 0)
