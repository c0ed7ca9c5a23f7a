"""The figures that say whether thoughts are real, and the worlds that know which are true."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tiny
from torchrl_actprm import ActPRMError
from torchrl_actprm.comparison import summary
from torchrl_actprm.data import Conversation, Episode, Message, read_examples
from torchrl_actprm.envs import make_env
from torchrl_actprm.evaluation import live
from torchrl_actprm.evaluation.diagnostics import grounding
from torchrl_actprm.evaluation.validation import score_thoughts, spread_steps
from torchrl_actprm.modules import ActionLikelihood, ExpertPolicy
from torchrl_actprm.trainers import ActPRMSettings, collect_logs, evaluate
from torchrl_actprm.worlds.babyai.text import judge_thought
from torchrl_actprm.worlds.lookup import LookupWorld


def followed(text):
    """The facts that lead from the question to a depot, by plain search."""
    *lines, question = text.splitlines()
    name, facts = question.split()[-1].rstrip("?"), []
    for line in lines:
        (fact,) = re.findall(rf"(?:The )?\b{name}\b [^.]*\.", line)
        facts.append(fact)
        name = fact.removesuffix(".").removesuffix(" depot").split()[-1]
    return facts, name


@given(st.integers(1, 8), st.integers(0, 10**6))
def test_lookup_is_won_by_following_the_facts(depth, task):
    world = LookupWorld(depth=depth)
    state = world.reset(task)
    facts, depot = followed(state.messages[-1].content)
    assert len(facts) == depth
    assert [a.content for a in state.admissible if world.step(a).success] == [f"use {depot}"]
    assert world.judge_thought(state, " ".join(facts))
    assert not world.judge_thought(state, " ".join(facts[:-1]))
    assert not world.judge_thought(state, " ".join([*facts, "Or the red or blue one."]))


def test_lookup_with_tools_and_varied_depths():
    name = "lookup,min_depth=2,depth=4,actions=tools"
    logs = collect_logs(make_env(name, num_envs=4, max_episodes=20))
    assert len(logs) == 20
    assert {len(log.step_indices) for log in logs} == {3, 4, 5}
    for log in logs:
        pages = [message.content for message in log.messages if message.role == "tool"]
        facts, depot = followed("\n".join([*pages, log.messages[1].content]))
        last = log.step_indices[-1]
        assert log.messages[last].content == f"use {depot}"
        state = Conversation(log.messages[:last], tools=log.tools)
        assert LookupWorld.judge_thought(state, facts[-1])
        assert not LookupWorld.judge_thought(state, facts[0])


@pytest.mark.parametrize("options", ["depth=0", "depth=9", "depth=2.5", "min_depth=4"])
def test_lookup_refuses_an_impossible_depth(options):
    with pytest.raises(ActPRMError, match="depth must be"):
        make_env(f"lookup,{options}")


def test_the_built_in_examples_are_true_and_varied():
    places = set()
    for example in read_examples("lookup"):
        facts, depot = followed(example.observation)
        assert (example.thought, example.action.content) == (" ".join(facts), f"use {depot}")
        places.add(example.observation.partition(facts[0])[0].count("."))
    assert places == {0, 1, 2, 3}
    for example in read_examples("babyai-goto"):
        seen = tuple(Message("user", text) for text in example.observation.split("\n\n"))
        assert judge_thought(Conversation(seen), example.thought)
    assert len({example.action for example in read_examples("babyai-goto")}) == 3


@pytest.mark.parametrize(
    ("target", "thought", "true"),
    [
        ("red key", "You see a red key 1 step left and 2 steps forward.", True),
        ("red key", "You see a red key 1 step left.", False),
        ("red key", "You see no red key.", False),
        ("red key", "You see a blue box 3 steps right.", False),
        ("red ball", "You see no red ball.", True),
        ("red ball", "You see a red ball 3 steps right.", False),
    ],
)
def test_babyai_judges_a_thought_by_the_view(target, thought, true):
    view = "You see a red key 1 step left and 2 steps forward.\nYou see a blue box 3 steps right."
    state = Conversation((Message("user", f"Mission: go to a {target}"), Message("user", view)))
    assert judge_thought(state, thought) is true


def test_an_evaluation_counts_true_thoughts():
    env = make_env("lookup", max_episodes=4)
    result, episodes = evaluate(env, ExpertPolicy(env)), []
    assert result.thought_true is None
    for number, log in enumerate(result.transcripts):
        thought = " ".join(followed(log.messages[1].content)[0]) if number else "No idea."
        episodes.append(Episode((*log.messages[:2], log.messages[2].action(thought=thought))))
    assert live._true_share(env, episodes) == 0.75


def test_borrowed_words_and_invented_values():
    state = Conversation((Message("user", "Order A12 is for Kim. It costs 30."),))
    thoughts = ["So A12 is for Kim.", "It is for Ivy.", "The rope costs 30.", "It costs 31."]
    found = grounding([(state, thought) for thought in thoughts], read_examples("lookup"))
    assert found == {"thought_borrowed": 0.5, "thought_invented": 0.5}


@given(st.lists(st.integers(1, 30), min_size=1, max_size=6), st.integers(1, 40))
def test_validation_steps_come_from_all_through_the_episodes(lengths, wanted):
    logs = [tiny.episode(str(number), length) for number, length in enumerate(lengths)]
    chosen = spread_steps(logs, ActPRMSettings(eval_steps=wanted))
    steps = [(log.id, index) for log in chosen for index in log.step_indices]
    assert len(steps) == min(wanted, sum(lengths))
    assert wanted <= 4 or steps[-1] == (logs[-1].id, logs[-1].step_indices[-1])


def test_each_action_is_also_scored_after_another_steps_thought(lm):
    logs = [tiny.episode(name, 1) for name in "abc"]
    found = score_thoughts(lm, logs, ActPRMSettings(num_envs=4))
    steps, metrics = found.samples["steps"], found.metrics
    scored, rewards = [], ActionLikelihood.log_rewards
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            ActionLikelihood, "log_rewards", lambda *a: scored.append(a[1:]) or rewards(*a)
        )
        score_thoughts(lm, logs, ActPRMSettings(num_envs=4))
    states, thoughts, actions = scored[-1]
    own = [step["thoughts"][0] for step in steps]
    assert [thought.text for thought in thoughts] == [own[2], own[0], own[1]]
    likelihoods = [
        tiny.oracle(lm.model, lm.chat.prompt(s) + z.tokens, lm.chat.action_tokens(x)).mean().exp()
        for s, z, x in zip(states, thoughts, actions, strict=True)
    ]
    swapped = sum(likelihoods).item() / 3
    assert metrics["likelihood_swapped"] == pytest.approx(swapped, rel=1e-4)
    gain = (metrics["likelihood_state"] - swapped) / (1 - swapped)
    assert metrics["thought_dependence"] == pytest.approx(gain, abs=1e-6)


def test_a_difference_too_small_to_show_gets_no_verdict():
    tiny_gap = {"value": 1.002, "ci95": [1.001, 1.003]}
    assert "worse" not in summary._verdict("actprm", "action-only", "perplexity", tiny_gap)
    real_gap = {"value": 1.02, "ci95": [1.01, 1.03]}
    assert "worse" in summary._verdict("actprm", "action-only", "perplexity", real_gap)
