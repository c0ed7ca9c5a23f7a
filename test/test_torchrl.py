"""Each row of the tables in docs/torchrl.md, and the README's TorchRL example."""

import re
from functools import cache, partial

import pytest
import torch
from tensordict.nn import InteractionType, set_interaction_type
from torchrl.collectors import Collector, MultiSyncCollector
from torchrl.data import LazyMemmapStorage, LazyTensorStorage, ReplayBuffer
from torchrl.envs import ParallelEnv, RewardScaling, SerialEnv, Transform
from torchrl.envs.llm import ChatEnv
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.llm import DAPO, CISPOLoss, GRPOLoss
from torchrl.objectives.value import GAE, TD0Estimator, TDLambdaEstimator, VTrace
from torchrl.trainers import Trainer

import tiny
import toy
from torchrl_actprm import ActPRMError, modules
from torchrl_actprm.collectors import check_batch, make_collector
from torchrl_actprm.envs import CandidateRewards, LogReplayEnv, get_objects
from torchrl_actprm.lm import LanguageModel
from torchrl_actprm.modules import Agent, LoggedPolicy, UniformPolicy
from torchrl_actprm.objectives import (
    ActPRMLoss,
    BanditWeights,
    GroupAdvantage,
    PolicyLoss,
    ReplyTokens,
    SFTLoss,
    TurnGAE,
)

PAGE = (tiny.ROOT / "docs/torchrl.md").read_text()
LOGS = [tiny.episode("a", 2), tiny.episode("b", 1)]
TESTED = set()
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def rows(*covered):
    """Says which rows of the page a test holds, as ``class | with | works``."""
    TESTED.update(covered)
    return lambda test: test


def test_every_row_of_the_page_has_a_test():
    lines = (line.replace("`", "") for line in PAGE.splitlines() if line.startswith("| `"))
    assert {" | ".join(map(str.strip, line.split("|")[1:4])) for line in lines} == TESTED


@cache
def _stock_batch():
    agent = Agent(tiny.language_model(), temperature=0.5)
    return toy.take(
        Collector(toy.env(max_turns=3), agent, frames_per_batch=14, set_truncated=True), 1
    )[0]


def stock_batch():
    batch = _stock_batch().clone()
    flags = [batch["next", key].flatten().tolist() for key in ("terminated", "episode_end", "done")]
    win, limit, cut = (True, True, True), (False, True, True), (False, False, True)
    assert set(zip(*flags, strict=True)) >= {win, limit, cut}
    return batch


@pytest.mark.slow
@rows(
    "GAE | value_network=critic | yes",
    "TD0Estimator | value_network=critic | yes",
    "TDLambdaEstimator | value_network=critic | yes",
)
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (GAE, {"lmbda": 0.8}),
        (GAE, {"lmbda": 0.8, "deactivate_vmap": True}),
        (GAE, {"lmbda": 0.8, "num_chunks": 2, "differentiable": True}),
        (TD0Estimator, {}),
        (TDLambdaEstimator, {"lmbda": 0.8}),
    ],
)
def test_the_critic_is_a_value_network(lm, kind, options):
    batch, critic = stock_batch(), toy.critic(lm)
    expected = toy.gae(toy.fragments(batch, critic), 0.9, options.get("lmbda", 0))
    estimate = kind(gamma=0.9, value_network=critic, **options)
    for layout in (batch, batch, batch.reshape(-1)):  # The second time, it has values already.
        toy.assert_close(toy.estimates(estimate(layout)), expected)


def test_a_state_is_valued_once_and_under_any_name(lm, monkeypatch):
    batch, critic, valued = stock_batch(), toy.critic(lm), []
    expected = GAE(gamma=0.9, lmbda=0.8, value_network=critic)(batch.clone())["advantage"]
    states = get_objects(batch, "observation")
    states += get_objects(batch[~batch["next", "terminated"][..., 0]], ("next", "observation"))
    monkeypatch.setattr(lm, "forward", lambda s: valued.append(s) or LanguageModel.forward(lm, s))
    critic.set_keys(observation="chat")
    batch.rename_key_("observation", "chat")["next"].rename_key_("observation", "chat")
    toy.assert_close(GAE(gamma=0.9, lmbda=0.8, value_network=critic)(batch)["advantage"], expected)
    assert list(map(len, valued)) == [len(set(map(lm.chat.prompt, states)))]
    critic.set_keys(value="mine")
    toy.assert_close(critic(batch)["next", "mine"], batch["next", "state_value"])


@pytest.mark.slow
@rows("VTrace | actor_network=agent.as_actor() | yes")
@pytest.mark.parametrize("interaction", [None, InteractionType.RANDOM])
def test_vtrace_scores_the_logged_reply_off_policy(lm, interaction):
    batch, critic = stock_batch(), toy.critic(tiny.nudge(lm, seed=5, size=0.01))
    steps = toy.fragments(batch, critic)
    rhos = [step["rho"] for row in steps for step in row]
    assert min(rhos) < 0.9 < 1.2 < max(rhos)
    actor = Agent(lm).as_actor()
    estimate = VTrace(gamma=0.9, actor_network=actor, value_network=critic, rho_thresh=1.2)
    with set_interaction_type(interaction):
        toy.assert_close(toy.estimates(estimate(batch)), toy.vtrace(steps, 0.9, 1.2, 1))


def test_a_stock_estimator_unfreezes_no_weight():
    lm = tiny.language_model(lora=0)
    before = [parameter.requires_grad for parameter in lm.parameters()]
    assert before[0] != before[-1]
    actor = Agent(lm).as_actor()
    VTrace(gamma=0.9, actor_network=actor, value_network=toy.critic(lm))(stock_batch())
    assert [parameter.requires_grad for parameter in lm.parameters()] == before


@rows("VTrace | actor_network=agent | no", "GAE | shifted=True | no")
def test_what_the_estimators_cannot_take(lm):
    critic = toy.critic(lm)
    with pytest.raises(ActPRMError, match=r"give VTrace agent.as_actor\(\)"):
        VTrace(gamma=0.9, actor_network=Agent(lm), value_network=critic)(stock_batch())
    with pytest.raises((RuntimeError, TypeError, AttributeError, ValueError)):
        GAE(gamma=0.9, lmbda=0.8, value_network=critic, shifted=True)(stock_batch())


@pytest.mark.slow
def test_the_readmes_example_gives_the_papers_advantages(lm, monkeypatch):
    section = (tiny.ROOT / "README.md").read_text().partition("## With TorchRL")[2]
    code = re.search(r"```python\n(.*?)```", section, re.DOTALL)[1]
    assert len(code.splitlines()) < 25
    monkeypatch.setattr(LanguageModel, "from_pretrained", lambda *_: lm)
    monkeypatch.setattr(
        modules, "Agent", partial(Agent, temperature=20, seed=1)
    )  # So that it wins some.
    monkeypatch.setattr(modules, "Critic", toy.critic)
    ends = set()

    def check(*printed):
        batch, critic = names["batch"], names["critic"]
        flags = (batch["next", k].flatten().tolist() for k in ("success", "episode_end", "done"))
        ends.update(zip(*flags, strict=True))
        steps = toy.fragments(batch, critic)
        expected = toy.gae(steps, 0.9, 0.8), toy.vtrace(steps, 0.9, 1, 1)
        for name, mean, wanted in zip(("gae", "vtrace"), printed, expected, strict=True):
            toy.assert_close(toy.estimates(names[name](batch)), wanted)
            toy.assert_close(mean, wanted[:, 0].mean())
        tiny.nudge(lm, seed=lm.version + 2, size=0.2)  # The batch is now off-policy.
        steps = toy.fragments(batch, critic)
        assert min(step["rho"] for row in steps for step in row) < 0.9
        toy.assert_close(toy.estimates(names["vtrace"](batch)), toy.vtrace(steps, 0.9, 1, 1))

    exec(code, names := {"print": check})
    assert ends >= {(True, True, True), (False, True, True), (False, False, True)}


@rows(*(f"{name} | Agent, ReplyTokens | yes" for name in ("GRPOLoss", "DAPO", "CISPOLoss")))
@pytest.mark.parametrize(
    ("kind", "low", "high", "agent"),
    [
        (GRPOLoss, 0.1, 0.1, {"temperature": 0.7}),
        (DAPO, 0.1, 0.28, {"decoding": "free"}),
        (CISPOLoss, 0.15, 0.1, {}),
    ],
)
def test_the_llm_losses_give_the_gradient_of_their_formulas(lm, kind, low, high, agent):
    env, agent = toy.env(max_episodes=3), Agent(lm, **agent)
    batch = TurnGAE(toy.critic(lm))(toy.take(make_collector(env, agent, frames_per_batch=8), 1)[0])
    assert (batch["episode"] < 0).any()
    tiny.nudge(lm, seed=3, size=0.02)
    terms, ratios = [], []
    for frame in batch[batch["episode"][..., 0] >= 0].unbind(0):
        reply, advantage = frame["action"], frame["advantage"][0]
        draws = toy.distributions(lm.model, lm.chat, frame["observation"], reply)
        for (log_probs, index, _), old in zip(draws, reply.log_probs, strict=True):
            ratios.append(ratio := (log_probs[index] - old).exp())
            clipped = ratio.clamp(1 - low, 1 + high) * advantage
            gain = clipped if kind is CISPOLoss else min(ratio * advantage, clipped)
            possible = log_probs[log_probs > -torch.inf]
            terms.append(-gain + 0.3 * (possible.exp() * possible).sum())
    assert min(ratios) < 1 - low < 1 + high < max(ratios)
    expected = torch.stack(terms).mean()
    losses = kind(agent, clip_epsilon=(low, high), entropy_coeff=0.3)(ReplyTokens()(batch))
    toy.assert_close(found := losses.loss_objective + losses.loss_entropy, expected)
    tiny.assert_same_gradient(tiny.gradient(lm, found), tiny.gradient(lm, expected), 2e-3)


@pytest.mark.slow
def test_the_pages_loop_trains_the_agent(lm):
    before, optimizer = lm.version, torch.optim.SGD(lm.trainable_parameters(), lr=0.1)
    names = {
        "agent": Agent(lm, temperature=20),
        "optimizer": optimizer,
        "make_env": lambda name, **options: toy.env(toy.Lever, num_envs=1, **options),
        "make_collector": partial(make_collector, total_frames=12),
        "GroupAdvantage": GroupAdvantage,
    }
    exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], globals() | names)
    assert lm.version > before


@rows("GRPOLoss | kl_to_ref_coeff | no", "ClipPPOLoss | Agent, Critic | no")
def test_what_the_stock_losses_cannot_take(lm):
    agent, critic = Agent(lm), toy.critic(lm)
    with pytest.raises(ActPRMError, match="no 'advantage'"):
        ReplyTokens()(stock_batch())
    batch = TurnGAE(critic)(stock_batch())
    with pytest.raises(KeyError, match="ref log-prob"):
        GRPOLoss(agent, kl_to_ref_coeff=0.1)(ReplyTokens()(batch))
    with pytest.raises(ActPRMError, match="ReplyTokens"):
        ClipPPOLoss(agent, critic, functional=False)(batch)
    assert not critic(batch)["state_value"].requires_grad


def _trainer_parts(name, lm):
    if name == "PolicyLoss":
        critic = toy.critic(lm)
        return toy.env(), Agent(lm), TurnGAE(critic), PolicyLoss(lm, critic=critic)
    env = LogReplayEnv(LOGS, num_envs=2)
    if name == "ActPRMLoss":
        return env, tiny.policy(lm), BanditWeights(), ActPRMLoss(lm)
    return env, LoggedPolicy(), lambda batch: batch, SFTLoss(lm)


@rows(*(f"Trainer | {name} | yes" for name in ("PolicyLoss", "ActPRMLoss", "SFTLoss")))
@pytest.mark.parametrize("name", ["PolicyLoss", "ActPRMLoss", "SFTLoss"])
def test_the_stock_trainer_takes_the_steps_of_a_plain_loop(name):
    changes = []
    for stock in (True, False):
        env, policy, estimate, loss = _trainer_parts(name, tiny.language_model())
        collector = make_collector(env, policy, frames_per_batch=4, total_frames=8)
        optimizer = torch.optim.SGD(loss.parameters(), lr=0.01)
        before = torch.nn.utils.parameters_to_vector(loss.parameters()).detach()
        if stock:
            sizes = {"total_frames": 8, "frame_skip": 1, "optim_steps_per_batch": 1}
            trainer = Trainer(
                collector=collector,
                loss_module=loss,
                optimizer=optimizer,
                progress_bar=False,
                **sizes,
            )
            trainer.register_op("batch_process", estimate)
            trainer.train()
        else:
            for batch in collector:
                loss.backward(estimate(batch))
                optimizer.step()
                optimizer.zero_grad()
        changes.append(torch.nn.utils.parameters_to_vector(loss.parameters()) - before)
    tiny.assert_same_gradient(*changes, 1e-3)


@rows("Collector | set_truncated=True | yes", "Collector | max_frames_per_traj | no")
def test_a_stock_collector_must_mark_its_cuts_and_end_no_episode():
    def batch(**options):
        return toy.take(
            Collector(toy.env(toy.Endless), UniformPolicy(), frames_per_batch=6, **options), 1
        )[0]

    check_batch(batch(set_truncated=True).reshape(-1))
    with pytest.raises(ActPRMError, match="set_truncated=True"):
        check_batch(batch().reshape(-1))
    after = batch(max_frames_per_traj=1)["next"]
    assert (after["done"] & ~after["episode_end"]).any()


@rows("MultiSyncCollector | make_collector | yes", "ReplayBuffer | LazyTensorStorage | yes")
@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_make_collector_fills_a_replay_buffer(lm, workers):
    seen, estimate = [], TurnGAE(toy.critic(lm))
    buffer = ReplayBuffer(storage=LazyTensorStorage(8), transform=ReplyTokens())

    def postproc(batch):
        seen.append(estimate(batch).reshape(-1).clone())
        return batch.reshape(-1)

    options = {"replay_buffer": buffer, "postproc": postproc, "device": "cpu", "workers": workers}
    collector = make_collector(toy.env(), Agent(lm), frames_per_batch=4, total_frames=8, **options)
    assert isinstance(collector, MultiSyncCollector if workers else Collector)
    assert len(list(collector)) == 2
    collector.shutdown(timeout=1)
    turns, loss = torch.cat(seen[:2]), GRPOLoss(Agent(lm))
    assert get_objects(buffer[:], "observation") == get_objects(turns, "observation")
    toy.assert_close(loss(buffer[:]).loss_objective, loss(ReplyTokens()(turns)).loss_objective)
    assert loss(buffer.sample(3)).kl_approx == 0


@rows("ReplayBuffer | LazyMemmapStorage | no")
def test_a_memmap_storage_is_refused(lm):
    (buffer := ReplayBuffer(storage=LazyMemmapStorage(14))).extend(stock_batch().reshape(-1))
    for use in (
        SFTLoss(lm),
        ReplyTokens(),
    ):
        with pytest.raises(ActPRMError, match="use a LazyTensorStorage"):
            use(buffer[:])


@rows("MultiSyncCollector | default options | no")
@pytest.mark.slow
def test_the_stale_batches_of_stock_buffers_are_caught(lm):
    agent = Agent(lm)
    collector = MultiSyncCollector([toy.env], policy_factory=lambda: agent, frames_per_batch=6)
    try:
        batches = iter(collector)
        check_batch(next(batches))
        with pytest.raises(ActPRMError, match="use_buffers=False"):
            check_batch(next(batches))
    finally:
        collector.shutdown(timeout=1)


class PaysByLength(Transform):
    def _step(self, before, after):
        reply, ended = after["history"].prompt[0, -1].content, torch.tensor([[True]])
        reward = torch.tensor([[float(len(reply))]])
        return after.update({"reward": reward, "terminated": ended, "done": ended})


def make_chat_env():
    loader = torch.utils.data.DataLoader([{"query": f"Say {n}"} for n in range(20)])
    return ChatEnv.from_dataloader(loader, batch_size=(1,)).append_transform(PaysByLength())


@rows("ChatEnv | WorldEnv(make_chat_env) | yes", "ChatEnv | Agent, directly | no")
def test_the_agent_plays_a_chat_env_as_a_world(lm):
    batch = toy.env(make_chat_env).rollout(1, Agent(lm))
    lengths = [float(len(reply.message.content)) for reply in get_objects(batch, "action")]
    estimate = GAE(gamma=0.9, lmbda=0.8, value_network=toy.critic(lm))
    assert any(lengths)
    assert estimate(batch)["value_target"].flatten().tolist() == pytest.approx(lengths)
    with pytest.raises(ActPRMError, match=r"WorldEnv\(make_chat_env\)"):
        Agent(lm)(make_chat_env().reset())


@rows("SerialEnv | our envs | yes", "ParallelEnv | use_buffers=False | yes")
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (SerialEnv, {}),
        pytest.param(
            ParallelEnv, {"use_buffers": False, "mp_start_method": "fork"}, marks=pytest.mark.slow
        ),
    ],
)
def test_copies_of_an_env_never_play_the_same_episodes_unnoticed(kind, options):
    def tasks(seed=None):
        env = kind(2, toy.env, **options)
        if seed is not None:
            env.set_seed(seed)
        (batch,) = toy.take(make_collector(env, UniformPolicy(), frames_per_batch=4), 1)
        return [state.messages[0].content for state in get_objects(batch, "observation")]

    assert len(set(unseeded := tasks())) == 4
    assert tasks() == unseeded != tasks(seed=7)
    stock = Collector(kind(2, toy.env, **options), UniformPolicy(), frames_per_batch=4)
    with pytest.raises(ActPRMError, match="call set_seed"):
        check_batch(toy.take(stock, 1)[0])


@rows("ParallelEnv | default options | no")
def test_parallel_env_says_what_to_pass():
    env = ParallelEnv(2, toy.env, mp_start_method="fork")
    try:
        with pytest.raises(ActPRMError, match="use_buffers=False"):
            make_collector(env, UniformPolicy(), frames_per_batch=4)
    finally:
        env.close(raise_if_closed=False)


@rows("RewardScaling | BanditWeights | yes")
def test_a_stock_reward_transform_reaches_every_candidate(lm):
    def env():
        return LogReplayEnv(LOGS, num_envs=2).append_transform(RewardScaling(loc=0.01, scale=3.0))

    (batch,) = toy.take(make_collector(env(), tiny.policy(lm), frames_per_batch=6), 1)
    rewards = 3 * batch["candidate_log_reward"].exp() + 0.01
    torch.testing.assert_close(BanditWeights(rule="raw")(batch)["thought_weight"], rewards)
    weights = rewards / rewards.sum(-1, keepdim=True)
    torch.testing.assert_close(BanditWeights()(batch)["thought_weight"], weights)
    too_early = env().append_transform(CandidateRewards()).append_transform(RewardScaling(0, 2.0))
    for each in (env(), too_early):
        with pytest.raises(ActPRMError, match="append CandidateRewards"):
            BanditWeights()(each.rollout(1, tiny.policy(lm)))
