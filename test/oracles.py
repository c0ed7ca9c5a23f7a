"""Random trees of spans, and checks of an engine against one stock pass a span."""

import torch
from hypothesis import strategies as st

import tiny
from torchrl_actprm.lm import Span


@st.composite
def forests(draw):
    """Spans that branch off one another at any depth, repeat, and are prefixes of each other."""
    pieces = st.lists(st.integers(1, 3), min_size=1, max_size=9).map(tuple)
    spans = []
    for _ in range(draw(st.integers(1, 7))):
        prompt = draw(pieces)
        if spans and draw(st.booleans()):
            other = draw(st.sampled_from(spans))
            stem = (other.prompt + other.tokens)[: draw(st.integers(1, 20))]
            prompt = draw(st.sampled_from([other.prompt, stem, stem + prompt]))
        tokens = draw(pieces)
        spans.append(Span(prompt, tokens, start=draw(st.integers(0, len(tokens) - 1))))
    return spans


def expected(module, spans):
    return [tiny.oracle(module, span.prompt, span.tokens)[span.start :] for span in spans]


def weighted(log_probs):
    flat = torch.cat(log_probs)
    return flat @ torch.linspace(-1, 2, len(flat))


def check_packed(lm, spans):
    found, wanted = [score.log_probs for score in lm(spans)], expected(lm.model, spans)
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)
    tiny.assert_same_gradient(
        tiny.gradient(lm, weighted(found)), tiny.gradient(lm, weighted(wanted))
    )


def check_swept(lm, groups):
    """The loss is not linear, and ties a group's spans and its hidden states together."""

    def term(log_probs, hidden):
        return torch.stack([each.mean() for each in log_probs]).logsumexp(0) + hidden.sin().mean()

    def loss(indices, scores):
        called.extend(indices)
        scores = iter(scores)
        parts = [[next(scores) for _ in groups[index]] for index in indices]
        return sum(term([s.log_probs for s in part], part[0].hidden) for part in parts)

    def hidden(span):
        inputs = torch.tensor([span.prompt + span.tokens[: span.start]])
        return lm.model(inputs, output_hidden_states=True).hidden_states[-1][0, -1]

    called = []
    lm.backward(groups, loss)
    assert sorted(called) == list(range(len(groups)))
    found = tiny.gradient(lm)
    wanted = sum(term(expected(lm.model, group), hidden(group[0])) for group in groups)
    tiny.assert_same_gradient(found, tiny.gradient(lm, wanted), 2e-4)
