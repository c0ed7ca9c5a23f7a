"""The clipped loss and the critic's, against one stock pass a reply."""

import copy
from dataclasses import replace

import pytest
import torch

import tiny
import toy
from torchrl_actprm import ActPRMError
from torchrl_actprm.collectors import make_collector
from torchrl_actprm.data import Message
from torchrl_actprm.envs import get_objects
from torchrl_actprm.modules import Agent, Critic
from torchrl_actprm.objectives import PolicyLoss, TurnGAE, TurnVTrace

COEFFS = {"clip_epsilon": 0.1, "entropy_coeff": 0.3, "kl_coeff": 0.7, "critic_coeff": 0.4}


def collect(lm, **agent):
    return toy.take(make_collector(toy.env(), Agent(lm, **agent), frames_per_batch=10), 1)[0]


def total(losses):
    return sum(value for key, value in losses.items() if key.startswith("loss_"))


def gradient(critic, loss=None):
    if loss is not None:
        loss.backward()
    head = torch.cat([p.grad.flatten() for p in critic.head.parameters()])
    critic.head.zero_grad()
    return torch.cat([tiny.gradient(critic.lm), head])


def oracle_losses(batch, critic, reference, olds):
    lm, flat = critic.lm, batch.reshape(-1)
    objective = error = entropy = kl = 0
    clipped = []
    frames = zip(get_objects(batch, "observation"), get_objects(batch, "action"), strict=True)
    for row, (state, reply) in enumerate(frames):
        advantage = flat["advantage"][row, 0]
        error = error + (toy.value(critic, state) - flat["value_target"][row, 0]) ** 2
        own, other = (toy.distributions(m, lm.chat, state, reply) for m in (lm.model, reference))
        for (drawn_from, index, logits), theirs, old in zip(own, other, olds[row], strict=True):
            ratio = (drawn_from[index] - old).exp()
            clipped.append(abs(ratio.item() - 1) > 0.1)
            objective = objective - min(ratio * advantage, ratio.clamp(0.9, 1.1) * advantage)
            possible = drawn_from[drawn_from > -torch.inf]
            entropy = entropy - (possible.exp() * possible).sum()
            p, q = logits.log_softmax(-1), theirs[2].detach().log_softmax(-1)
            kl = kl + (p.exp() * (p - q)).sum()
    return {
        "loss_objective": objective / len(flat),
        "loss_critic": 0.4 * error / len(flat),
        "loss_entropy": -0.3 * entropy / len(flat),
        "loss_kl": 0.7 * kl / len(flat),
        "entropy": entropy / len(flat),
        "clip_fraction": torch.tensor(sum(clipped) / len(clipped)),
    }


@pytest.mark.slow
@pytest.mark.parametrize("estimator", [TurnGAE, TurnVTrace])
@pytest.mark.parametrize(
    ("model", "agent"),
    [
        ({}, {"temperature": 0.7}),
        ({"tree_tokens": 40}, {"decoding": "free", "temperature": 1.3}),
        ({"lora": 0}, {"think": False}),
        ({"share_prefixes": False}, {}),
        ({"kind": "qwen3", "template": "qwen3"}, {"think": False, "decoding": "free"}),
    ],
)
def test_the_losses_and_gradients_are_the_oracles(estimator, model, agent):
    lm = tiny.language_model(**model)
    critic, reference = toy.critic(lm), copy.deepcopy(lm.model)
    loss, batch = PolicyLoss(lm, critic=critic, **COEFFS), collect(lm, **agent)
    tiny.nudge(lm, seed=2, size=0.003)
    estimator(critic)(batch)
    frames = list(zip(get_objects(batch, "observation"), get_objects(batch, "action"), strict=True))
    olds = [
        reply.log_probs if estimator is TurnGAE else toy.draw_log_probs(lm, state, reply).tolist()
        for state, reply in frames
    ]
    tiny.nudge(lm, seed=3, size=0.02 if lm.has_adapter else 0.008)
    expected = oracle_losses(batch, critic, reference, olds)
    assert 0 < expected["clip_fraction"] < 1
    wanted = gradient(critic, total(expected))
    for found, with_graph in ((loss(batch), True), (loss.backward(batch), False)):
        for key, value in expected.items():
            toy.assert_close(found[key], value)
        if with_graph:
            whole = total(found)
        else:
            tiny.assert_same_gradient(gradient(critic), wanted, 2e-3)
    tiny.assert_same_gradient(gradient(critic, whole), wanted, 2e-3)


@pytest.mark.slow
def test_the_critic_costs_no_token_and_the_next_state_only_its_own(lm):
    batch, critic, count = collect(lm), toy.critic(lm), lm.tokens["training"]
    tiny.nudge(lm, seed=2)  # So that V-trace rescores the replies.
    TurnVTrace(critic)(batch)
    costs = [count.computed]
    for loss in (PolicyLoss(lm), PolicyLoss(lm, critic=critic)):
        count.computed = 0
        loss(batch)
        costs.append(count.computed)
    assert costs[1] == costs[2] < costs[0] < 1.5 * costs[1]


def test_admissible_actions_count_towards_a_trees_size():
    class Menu(toy.Corridor):
        def reset(self, seed):
            many = tuple(Message("assistant", f"{letter} is the way") for letter in "abcdefghijkl")
            return replace(super().reset(seed), admissible=many)

    lm = tiny.language_model(tree_tokens=400)
    batch = TurnGAE(toy.critic(lm))(toy.env(Menu, num_envs=16).rollout(1, Agent(lm, think=False)))
    sizes, layer = [], lm.model.get_input_embeddings()
    layer.register_forward_hook(lambda _, ids, __: sizes.append(ids[0].numel()))
    PolicyLoss(lm).backward(batch)
    assert 200 < max(sizes) <= 400


def lever_gradients(**thresholds):
    """The gradient expected under a lagging behaviour policy, and that of the expected reward."""
    lm = tiny.language_model()
    agent = Agent(lm, think=False, temperature=8.0)
    pulls = toy.env(toy.Lever, num_envs=64).rollout(1, agent)
    names = [reply.message.content for reply in get_objects(pulls, "action")]
    tiny.nudge(lm, seed=8, size=1.0)
    critic, expected, rhos = toy.critic(lm), 0, []
    for name in ("left", "right"):
        pull = TurnVTrace(critic, **thresholds)(pulls[names.index(name)].clone())
        rhos.append(pull["rho"].item())
        PolicyLoss(lm).backward(pull)
        expected = expected + pull["action_log_prob"].exp().item() * tiny.gradient(lm)
    assert min(rhos) < 0.9 < 1.1 < max(rhos)
    (state,), (reply,) = (get_objects(pull, key) for key in ("observation", "action"))
    return expected, tiny.gradient(lm, -toy.draw_log_probs(lm, state, reply).exp().sum())


def test_with_lag_the_expected_gradient_is_the_on_policy_one_unless_rho_is_clipped():
    tiny.assert_same_gradient(*lever_gradients(rho_thresh=100), 1e-3)
    with pytest.raises(AssertionError):
        tiny.assert_same_gradient(*lever_gradients(rho_thresh=1), 1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("estimator", [TurnGAE, TurnVTrace])
@pytest.mark.parametrize("mistaken", [False, True])
def test_an_endless_task_is_worth_10_unless_truncation_is_taken_for_an_end(estimator, mistaken):
    lm = tiny.language_model(context=replace(tiny.CONTEXT, history=0))
    env, critic = toy.env(toy.Endless, num_envs=1, max_turns=5), Critic(lm)
    estimate, loss = estimator(critic, gamma=0.9), PolicyLoss(lm, critic=critic)
    loss.critic_only, before = True, lm.version
    optimizer = torch.optim.SGD([*lm.trainable_parameters(), *critic.head.parameters()], lr=0.4)
    for batch in toy.take(make_collector(env, Agent(lm, think=False), frames_per_batch=7), 30):
        if mistaken:
            batch["next", "terminated"] = batch["next", "episode_end"]
        loss.backward(estimate(batch))
        optimizer.step()
        optimizer.zero_grad()
    value = critic(env.reset())["state_value"].item()
    assert value < 4.1 if mistaken else value == pytest.approx(10, abs=0.1)
    assert lm.version == before


@pytest.mark.slow
def test_gae_after_vtrace_clips_against_the_behaviour_policy_again(lm):
    batch, critic = collect(lm), toy.critic(lm)
    loss = PolicyLoss(tiny.nudge(lm, seed=2))
    assert loss(TurnVTrace(critic)(batch))["clip_fraction"] == 0
    assert loss(TurnGAE(critic)(batch))["clip_fraction"] > 0


def test_keys_can_be_renamed(lm):
    batch, loss = TurnGAE(toy.critic(lm))(collect(lm)), PolicyLoss(lm)
    expected = loss(batch)["loss_objective"]
    loss.set_keys(advantage="gain")
    torch.testing.assert_close(
        loss(batch.rename_key_("advantage", "gain"))["loss_objective"], expected
    )


@pytest.mark.slow
def test_mistakes_are_named(lm):
    critic, loss = Critic(lm), PolicyLoss(lm)
    with pytest.raises(ActPRMError, match="no 'advantage'"):
        loss(collect(lm))
    with pytest.raises(ActPRMError, match="temperature 0"):
        loss(TurnGAE(critic)(collect(lm, temperature=0)))
    with pytest.raises(ActPRMError, match="not finite"):
        loss(collect(lm).set("advantage", torch.full((2, 5, 1), torch.nan)))
    with pytest.raises(ActPRMError, match="own model"):
        PolicyLoss(tiny.language_model(), critic=critic)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("estimator", [TurnGAE, TurnVTrace])
def test_cuda_gives_the_cpus_gradient(estimator):
    gradients = []
    for device in ("cpu", "cuda"):
        lm = tiny.language_model()
        batch, critic = collect(lm), toy.critic(lm).to(device)
        PolicyLoss(lm, critic=critic, **COEFFS).backward(estimator(critic)(batch))
        gradients.append(gradient(critic).cpu())
    tiny.assert_same_gradient(*gradients, 1e-2)
