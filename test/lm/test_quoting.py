"""A model that quotes can draw only quotes, and is scored as it drew them."""

import itertools
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict.nn import TensorDictSequential

import tiny
from torchrl_actprm.data import Context, Conversation, Episode, Message
from torchrl_actprm.envs import LogReplayEnv, get_objects
from torchrl_actprm.evidence.quotes import excerpts, is_quoted
from torchrl_actprm.lm import Constraint, LanguageModel, export_model
from torchrl_actprm.modules import ActionScorer, Agent, ThoughtSampler
from torchrl_actprm.objectives import ActPRMLoss, BanditWeights

TEXT = "A key. The wall is far.\n赤い鍵。Go?"
LOG = Episode((Message("user", TEXT), Message("assistant", "go")))
sequences = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=2).map(tuple), max_size=3)


def quoting(template="smollm2", **options):
    context = Context(thought_tokens=24, action_tokens=2)
    lm = LanguageModel(
        tiny.model("llama"), tiny.tokenizer(template), lora=2, context=context, **options
    )
    lm.chat.quoting = True
    return tiny.nudge(lm, size=0.05)


def steps(policy, rows=8):
    return LogReplayEnv([LOG] * rows, num_envs=rows).rollout(1, policy)


@settings(derandomize=True, max_examples=50, deadline=None)
@given(sequences.filter(bool), sequences, st.lists(st.integers(0, 2), max_size=3))
def test_the_allowed_tokens_are_those_that_continue_some_whole_sequence(first, later, tokens):
    chains = (c for count in range(5) for c in itertools.product(later, repeat=count))
    wholes = [(*a, *itertools.chain(*rest), 9) for rest in chains for a in first]
    wanted = [
        tuple(sorted({w[at] for w in wholes if list(w[:at]) == tokens[:at]}))
        for at in range(len(tokens) + 1)
    ]
    assert Constraint(tuple(first), tuple(later), (9,)).allowed(tokens) == wanted


@pytest.mark.parametrize("template", ["smollm2", "qwen3"])
def test_even_a_random_model_can_only_quote(template):
    lm = quoting(template)
    thoughts = [reply.thought for reply in get_objects(steps(Agent(lm), 16), "action")]
    whole = [thought.text.split(" | ") for thought in thoughts if not thought.capped]
    assert max(map(len, whole)) > 1
    assert {q for each in whole for q in each} <= {
        "-",
        "A key.",
        "The wall is far.",
        "赤い鍵。",
        "Go?",
    }
    assert all(t.tokens == lm.chat.thought_tokens(t.text) for t in thoughts if not t.capped)
    lm.chat.quoting = False
    free = get_objects(steps(Agent(lm), 2), "action")
    assert not any(is_quoted(r.thought.text, Conversation(LOG.messages[:1])) for r in free)


def oracle(lm, thought):
    """The sampled tokens' log-probs, from the stock forward pass and a softmax over the allowed."""
    state = Conversation(LOG.messages[:1])
    prompt = lm.chat.prompt(state) + thought.opening
    logits = lm.model(torch.tensor([prompt + thought.sampled])).logits[0, len(prompt) - 1 :]
    allowed = lm.chat.quote_constraint(state).allowed(thought.sampled)
    rows = zip(logits, allowed, thought.sampled, strict=False)
    return torch.stack([row[token] - row[list(own)].logsumexp(0) for row, own, token in rows])


@pytest.mark.parametrize("share_prefixes", [True, False])
def test_sampling_and_rescoring_have_the_constrained_log_probs(share_prefixes):
    agent = Agent(lm := quoting(share_prefixes=share_prefixes))
    batch = steps(agent)
    for reply in get_objects(batch, "action"):
        found = torch.tensor(reply.thought.log_probs)
        torch.testing.assert_close(found, oracle(lm, reply.thought).detach(), atol=1e-4, rtol=0)
    torch.testing.assert_close(agent.log_prob(batch), batch["action_log_prob"], atol=1e-3, rtol=0)


def test_act_prm_has_the_gradient_of_the_constrained_log_probs():
    lm = quoting()
    sampler = ThoughtSampler(lm, num_thoughts=3, proposal="state")
    batch = BanditWeights()(steps(TensorDictSequential(sampler, ActionScorer(lm)), 1).reshape(-1))
    batch["action_weight"] = torch.zeros_like(batch["action_weight"])
    ActPRMLoss(lm).backward(batch)
    pairs = zip(
        batch["thought_weight"][0], get_objects(batch, "candidates")[0].thoughts, strict=True
    )
    loss = -sum(weight * oracle(lm, thought).sum() for weight, thought in pairs)
    wanted = torch.autograd.grad(loss, lm.trainable_parameters())
    torch.testing.assert_close(
        [p.grad for p in lm.trainable_parameters()], list(wanted), atol=1e-4, rtol=1e-3
    )


def test_only_what_the_prompt_shows_can_be_quoted():
    lm = tiny.language_model(context=replace(tiny.CONTEXT, history=0))
    said = ["Go.", "go", "Old news.", "go", "New <s> key."]
    state = Conversation(tuple(map(Message, itertools.cycle(["user", "assistant"]), said)))
    first = lm.chat.quote_constraint(state).first
    assert [lm.chat.decode(each).strip()[:3] for each in first] == ["-", "Go.", "New"]
    assert lm.chat.tokenizer.bos_token_id not in first[-1]


def test_an_excerpt_shows_where_a_quote_stands():
    state = Conversation((Message("system", "Be brief."), Message("user", TEXT)))
    assert [tuple(each.values()) for each in excerpts("The wall is far. | Be brief.", state)] == [
        ("user", "A key. ", "The wall is far.", "\n赤い鍵。Go?"),
        ("system", "", "Be brief.", ""),
    ]
    assert not any(excerpts(thought, state) for thought in (None, "-", "The wall is near.", "wall"))


@pytest.mark.slow
def test_chat_marks_the_quotes_and_an_export_says_that_it_can_misquote(
    actprm, model_folder, monkeypatch
):
    lm = LanguageModel.from_pretrained(model_folder, context=Context(action_tokens=1), quoting=True)
    lm.save("saved")
    assert not LanguageModel.from_pretrained("saved", quoting=False).chat.quoting
    lines = iter([TEXT.splitlines()[0]] * 4)
    monkeypatch.setattr("builtins.input", lambda *_: next(lines, None) or raise_eof())
    said = actprm("chat --model saved --temperature 1 --no-keep-thoughts")
    assert "From the user: A key. [[The wall is far.]]" in said
    with pytest.warns(match="it can misquote"):
        export_model("saved", "exported")


def raise_eof():
    raise EOFError
