"""Workers on a local Ray, which the product itself holds to loopback."""

import os
import signal
from pathlib import Path

import pytest
import torch

import small_runs
import tiny
import toy
from torchrl_actprm import ActPRMError
from torchrl_actprm.collectors import make_collector
from torchrl_actprm.modules import ActionScorer, Agent, ThoughtSampler, UniformPolicy
from torchrl_actprm.trainers import relabel

ray = pytest.importorskip("ray")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:by update"),
    pytest.mark.xdist_group("ray"),
]


@pytest.fixture(scope="module", autouse=True)
def _instance():
    from torchrl_actprm.collectors.cluster import connected

    before = os.environ.get("HOME"), signal.getsignal(signal.SIGTERM)
    with connected("local"):
        assert (os.environ.get("HOME"), signal.getsignal(signal.SIGTERM)) == before
        yield


def test_the_instance_is_on_loopback_and_knows_its_provider():
    @ray.remote
    def at_home():
        return (Path.home() / "ray_bootstrap_config.yaml").read_text()

    assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
    assert "local" in ray.get(at_home.remote())


def test_two_workers_relabel_each_episode_once_although_one_is_killed(lm, tmp_path):
    class Doomed(ActionScorer):
        def forward(self, tensordict):
            (tmp_path / f"worker-{os.getpid()}").touch()
            if tensordict["turn"].max() > 4:
                try:
                    (tmp_path / "killed").touch(exist_ok=False)
                except FileExistsError:
                    return super().forward(tensordict)
                os.kill(os.getpid(), signal.SIGKILL)
            return super().forward(tensordict)

    logs = [tiny.episode(f"e{number}", 1 + number % 3) for number in range(11)]
    sampler = ThoughtSampler(lm, num_thoughts=2, examples=tiny.EXAMPLES)
    found = relabel(logs, sampler, Doomed(lm), num_envs=2, workers=2, ray="local")
    assert found == relabel(logs, sampler, ActionScorer(lm))
    assert (tmp_path / "killed").exists()
    assert len(list(tmp_path.glob("worker-*"))) == 3


def test_two_workers_run_rl_with_vtrace_within_the_lag(tmp_path):
    changes = {"estimator": "vtrace", "workers": 2, "asynchronous": True, "max_lag": 2}
    curves = small_runs.train(
        "rl", tmp_path, ray="local", updates=8, eval_every=8, **changes
    ).metrics()
    assert [value for _, value in curves["train/turns"]] == [4] * 8
    assert 0 < max(value for _, value in curves["train/policy_lag_max"]) <= 2
    assert min(value for _, value in curves["train/rho_min"]) < 0.99


def test_workers_get_their_own_episodes_and_the_trainable_weights_alone(lm, monkeypatch):
    collector = make_collector(toy.env(), Agent(lm), frames_per_batch=12, workers=2, ray="local")
    put, sent = ray.put, []
    monkeypatch.setattr(ray, "put", lambda value: (sent.append(value), put(value))[1])
    try:
        batches = iter(collector)
        next(batches)
        tiny.nudge(lm, seed=2)
        batch = next(batches)
        torch.testing.assert_close(
            Agent(lm).log_prob(batch), batch["action_log_prob"], atol=1e-3, rtol=0
        )
        assert [len(each) for each in sent] == [len(lm.trainable_parameters())] * 2
        assert (batch["weight_version"] == lm.version).all()
        for key in ("episode_id", ("collector", "traj_ids")):
            first, second = (set(part[key].flatten().tolist()) for part in batch.unbind(0))
            assert not first & second
        ray.kill(collector.remote_collectors[0])
        with pytest.raises(ray.exceptions.RayActorError):
            next(batches)
    finally:
        collector.shutdown()
    assert not collector.remote_collectors


def test_train_on_a_worker_is_train_in_the_learner_through_a_curriculum(tmp_path):
    changes = {"mode": "rollouts", "updates": 4, "held_out": 0}
    alone, remote = small_runs.model(), small_runs.model()
    small_runs.train("curriculum", tmp_path / "a", lm=alone, **changes)
    run = small_runs.train(
        "curriculum", tmp_path / "b", lm=remote, workers=1, ray="local", **changes
    )
    assert [share for _, share in run.metrics()["train/hindsight_share"]][::3] == [1, 0]
    torch.testing.assert_close(
        small_runs.weights(remote), small_runs.weights(alone), atol=1e-4, rtol=0
    )


def test_each_stage_of_a_taught_run_can_use_workers(tmp_path, model_folder):
    alone, remote = small_runs.model(), small_runs.model()
    changes = {"teacher": model_folder, "updates": 2}
    first = small_runs.train("taught", tmp_path / "a", lm=alone, **changes)
    run = small_runs.train("taught", tmp_path / "b", lm=remote, workers=1, ray="local", **changes)
    assert run.record["labelling"]["tokens"] > 0
    assert run.record["labelling"]["kept"] == first.record["labelling"]["kept"]
    torch.testing.assert_close(*map(small_runs.weights, (remote, alone)), atol=1e-3, rtol=0)


def test_relabel_needs_both_workers_and_ray(lm):
    with pytest.raises(ActPRMError, match="go together"):
        relabel(small_runs.LOGS, *tiny.policy(lm), workers=2)


def test_a_ray_collector_goes_on_where_it_stood():
    def collector():
        env = toy.env(small_runs.Corridor)
        return make_collector(env, UniformPolicy(), frames_per_batch=4, workers=1, ray="local")

    first = next(batches := iter(earlier := collector()))
    state, second = earlier.state_dict(), next(batches)
    earlier.shutdown()
    (later := collector()).load_state_dict(state)
    (again,) = toy.take(later, 1)
    assert again["episode"].tolist() == second["episode"].tolist() != first["episode"].tolist()
    assert again["turn"].tolist() == second["turn"].tolist()
