"""Workers, their weights and lag, and episode statistics."""

import os
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchrl.envs import StepCounter, TransformedEnv

import tiny
import toy
from torchrl_actprm import ActPRMError
from torchrl_actprm.collectors import episode_statistics, make_collector
from torchrl_actprm.collectors.lag import LagLimiter
from torchrl_actprm.collectors.weights import TrainableWeights
from torchrl_actprm.envs import get_objects, make_env
from torchrl_actprm.modules import Agent, ExpertPolicy, UniformPolicy


class Uneven(toy.Corridor):
    """Odd tasks, which are the second worker's, are slow."""

    def step(self, action):
        time.sleep(0.1 * (self.task % 2))
        return super().step(action)


def learn(lm, collector, count, pause=0.0):
    """Some batches, with an update after each, and the weights of every version."""
    batches, weights = [], {}
    try:
        for update, batch in zip(range(count), collector, strict=False):
            batches.append(batch)
            weights[lm.version] = [p.detach().clone() for p in lm.trainable_parameters()]
            time.sleep(pause if update == 1 else 0)
            tiny.nudge(lm, seed=update, size=0.02)
            collector.update_policy_weights_()
    finally:
        collector.shutdown(timeout=1)
    return batches, weights


@torch.no_grad()
def assert_each_reply_is_of_its_version(lm, batches, weights):
    for frame in torch.cat([batch.reshape(-1) for batch in batches]).unbind(0):
        then = weights[int(frame["weight_version"])]
        for parameter, value in zip(lm.trainable_parameters(), then, strict=True):
            parameter.copy_(value)
        expected = toy.draw_log_probs(lm, frame["observation"], frame["action"])
        toy.assert_close(torch.tensor(frame["action"].log_probs), expected)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_synchronous_collection_has_no_lag(lm, workers):
    collector = make_collector(toy.env(), Agent(lm), frames_per_batch=8, workers=workers)
    batches, weights = learn(lm, collector, 4)
    assert not any(batch["policy_lag"].any() for batch in batches)
    assert len({int(batch["weight_version"].unique()) for batch in batches}) == 4
    assert_each_reply_is_of_its_version(lm, batches, weights)


@pytest.mark.slow
def test_asynchronous_lag_is_real_recorded_and_bounded_and_no_batch_is_lost(lm):
    options = {"workers": 3, "asynchronous": True, "max_lag": 4}
    env = toy.env(Uneven, num_envs=1)
    # The pause outlasts the second for which a stock worker holds on to its batch.
    batches, weights = learn(
        lm, make_collector(env, Agent(lm), frames_per_batch=3, **options), 16, 3
    )
    first, turns = min(weights), {}
    for update, batch in enumerate(batches):
        assert torch.equal(batch["policy_lag"], update - (batch["weight_version"] - first))
        for episode, turn in zip(batch["episode"].flatten(), batch["turn"].flatten(), strict=True):
            turns.setdefault(int(episode), []).append(int(turn))
    assert 2 <= max(batch["policy_lag"].max() for batch in batches) <= 4
    assert all(played == list(range(len(played))) for played in turns.values())
    for shard in range(3):
        own = sorted(episode for episode in turns if episode % 3 == shard)
        assert own == list(range(shard, 3 * len(own), 3)) != []
    assert_each_reply_is_of_its_version(lm, batches, weights)


@pytest.mark.slow
@given(st.integers(1, 4), st.integers(0, 3), st.lists(st.integers(0, 3), max_size=60))
def test_the_gate_keeps_its_bound_and_never_shuts_everyone_out(workers, slack, tries):
    limiter, began, received = LagLimiter(workers, workers + slack), [0] * workers, 0
    for worker in (wish % workers for wish in tries):
        oldest = began[worker] == min(began)
        if not limiter._try_to_pass(worker):
            assert not oldest
            continue
        assert received - began[worker] <= workers + slack
        assert not any(
            limiter._try_to_pass(other) for other in range(workers)
        )  # The queue is full.
        limiter.received()
        began[worker], received = received, received + 1


def test_a_worker_whose_batch_was_dropped_stops_and_does_not_hang():
    limiter, seen = LagLimiter(1, 1), []
    limiter.admit(0, seen.append, "batch")
    assert seen == ["batch"]
    with pytest.raises(RuntimeError, match="a batch was lost"):
        limiter.admit(0, None, "another")


def test_only_trainable_weights_are_sent(lm):
    scheme = TrainableWeights(Agent(lm))
    assert len(scheme._block) == pytest.approx(
        sum(p.nbytes for p in lm.trainable_parameters()), abs=1
    )
    with pytest.raises(ActPRMError, match="without arguments"):
        scheme.send(lm.state_dict())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"workers": -1}, "workers must be at least 0"),
        ({"asynchronous": True}, "workers must be at least 1"),
        ({"max_lag": 2}, "needs asynchronous"),
        ({"workers": 2, "asynchronous": True, "max_lag": 1}, "max_lag must be at least 2"),
        ({"workers": 3}, "6 rows"),
        ({"set_truncated": False}, "leave out set_truncated"),
        ({"use_buffers": True}, "stale"),
        ({"max_frames_per_traj": 3}, "max_turns"),
    ],
)
def test_unsafe_options_are_refused(options, cause):
    with pytest.raises(ActPRMError, match=cause):
        make_collector(toy.env(), UniformPolicy(), frames_per_batch=8, **options)


@pytest.mark.parametrize("option", ["device", "policy_device"])
def test_a_collector_does_not_move_the_model(lm, option):
    with pytest.raises(ActPRMError, match="the model is on cpu; load it with device='meta'"):
        make_collector(toy.env(), Agent(lm), frames_per_batch=8, **{option: "meta"})


def test_a_limit_that_the_env_does_not_know_of_is_refused():
    with pytest.raises(ActPRMError, match="max_turns"):
        make_collector(
            TransformedEnv(toy.env(), StepCounter(3)), UniformPolicy(), frames_per_batch=8
        )
    counter = StepCounter()
    collector = make_collector(
        TransformedEnv(toy.env(), counter), UniformPolicy(), frames_per_batch=8
    )
    counter.max_steps = 1
    with pytest.raises(ActPRMError, match="without the env's knowing"):
        toy.take(collector, 1)


SCRIPT = """
import time, tiny, toy
from torchrl_actprm.collectors import make_collector
from torchrl_actprm.modules import Agent
if {condition}:
    agent = Agent(tiny.language_model(), think=False)
    options = dict(frames_per_batch=256, workers=1, asynchronous=True)
    collector = make_collector(toy.env(num_envs=64), agent, **options)
    next(iter(collector))
    while collector.queue_out.empty():
        time.sleep(0.05)
    print("a batch waits", flush=True)
    time.sleep(600)
"""


def start_script(folder, condition):
    (script := folder / "learner.py").write_text(SCRIPT.format(condition=condition))
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen([sys.executable, script], env=env, text=True, **pipes)


@pytest.mark.slow
def test_a_worker_ends_with_a_killed_learner(tmp_path):
    with start_script(tmp_path, "__name__ == '__main__'") as learner:
        assert any(line == "a batch waits\n" for line in learner.stdout)
        learner.kill()
        learner.communicate(timeout=60)  # The pipe stays open for as long as any worker lives.


@pytest.mark.slow
def test_a_worker_that_dies_at_its_start_is_reported(tmp_path):
    with start_script(tmp_path, "True") as learner:
        try:
            said, _ = learner.communicate(timeout=240)
        finally:
            learner.kill()
    assert "if __name__ == '__main__'" in said
    assert "failed to initialize" in said


def test_an_expert_cannot_follow_an_env_into_a_worker():
    env = make_env("babyai:GoToObj")
    with pytest.raises(ActPRMError, match="without workers"):
        make_collector(env, ExpertPolicy(env), frames_per_batch=2, workers=1)


@pytest.mark.slow
@pytest.mark.parametrize(("turns", "workers"), [(1, 0), (2, 0), (3, 0), (7, 0), (30, 0), (3, 2)])
def test_episode_statistics_count_each_real_episode_once(turns, workers):
    frames = 2 * turns * max(1, workers)
    options = {"frames_per_batch": frames, "workers": workers}
    collector = make_collector(toy.env(max_episodes=12), UniformPolicy(), **options)
    found = torch.cat(list(map(episode_statistics, toy.take(collector, 30 // turns))))

    whole = toy.env(num_envs=1, max_episodes=12).rollout(
        36, UniformPolicy(), break_when_any_done=False
    )
    moves = iter(reply.message.content == "right" for reply in get_objects(whole, "action"))
    expected = []
    for task in range(12):
        rights = [next(moves) for _ in range(min(4, task % 6 + 1))]
        paid = sum(0.25 * turn - 0.5 * (task % 3) + right for turn, right in enumerate(rights, 1))
        expected.append((paid, len(rights), task % 6 < 4 and rights[-1]))
    columns = (found[key].tolist() for key in ("return", "length", "success"))
    assert Counter(zip(*columns, strict=True)) == Counter(expected)
    assert len(found["episode_id"].unique()) == 12


@pytest.mark.parametrize("limit", [1, 2, 5])
def test_max_turns_allows_exactly_that_many_actions(limit):
    env = toy.env(toy.Endless, num_envs=1, max_turns=limit)
    (batch,) = toy.take(make_collector(env, UniformPolicy(), frames_per_batch=3 * limit), 1)
    assert episode_statistics(batch)["return"].tolist() == [limit] * 3
    assert not batch["next", "terminated"].any()
    with pytest.raises(ActPRMError, match="max_turns must be at least 1, not 0"):
        toy.env(max_turns=0)
