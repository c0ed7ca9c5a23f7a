"""Shaped rewards reach every estimator and statistic."""

import runpy
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torchrl.envs import RewardScaling

import tiny
import toy
from torchrl_actprm import ActPRMError
from torchrl_actprm.collectors import episode_statistics, make_collector
from torchrl_actprm.collectors.stock import play
from torchrl_actprm.envs import (
    ConversationReward,
    InvalidActionPenalty,
    LengthPenalty,
    LogReplayEnv,
    get_objects,
)
from torchrl_actprm.modules import Agent, UniformPolicy
from torchrl_actprm.objectives import BanditWeights, RolloutWeights
from torchrl_actprm.trainers import evaluate
from torchrl_actprm.worlds import Outcome


class Picky(toy.Corridor):
    def step(self, action):
        if action.content == "left":
            return Outcome(observation="no", invalid=True)
        return super().step(action)


class Slow(toy.Corridor):
    def step(self, action):
        time.sleep(0.1 * (self.task % 2))
        return super().step(action)


def first_batch(env, policy, turns):
    return toy.take(make_collector(env, policy, frames_per_batch=turns * env.numel()), 1)[0]


def rollouts(lm, *transforms):
    env = LogReplayEnv([tiny.episode("a", 2)], rollouts=2)
    for transform in transforms:
        env = env.append_transform(transform)
    return first_batch(env, tiny.policy(lm, num_thoughts=1), 2)


@pytest.mark.parametrize("rule", ["raw", "em"])
def test_rollout_weights_follow_the_envs_reward(lm, rule):
    batch = rollouts(lm, RewardScaling(loc=0.01, scale=3.0))
    first, last = (3 * batch["candidate_log_reward"].exp() + 0.01)[..., 0].T
    returns = torch.stack([first + 0.5 * last, last])
    found = RolloutWeights(rollouts=2, gamma=0.5, rule=rule)(batch)
    expected = returns / returns.sum(-1, keepdim=True) if rule == "em" else returns
    torch.testing.assert_close(found["thought_weight"][..., 0], expected)


def test_scores_that_the_env_never_saw_still_count(lm):
    batch = rollouts(lm).exclude("chosen_reward")
    batch["next", "reward"] = torch.zeros(2, 2, 1)
    found = RolloutWeights(rollouts=2, gamma=0, rule="raw")(batch)["thought_weight"]
    torch.testing.assert_close(found, batch["candidate_log_reward"].exp().transpose(0, 1))


def test_em_weights_refuse_negative_rewards(lm):
    with pytest.raises(ActPRMError, match="not negative"):
        RolloutWeights(rollouts=2, rule="em")(rollouts(lm, RewardScaling(loc=-1.0, scale=1.0)))


@pytest.mark.slow
def test_bandit_weights_follow_each_candidates_own_shaped_reward():
    lm = tiny.language_model(context=replace(tiny.CONTEXT, thought_tokens=60))
    env = LogReplayEnv([tiny.episode("a", 2), tiny.episode("b", 1)], num_envs=2, max_episodes=2)
    env = env.append_transform(LengthPenalty(0.1))
    env.append_transform(ConversationReward(lambda state: len(state.messages[-2].thought)))
    batch = first_batch(env, tiny.policy(lm, num_thoughts=8), 2).reshape(-1)
    turns = BanditWeights(rule="raw")(batch)[batch["episode"][:, 0] >= 0]
    assert len(turns) == 3
    assert any(len({len(z.sampled) for z in turn["candidates"].thoughts}) > 1 for turn in turns)
    for turn in turns:
        graded = bool(turn["next", "episode_end"])
        terms = [graded * len(z.text) - 0.1 * len(z.sampled) for z in turn["candidates"].thoughts]
        expected = turn["candidate_log_reward"].exp() + torch.tensor(terms)
        torch.testing.assert_close(turn["thought_weight"], expected)


def test_returns_are_of_the_shaped_rewards_everywhere():
    def shaped():
        return toy.env(max_episodes=4).append_transform(RewardScaling(loc=1.0, scale=2.0))

    plain = evaluate(toy.env(max_episodes=4), UniformPolicy())
    expected = 2 * plain.mean_return + plain.mean_turns
    assert evaluate(shaped(), UniformPolicy()).mean_return == pytest.approx(expected)
    batches = toy.take(make_collector(shaped(), UniformPolicy(), frames_per_batch=2), 8)
    returns = torch.cat([episode_statistics(batch)["return"] for batch in batches])
    assert (len(returns), returns.mean().item()) == (4, pytest.approx(expected))


@pytest.mark.slow
def test_the_penalties_and_a_users_reward_add_up(lm):
    env = toy.env(Picky).append_transform(InvalidActionPenalty(0.5))
    env.append_transform(LengthPenalty(0.1))
    env.append_transform(ConversationReward(lambda state: 10 * len(state.messages)))
    shaped, plain = (
        each.rollout(5, Agent(lm, temperature=5), break_when_any_done=False).reshape(-1)
        for each in (env, toy.env(Picky))
    )
    expected, after = [], plain["next"]
    for frame, reply in enumerate(get_objects(plain, "action")):
        own = 10 * (1 + 2 * after["turn"][frame]) * after["episode_end"][frame]
        cost = 0.1 * len(reply.thought.sampled) + 0.5 * (reply.message.content == "left")
        expected.append(after["reward"][frame] + own - cost)
    assert after["invalid"].any()
    assert after["episode_end"].any()
    torch.testing.assert_close(shaped["next", "reward"], torch.stack(expected))
    gained = shaped["next", "episode_return"] - shaped["episode_return"]
    torch.testing.assert_close(gained, shaped["next", "reward"])


@pytest.mark.slow
def test_a_late_turn_gets_its_own_length_penalty(lm):
    def returns(world, **options):
        env = toy.env(world, max_episodes=4, **options).append_transform(LengthPenalty(1.0))
        turns = torch.cat(list(play(env, Agent(lm))))
        ended = episode_statistics(turns)
        assert turns["next", "reward"].sum() == pytest.approx(ended["return"].sum())
        return sorted(ended["return"].tolist())

    assert returns(Slow, parallel="threads") == pytest.approx(returns(toy.Corridor))


@pytest.mark.parametrize("value", [None, float("nan"), "1"])
def test_a_reward_that_is_no_number_is_refused(value):
    env = toy.env().append_transform(ConversationReward(lambda _: value, every_turn=True))
    with pytest.raises(ActPRMError, match="a finite number"):
        env.rollout(1, UniformPolicy())


@pytest.mark.slow
def test_the_example_of_stock_parts(model_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["example", model_folder, "1"])
    names = runpy.run_path(str(tiny.ROOT / "examples/07_stock_torchrl.py"))
    after = names["batch"]["next"]
    ended = after["episode_end"]
    expected = (after["success"].float() - 0.01 * after["turn"])[ended].mean().item()
    logged = Path("runs/stock/scalars/return.csv").read_text().split(",")
    assert (logged[0], float(logged[1])) == ("1", pytest.approx(expected))
    assert names["critic"].head.weight.any()
