"""Worlds that overlap, lag, hang and die. Barriers and files order the events, and no clock."""

import gc
import os
import subprocess
import sys
import threading
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tiny
import toy
from torchrl_actprm import ActPRMError, ActPRMWarning
from torchrl_actprm.collectors import check_batch, episode_statistics, make_collector
from torchrl_actprm.collectors.late import joined
from torchrl_actprm.envs import get_objects
from torchrl_actprm.modules import Agent, ExpertPolicy, UniformPolicy
from torchrl_actprm.objectives import GroupAdvantage, PolicyLoss, TurnGAE, TurnVTrace
from torchrl_actprm.trainers import RLSettings, evaluate, train_rl
from torchrl_actprm.worlds.base import ExpertError
from torchrl_actprm.worlds.moves import say

pytestmark = pytest.mark.filterwarnings("ignore::torchrl_actprm.ActPRMWarning")
FAILURES = {
    "raises": lambda: 1 / 0,
    "exits": lambda: sys.exit(3),
    "dies": lambda: os._exit(3),
    "hangs": lambda: threading.Event().wait(),
}


class Fragile(toy.Corridor):
    """Task 2, of three turns, fails at its third step or at its reset. Then it stays broken."""

    broken = False

    def __init__(self, how="raises", when="step"):
        self.how, self.when = how, when

    def fail_if(self, now):
        self.broken |= now
        if self.broken:
            FAILURES[self.how]()

    def reset(self, seed):
        self.fail_if(self.when == "reset" and seed // 3 == 2)
        return super().reset(seed)

    def step(self, action):
        self.fail_if((self.task, self.turn) == (2, 2))
        return super().step(action)


def frames(batches):
    flat = torch.cat([batch.reshape(-1) for batch in batches])
    return {
        (int(f["episode"]), int(f["turn"])): (
            f["observation"],
            f["action"],
            f["next", "observation"],
            *(f["next", key].item() for key in ("reward", "terminated", "episode_end")),
        )
        for f in flat.unbind(0)
        if f["episode"] >= 0
    }


def test_resets_steps_and_the_experts_planning_overlap():
    together = threading.Barrier(4, timeout=60)

    class Meeting(toy.Lever):
        def reset(self, seed):
            together.wait()
            return super().reset(seed)

        def step(self, action):
            together.wait()
            return super().step(action)

        def expert(self):
            together.wait()
            return say("right")

    env = toy.env(Meeting, num_envs=4, parallel="threads")
    assert env.rollout(3, ExpertPolicy(env), break_when_any_done=False)["next", "success"].all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("parallel", "how", "when", "cause"),
    [
        ("none", "raises", "step", r"step\(\) raised ZeroDivisionError.*test_parallel.py:\d+"),
        ("threads", "exits", "reset", r"reset\(\) raised SystemExit\(3\)"),
        ("threads", "hangs", "step", r"step\(\) gave no answer in 2 s"),
        ("processes", "hangs", "reset", r"reset\(\) gave no answer in 2 s"),
        ("processes", "dies", "step", r"step\(\) died with exit status 3"),
    ],
)
def test_a_failing_world_is_replaced_and_the_rest_go_on(parallel, how, when, cause):
    def result(world, **options):
        return evaluate(toy.env(world, num_envs=1, max_episodes=5, **options), UniformPolicy())

    with pytest.warns(ActPRMWarning, match=rf"lost episode 2 \(task 6\).*{cause}") as said:
        found = result(partial(Fragile, how, when), parallel=parallel, timeout=2)
    expected = result(toy.Corridor).transcripts
    assert (len(said), found.faults, found.episodes, found.transcripts[2].reward) == (1, 1, 5, None)
    assert [found.transcripts[n] == expected[n] for n in range(5)] == [n != 2 for n in range(5)]


def test_a_world_that_always_fails_ends_the_run():
    class Broken(toy.Endless):
        def step(self, action):
            self.steps = getattr(self, "steps", 0) + 1
            if self.steps == 2:
                raise KeyError("door")
            return replace(super().step(action), goals={"opened": True})

    env = toy.env(Broken, num_envs=1, max_episodes=20)
    with pytest.raises(ActPRMError, match="every episode was lost"):
        evaluate(env, UniformPolicy())
    assert env.goals == {}

    with pytest.raises(ActPRMError, match=r"fails in every episode.*KeyError\('door'\)"):
        toy.env(Broken).rollout(99, UniformPolicy(), break_when_any_done=False)


def test_an_expert_that_gives_up_costs_other_policies_nothing():
    class Helpless(toy.Corridor):
        def expert(self):
            raise ExpertError("no idea")

    env = toy.env(Helpless, max_episodes=6)
    env.reset()
    env.expert_actions()
    assert evaluate(env, UniformPolicy()) == evaluate(toy.env(max_episodes=6), UniformPolicy())


@pytest.mark.slow
@pytest.mark.parametrize("when", ["step", "reset"])
@pytest.mark.parametrize("estimator", ["gae", "vtrace"])
def test_a_lost_episode_is_bootstrapped_where_it_was_last_seen(lm, estimator, when):
    env, critic = toy.env(partial(Fragile, when=when), num_envs=1), toy.critic(lm)
    (batch,) = toy.take(make_collector(env, Agent(lm, think=False), frames_per_batch=9), 1)
    lost = 5 if when == "step" else 3
    assert batch["next", "fault"].flatten().nonzero().tolist() == [[lost]]
    assert not batch["next", "terminated"][0, lost]
    assert episode_statistics(batch)["length"].tolist() == [1, 2, 4][: 2 + (when == "reset")]
    tiny.nudge(lm, seed=1, size=0.05)
    rows = toy.fragments(batch[:, :lost], critic) + toy.fragments(batch[:, lost + 1 :], critic)
    if estimator == "gae":
        batch, expected = TurnGAE(critic, gamma=0.9, lmbda=0.8)(batch), toy.gae(rows, 0.9, 0.8)
    else:
        batch, expected = TurnVTrace(critic, gamma=0.9)(batch), toy.vtrace(rows, 0.9, 1, 1)
    kept = torch.arange(9) != lost
    toy.assert_close(toy.estimates(batch)[kept], expected)
    loss = PolicyLoss(lm, critic=critic)
    assert (loss(batch) == loss(batch[0][kept])).all()


def test_a_lost_play_leaves_its_group():
    made = []

    class SecondFails(toy.Lever):
        def reset(self, seed):
            made.append(self)
            return super().reset(seed)

        def step(self, action):
            return 1 / 0 if self is made[1] else super().step(action)

    batch = toy.env(SecondFails, num_envs=1, rollouts=4).rollout(1, UniformPolicy())
    batch["next", "reward"] = torch.tensor([1.0, 0.0, 2.0, 6.0]).view(4, 1, 1)
    turns = GroupAdvantage(rollouts=4)(batch)
    assert turns["rollout"].flatten().tolist() == [0, 2, 3]
    assert turns["advantage"].flatten().tolist() == [1 - 4, 2 - 3.5, 6 - 1.5]


class Stuck(toy.Corridor):
    """Task 1 answers its first action only after task 8 has begun."""

    def __init__(self, folder):
        self.sign = Path(folder, "begun")

    def reset(self, seed):
        if seed // 3 == 8:
            self.sign.touch()
        return super().reset(seed)

    def step(self, action):
        while self.task == 1 and not self.sign.exists():
            time.sleep(0.01)
        return super().step(action)


def until_played(collector, episodes):
    batches = []
    for batch in collector:
        batches.append(batch)
        if sum(len(episode_statistics(each)) for each in batches) == episodes:
            break
    collector.shutdown(timeout=1)
    return batches


@pytest.mark.slow
def test_a_slow_rollout_holds_up_no_other_under_async_collection(lm, tmp_path):
    def collector(world, parallel, **options):
        env = toy.env(world, max_episodes=9, parallel=parallel, timeout=120)
        return make_collector(env, Agent(lm, think=False), frames_per_batch=8, **options)

    stuck = collector(partial(Stuck, tmp_path), "threads", workers=1, asynchronous=True)
    batches, critic = until_played(stuck, 9), toy.critic(lm)
    order = list(frames(batches))
    assert order.index((1, 0)) > order.index((7, 0))
    expected = frames(until_played(collector(toy.Corridor, "none"), 9))
    assert {k: v[2:] for k, v in frames(batches).items()} == {k: v[2:] for k, v in expected.items()}
    for batch in batches:
        live = batch["episode"][..., 0] >= 0
        rows = [
            toy.fragments(row[keep][None], critic)[0]
            for row, keep in zip(batch, live, strict=True)
            if keep.any()
        ]
        if rows:
            found = toy.estimates(TurnGAE(critic, gamma=0.9, lmbda=1)(batch))[live.flatten()]
            toy.assert_close(found, toy.gae(rows, 0.9, 1))


@pytest.mark.slow
def test_a_stalled_worker_does_not_stop_the_others_at_the_lag_bound(tmp_path):
    env = toy.env(partial(Stuck, tmp_path), num_envs=1, max_episodes=9, parallel="threads")
    options = {"frames_per_batch": 2, "workers": 2, "asynchronous": True, "max_lag": 2}
    order = list(frames(until_played(make_collector(env, UniformPolicy(), **options), 9)))
    # That is its sixth turn, so three batches on. Later ones may be handed in after task 8 begins.
    assert order.index((1, 0)) > order.index((4, 1))


@pytest.mark.slow
@settings(max_examples=10)
@given(st.lists(st.sampled_from([0, 0.002, 0.02]), min_size=1, max_size=7), st.integers(1, 5))
def test_late_turns_are_the_turns_of_lockstep_for_any_delays(delays, length):
    class Late(toy.Corridor):
        def reset(self, seed):
            time.sleep(delays[seed % len(delays)])
            return super().reset(seed)

        def step(self, action):
            time.sleep(delays[(self.task + self.turn) % len(delays)])
            return super().step(action)

    def played(world, parallel):
        env = toy.env(world, num_envs=3, max_episodes=6, parallel=parallel)
        env.lockstep = parallel == "none"
        return until_played(make_collector(env, UniformPolicy(), frames_per_batch=3 * length), 6)

    batches = played(Late, "threads")
    assert frames(batches) == frames(played(toy.Corridor, "none"))
    check_batch(turns := joined(batches))
    assert len(turns) == len(frames(batches))
    assert torch.equal(turns["next", "done"], turns["next", "episode_end"])


@pytest.mark.slow
def test_rl_fills_its_updates_and_counts_faults_out_of_lockstep(lm, tmp_path):
    def make(**options):
        env = toy.env(Fragile, parallel="threads", **options)
        env.lockstep = False
        return env

    sizes = {"num_envs": 3, "turns_per_update": 9, "updates": 3, "eval_episodes": 2}
    run = train_rl(lm, make, tmp_path, settings=RLSettings(think=False, max_turns=4, **sizes))
    turns, faults = ([v for _, v in run.metrics()[f"train/{k}"]] for k in ("turns", "faults"))
    assert sum(faults) == 1
    assert min(map(sum, zip(turns, faults, strict=True))) >= 7


@pytest.mark.slow
def test_results_do_not_depend_on_the_number_of_workers():
    def played(workers):
        env = toy.env(max_episodes=7, parallel="threads")
        return frames(
            until_played(
                make_collector(env, UniformPolicy(), frames_per_batch=8, workers=workers), 7
            )
        )

    assert played(2) == played(0)


class Known(toy.Lever):
    def reset(self, seed):
        return super().reset(seed).extended(say(str(os.getpid())))


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return state.stdout.strip()[:1] not in ("", "Z")


@pytest.mark.slow
@pytest.mark.parametrize("closed", [True, False])
def test_closing_or_dropping_an_env_ends_its_processes(closed):
    env = toy.env(Known, parallel="processes")
    pids = {int(state.messages[-1].content) for state in get_objects(env.reset(), "observation")}
    assert (len(pids), all(map(is_running, pids))) == (2, True)
    if closed:
        env.close()
    else:
        del env
        gc.collect()
    assert not any(map(is_running, pids))


@pytest.mark.slow
def test_a_worlds_process_imports_no_torch_and_ends_with_its_killed_parent():
    script = """
import os, subprocess, sys, time
from torchrl_actprm.worlds import World
from torchrl_actprm.worlds.hosting.restarting_worker import RestartingWorker

class Killer(World):
    step = None
    def reset(self, task):
        print("torch" in sys.modules, flush=True)
        subprocess.Popen(["sleep", "999"])
        os.kill(task, 9)
        time.sleep(999)

RestartingWorker(Killer, "processes", None).submit(("reset", os.getpid())).result()
"""
    # The world and its own child hold the pipe too, so this returns only once they have ended.
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=120)
    assert (ended.returncode, ended.stderr) == (-9, b"False\n")
