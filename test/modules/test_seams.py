"""Proposers and thought rewards, thoughts that come as text, and thought dropout."""

import math
import runpy
import sys
from pathlib import Path

import pytest
import torch
from tensordict.nn import TensorDictSequential

import tiny
from torchrl_actprm import ActPRMError
from torchrl_actprm.data import Conversation, Episode, Message, Thought
from torchrl_actprm.envs import LogReplayEnv, get_objects
from torchrl_actprm.lm import Features, LanguageModel, Learner
from torchrl_actprm.lm.engine import support
from torchrl_actprm.modules import (
    ActionLikelihood,
    ActionScorer,
    Agent,
    JointLikelihood,
    ModelTeacher,
    Proposer,
    ThoughtReward,
)
from torchrl_actprm.objectives import ActPRMLoss, BanditWeights
from torchrl_actprm.trainers import Run

ASK, ACT = Message("user", "Mission"), Message("assistant", "turn left")


class Fixed(Proposer):
    def __init__(self, *texts, **options):
        super().__init__(**{"num_thoughts": len(texts)} | options)
        self.texts = list(texts)

    def propose(self, states, actions, seeds):
        self.actions = actions
        return [self.texts for _ in states]


def step(*modules):
    return TensorDictSequential(*modules)(LogReplayEnv([Episode((ASK, ACT))]).reset())


def ids(lm, text):
    return tuple(lm.chat.tokenizer.encode(text, add_special_tokens=False))


def spelled_out(lm, thought, earlier=()):
    """The prompt, the thought's parts and the action, from the tokenizer's own template."""
    messages = [*earlier, {"role": "user", "content": "Mission"}]
    text = lm.chat.tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=False
    )
    parts = (text, "Thought:", thought, "\nAction:\n", "turn left<|im_end|>")
    return [ids(lm, part) for part in parts]


def test_a_text_thought_is_scored_as_the_model_would_write_it(lm):
    found = step(
        Fixed("red ball", Thought(text="a key")),
        ActionScorer(lm, reward=ActionLikelihood(lm, per_token=False)),
    )
    expected = []
    for text in (" red ball", " a key", ""):
        *before, action = spelled_out(lm, text)
        expected.append(tiny.oracle(lm.model, sum(before, ()), action).sum().item())
    scores = torch.cat([found["candidate_log_reward"], found["no_thought_log_reward"]], -1)
    assert scores[0].tolist() == pytest.approx(expected, abs=1e-4)
    assert len({round(score, 3) for score in expected}) == 3
    assert found["action_log_prob"].item() == 0


def test_a_long_text_is_cut_to_what_the_agent_may_write(lm):
    found = step(Fixed("go to the red ball and a key and a wall"), ActionScorer(lm))
    (thought,) = get_objects(found, "candidates")[0].thoughts
    assert (thought.text, thought.capped, len(thought.sampled)) == ("go to the red ball", True, 5)


def test_the_joint_reward_is_per_token_and_after_the_examples(lm):
    earlier = [
        {"role": "user", "content": "dark"},
        {"role": "assistant", "content": "Thought: I need light\nAction:\nlamp"},
    ]
    reward = JointLikelihood(lm, examples=tiny.EXAMPLES)
    found = step(Fixed("red ball"), ActionScorer(lm, reward=reward))
    prompt, opening, *rest = spelled_out(lm, " red ball", earlier)
    expected = tiny.oracle(lm.model, prompt + opening, sum(rest, ())).mean().item()
    assert found["candidate_log_reward"].item() == pytest.approx(expected, abs=1e-4)
    *before, action = spelled_out(lm, "", earlier)
    expected = tiny.oracle(lm.model, sum(before, ()), action).mean().item()
    assert found["no_thought_log_reward"].item() == pytest.approx(expected, abs=1e-4)


def test_a_teacher_with_another_tokenizer_trades_only_text(lm):
    teacher = LanguageModel(
        tiny.model("qwen3"), tiny.tokenizer("qwen3"), context=tiny.CONTEXT, frozen=True
    )
    assert not any(parameter.requires_grad for parameter in teacher.parameters())
    proposer, reward = ModelTeacher(teacher, examples=tiny.EXAMPLES), ActionLikelihood(teacher)
    found = step(proposer, ActionScorer(lm, reward=reward))
    thoughts = get_objects(found, "candidates")[0].thoughts
    assert {(z.opening, z.log_probs) for z in thoughts} == {(ids(lm, "Thought:"), ())}
    texts = [Thought(text=thought.text) for thought in thoughts]
    expected = reward.log_rewards([Conversation((ASK,))] * 4, texts, [ACT] * 4)
    assert found["candidate_log_reward"][0].tolist() == pytest.approx(expected, abs=1e-4)


def test_a_frozen_adapter_scores_as_the_trained_model_does(model_folder, tmp_path):
    trained = tiny.nudge(LanguageModel.from_pretrained(model_folder, lora=2))
    trained.save(tmp_path)
    frozen = LanguageModel.from_pretrained(tmp_path, frozen=True)
    own, read = (step(Fixed("a key"), ActionScorer(each)) for each in (trained, frozen))
    torch.testing.assert_close(read["candidate_log_reward"], own["candidate_log_reward"])
    assert not frozen.trainable_parameters()


def test_a_reward_given_by_name_is_refused(lm):
    with pytest.raises(ActPRMError, match="must be a ThoughtReward"):
        ActionScorer(lm, reward="exact")


def test_groups_are_filled_and_a_state_proposal_gets_no_action():
    proposer = Fixed("a", " ", "b", num_thoughts=4, proposal="state")
    assert [z.text for z in get_objects(step(proposer), "candidates")[0].thoughts] == list("abab")
    assert proposer.actions == [None]


@pytest.mark.parametrize(
    ("proposer", "cause"), [(Fixed("a", "b", num_thoughts=1), "up to 1"), (Fixed(3), "no text")]
)
def test_a_wrong_proposal_is_refused(proposer, cause):
    with pytest.raises(ActPRMError, match=cause):
        step(proposer)


@pytest.mark.parametrize(("values", "cause"), [([0], "1 log-rewards"), ([0, math.nan], "finite")])
def test_a_wrong_reward_is_refused(lm, values, cause):
    class Wrong(ThoughtReward):
        def log_rewards(self, states, thoughts, actions):
            return values

    with pytest.raises(ActPRMError, match=cause):
        step(Fixed("a"), ActionScorer(lm, reward=Wrong()))


@pytest.mark.parametrize(("text", "dropout"), [("red ball", 0.0), ("red ball", 0.3), ("", 0.0)])
def test_the_loss_on_text_and_with_thought_dropout(lm, text, dropout):
    lm.chat.optional_thoughts = True
    batch = step(Fixed(text), ActionScorer(lm), BanditWeights())
    ActPRMLoss(lm, thought_dropout=dropout, max_ratio=2).backward(batch)
    found = tiny.gradient(lm)
    prompt, *reply = spelled_out(lm, " red ball")
    *before, action = spelled_out(lm, "")
    share = dropout if text else 1
    thinking = tiny.oracle(lm.model, prompt, sum(reply, ())).sum()
    alone = tiny.oracle(lm.model, sum(before, ()), action).sum()
    tiny.assert_same_gradient(found, tiny.gradient(lm, -(1 - share) * thinking - share * alone))


def test_after_thought_dropout_a_saved_agent_acts_after_the_empty_thought(model_folder, tmp_path):
    trained = LanguageModel.from_pretrained(model_folder, lora=2, context=tiny.CONTEXT)
    assert trained.chat.no_thought == ()
    with pytest.raises(ActPRMError, match="optional_thoughts=True"):
        ActPRMLoss(trained, thought_dropout=0.1)
    trained = LanguageModel.from_pretrained(
        model_folder, lora=2, context=tiny.CONTEXT, optional_thoughts=True
    )
    trained.save(tmp_path)
    lm = LanguageModel.from_pretrained(tmp_path)
    (reply,) = get_objects(step(Agent(lm, think=False)), "action")
    before, banned = sum(spelled_out(lm, "")[:-1], ()), lm.chat.action_sampling(1).banned
    expected = tiny.oracle(lm.model, before, reply.action_tokens, banned=banned)
    assert reply.log_probs == pytest.approx(expected.tolist(), abs=1e-4)


def test_the_trial_tells_rounding_from_a_wrong_tree(monkeypatch):
    monkeypatch.setattr(support, "_HALF_TOLERANCE", -1)  # As if rounding were over the limit.
    assert support.enable_tree(model := tiny.model("llama").bfloat16(), 64) is None
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}
    head = support.TreeEngine.head
    monkeypatch.setattr(support.TreeEngine, "head", lambda *given: 1.01 * head(*given))
    assert support.enable_tree(tiny.model("llama").bfloat16(), 64) == "a trial was off by 1.00%"


@pytest.mark.slow
def test_the_example_of_a_users_own_parts(model_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["example", model_folder, "1"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/06_your_own_thoughts.py"))
    assert Run("runs/own-thoughts").record["labelling"]["kept_true"] == 1
    assert "100% of the kept thoughts are true" in capsys.readouterr().out


class StockLearner(Learner):
    """A user's own learner: one stock forward pass a sequence, and no cache."""

    def _hidden(self, inputs):
        return self.model(torch.tensor([inputs]), output_hidden_states=True).hidden_states[-1][0]

    def packed(self, spans, tokens, budget):
        parts = [self._hidden(span.inputs)[-len(span.targets) :] for span in spans]
        rows = torch.arange(sum(map(len, parts))).split(list(map(len, parts)))
        tokens.computed += 1000
        return Features(torch.cat(parts), torch.cat(parts), [each.tolist() for each in rows])


def test_a_users_own_learner_scores_and_trains_as_ours_does(lm):
    def update(model):
        batch = step(tiny.policy(model), BanditWeights())
        ActPRMLoss(model, kl_coeff=0.1).backward(batch)
        return get_objects(batch, "action")[0].message, tiny.gradient(model)

    own = tiny.language_model(learner=StockLearner)
    (reply, gradient), (expected, expected_gradient) = update(own), update(lm)
    assert reply == expected
    tiny.assert_same_gradient(gradient, expected_gradient)
    assert own.tokens["training"].computed >= 1000
