"""Quotes, and inferring them from actions."""

import json
import math
import random
from itertools import permutations

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from torchrl_actprm import ActPRMError
from torchrl_actprm.data import Conversation, Episode, Message, ToolCall
from torchrl_actprm.evidence import EvidenceModel, as_thought, quotes_in, units
from torchrl_actprm.evidence.linear import RowSums, Weights
from torchrl_actprm.evidence.prior import JUMP, STOP, Graph, Vocabulary, Walk
from torchrl_actprm.evidence.quotes import MAX_QUOTE_CHARACTERS
from torchrl_actprm.evidence.reader import Reader

ENGLISH = (
    ["{} is for {}. ", "{} uses {}. ", "Which depot ships {}?"],
    ["tent", "lamp", "desk"],
    ["Kim", "Ben", "Ann"],
    ["red", "green", "blue"],
)
CHINESE = (
    ["{}属于{}。", "{}住在{}。", "{}送到哪里\uff1f"],
    ["帐篷", "台灯", "书桌"],
    ["张伟", "李娜", "王芳"],
    ["北京", "上海", "广州"],
)


def asked(text):
    return Conversation((Message("user", text),))


def answered(question, answer):
    return Episode((Message("user", question), Message("assistant", answer)))


def look_up(language, seed):
    rng = random.Random(seed)
    (first, second, question), *groups = language
    items, people, places = (rng.sample(group, 3) for group in groups)
    facts = [*map(first.format, items, people), *map(second.format, people, places)]
    episode = answered("".join(rng.sample(facts, 6)) + question.format(items[0]), places[0])
    return episode, [facts[0].strip(), facts[3].strip()]


def in_the_plural(seed):
    rng = random.Random(seed)
    names, kinds, foods = (rng.sample(group, 3) for group in (ENGLISH[2], ENGLISH[1], ENGLISH[3]))
    facts = [
        *map("{} has a {}.".format, names, kinds),
        *map("All {}s look {}.".format, kinds, foods),
    ]
    question = f" What colour has {names[0]}?"
    return answered(" ".join(rng.sample(facts, 6)) + question, foods[0]), [facts[0], facts[3]]


def route(seed):
    """The action is in no quote, and follows from the words of two."""
    rng = random.Random(seed)
    a, b, c, d, e, f = rng.sample(["inn", "mill", "dock", "farm", "bank", "park"], 6)
    ways = rng.choices(["road", "ferry"], k=5)
    legs = zip([a, b, a, b, c], ways, [b, c, d, e, f], strict=True)
    facts = [f"From {start} a {way} leads to {end}." for start, way, end in legs]
    text = " ".join(rng.sample(facts, 5)) + f" How from {a} to {c}?"
    return answered(text, "".join(way[0] for way in ways[:2])), facts[:2]


def refund(seed):
    rng = random.Random(seed)
    order, card, other = (f"{letter}{rng.randrange(1000, 9999)}" for letter in "ACX")
    messages = (
        Message("user", f"Hello. Refund order {order}. Thanks."),
        Message("assistant", tool_calls=(ToolCall("whoami"),)),
        Message("tool", json.dumps({"user": other, "wallet": {"card": card}, "age": 30})),
        Message("assistant", tool_calls=(ToolCall("refund", json.dumps([order, card])),)),
    )
    return Episode(messages), {f"Refund order {order}.", f'"card": "{card}"'}


def last_chain(model, episode):
    return model.chain(Conversation(episode.messages[:-1]), episode.messages[-1])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("It costs 3.50. Why?\r\n|a b|c d|", ["It costs 3.50.", "Why?", "a b", "c d"]),
        ("下雨了。怎么办\uff1f", ["下雨了。", "怎么办\uff1f"]),
        ('[{"a": "x, y. Z", "b": [1, 2]}]', ['"a": "x, y. Z"', '"b":', "1", "2"]),
        (" \n--- ", []),
    ],
)
def test_units(text, expected):
    assert [unit.text for unit in units(asked(text))] == expected


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([*'ab .|\n\t"\\,雨。\u2028', '{"', "x" * 90])).map("".join))
def test_units_are_spans_and_a_thought_parses_back(text):
    found = units(state := asked(text))
    assert all(
        text[q.start : q.end] == q.text and len(q.text) <= MAX_QUOTE_CHARACTERS for q in found
    )
    assert "\n" not in (thought := as_thought(found))
    assert [quote.text for quote in quotes_in(thought, state)] == [quote.text for quote in found]


def test_quotes_come_from_the_newest_place_and_a_misquote_from_none():
    found = quotes_in("Go up. | Go down. | here", asked("Go up. Stay here. Go up."))
    assert [(quote.start, quote.end) for quote in found] == [(18, 24), (12, 16)]


def test_row_sums_have_the_gradient_of_a_sum():
    matrix = torch.arange(8.0).view(4, 2).requires_grad_()
    sums = RowSums([[0, 2, 2], [], [2]])(matrix)
    (sums * torch.tensor([[1.0], [10.0], [100.0]])).sum().backward()
    assert sums.tolist() == [[8, 11], [0, 0], [4, 5]]
    assert matrix.grad[:, 0].tolist() == [1, 0, 102, 0]


def test_the_marginal_likelihood_is_the_sum_over_all_chains():
    state, action = asked("A1 has B2. Who has A1?"), Message("assistant", "B2")
    vocabulary, weights = Vocabulary(frozenset(), frozenset()), Weights(1)
    model = EvidenceModel(vocabulary, Reader([action], ["task"]))
    graph = Graph(state, vocabulary, weights)

    def probability(choice, target):
        odds = {move.target: math.exp(move.bias) for move in choice.moves}
        return odds.get(target, 0.0) / sum(odds.values())

    # Before fitting, the reader spells, copies from any quote or copies from the last one.
    spelled, words = (2 / 36) ** 3, [{"a1", "has", "b2"}, {"who", "has", "a1"}]
    expected = 0.0
    for chain in (chain for length in range(3) for chain in permutations(range(2), length)):
        walk, prior = Walk(), 1.0
        for unit in chain:
            choice = graph.choice(walk)
            prior *= probability(choice, unit)
            walk = walk.then(choice, [move.target for move in choice.moves].index(unit), 0.0)
        likelihood = spelled
        if chain:
            sources = set().union(*(words[unit] for unit in chain)), words[chain[-1]]
            likelihood = (spelled + sum(("b2" in each) / len(each) for each in sources)) / 3
        expected += prior * probability(graph.choice(walk), STOP) * likelihood
    step = model._step(state, action)
    step[0].jumps.moves[0].bias = -50.0  # So the jumps, which the sum above omits, add nothing.
    assert probability(graph.choice(Walk()), JUMP) > 0
    assert model._marginal([step], 0.0)().item() == pytest.approx(math.log(expected), abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("language", [ENGLISH, CHINESE], ids=["English", "Chinese"])
def test_a_planted_chain_is_found_in_order(language):
    model = EvidenceModel.fit(look_up(language, seed)[0] for seed in range(50))
    assert model.gain.nats == pytest.approx(math.log(3), abs=0.4)
    for episode, facts in (look_up(language, seed) for seed in range(100, 110)):
        assert [quote.text for quote in last_chain(model, episode).quotes] == facts


@pytest.mark.slow
def test_a_chain_links_a_word_to_its_plural():
    model = EvidenceModel.fit(in_the_plural(seed)[0] for seed in range(60))
    for episode, facts in map(in_the_plural, range(100, 110)):
        assert [quote.text for quote in last_chain(model, episode).quotes] == facts


@pytest.mark.slow
def test_chains_explain_an_action_that_no_quote_states():
    model = EvidenceModel.fit(route(seed)[0] for seed in range(60))
    assert model.gain.nats == pytest.approx(math.log(4), abs=0.3)
    for episode, facts in map(route, range(100, 110)):
        assert facts[1] in (quotes := {q.text for q in last_chain(model, episode).quotes})
        assert quotes <= set(facts)


@pytest.mark.slow
def test_a_call_quotes_each_of_its_values_and_a_seed_decides_the_fit():
    logs = [refund(seed)[0] for seed in range(20)]
    model, again = (EvidenceModel.fit(logs, calls_only=True) for _ in range(2))
    episode, facts = refund(100)
    assert {quote.text for quote in last_chain(model, episode).quotes} == facts
    assert last_chain(model, episode) == last_chain(again, episode)
    assert model.chain(Conversation(), episode.messages[-1]).quotes == ()


def test_nothing_is_quoted_where_quoting_explains_nothing():
    rng = random.Random(0)
    logs = [answered(f"Toss {n}. Well?", rng.choice(["heads", "tails"])) for n in range(30)]
    model = EvidenceModel.fit(logs)
    assert not model.gain.helps
    assert last_chain(model, logs[0]).quotes == ()


def test_logs_without_a_step_are_refused():
    with pytest.raises(ActPRMError, match="no tool call"):
        EvidenceModel.fit([answered("Hi?", "Hello.")], calls_only=True)
