"""Advantages of data from real envs and collectors, against the papers' formulas."""

import re
from functools import cache
from pathlib import Path

import pytest
import torch
from torchrl.collectors import Collector, MultiAsyncCollector, MultiSyncCollector
from torchrl.objectives.value import GAE

import tiny
import toy
from torchrl_actprm import ActPRMError
from torchrl_actprm.collectors import check_batch, make_collector
from torchrl_actprm.envs import get_objects, make_env, stack_objects
from torchrl_actprm.modules import Agent, Critic, UniformPolicy
from torchrl_actprm.objectives import GroupAdvantage, TurnGAE, TurnVTrace

KINDS = {
    Collector: {"frames_per_batch": 10},
    MultiSyncCollector: {"frames_per_batch": 20, "workers": 2},
    MultiAsyncCollector: {"frames_per_batch": 10, "workers": 2, "asynchronous": True},
}


@cache
def collected(kind):
    agent = Agent(tiny.language_model(), temperature=0.1)
    collector = make_collector(toy.env(), agent, **KINDS[kind])
    assert isinstance(collector, kind)
    return toy.take(collector, 6 if kind is MultiAsyncCollector else 4)


def learner(drift):
    """A critic on the collecting model, after it has moved on by this much."""
    return toy.critic(tiny.nudge(tiny.language_model(), seed=5, size=drift))


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_the_data_holds_every_kind_of_boundary(kind):
    seen = set()
    for batch in collected(kind):
        last = (torch.arange(batch.shape[-1]) == batch.shape[-1] - 1).expand(batch.shape)
        flags = [batch["next", key].flatten().tolist() for key in ("terminated", "episode_end")]
        seen |= set(zip(*flags, last.flatten().tolist(), strict=True))
    termination, limit, cut, cut_on_terminal = (1, 1, 0), (0, 1, 0), (0, 0, 1), (1, 1, 1)
    assert seen >= {termination, limit, cut, cut_on_terminal}


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_gae_is_the_papers(kind):
    critic = learner(0.01)
    for batch in collected(kind):
        rows = toy.fragments(batch, critic)
        for gamma, lmbda in [(0.9, 0.8), (0, 0.8), (1, 1), (0.9, 0)]:
            found = TurnGAE(critic, gamma=gamma, lmbda=lmbda)(batch.clone())
            toy.assert_close(toy.estimates(found), toy.gae(rows, gamma, lmbda))
        assert found["state_value"].std() > 0.1


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_vtrace_is_the_papers(kind):
    rhos = []
    for critic in (learner(0.001), learner(1.0)):
        for batch in collected(kind):
            rows = toy.fragments(batch, critic)
            for gamma, rho_bar, c_bar in [(0.9, 1, 1), (0, 1, 1), (1, 1.1, 0.9)]:
                estimate = TurnVTrace(critic, gamma=gamma, rho_thresh=rho_bar, c_thresh=c_bar)
                found = estimate(batch.clone())
                toy.assert_close(toy.estimates(found), toy.vtrace(rows, gamma, rho_bar, c_bar))
            rhos.append(found["rho"].flatten())
            toy.assert_close(rhos[-1], torch.tensor([s["rho"] for row in rows for s in row]))
    rho = torch.cat(rhos)
    assert (rho == 0).any()
    assert ((rho > 0.3) & (rho < 0.9)).any()
    assert (rho > 1.1).any()


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"decoding": "free"}, {"think": False}, {"temperature": 2.0}])
def test_rho_is_of_the_whole_reply_however_it_was_drawn(options):
    env = make_env("babyai:GoToObj", num_envs=2, max_turns=2)
    agent = Agent(tiny.language_model(), **options)
    (batch,) = toy.take(make_collector(env, agent, frames_per_batch=6), 1)
    critic = learner(0.02)
    found = TurnVTrace(critic, gamma=0.9)(batch)
    toy.assert_close(toy.estimates(found), toy.vtrace(toy.fragments(batch, critic), 0.9, 1, 1))
    assert (found["rho"] - 1).abs().max() > 0.01


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_without_lag_vtrace_targets_are_gaes_at_lambda_1(kind):
    critic = learner(0)
    for batch in collected(kind):
        vtrace = TurnVTrace(critic, gamma=0.9)(batch.clone())
        toy.assert_close(vtrace["rho"], torch.ones_like(vtrace["rho"]))
        gae = TurnGAE(critic, gamma=0.9, lmbda=1)(batch.clone())
        toy.assert_close(toy.estimates(vtrace), toy.estimates(gae))


def assert_layout_does_not_matter(batches, estimate):
    def advantages(batch):
        return estimate(batch.clone())["advantage"]

    each = [advantages(batch) for batch in batches]
    flat = [batch.reshape(-1) for batch in batches]
    for batch, expected in zip(flat, each, strict=True):
        toy.assert_close(advantages(batch), expected.reshape(-1, 1))
    toy.assert_close(advantages(torch.cat(flat)), torch.cat([a.reshape(-1, 1) for a in each]))
    toy.assert_close(advantages(torch.cat(batches, -1)), torch.cat(each, -2))


@pytest.mark.slow
@pytest.mark.parametrize("estimator", [TurnGAE, TurnVTrace])
@pytest.mark.parametrize("kind", KINDS)
def test_flattened_and_joined_batches_give_the_same_advantages(kind, estimator):
    assert_layout_does_not_matter(collected(kind), estimator(learner(0.003)))


@pytest.mark.slow
def test_without_set_truncated_they_do_not_and_we_say_so(lm):
    options = {"use_buffers": False, "auto_register_policy_transforms": False}
    batches = toy.take(Collector(toy.env(), Agent(lm), frames_per_batch=10, **options), 3)
    critic, stock = toy.critic(lm), GAE(gamma=0.9, lmbda=0.9, value_network=None)
    with pytest.raises(AssertionError, match="not close"):
        assert_layout_does_not_matter(batches, lambda batch: stock(critic(batch)))
    for estimator in (TurnGAE, TurnVTrace):
        with pytest.raises(ActPRMError, match="set_truncated=True"):
            assert_layout_does_not_matter(batches, estimator(critic))
    assert_layout_does_not_matter(collected(Collector), lambda batch: stock(critic(batch)))


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_reset_at_each_iter_bootstraps_and_skips_no_task(lm, workers):
    options = {"frames_per_batch": 12, "workers": workers, "reset_at_each_iter": True}
    batches = toy.take(make_collector(toy.env(), Agent(lm), **options), 4)
    critic = toy.critic(lm)
    for batch in batches:
        assert (batch["turn"][..., 0, 0] == 0).all()
        expected = toy.gae(toy.fragments(batch, critic), 0.99, 0.95)
        toy.assert_close(toy.estimates(TurnGAE(critic)(batch.clone())), expected)
    assert_layout_does_not_matter(batches, TurnGAE(critic))
    begun = torch.cat([batch["episode"][batch["turn"] == 0] for batch in batches])
    for shard in range(stride := max(1, workers)):
        own = sorted(begun[begun % stride == shard].tolist())
        assert own == list(range(shard, stride * len(own), stride))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma3"])
@pytest.mark.parametrize("share", [True, False])
def test_the_critic_values_the_real_next_state(kind, share):
    lm = tiny.language_model(kind, share_prefixes=share, tree_tokens=60)
    (batch,) = toy.take(make_collector(toy.env(), Agent(lm), frames_per_batch=20), 1)
    critic = toy.critic(lm)
    steps = [step for row in toy.fragments(batch, critic) for step in row]
    found = critic(batch).reshape(-1)
    toy.assert_close(found["state_value"][:, 0], torch.tensor([s["value"] for s in steps]))
    expected = [0.0 if s["terminated"] else s["next_value"] for s in steps]
    toy.assert_close(found["next", "state_value"][:, 0], torch.tensor(expected))


def test_a_critic_is_saved_and_loaded(lm, tmp_path):
    trained, loaded = toy.critic(lm), Critic(lm)
    trained.save(tmp_path)
    loaded.load(tmp_path)
    torch.testing.assert_close(loaded.head.state_dict(), trained.head.state_dict())
    with pytest.raises(ActPRMError, match="no critic for this model"):
        Critic(tiny.language_model("mamba", share_prefixes=False, lora=0)).load(tmp_path)
    for _ in range(2):  # Absent, and then damaged.
        with pytest.raises(ActPRMError, match="no critic"):
            loaded.load(tmp_path / "other")
        (tmp_path / "other").mkdir(exist_ok=True)
        (tmp_path / "other/critic.safetensors").write_text("{")


@pytest.mark.slow
@pytest.mark.parametrize("estimator", [TurnGAE, TurnVTrace])
def test_idle_rows_count_for_nothing(lm, estimator):
    env = toy.env(num_envs=3, max_episodes=4)
    (batch,) = toy.take(make_collector(env, Agent(lm), frames_per_batch=18), 1)
    live, critic = batch["episode"][..., 0] >= 0, toy.critic(lm)
    assert not live.all()
    found = estimator(critic, normalize=True)(batch.clone())
    assert not found["advantage"][~live].any()
    alone = estimator(critic, normalize=True)(batch[live])
    toy.assert_close(toy.estimates(found[live]), toy.estimates(alone))
    toy.assert_close(alone["advantage"].mean(), torch.tensor(0.0))
    toy.assert_close(alone["advantage"].std(correction=0), torch.tensor(1.0))


def test_vtrace_takes_its_baseline_off_inside_rho():
    batch, critic = collected(Collector)[0], learner(0.01)
    plain, scaled = (TurnVTrace(critic, normalize=n)(batch.clone()) for n in (False, True))
    rho = plain["rho"].clamp(max=1)
    assert rho.min() < 0.8
    residuals = torch.stack([(b["advantage"] / rho).flatten() for b in (plain, scaled)])
    toy.assert_close(torch.corrcoef(residuals)[0, 1], torch.tensor(1.0))


@pytest.mark.parametrize(
    ("key", "cause"),
    [
        ("done", "use_buffers=False"),
        ("truncated", "use_buffers=False"),
        ("episode_end", "did not end|without being done"),
    ],
)
def test_inconsistent_flags_raise(key, cause):
    batch = collected(Collector)[0].clone()
    batch["next", key] = ~batch["next", key]
    for use in (check_batch, TurnGAE(learner(0)), GroupAdvantage(rollouts=2)):
        with pytest.raises(ActPRMError, match=cause):
            use(batch)


def test_shuffled_transposed_and_stale_batches_raise():
    first, second, *_ = collected(Collector)
    stale = second.clone().set("action", stack_objects(get_objects(first, "action"), first.shape))
    shuffled = first.reshape(-1)[torch.arange(first.numel()).flip(0)]
    for batch in (shuffled, first.transpose(0, 1), stale):
        with pytest.raises(ActPRMError, match="of the batch"):
            TurnGAE(learner(0))(batch)


def test_vtrace_refuses_replies_that_the_model_did_not_draw(lm):
    with pytest.raises(ActPRMError, match="no language model drew"):
        TurnVTrace(Critic(lm))(toy.env().rollout(1, UniformPolicy()))


@pytest.mark.parametrize("gamma", [0, 0.9, 1])
@pytest.mark.parametrize("turns", [1, 3, 40])
def test_the_group_baseline_waits_for_whole_groups(turns, gamma):
    env = make_env("babyai:GoToObjS4", num_envs=2, rollouts=3, max_turns=5, max_episodes=6)
    collector = make_collector(env, UniformPolicy(), frames_per_batch=6 * turns)
    batches = toy.take(collector, -(-16 // turns))
    returns, openings, lengths = {}, {}, {}
    for frame in torch.cat([batch.reshape(-1) for batch in batches]).unbind(0):
        if (play := (int(frame["episode"]), int(frame["rollout"])))[0] >= 0:
            discounted = gamma ** int(frame["turn"]) * float(frame["next", "reward"])
            returns[play], lengths[play] = returns.get(play, 0) + discounted, int(frame["turn"]) + 1
            openings.setdefault(play[0], set()).add(frame["observation"].messages[:3])
    assert all(len(seen) == 1 for seen in openings.values())
    assert any(lengths[task, 0] != lengths[task, 1] for task in range(6))

    estimate = GroupAdvantage(rollouts=3, gamma=gamma)
    found = torch.cat([whole for batch in batches if (whole := estimate(batch)) is not None])
    assert len(found) == sum(lengths.values())
    plays = zip(*(found[key].flatten().tolist() for key in ("episode", "rollout")), strict=True)
    expected = [
        returns[task, own] - sum(returns[task, r] for r in range(3) if r != own) / 2
        for task, own in plays
    ]
    assert any(expected) or gamma == 0
    toy.assert_close(found["advantage"][:, 0], torch.tensor(expected))


@pytest.mark.slow
def test_groups_are_gathered_and_only_scaled():
    env = make_env("babyai:GoToObjS4", num_envs=2, rollouts=3, max_turns=5)
    batches = toy.take(make_collector(env, UniformPolicy(), frames_per_batch=6), 16)
    plain, scaled = (
        next(filter(lambda turns: turns is not None, map(estimate, batches)))["advantage"]
        for estimate in (
            GroupAdvantage(rollouts=3, min_turns=50, normalize=n) for n in (False, True)
        )
    )
    assert len(plain) >= 50
    assert plain.mean() < -0.01
    toy.assert_close(scaled, plain / plain.square().mean().sqrt())


@pytest.mark.parametrize(
    ("env", "collector", "order", "cause"),
    [
        ({"rollouts": 1}, {}, [0], "rollouts=2"),
        ({"rollouts": 4}, {}, [0], "rollouts=2"),
        ({}, {"reset_at_each_iter": True}, [0, 1], "reset_at_each_iter"),
        ({}, {}, [0, 2], "missing or repeated"),
        ({}, {}, [0, 0], "missing or repeated"),
    ],
)
def test_the_group_baseline_refuses_broken_groups(env, collector, order, cause):
    world = toy.env(toy.Endless, **{"num_envs": 1, "rollouts": 2} | env)
    rows = world.batch_size[0]
    batches = toy.take(
        make_collector(world, UniformPolicy(), frames_per_batch=rows, **collector), 3
    )
    estimate = GroupAdvantage(rollouts=2)
    with pytest.raises(ActPRMError, match=cause):
        [estimate(batches[index]) for index in order]


def test_the_table_in_the_docs(lm, monkeypatch):
    class Scripted(toy.Endless):
        def reset(self, seed):
            self.wins, self.turn = seed == 0, 0
            return super().reset(seed)

        def step(self, action):
            self.turn += 1
            won = self.wins and self.turn == 2
            return toy.Outcome(observation="", reward=float(won), terminated=won)

    page = (Path(__file__).parents[2] / "docs/rl.md").read_text()
    table = [line.split("|")[3:-1] for line in page.splitlines() if re.match(r"\| \d \|", line)]
    env, critic = toy.env(Scripted, num_envs=1, max_turns=2), Critic(lm)
    (batch,) = toy.take(make_collector(env, UniformPolicy(), frames_per_batch=5), 1)
    batch["next", "state_value"] = torch.tensor([[[float(row[1])] for row in table]])
    batch["state_value"] = torch.tensor([[[0.1], [0.7], [0.2], [0.4], [0.3]]])
    monkeypatch.setattr(critic, "value_batch", lambda batch: [])
    frames = TurnGAE(critic, gamma=0.9, lmbda=1)(batch)[0].unbind(0)
    for frame, (reward, _, *flags, target) in zip(frames, table, strict=True):
        found = [bool(frame["next", key]) for key in ("terminated", "truncated", "episode_end")]
        assert found == ["yes" in flag for flag in flags]
        assert frame["next", "reward"] == float(reward)
        assert frame["value_target"].item() == pytest.approx(float(target.split()[-1]))
