"""Every part works on the entries that it declares, and under other names for them."""

import pytest
import torch
from tensordict import TensorDict, is_non_tensor
from torchrl.collectors import Collector
from torchrl.data import LazyMemmapStorage, LazyTensorStorage, ReplayBuffer
from torchrl.objectives import ValueEstimators
from torchrl.objectives.value import ValueEstimatorBase

import tiny
import toy
from torchrl_actprm import ActPRMError
from torchrl_actprm.collectors import make_collector
from torchrl_actprm.envs import LogReplayEnv, get_objects
from torchrl_actprm.modules import (
    ActionScorer,
    Agent,
    LoggedPolicy,
    ModelTeacher,
    ThoughtSampler,
    UniformPolicy,
)
from torchrl_actprm.objectives import (
    ActPRMLoss,
    AdvantageWeights,
    BanditWeights,
    GroupAdvantage,
    PolicyLoss,
    RolloutWeights,
    SFTLoss,
    TurnGAE,
    TurnVTrace,
)

LOGS = [tiny.episode("a", 1), tiny.episode("b", 2), tiny.episode("c", 3)]


def collected(env, policy, turns=3, **options):
    frames = turns * env.numel()
    return toy.take(make_collector(env, policy, frames_per_batch=frames, **options), 1)[0]


def live(lm, **options):
    """The weights move afterwards, so that no importance ratio is 1."""
    batch = collected(toy.env(rollouts=2, max_turns=2), Agent(lm), **options)
    tiny.nudge(lm, seed=5, size=0.02)
    return batch


def replayed(lm, rollouts=1, **options):
    policy = tiny.policy(lm, num_thoughts=2 // rollouts)
    return collected(LogReplayEnv(LOGS, num_envs=2, rollouts=rollouts), policy, **options)


def in_groups(lm):
    return replayed(lm, rollouts=2)


PARTS = {
    "Agent": (Agent, live),
    "UniformPolicy": (lambda lm: UniformPolicy(), live),
    "LoggedPolicy": (lambda lm: LoggedPolicy(), replayed),
    "ThoughtSampler": (lambda lm: ThoughtSampler(lm, examples=tiny.EXAMPLES), replayed),
    "ModelTeacher": (lambda lm: ModelTeacher(lm, examples=tiny.EXAMPLES), replayed),
    "ActionScorer": (ActionScorer, replayed),
    "Critic": (toy.critic, lambda lm: live(lm).exclude("next")),
    "TurnGAE": (lambda lm: TurnGAE(toy.critic(lm)), live),
    "TurnVTrace": (lambda lm: TurnVTrace(toy.critic(lm)), live),
    "GroupAdvantage": (lambda lm: GroupAdvantage(rollouts=2), live),
    "BanditWeights": (lambda lm: BanditWeights(), replayed),
    "RolloutWeights": (lambda lm: RolloutWeights(rollouts=2), in_groups),
    "AdvantageWeights": (
        lambda lm: AdvantageWeights(TurnGAE(toy.critic(lm)), rollouts=2),
        in_groups,
    ),
}
LOSSES = {
    "ActPRMLoss": lambda lm, **o: (ActPRMLoss(lm), BanditWeights()(replayed(lm, **o))),
    "SFTLoss": lambda lm, **o: (SFTLoss(lm), replayed(lm, **o)),
    "PolicyLoss, GAE": lambda lm, **o: (
        PolicyLoss(lm, critic=(critic := toy.critic(lm))),
        TurnGAE(critic)(live(lm, **o)),
    ),
    "PolicyLoss, V-trace": lambda lm, **o: (
        PolicyLoss(lm, critic=(critic := toy.critic(lm))),
        TurnVTrace(critic)(live(lm, **o)),
    ),
}


def name_of(key):
    return key if isinstance(key, str) else key[-1]


def other(key):
    return f"my_{key}" if isinstance(key, str) else (*key[:-1], f"my_{key[-1]}")


def entries(batch):
    flat = [*batch.keys(), *(("next", key) for key in batch.get("next", {}).keys())]  # noqa: SIM118
    return {key for key in flat if key not in ("next", "collector")}


def under_other_names(batch, keys):
    renamed = TensorDict(batch_size=batch.shape)
    for key in keys:
        renamed.set(other(key), batch.get(key))
    return renamed


def assert_same_entry(found, key, expected, expected_key):
    if is_non_tensor(expected.get(expected_key)):
        texts = [repr(x) for x in get_objects(found, key)]
        assert texts == [repr(x) for x in get_objects(expected, expected_key)]
    else:
        torch.testing.assert_close(found[key], expected[expected_key])


@pytest.mark.slow
@pytest.mark.parametrize("name", PARTS)
def test_a_part_needs_and_writes_only_what_it_declares(lm, name):
    make, collect = PARTS[name]
    batch = collect(lm)
    lm.forget()
    expected, part = make(lm)(batch.clone()), make(lm)
    lm.forget()
    found = part(batch.select(*part.in_keys))
    assert entries(found) == {*part.in_keys, *part.out_keys}
    for key in part.out_keys:
        assert_same_entry(found, key, expected, key)

    part, (reads, writes) = make(lm), (part.in_keys, part.out_keys)
    part.set_keys(**{name_of(key): other(name_of(key)) for key in (*reads, *writes)})
    assert (part.in_keys, part.out_keys) == (list(map(other, reads)), list(map(other, writes)))
    given = under_other_names(batch, reads)
    given[name_of(writes[0])] = (decoy := torch.rand(batch.shape))
    lm.forget()
    found = part(given)
    assert entries(found) == {*part.in_keys, *part.out_keys, name_of(writes[0])}
    assert set(found[name_of(writes[0])].flatten().tolist()) <= set(decoy.flatten().tolist())
    for key in writes:
        assert_same_entry(found, other(key), expected, key)


def test_keys_take_torchrls_names_nest_and_go_back(lm):
    agent, step = Agent(lm), toy.env().reset()
    agent.set_keys(sample_log_prob=("agent", "log_prob"))
    assert agent.tensor_keys.action_log_prob == ("agent", "log_prob")
    torch.testing.assert_close(agent(step)["agent", "log_prob"], agent.log_prob(step))
    agent.set_keys(action_log_prob=None)
    assert agent.out_keys == Agent(lm).out_keys
    with pytest.raises(ActPRMError, match="no entry 'reward'; it has observation"):
        agent.set_keys(reward="r")


def gradient(lm, loss, batch):
    loss.backward(batch)
    return tiny.gradient(lm)


@pytest.mark.slow
@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_needs_only_what_it_declares(lm, name):
    loss, batch = LOSSES[name](lm)
    expected, keys = gradient(lm, loss, batch), loss.in_keys
    tiny.assert_same_gradient(gradient(lm, loss, batch.select(*keys)), expected)
    loss.set_keys(**{name_of(key): other(name_of(key)) for key in keys})
    tiny.assert_same_gradient(gradient(lm, loss, under_other_names(batch, keys)), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", LOSSES)
def test_the_padding_of_split_trajs_counts_for_nothing(name):
    gradients = []
    for split in (False, True):
        loss, batch = LOSSES[name](lm := tiny.language_model(), split_trajs=split)
        assert (None in get_objects(batch, "observation")) == split
        gradients.append(gradient(lm, loss, batch.select(*loss.in_keys)))
    tiny.assert_same_gradient(*gradients)


def test_a_stock_collectors_split_trajs_batch_trains(lm):
    options = {"frames_per_batch": 6, "set_truncated": True, "use_buffers": False}
    gradients = [
        gradient(lm, SFTLoss(lm), toy.take(collector, 1)[0])
        for split in (False, True)
        for env in [LogReplayEnv(LOGS, num_envs=2)]
        for collector in [Collector(env, LoggedPolicy(), split_trajs=split, **options)]
    ]
    tiny.assert_same_gradient(*gradients)


@pytest.mark.slow
@pytest.mark.parametrize("name", LOSSES)
def test_a_storage_that_repeats_the_first_frame_is_refused(lm, name):
    loss, batch = LOSSES[name](lm)
    sound, faulty = (ReplayBuffer(storage=s(20)) for s in (LazyTensorStorage, LazyMemmapStorage))
    for buffer in (sound, faulty):
        buffer.extend(batch.reshape(-1))
    tiny.assert_same_gradient(gradient(lm, loss, sound[:]), gradient(lm, loss, batch))
    for sample in (faulty[:].select(*loss.in_keys), faulty.sample(1), faulty[:].clone()):
        with pytest.raises(ActPRMError, match="use a LazyTensorStorage"):
            loss(sample)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "estimator"), [(ValueEstimators.GAE, TurnGAE), (ValueEstimators.VTrace, TurnVTrace)]
)
def test_the_loss_makes_its_value_estimator(lm, kind, estimator):
    batch, critic = live(lm), toy.critic(lm)
    loss = PolicyLoss(lm, critic=critic)
    estimated = estimator(critic, gamma=0.5)(batch.clone())
    expected = gradient(lm, loss, estimated)
    loss.set_keys(advantage="mine")
    assert isinstance(loss.make_value_estimator(kind, gamma=0.5).value_estimator, estimator)
    assert isinstance(loss.value_estimator, ValueEstimatorBase)
    tiny.assert_same_gradient(gradient(lm, loss, batch), expected)
    torch.testing.assert_close(loss.value_estimator(batch.clone())["mine"], estimated["advantage"])
    torch.testing.assert_close(
        loss.value_estimator.value_estimate(batch), estimated["value_target"]
    )
    with pytest.raises(ActPRMError, match="GAE or VTrace, not TD0"):
        loss.make_value_estimator(ValueEstimators.TD0)


def test_an_agent_acts_on_an_observation_alone(lm):
    def thoughts():
        step = Agent(lm)(toy.env(toy.Lever).reset().select("observation"))
        return [reply.thought.text for reply in get_objects(step, "action")]

    torch.manual_seed(0)
    first, second = thoughts(), thoughts()
    torch.manual_seed(0)
    assert thoughts() == first
    assert len({*first, *second}) == 4


def test_the_kl_reference_moves_with_the_loss(lm):
    loss = PolicyLoss(lm, kl_coeff=1.0)
    batch = TurnGAE(toy.critic(lm))(live(lm))
    expected = loss(batch)["loss_kl"].item()
    loss.to(torch.float64)
    assert {weight.dtype for weight in loss.reference_weights()} == {torch.float64}
    assert loss(batch)["loss_kl"].item() == pytest.approx(expected, rel=1e-3)
    assert expected > 0
