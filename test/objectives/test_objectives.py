"""Weights, returns and the loss, against scalar versions."""

import itertools
import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict

import tiny
from torchrl_actprm import ActPRMError
from torchrl_actprm.collectors import make_collector
from torchrl_actprm.data import Candidates, Episode, Message
from torchrl_actprm.envs import LogReplayEnv, get_objects, stack_objects
from torchrl_actprm.lm.spans import Sample
from torchrl_actprm.modules import ActionLikelihood, ActionScorer
from torchrl_actprm.objectives import ActPRMLoss, BanditWeights, RolloutWeights
from torchrl_actprm.trainers import ActPRMSettings

LOGS = [tiny.episode("a", 3), tiny.episode("b", 1), tiny.episode("c", 4, calls=True)]
RULES = ["em", "raw", "centered", "top-k"]


def weigh(log_rewards, penalty=None, **options):
    scores = TensorDict(
        candidate_log_reward=torch.tensor(log_rewards),
        candidate_penalty=torch.tensor(penalty or [0.0] * len(log_rewards)),
        no_thought_log_reward=torch.tensor([-1.0]),
    )
    return BanditWeights(**options)(scores)


SPREAD = [math.log(r) for r in (0.1, 0.6, 0.3)]


@pytest.mark.parametrize(
    ("rule", "log_rewards", "thought", "action"),
    [
        ("em", SPREAD, [0.1, 0.6, 0.3], None),
        ("raw", SPREAD, [0.1, 0.6, 0.3], None),
        ("centered", SPREAD, [0.1 - 1 / 3, 0.6 - 1 / 3, 0.3 - 1 / 3], [1 / 3] * 3),
        ("top-k", SPREAD, [0, 0.5, 0.5], None),
        ("em", [-2.0], [1], None),
        ("raw", [-2.0], [math.exp(-2)], None),
        ("centered", [-2.0], [0], [1]),
        ("top-k", [-2.0], [1], None),
        ("em", [-3.0] * 4, [0.25] * 4, None),
        ("centered", [-3.0] * 4, [0] * 4, [0.25] * 4),
        ("top-k", [-3.0] * 4, [0.5, 0.5, 0, 0], None),
        ("em", [-5001.0, -5000.0], [1 / (1 + math.e), 1 / (1 + 1 / math.e)], None),
        ("raw", [-5001.0, -5000.0], [0, 0], None),
        ("centered", [-5001.0, -5000.0], [0, 0], [0.5, 0.5]),
        ("top-k", [-5002.0, -5000.0, -5001.0], [0, 0.5, 0.5], None),
    ],
)
def test_group_weights(rule, log_rewards, thought, action):
    found = weigh(log_rewards, rule=rule, top_k=2)
    assert found["thought_weight"].tolist() == pytest.approx(thought, abs=1e-6)
    assert found["action_weight"].tolist() == pytest.approx(action or thought, abs=1e-6)


def test_the_penalty_comes_off_the_log_under_em_and_off_the_reward_otherwise():
    scores, penalty = [math.log(0.5)] * 2, [0.0, math.log(3)]
    assert weigh(scores, penalty)["thought_weight"].tolist() == pytest.approx([0.75, 0.25])
    raw = weigh(scores, penalty, rule="raw")
    assert raw["thought_weight"].tolist() == pytest.approx([0.5, 0.5 - math.log(3)])
    assert raw["action_weight"].tolist() == pytest.approx([0.5, 0])


def test_effective_size_and_gain():
    found = weigh(SPREAD)
    assert found["effective_size"].item() == pytest.approx(1 / (0.01 + 0.36 + 0.09))
    assert found["thought_gain"].item() == pytest.approx(sum(SPREAD) / 3 + 1)


@given(
    st.lists(st.tuples(st.floats(-1e6, 0), st.floats(0, 10)), min_size=1, max_size=8),
    st.sampled_from(RULES),
)
def test_weights_are_finite_and_an_actions_never_negative(group, rule):
    found = weigh(*map(list, zip(*group, strict=True)), rule=rule)
    assert found.isfinite().all()
    assert (found["action_weight"] >= 0).all()
    if rule != "raw":
        assert found["thought_weight"].sum().item() == pytest.approx(
            float(rule != "centered"), abs=1e-5
        )


@pytest.mark.slow
def test_the_exact_em_gradient_is_that_of_the_actions_marginal_likelihood():
    """Over every thought that the sampler can draw when thoughts have one token."""
    lm = tiny.language_model(context=replace(tiny.CONTEXT, thought_tokens=1))
    chat, step = lm.chat, LogReplayEnv([LOGS[1]]).reset()
    prompt = chat.prompt(get_objects(step, "observation")[0])
    action = chat.action_tokens(get_objects(step, "logged_action")[0])
    bodies = [(t,) for t in range(tiny.VOCAB) if t not in chat.thought_sampling(1).banned]
    samples = [Sample(body, (), stopped=chat.ends_thought(body)) for body in bodies]
    # The one thought that ends by itself is shorter, and would outweigh all the others.
    thoughts = [chat.read_thought(replace(s, stopped=False), temperature=1) for s in samples]
    prior = torch.stack([tiny.oracle(lm.model, prompt, t.tokens).sum() for t in thoughts])
    likelihood = torch.stack(
        [tiny.oracle(lm.model, prompt + t.tokens, action).sum() for t in thoughts]
    )
    wanted = tiny.gradient(lm, -(prior + likelihood).logsumexp(0))

    def em_gradient(reward):
        step["candidates"] = stack_objects([Candidates(tuple(thoughts))], (1,))
        ActionScorer(lm, reward=ActionLikelihood(lm, per_token=reward == "mean"))(step)
        step["candidate_log_reward"] += prior.detach()  # As if each came in proportion to p(z | s).
        return tiny.gradient(lm, ActPRMLoss(lm)(BanditWeights()(step))["loss_actprm"])

    tiny.assert_same_gradient(em_gradient("exact"), wanted)
    assert (em_gradient("mean") - wanted).norm() > 1e-2 * wanted.norm()


def bandit_batch(lm, rule="em", **sampler):
    env = LogReplayEnv(LOGS, num_envs=2, shuffle=False)
    return BanditWeights(rule=rule)(
        env.rollout(3, tiny.policy(lm, **sampler), break_when_any_done=False)
    )


def scalar_loss(lm, batch, views, *, kl_coeff=0.0, max_ratio=None):
    chat, base, total = lm.chat, tiny.model("llama"), 0
    steps = batch.reshape(-1)
    objects = (get_objects(steps, key) for key in ("observation", "logged_action", "candidates"))
    for step, state, action, group in zip(steps, *objects, strict=True):
        for (g, thought), view in itertools.product(enumerate(group.thoughts), views):
            prompt, tokens = chat.prompt(state), thought.tokens + chat.action_tokens(action)
            if view == "hindsight":
                prompt, tokens = chat.hindsight_prompt(state, action, tiny.EXAMPLES), thought.tokens
            log_probs, before = tiny.oracle(lm.model, prompt, tokens), prompt + thought.opening
            own = log_probs[len(thought.opening) :][: len(thought.sampled)]
            total = total - step["action_weight"][g] * (log_probs.sum() - own.sum())
            if max_ratio is not None:
                now = tiny.oracle(
                    lm.model, before, thought.sampled, banned=chat.thought_sampling(1).banned
                )
                own = own * (now.detach() - torch.tensor(thought.log_probs)).exp().clamp(
                    max=max_ratio
                )
            total = total - step["thought_weight"][g] * own.sum()
            if kl_coeff:
                p, q = (
                    tiny.oracle_logits(m, before, thought.sampled).log_softmax(-1)
                    for m in (lm.model, base)
                )
                total = total + kl_coeff * (p.exp() * (p - q)).sum() / len(group.thoughts)
    return total / len(steps)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rule", "view", "kl_coeff"),
    [
        ("em", "state", 0.0),
        ("raw", "hindsight", 0.0),
        ("centered", "both", 0.0),
        ("top-k", "both", 0.7),
    ],
)
def test_the_loss_and_its_gradient_match_a_scalar_version(lm, rule, view, kl_coeff):
    batch = bandit_batch(lm, rule, proposal="hindsight")
    losses = ActPRMLoss(lm, view=view, examples=tiny.EXAMPLES, kl_coeff=kl_coeff)(batch)
    found = losses["loss_actprm"] + losses["loss_kl"]
    wanted = scalar_loss(
        lm, batch, ["state", "hindsight"] if view == "both" else [view], kl_coeff=kl_coeff
    )
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-6)
    tiny.assert_same_gradient(tiny.gradient(lm, found), tiny.gradient(lm, wanted))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sampler", "view", "applies"),
    [
        ({"proposal": "state"}, "state", True),
        ({"proposal": "hindsight", "frozen_hindsight": False}, "hindsight", True),
        ({"proposal": "hindsight", "frozen_hindsight": False}, "state", False),
        ({"proposal": "hindsight"}, "hindsight", False),
        ({"proposal": "state", "temperature": 0.5}, "state", False),
    ],
)
def test_ratios_apply_only_where_the_trained_distribution_was_sampled(lm, sampler, view, applies):
    batch = bandit_batch(lm, **sampler)
    tiny.nudge(lm, 3)
    found = ActPRMLoss(lm, view=view, examples=tiny.EXAMPLES, max_ratio=1.1)(batch)["loss_actprm"]
    wanted, other = (
        scalar_loss(lm, batch, [view], max_ratio=1.1 if a else None) for a in (applies, not applies)
    )
    assert found.item() == pytest.approx(wanted.item(), rel=1e-5)
    assert found.item() != pytest.approx(other.item(), rel=1e-4)


def test_no_ratio_applies_where_a_long_action_shortened_the_prompt():
    lm = tiny.language_model(context=replace(tiny.CONTEXT, max_tokens=200))
    log = Episode(
        (Message("user", "task"), Message("user", "x" * 300), Message("assistant", "y" * 30))
    )
    batch = BanditWeights()(LogReplayEnv([log]).rollout(1, tiny.policy(lm)))
    assert ActPRMLoss(lm, max_ratio=5)(batch)["loss_actprm"] == ActPRMLoss(lm)(batch)["loss_actprm"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tree_tokens", "share"), [(7, True), (200, True), (10**6, True), (1, False)]
)
def test_microbatches_leave_the_gradient_unchanged(lm, tree_tokens, share):
    batch = bandit_batch(lm, "centered")
    options = {"view": "both", "examples": tiny.EXAMPLES, "kl_coeff": 0.3}
    whole = ActPRMLoss(lm, **options)(batch)
    split = tiny.language_model(tree_tokens=tree_tokens, share_prefixes=share)
    passes = []
    split.model.get_input_embeddings().register_forward_hook(lambda *_: passes.append(1))
    found = ActPRMLoss(split, **options).backward(batch)
    assert (len(passes) == 1) == (tree_tokens == 10**6)
    torch.testing.assert_close(found.to_dict(), whole.to_dict(), rtol=1e-4, atol=1e-5)
    tiny.assert_same_gradient(
        tiny.gradient(split), tiny.gradient(lm, whole["loss_actprm"] + whole["loss_kl"])
    )


def test_renamed_keys_zero_weights_and_bad_weights(lm):
    batch, loss = bandit_batch(lm), ActPRMLoss(lm)
    wanted = loss(batch)["loss_actprm"]
    loss.set_keys(thought_weight=("my", "weight"))
    batch.rename_key_("thought_weight", ("my", "weight"))
    assert loss(batch)["loss_actprm"] == wanted
    batch["my", "weight"] *= 0
    batch["action_weight"] = torch.zeros_like(batch["share"])
    assert not tiny.gradient(lm, loss(batch)["loss_actprm"]).any()
    batch["action_weight"] -= 1
    with pytest.raises(ActPRMError, match="only a thought's may be negative"):
        loss(batch)


def rollout_batches(lm, turns, **options):
    env = LogReplayEnv(LOGS, num_envs=2, rollouts=3, shuffle=False, max_episodes=3)
    policy = tiny.policy(lm, num_thoughts=1, proposal="hindsight", frozen_hindsight=False)
    total = 6 * turns * math.ceil(5 / turns)
    return make_collector(env, policy, frames_per_batch=6 * turns, total_frames=total, **options)


def whole_groups(batches, weights):
    groups = torch.cat([g for batch in batches if (g := weights(batch)) is not None])
    return groups[(groups["episode"] * 100 + groups["turn"])[:, 0, 0].argsort()]


def scalar_returns(lm, groups, gamma):
    """From the stock model's rewards, as ``[step][rollout]``."""
    chat, rewards = lm.chat, []
    objects = (get_objects(groups, key) for key in ("observation", "logged_action", "action"))
    for state, action, reply in zip(*objects, strict=True):
        scores = tiny.oracle(
            lm.model, chat.prompt(state) + reply.thought.tokens, chat.action_tokens(action)
        )
        rewards.append(scores.mean().exp().item())
    episodes = groups["episode"][:, 0, 0].tolist()
    assert episodes == [0, 0, 0, 1, 2, 2, 2, 2]
    return [
        [
            sum(
                gamma ** (later - t) * rewards[3 * later + g]
                for later in range(t, 8)
                if episodes[later] == episodes[t]
            )
            for g in range(3)
        ]
        for t in range(8)
    ]


@pytest.mark.slow
@pytest.mark.parametrize("turns", [1, 2, 3, 5, 7])
def test_the_nobandit_preset_matches_a_scalar_version_for_any_batch_size(lm, turns):
    settings = ActPRMSettings.from_preset("nobandit", num_thoughts=3)
    groups = whole_groups(
        rollout_batches(lm, turns),
        RolloutWeights(rollouts=3, gamma=settings.mode.gamma, rule=settings.rule),
    )
    returns = torch.tensor(scalar_returns(lm, groups, gamma=1))
    torch.testing.assert_close(groups["return"][..., 0], returns, rtol=1e-4, atol=0)
    wanted = 0
    objects = (get_objects(groups, key) for key in ("observation", "logged_action", "action"))
    for value, state, action, reply in zip(returns.flatten(), *objects, strict=True):
        prompt = lm.chat.hindsight_prompt(state, action, tiny.EXAMPLES)
        wanted = wanted - value * tiny.oracle(lm.model, prompt, reply.thought.tokens).sum() / 8
    found = ActPRMLoss(lm, view=settings.mode.view.value, examples=tiny.EXAMPLES)(groups)[
        "loss_actprm"
    ]
    assert found.item() == pytest.approx(wanted.item(), rel=1e-4)
    tiny.assert_same_gradient(tiny.gradient(lm, found), tiny.gradient(lm, wanted))


@pytest.mark.slow
@pytest.mark.parametrize("gamma", [0.0, 0.5])
def test_returns_are_discounted_and_weighed_against_the_other_rollouts(lm, gamma):
    batches = list(rollout_batches(lm, 2))
    groups = {
        rule: whole_groups(batches, RolloutWeights(rollouts=3, gamma=gamma, rule=rule))
        for rule in RULES
    }
    for t, row in enumerate(scalar_returns(lm, groups["raw"], gamma)):
        wanted = {
            "raw": row,
            "centered": [r - (sum(row) - r) / 2 for r in row],
            "em": [r / sum(row) for r in row],
            "top-k": [float(r == max(row)) for r in row],
        }
        for rule in RULES:
            found = groups[rule]["thought_weight"][t, :, 0].tolist()
            assert found == pytest.approx(wanted[rule], rel=1e-4, abs=1e-7)


@pytest.mark.slow
def test_each_rollout_keeps_its_own_thoughts(lm):
    groups = whole_groups(rollout_batches(lm, 2), RolloutWeights(rollouts=3))
    firsts = [reply.message.thought for reply in get_objects(groups[0], "action")]
    assert len(set(firsts)) == 3
    assert [state.messages[2].thought for state in get_objects(groups[2], "observation")] == firsts


@pytest.mark.slow
def test_a_cut_trajectory_is_never_taken_for_a_whole_one(lm):
    first, second, _ = rollout_batches(lm, 2)
    assert first["next", "done"][:, -1].all()
    weights = RolloutWeights(rollouts=3)
    assert weights(first)["episode"].unique().tolist() == [1]
    with pytest.raises(ActPRMError, match="missing or repeated"):
        RolloutWeights(rollouts=3)(second)
    with pytest.raises(ActPRMError, match="rollouts=2"):
        RolloutWeights(rollouts=2)(first)
    env = LogReplayEnv(LOGS[:1], rollouts=3)
    policy = tiny.policy(lm, num_thoughts=1)
    resetting = make_collector(
        env, policy, frames_per_batch=3, total_frames=9, reset_at_each_iter=True
    )
    with pytest.raises(ActPRMError, match="reset before it ended"):
        whole_groups(resetting, RolloutWeights(rollouts=3))
