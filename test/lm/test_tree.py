"""The cache and the packed tree give the numbers of one stock pass a sequence."""

import random
from functools import cache

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tiny
from oracles import check_packed, check_swept, expected, forests
from torchrl_actprm import ActPRMError, ActPRMWarning
from torchrl_actprm.lm import LanguageModel, Span
from torchrl_actprm.lm.engine import kernel, logits
from torchrl_actprm.lm.weights import checksums

KINDS = ["llama", "qwen3", "gpt2", "mistral", "gemma3"]
shared_model = cache(tiny.language_model)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=15)
@given(forests())
def test_packed_log_probs_and_gradients(kind, spans):
    lm = shared_model(kind)
    assert lm.shares_prefixes
    check_packed(lm, spans)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=15)
@given(st.lists(forests(), min_size=1, max_size=3))
def test_cached_log_probs_whatever_came_before_and_beside(kind, calls):
    lm = shared_model(kind)
    for spans in [*calls, calls[0][:1], calls[0]]:
        torch.testing.assert_close(lm.score(spans), expected(lm.model, spans), atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("lora", [0, 2])
def test_trees_of_many_blocks_and_passes_with_recomputed_activations(kind, lora, monkeypatch):
    monkeypatch.setitem(logits._LOGITS_A_CHUNK, "cpu", 16 * tiny.VOCAB)
    monkeypatch.setattr(logits, "_LOGITS_KEPT", 64 * tiny.VOCAB)
    lm, rng = tiny.language_model(kind, lora=lora, tree_tokens=64), random.Random(0)

    def text(size):
        return tuple(rng.choices(range(300), k=size))

    trunk = text(600)
    spans = [Span(trunk[:n], text(40)) for n in (3, 255, 256, 257, 600, 600)]
    spans.append(Span(text(300), text(300)))
    torch.testing.assert_close(lm.score(spans), expected(lm.model, spans), atol=2e-4, rtol=1e-4)
    check_packed(lm, spans)
    lm.tree_tokens = 200
    check_swept(lm, [[span] for span in spans])


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "lora"), [*((kind, 2) for kind in KINDS), ("llama", 0)])
@settings(max_examples=12)
@given(forests(), forests(), st.integers(1, 3), st.integers(1, 24))
def test_a_sweep_gives_the_gradient_of_one_pass(kind, lora, spans, others, size, budget):
    lm = shared_model(kind, lora=lora, tree_tokens=1)
    lm.tree_tokens = budget
    lm.score([spans[0], *others])  # Some of what it banks is cached, and some is not.
    with torch.no_grad():
        found = [score.log_probs for score in lm(spans)]
        torch.testing.assert_close(found, expected(lm.model, spans), atol=1e-4, rtol=1e-4)
    check_swept(lm, [spans[start : start + size] for start in range(0, len(spans), size)])


@pytest.mark.slow
def test_a_sweep_holds_one_segment_and_repeats_only_what_is_not_cached():
    lm, trunk = tiny.language_model(tree_tokens=20), tuple(range(100))
    groups, rows = [[Span(trunk, (first,) * 11)] for first in range(8)], []
    layer = lm.model.get_input_embeddings()
    with layer.register_forward_hook(lambda _, ids, __: rows.append(ids[0].numel())):
        for cached, repeated in [(0, 100), (60, 40), (100, 0)]:
            lm.score([Span(trunk[:cached], (0,))] if cached else [])
            rows.clear()
            lm.backward(groups, lambda _, scores: sum(s.log_probs.sum() for s in scores))
            assert (max(rows), sum(rows)) == (20, 100 + 8 * 10 + repeated)


def test_a_sweep_borrows_nothing_from_other_weights():
    lm, spans = tiny.language_model(tree_tokens=4), [Span(tuple(range(20)), (1, 2))]
    lm.score(spans)
    check_swept(tiny.nudge(lm, seed=4), [spans])


def test_a_frozen_head_leaves_no_logits_in_the_graph(lm):
    def unpack(saved):
        read.append(tuple(saved.shape))
        return saved

    for entropy in (False, True):
        read = []
        with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved, unpack):
            (score,) = lm([Span((1, 2), (3, 4, 5))], entropy=entropy)
        read.clear()
        score.log_probs.sum().backward()
        assert ((3, tiny.VOCAB) in read) == entropy


@pytest.mark.slow
@given(forests())
@settings(max_examples=20)
def test_each_distinct_token_is_computed_once(spans):
    lm = tiny.language_model()
    sequences = [span.prompt + span.tokens[:-1] for span in spans]
    distinct = len({s[:n] for s in sequences for n in range(1, len(s) + 1)})
    lm.score(spans)
    lm.score(spans)
    lm(spans)
    assert lm.tokens["inference"].computed == lm.tokens["training"].computed == distinct
    assert lm.tokens["training"].unshared == sum(map(len, sequences))


def adam_step(lm):
    lm([Span((1, 2), (3, 4))])[0].log_probs.sum().backward()
    lm.score([Span((1, 2, 3), (4, 5))])
    torch.optim.Adam(lm.trainable_parameters(), lr=0.1, fused=True).step()


def data_write(lm):
    next(p for p in lm.trainable_parameters() if p.ndim == 2).data.mul_(3)


def halve(lm):
    for parameter in lm.trainable_parameters():
        parameter.data.mul_(0.5)


def load_weights(lm):
    lm.load_state_dict(tiny.nudge(tiny.language_model(lora=2 * lm.has_adapter), 7).state_dict())


@pytest.mark.parametrize("lora", [0, 2])
@pytest.mark.parametrize("change", [adam_step, data_write, halve, load_weights])
def test_no_cache_outlives_a_weight_update(lora, change):
    lm, spans = tiny.language_model(lora=lora), [Span((1, 2, 3), (4, 5))]
    before, version = lm.score(spans), lm.version
    change(lm)
    after = lm.score(spans)
    assert lm.version == version + 1
    assert not torch.allclose(before[0], after[0], atol=1e-3)
    torch.testing.assert_close(after, expected(lm.model, spans), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("lora", [0, 2])
def test_the_frozen_model_is_the_base_and_keeps_its_cache(lora):
    lm, spans = tiny.language_model(lora=lora), [Span((1, 2, 3), (4, 5))]
    lm.score(spans, frozen=True)
    computed = lm.tokens["inference"].computed
    found = tiny.nudge(lm, 5).score(spans, frozen=True)
    torch.testing.assert_close(found, expected(tiny.model("llama"), spans), atol=1e-4, rtol=1e-4)
    assert lm.tokens["inference"].computed == computed


@pytest.mark.parametrize("shape", [(16, 512), (3, 5)])
@pytest.mark.parametrize("change", [lambda x: x / 2, torch.neg, lambda x: x.roll(1, 0)])
def test_the_checksum_notices_scaling_negation_and_reordering(shape, change):
    before = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    assert checksums([before]) == checksums([before.clone()]) != checksums([change(before)])


@pytest.mark.parametrize("lora", [0, 2])
def test_the_base_is_still_the_original_after_full_fine_tuning(model_folder, tmp_path, lora):
    tiny.nudge(LanguageModel.from_pretrained(model_folder, lora=0)).save(tmp_path / "a")
    tiny.nudge(LanguageModel.from_pretrained(tmp_path / "a", lora=lora)).save(tmp_path / "b")
    spans = [Span((1, 2, 3), (4, 5))]
    found = LanguageModel.from_pretrained(tmp_path / "b").score(spans, frozen=True)
    torch.testing.assert_close(found, expected(tiny.model("llama"), spans), atol=1e-4, rtol=1e-4)


def test_an_overwritten_base_is_refused():
    lm = tiny.nudge(LanguageModel(tiny.model("llama"), tiny.tokenizer(), lora=0))
    with pytest.raises(ActPRMError, match="keep_base"):
        lm.score([Span((1,), (2,))], frozen=True)


def test_an_interrupted_call_leaves_nothing_false_in_the_cache(lm, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    spans = [Span((1, 2, 3), (4, 5))]
    lm.score([Span((1, 2, 9), (9, 9))])
    with monkeypatch.context() as patch:
        patch.setattr(kernel.Kernel, "__call__", interrupt)  # The first layer has stored its keys.
        with pytest.raises(KeyboardInterrupt):
            lm.score(spans)
    torch.testing.assert_close(lm.score(spans), expected(lm.model, spans), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["mamba", "bloom"])
def test_other_models_take_the_plain_path_with_one_warning(kind):
    with pytest.warns(ActPRMWarning, match="shares no prefixes") as caught:
        lm = tiny.language_model(kind, lora=0)
    assert sum(warning.category is ActPRMWarning for warning in caught) == 1
    check_packed(lm, [Span((1, 2, 3), (4, 5, 6)), Span((1, 2, 3), (7, 8), start=1)])
    prompts = [(1, 2, 3), (4,)]
    samples = lm.generate(prompts, seeds=[0, 1], max_tokens=6, stop=lambda tokens: False)
    for prompt, sample in zip(prompts, samples, strict=True):
        wanted = tiny.oracle(lm.model, prompt, sample.tokens).tolist()
        assert sample.log_probs == pytest.approx(wanted, abs=1e-3)


def test_a_head_that_the_tree_would_get_wrong_is_caught_by_the_trial():
    model = tiny.model("llama")

    def halve(module, inputs, output):
        output.logits = output.logits / 2

    model.register_forward_hook(halve)
    with pytest.warns(ActPRMWarning, match="a trial was off"):
        assert not LanguageModel(model, tiny.tokenizer()).shares_prefixes


@pytest.mark.parametrize("share", [True, False])
def test_the_kl_is_the_exact_one(share):
    lm, span = tiny.language_model(share_prefixes=share), Span((1, 2, 3), (4, 5, 6))
    own, base = (
        torch.distributions.Categorical(logits=tiny.oracle_logits(module, span.prompt, span.tokens))
        for module in (lm.model, tiny.model("llama"))
    )
    found, wanted = lm([span], kl=True)[0].kl, torch.distributions.kl_divergence(own, base)
    torch.testing.assert_close(found, wanted, atol=1e-5, rtol=1e-3)
    tiny.assert_same_gradient(tiny.gradient(lm, found.sum()), tiny.gradient(lm, wanted.sum()), 1e-3)


def test_dropout_stays_off(lm):
    spans = [Span((1, 2, 3), (4, 5))]
    torch.nn.ModuleList([lm]).train()
    torch.testing.assert_close(expected(lm.model, spans), lm.score(spans), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("lora", [0, 2])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    "device",
    [
        "cpu",
        pytest.param(
            "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA")
        ),
    ],
)
def test_devices_and_precisions(model_folder, lora, precision, device):
    lm = LanguageModel.from_pretrained(
        model_folder, lora=lora, precision=precision, device=device, tree_tokens=4
    )
    assert lm.shares_prefixes
    assert {p.dtype for p in lm.trainable_parameters()} == {torch.float32}
    (sample,) = lm.generate([(1, 2, 3)], seeds=[0], max_tokens=6, stop=lambda tokens: False)
    spans = [Span((1, 2, 3), sample.tokens)]
    wanted, packed = (
        expected(tiny.model("llama"), spans)[0].tolist(),
        lm(spans, kl=True)[0].log_probs,
    )
    for found in (sample.log_probs, lm.score(spans)[0].tolist(), packed.tolist()):
        assert found == pytest.approx(wanted, abs=0.1 if precision == "bf16" else 1e-3)
    whole = tiny.gradient(lm, packed.sum())
    lm.score(spans)
    lm.backward([spans], lambda _, scores: scores[0].log_probs.sum())
    tiny.assert_same_gradient(tiny.gradient(lm), whole, 0.1 if precision == "bf16" else 1e-3)


def test_sequences_beyond_the_context_and_empty_spans_are_refused(lm):
    with pytest.raises(ActPRMError, match="4097 tokens exceed the context of 4096"):
        lm.score([Span((1,) * 4096, (2,))])
    with pytest.raises(ActPRMError, match="no tokens to score"):
        Span((1,), ())
