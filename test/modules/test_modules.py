"""The sampler, the scorer and the agent."""

import math
import pickle
from dataclasses import replace

import pytest
import torch
from torchrl.collectors import Collector
from torchrl.envs import ExplorationType, set_exploration_type

import tiny
from torchrl_actprm import ActPRMError
from torchrl_actprm.data import Context, Episode, Message
from torchrl_actprm.envs import LogReplayEnv, get_objects, make_env
from torchrl_actprm.modules import ActionLikelihood, Agent

LOGS = [tiny.episode("a", 3, calls=True), tiny.episode("b", 3)]


def replay(lm, logs, turns=3, **options):
    env = LogReplayEnv(logs, num_envs=len(logs), shuffle=False)
    return env.rollout(turns, tiny.policy(lm, **options))


def sampled(rollout):
    return [[t.sampled for t in group.thoughts] for group in get_objects(rollout, "candidates")]


@pytest.mark.slow
@pytest.mark.parametrize("proposal", ["state", "hindsight"])
@pytest.mark.parametrize("reward", ["mean", "exact"])
@pytest.mark.parametrize("frozen", [False, True])
def test_the_reward_is_the_actions_likelihood_in_natural_order(lm, proposal, reward, frozen):
    likelihood = ActionLikelihood(lm, per_token=reward == "mean", frozen=frozen)
    steps = replay(lm, LOGS, proposal=proposal, scorer={"reward": likelihood}).reshape(-1)
    scorer, chat = tiny.model("llama") if frozen else lm.model, lm.chat
    keys = ("observation", "logged_action", "candidates", "action")
    for step, state, action, group, reply in zip(
        steps, *(get_objects(steps, k) for k in keys), strict=True
    ):
        leads = [thought.tokens for thought in group.thoughts] + [chat.empty_thought]
        scores = [
            tiny.oracle(scorer, chat.prompt(state) + lead, chat.action_tokens(action))
            for lead in leads
        ]
        *wanted, baseline = [(s.mean() if reward == "mean" else s.sum()).item() for s in scores]
        assert step["candidate_log_reward"].tolist() == pytest.approx(wanted, rel=1e-5)
        assert step["no_thought_log_reward"].item() == pytest.approx(baseline, rel=1e-5)
        assert reply.thought == group.thoughts[wanted.index(max(wanted))]
        assert step["next", "reward"].item() == pytest.approx(math.exp(max(wanted)), rel=1e-3)
        assert (
            get_objects(step, ("next", "observation"))[0].messages[-2].thought == reply.thought.text
        )


@pytest.mark.parametrize("frozen", [False, True])
def test_who_draws_hindsight_thoughts(lm, frozen):
    step = replay(lm, LOGS[:1], 1, proposal="hindsight", frozen_hindsight=frozen)
    (state,), (action,) = get_objects(step, "observation"), get_objects(step, "logged_action")
    thought = get_objects(step, "candidates")[0].thoughts[0]
    prompt = lm.chat.hindsight_prompt(state, action, tiny.EXAMPLES) + thought.opening
    banned = lm.chat.thought_sampling(1).banned
    wanted = tiny.oracle(
        tiny.model("llama") if frozen else lm.model, prompt, thought.sampled, banned=banned
    )
    assert thought.log_probs == pytest.approx(wanted.tolist(), abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("penalize", ["log", "reward"])
def test_the_length_penalty_decides_the_choice(penalize):
    lm = tiny.language_model(context=replace(tiny.CONTEXT, thought_tokens=100))
    step = replay(
        lm, LOGS[:1], 1, num_thoughts=16, scorer={"length_penalty": 50.0, "penalize": penalize}
    )
    lengths = torch.tensor([len(tokens) for tokens in sampled(step)[0]])
    assert lengths.min() < lengths.max()
    torch.testing.assert_close(step["candidate_penalty"].flatten(), 50 * lengths / 100)
    log_reward, penalty = step["candidate_log_reward"].flatten(), 50 * lengths / 100
    wanted = (log_reward - penalty).exp() if penalize == "log" else log_reward.exp() - penalty
    assert step["chosen"].item() == wanted.argmax()
    assert step["next", "reward"].item() == pytest.approx(wanted.max().item(), rel=1e-4)


@pytest.mark.parametrize("max_tokens", [None, 200])
def test_the_logged_action_changes_no_state_proposal(max_tokens):
    lm = tiny.language_model(context=replace(tiny.CONTEXT, max_tokens=max_tokens))

    def proposals(text, proposal):
        messages = (Message("user", "task"), Message("user", "x" * 300), Message("assistant", text))
        step = replay(lm, [Episode(messages)], 1, proposal=proposal, examples=())
        return [lp for t in get_objects(step, "candidates")[0].thoughts for lp in t.log_probs]

    assert proposals("left", "state") == pytest.approx(proposals("y" * 30, "state"), abs=1e-5)
    if max_tokens is None:
        assert proposals("left", "hindsight") != pytest.approx(
            proposals("right", "hindsight"), abs=1e-5
        )


@pytest.mark.slow
@pytest.mark.parametrize("proposal", ["state", "hindsight"])
@pytest.mark.parametrize(
    "context", [tiny.CONTEXT, replace(tiny.CONTEXT, observations=1, keep_thoughts=False)]
)
def test_another_episodes_text_and_the_plain_path_change_no_numbers(proposal, context):
    def first_row(others, **options):
        lm = tiny.language_model(context=context, **options)
        return replay(lm, [LOGS[0], *others], proposal=proposal)[0]

    plain = first_row([], share_prefixes=False)
    for others in ([], [LOGS[1]], [tiny.episode("long name " * 9, 4), LOGS[0]]):
        found = first_row(others)
        assert sampled(found) == sampled(plain)
        torch.testing.assert_close(found["candidate_log_reward"], plain["candidate_log_reward"])


def test_scoring_a_state_proposal_continues_its_branch(lm):
    sampler, scorer = tiny.policy(lm)
    step = sampler(LogReplayEnv(LOGS[1:]).reset())
    before = lm.tokens["inference"].computed
    scorer(step)
    action = lm.chat.action_tokens(get_objects(step, "logged_action")[0])
    assert lm.tokens["inference"].computed - before <= 4 * (
        len(lm.chat.empty_thought) + len(action)
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The env passed to Collector is missing transforms")
def test_a_collector_with_default_buffers_works_and_stamps_versions(lm):
    wanted = sampled(replay(lm, LOGS, 2))
    env = LogReplayEnv(LOGS, num_envs=2, shuffle=False)
    batches = iter(Collector(env, tiny.policy(lm), frames_per_batch=4, set_truncated=True))
    first = next(batches).clone()
    tiny.nudge(lm, 2)
    second = next(batches)
    assert sampled(first) == wanted
    assert [len(o.messages) for o in get_objects(second, "observation")] == [6, 2, 6, 2]
    assert (second["weight_version"] == first["weight_version"] + 1).all()


@pytest.mark.slow
def test_a_policy_survives_pickling(model_folder):
    lm = tiny.language_model()
    wanted = sampled(replay(lm, LOGS))
    assert sampled(replay(pickle.loads(pickle.dumps(lm)), LOGS)) == wanted


@pytest.mark.parametrize("template", ["smollm2", "qwen3"])
@pytest.mark.parametrize("think", [True, False])
@pytest.mark.parametrize("decoding", ["free", "admissible"])
@pytest.mark.parametrize("temperature", [0.6, 4.0])
def test_the_agents_log_prob_is_that_of_what_it_sampled(template, think, decoding, temperature):
    lm = tiny.language_model(template=template)
    chat, agent = lm.chat, Agent(lm, think=think, decoding=decoding, temperature=temperature)
    rollout, totals = make_env("babyai:GoToObj", num_envs=2).rollout(2, agent), []
    for state, reply in zip(
        *(get_objects(rollout, k) for k in ("observation", "action")), strict=True
    ):
        prompt, total = chat.prompt(state), 0
        assert (reply.thought is not None, reply.chosen) == (think, decoding == "admissible")
        if think:
            options = vars(chat.thought_sampling(temperature))
            total = tiny.oracle(
                lm.model, prompt + chat.opening, reply.thought.sampled, **options
            ).sum()
        prompt += reply.thought.tokens if think else chat.no_thought
        if decoding == "free":
            options = vars(chat.action_sampling(temperature))
            totals.append(
                total + tiny.oracle(lm.model, prompt, reply.action_tokens, **options).sum()
            )
        else:
            scores = [
                tiny.oracle(lm.model, prompt, chat.action_tokens(a)).sum() for a in state.admissible
            ]
            index = state.admissible.index(reply.message.action())
            totals.append(total + (torch.stack(scores) / temperature).log_softmax(0)[index])
    wanted, rescored = torch.stack(totals).reshape(2, 2, 1), agent.log_prob(rollout)
    torch.testing.assert_close(rollout["action_log_prob"], wanted, atol=1e-3, rtol=1e-4)
    torch.testing.assert_close(rescored, wanted, atol=1e-3, rtol=1e-4)
    tiny.assert_same_gradient(
        tiny.gradient(lm, rescored.sum()), tiny.gradient(lm, wanted.sum()), 1e-2
    )


@pytest.mark.slow
def test_choices_come_as_often_as_their_log_probs_say():
    lm, count = tiny.language_model(context=Context(history=0)), 600
    agent = Agent(lm, think=False, temperature=12.0)
    steps = make_env("babyai:GoToObj").reset().expand(count).clone()
    steps["turn"] = torch.arange(count)[:, None]
    replies = get_objects(agent(steps), "action")
    probs = {reply.message.content: math.exp(reply.log_prob) for reply in replies}
    assert sum(probs.values()) == pytest.approx(1, abs=1e-4)
    for name, p in probs.items():
        share = sum(reply.message.content == name for reply in replies) / count
        assert abs(share - p) < 4 * math.sqrt(p * (1 - p) / count)


def test_deterministic_exploration_is_greedy(lm):
    greedy = make_env("babyai:GoToObj").rollout(2, Agent(lm, temperature=0))
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        found = make_env("babyai:GoToObj").rollout(2, Agent(lm, seed=5))
    assert get_objects(found, "action") == get_objects(greedy, "action")
    assert not found["action_log_prob"].any()


def test_choosing_needs_a_list(lm):
    assert not get_objects(Agent(lm)(LogReplayEnv(LOGS).reset()), "action")[0].chosen
    with pytest.raises(ActPRMError, match="no admissible actions"):
        Agent(lm, decoding="admissible")(LogReplayEnv(LOGS).reset())
