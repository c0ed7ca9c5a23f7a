"""Hybrid, soft-capped, sink and multimodal models, and the plain path, against the stock model."""

import copy
import json
import pickle
import random
from functools import cache

import pytest
import torch
import transformers as hf
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from peft import LoraConfig, PeftModel

import small_runs
import tiny
from oracles import check_packed, check_swept, expected, forests
from torchrl_actprm import ActPRMError, ActPRMWarning
from torchrl_actprm.data import Context
from torchrl_actprm.envs import LogReplayEnv
from torchrl_actprm.lm import LanguageModel, Sampling, Span, export_model
from torchrl_actprm.lm.engine import cache as cache_module

HYBRIDS = ["lfm2", "qwen3_5", "qwen3_next"]
FAMILIES = [*HYBRIDS, "gpt_oss", "gemma2", "gemma4", "mistral3", "qwen3_vl"]
NEVER = lambda tokens: False  # noqa: E731


@cache
def pair(kind):
    """Ours, and the same weights in a model that none of our code has touched."""
    lm = tiny.language_model(kind)
    stock = LanguageModel(tiny.model(kind), tiny.tokenizer(), lora=2, share_prefixes=False)
    stock.load_state_dict(lm.state_dict())
    assert lm.shares_prefixes
    return lm, stock


def check_samples(lm, module, prompts, length=6, stop=NEVER):
    samples = lm.generate(prompts, seeds=range(len(prompts)), max_tokens=length, stop=stop)
    for prompt, sample in zip(prompts, samples, strict=True):
        drawn = sample.tokens
        prefixes = (torch.tensor([prompt + drawn[:n]]) for n in range(len(drawn)))
        logits = torch.stack([module(each, use_cache=False).logits[0, -1] for each in prefixes])
        wanted = logits.log_softmax(-1)[range(len(drawn)), drawn]
        assert sample.log_probs == pytest.approx(wanted.tolist(), abs=1e-3)
    return samples


@pytest.mark.slow
@pytest.mark.parametrize("kind", FAMILIES)
def test_scores_samples_and_gradients_are_the_stock_models(kind):
    (lm, stock), rng = pair(kind), random.Random(0)
    trunk = tuple(rng.choices(range(300), k=70))
    spans = [Span(trunk[:n], tuple(rng.choices(range(3), k=5))) for n in (1, 30, 70, 70, 70)]
    wanted = expected(stock.model, spans)
    torch.testing.assert_close(lm.score(spans), wanted, atol=2e-4, rtol=1e-4)
    check_samples(lm, stock.model, [trunk[:30], trunk[:30], trunk[:9]], 3)
    slope = tiny.gradient(stock, torch.cat(wanted).sum())
    for lm.tree_tokens in (512, 24):
        lm.backward([[s] for s in spans], lambda _, scores: sum(s.log_probs.sum() for s in scores))
        tiny.assert_same_gradient(tiny.gradient(lm), slope, 3e-4)
    whole = torch.cat([score.log_probs for score in lm(spans)]).sum()  # With recomputation.
    tiny.assert_same_gradient(tiny.gradient(lm, whole), slope, 3e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["lfm2", "qwen3_5"])
@settings(max_examples=8, phases=[Phase.generate])
@given(st.lists(forests(), min_size=2, max_size=3), st.integers(1, 24))
def test_recurrent_states_fork_wherever_calls_branch(kind, calls, budget):
    lm, stock = pair(kind)
    lm.tree_tokens = budget
    for spans in [*calls, calls[0]]:
        with torch.no_grad():
            torch.testing.assert_close(
                lm.score(spans), expected(stock.model, spans), atol=2e-4, rtol=1e-4
            )
        lm.generate([spans[0].prompt] * 2, seeds=[0, 1], max_tokens=2, stop=NEVER)
    check_swept(lm, [[span] for span in calls[0]])


def test_a_hybrids_states_carry_over_passes_and_stay_few(monkeypatch):
    monkeypatch.setitem(cache_module._TOKENS_A_PASS, "cpu", 7)
    lm, stock = pair("lfm2")
    prompt, sizes = tuple(range(30)), []
    for turn in range(8):
        with torch.no_grad():
            first, _ = check_samples(lm, stock.model, [prompt, prompt], 3)
        prompt += (*first.tokens, *range(turn, turn + 10))
        sizes.append(len(lm._engine._caches["state"]._states._rows))
    assert max(sizes[4:]) <= max(sizes[:4])


@pytest.mark.slow
def test_a_hybrid_computes_each_distinct_token_about_once():
    lm = tiny.language_model("qwen3_5", context=Context(thought_tokens=12))
    distinct, compute = set(), lm._engine.cached

    def recording(spans, *rest):
        distinct.update(s.inputs[:n] for s in spans for n in range(1, len(s.inputs) + 1))
        return compute(spans, *rest)

    lm._engine.cached = recording
    LogReplayEnv([tiny.episode("a", 3)]).rollout(3, tiny.policy(lm, num_thoughts=8))
    assert len(distinct) <= lm.tokens["inference"].computed <= 1.1 * len(distinct)


def test_a_copy_of_a_hybrid_uses_its_own_weights():
    lm, spans = tiny.language_model("lfm2"), [Span((1, 2, 3), (4, 5))]
    before = lm.score(spans)
    for other in (copy.deepcopy(lm), pickle.loads(pickle.dumps(lm))):
        assert not torch.allclose(tiny.nudge(other, 3).score(spans)[0], before[0], atol=1e-3)
    lm.forget()
    torch.testing.assert_close(lm.score(spans), before)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma3", "lfm2", "mamba", "bloom"])
def test_the_plain_path_decodes_in_one_batch(kind):
    lm, calls = tiny.language_model(kind, lora=0, share_prefixes=False), []
    prompts = [(1, 2, 3, 4, 5), (1, 2, 3, 4, 5), (7,), (8, 9)]
    with lm.model.get_input_embeddings().register_forward_hook(lambda *_: calls.append(1)):
        lm.generate(prompts, seeds=range(4), max_tokens=6, stop=NEVER)
    batches = (
        3 if kind in ("mamba", "bloom") else 1
    )  # One for each length, where padding would show.
    assert (len(calls), lm.tokens["inference"].computed) == (6 * batches, 8 + 4 * 5)
    check_samples(lm, lm.model, prompts, stop=lambda tokens: tokens[-1] % 4 == 0)


@pytest.mark.parametrize("kind", ["rwkv", "bart"])
def test_models_that_padding_would_change_sample_exactly(kind):
    lm = tiny.language_model(kind, lora=0, share_prefixes=False)
    check_samples(lm, lm.model, [(1, 2, 3, 4), (1, 2, 3, 4), (7,)], stop=lambda t: t[-1] % 4 == 0)


def test_a_hybrids_prompt_may_be_another_prompt_and_its_next_token():
    lm, _ = pair("lfm2")
    greedy = {"max_tokens": 5, "stop": NEVER, "sampling": Sampling(temperature=0)}
    (alone,) = lm.generate([(5, 6, 7)], seeds=[0], **greedy)
    first, second = lm.generate([(5, 6, 7), (5, 6, 7, alone.tokens[0])], seeds=[0, 1], **greedy)
    assert (first.tokens, second.tokens[:4]) == (alone.tokens, alone.tokens[1:])


def test_longrope_samples_and_scores_alike_on_both_sides_of_its_switch():
    with pytest.warns(ActPRMWarning, match="past 8 tokens"):
        lm = tiny.language_model("phi3", lora=0)
    prompts = [(1, 2, 3, 4, 5), (1, 2, 3, 4, 5, 6, 7), tuple(range(12)), (1,)]
    samples = check_samples(lm, lm.model, prompts)
    scores = lm.score([Span(p, sample.tokens) for p, sample in zip(prompts, samples, strict=True)])
    for score, sample in zip(scores, samples, strict=True):
        assert score.tolist() == pytest.approx(sample.log_probs, abs=1e-3)
    short = tiny.language_model("phi3", context=Context(max_tokens=8))
    assert short.shares_prefixes
    check_packed(short, [Span((1, 2, 3), (4, 5, 6, 7, 8))])


@pytest.mark.parametrize("kind", ["mistral3", "qwen3_vl"])
def test_a_model_that_sees_is_trained_on_text_and_exported_whole(kind, tmp_path):
    tiny.model(kind).save_pretrained(base := tmp_path / "base")
    tiny.tokenizer().save_pretrained(base)
    (base / "preprocessor_config.json").write_text('{"size": 3}')
    lm = tiny.nudge(LanguageModel.from_pretrained(base, lora=2))
    trained = [name for name, parameter in lm.model.named_parameters() if parameter.requires_grad]
    assert all("language_model" in name for name in trained)
    lm.save(tmp_path / "adapter")
    export_model(tmp_path / "adapter", out := tmp_path / "out", think=False)
    assert (out / "preprocessor_config.json").read_text() == '{"size": 3}'
    spans, whole = [Span((1, 2), (3, 4))], hf.AutoModelForImageTextToText.from_pretrained(out)
    torch.testing.assert_close(lm.score(spans), expected(whole, spans), atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_a_run_that_adapted_a_vision_tower_resumes(tmp_path):
    def load(lora):
        return LanguageModel(
            tiny.model("mistral3"), tiny.tokenizer(), lora=lora, context=tiny.CONTEXT
        )

    everywhere = LoraConfig(r=2, lora_alpha=4, target_modules="all-linear", task_type="CAUSAL_LM")
    with small_runs.stopped_after(1):
        small_runs.train("sft", tmp_path, lm=load(everywhere), updates=2)
    record = json.loads((path := tmp_path / "run.json").read_text())
    del (
        record["model"]["forms_version"],
        record["model"]["adapter_version"],
    )  # As version 0.1.0 wrote it.
    path.write_text(json.dumps(record))
    assert small_runs.train("sft", tmp_path, lm=load(2), updates=2, resume=True).record["finished"]


@pytest.mark.parametrize("quantize", ["nf4", "int8"])
@pytest.mark.slow
def test_a_quantized_base_trains_and_exports(quantize, tmp_path, monkeypatch):
    pytest.importorskip("bitsandbytes")
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True, raising=False)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 32, "initializer_range": 0.1}
    tiny.model("llama", **sizes).save_pretrained(base := tmp_path / "base")
    tiny.tokenizer().save_pretrained(base)
    lm = LanguageModel.from_pretrained(base, lora=2, quantize=quantize, context=tiny.CONTEXT)
    assert lm.shares_prefixes
    layers = [layer for layer in lm.modules() if hasattr(layer, "state")]
    assert len({layer.state.CB.data_ptr() for layer in layers}) == len(layers) / 2
    assert not any(getattr(layer, "support_avx512bf16_for_cpu", False) for layer in lm.modules())
    run = small_runs.train(
        "taught", tmp_path / "run", lm=lm, updates=1, teacher=base, teacher_steps=2
    )
    spans = [Span((1, 2, 3), tuple(range(4, 30)))]
    (found,) = lm.score(spans)
    torch.testing.assert_close(
        LanguageModel.from_pretrained(run.folder / "final").score(spans)[0], found
    )
    export_model(run.folder / "final", tmp_path / "out", think=False)
    merged = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert not hasattr(merged.config, "quantization_config")
    unrounded = PeftModel.from_pretrained(
        hf.AutoModelForCausalLM.from_pretrained(base), run.folder / "final"
    )
    near, far = ((expected(model, spans)[0] - found).abs().mean() for model in (merged, unrounded))
    assert near < (0.05 if quantize == "int8" else far / 5)  # Int8 rounds the activations too.
    with pytest.raises(ActPRMError, match="cannot be trained"):
        LanguageModel.from_pretrained(base, lora=0, quantize=quantize)
