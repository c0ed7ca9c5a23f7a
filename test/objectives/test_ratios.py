"""On-policy data has an importance ratio of exactly 1, although bf16 passes disagree."""

import pytest
import torch
from torchrl.objectives.llm import GRPOLoss

import tiny
import toy
from torchrl_actprm import objectives
from torchrl_actprm.collectors import make_collector
from torchrl_actprm.envs import LogReplayEnv
from torchrl_actprm.lm import LanguageModel
from torchrl_actprm.modules import Agent
from torchrl_actprm.objectives import ActPRMLoss, BanditWeights, PolicyLoss, TurnGAE, TurnVTrace


@pytest.fixture
def lm():
    model = tiny.model("llama").bfloat16()
    return tiny.nudge(LanguageModel(model, tiny.tokenizer(), lora=2, context=tiny.CONTEXT))


def played(lm):
    (batch,) = toy.take(make_collector(toy.env(), Agent(lm), frames_per_batch=8), 1)
    assert (Agent(lm).log_prob(batch) - batch["action_log_prob"]).abs().max() > 1e-3
    return batch


def replayed(lm, num_thoughts):
    env = LogReplayEnv([tiny.episode("a", 3)], num_envs=2)
    return env.rollout(3, tiny.policy(lm, num_thoughts=num_thoughts))


@pytest.mark.parametrize("collect", [played, lambda lm: replayed(lm, 1)])
def test_rho(lm, collect):
    assert (TurnVTrace(toy.critic(lm))(collect(lm))["rho"] == 1).all()


def test_the_actor(lm):
    batch = played(lm)
    found = Agent(lm).as_actor().get_dist(batch).log_prob(None)
    assert torch.equal(found, batch["action_log_prob"])


@pytest.mark.slow
@pytest.mark.parametrize(("estimator", "lag"), [(TurnGAE, 0), (TurnVTrace, 0), (TurnVTrace, 0.01)])
def test_the_clipped_losses(lm, estimator, lag):
    batch = played(lm)
    estimator(toy.critic(tiny.nudge(lm, seed=2, size=lag)))(batch)
    loss = PolicyLoss(lm, clip_epsilon=0)
    for losses in (loss(batch), loss.backward(batch[:1])):
        assert losses["clip_fraction"] == losses["kl_approx"] == 0
    assert tiny.gradient(lm).any()
    assert GRPOLoss(Agent(lm))(objectives.ReplyTokens()(batch)).kl_approx == 0
    tiny.nudge(lm, seed=3, size=0.01)
    assert loss(batch)["clip_fraction"] > 0.5


def test_the_act_prm_loss(lm):
    batch = BanditWeights()(replayed(lm, 3))
    assert ActPRMLoss(lm, max_ratio=2)(batch)["loss_actprm"] == ActPRMLoss(lm)(batch)["loss_actprm"]


def test_other_weights_with_the_same_version_number_are_off_policy():
    actor, learner = tiny.language_model(), tiny.nudge(tiny.language_model(), seed=2)
    batch = toy.env().rollout(1, Agent(actor))
    assert (batch["weight_version"] == learner.version).all()
    assert (TurnVTrace(toy.critic(learner))(batch)["rho"] != 1).all()
