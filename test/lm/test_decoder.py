"""Our decoder of the Llama family, and its kernels, give the numbers of transformers and peft."""

import warnings

import numpy as np
import pytest
import torch
import transformers as hf
from peft import LoraConfig, get_peft_model

import small_runs
import tiny
from oracles import check_packed, check_swept, expected, weighted
from torchrl_actprm import ActPRMWarning
from torchrl_actprm.lm import LanguageModel, Span, loaded
from torchrl_actprm.lm.engine import (
    cpu,
    kernel,
    kv_buffers,
    llama,
    pointwise,
    projection,
    segments,
    support,
)
from torchrl_actprm.lm.engine.decoder import StockDecoder

TRUNK = tuple(range(3, 43))
SPANS = [Span(TRUNK, (5, 6, 7)), Span(TRUNK, (8, 9)), Span(TRUNK[:7], (1, 2)), Span((4,), (2,))]
SIZES = {
    **{"vocab_size": tiny.VOCAB, "hidden_size": 32, "intermediate_size": 48},
    **{"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2},
    **{"initializer_range": 0.15, "pad_token_id": None, "bos_token_id": None, "eos_token_id": None},
}
SLIDING = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "attention_multiplier": 0.2}
CONFIGS = {
    "llama": hf.LlamaConfig(**SIZES, attention_bias=True, mlp_bias=True, rope_parameters=YARN),
    "qwen2": hf.Qwen2Config(**SIZES, **SLIDING),
    "qwen3": hf.Qwen3Config(**SIZES, **SLIDING, head_dim=16, tie_word_embeddings=True),
    "mistral": hf.MistralConfig(**SIZES, sliding_window=5),
    "smollm3": hf.SmolLM3Config(**SIZES, no_rope_layers=[0, 1]),
    "granite": hf.GraniteConfig(**SIZES, **GRANITE, logits_scaling=2.0),
}


def model(family):
    """Norms and biases are random too, so that none can be left out unnoticed."""
    torch.manual_seed(0)
    made = hf.AutoModelForCausalLM.from_config(type(CONFIGS[family])(**CONFIGS[family].to_dict()))
    for parameter in made.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter) * (parameter.ndim == 1)
    return made


def load(made, lora=2, **options):
    torch.manual_seed(0)
    return tiny.nudge(LanguageModel(made, tiny.tokenizer(), lora=lora, tree_tokens=36, **options))


def check(lm):
    torch.testing.assert_close(lm.score(SPANS), expected(lm.model, SPANS), atol=2e-4, rtol=1e-4)
    check_swept(lm, [SPANS[:2], SPANS[2:]])
    check_packed(lm, SPANS)


@pytest.mark.parametrize("family", CONFIGS)
@pytest.mark.parametrize("lora", [0, 2])
def test_each_family(family, lora):
    lm = load(model(family), lora)
    check(lm)
    assert isinstance(lm._engine.decoder(), llama.LlamaDecoder)


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["q_proj", "v_proj", "up_proj"], "rank_pattern": {"v_proj": 3}},
        {"target_modules": ["k_proj", "down_proj"], "use_dora": True},
        {"target_modules": ["k_proj"], "use_rslora": True, "bias": "all"},
        {"target_modules": ["o_proj", "embed_tokens", "lm_head"]},
        {"target_modules": ["o_proj"], "modules_to_save": ["input_layernorm", "gate_proj"]},
    ],
    ids=["some layers", "DoRA", "biases", "embeddings", "whole modules"],
)
def test_adapters_of_a_users_own(options):
    check(load(model("llama"), LoraConfig(r=2, **options)))


def test_a_model_that_fails_the_trial_or_gains_a_hook_runs_its_own_modules():
    odd = model("llama")
    odd.model.layers[0].mlp.act_fn = torch.nn.Tanh()
    hooked = load(model("llama"))
    hooked.model.get_decoder().layers[0].mlp.register_forward_hook(lambda *given: 2 * given[2])
    for lm in (load(odd), hooked):
        assert isinstance(lm._engine.decoder(), StockDecoder)
        check(lm)
        assert not any("forward" in vars(module) for module in lm.modules())


@pytest.mark.parametrize("trainable", [True, False])
def test_rounding_in_bf16_does_not_fail_the_trial(trainable, monkeypatch):
    monkeypatch.setattr(support, "_HALF_TOLERANCE", -1)  # SmolLM2's is over the real limit.
    lm = load(model("qwen3").bfloat16().requires_grad_(trainable))
    assert isinstance(lm._engine.decoder(), llama.LlamaDecoder)
    assert {p.dtype for p in lm.parameters() if not p.requires_grad} == {torch.bfloat16}


def test_joined_weights_take_no_more_memory_and_are_saved_as_they_were(tmp_path):
    lm = load(model("qwen2"))
    for dtype in (torch.float32, torch.float64, torch.float32):
        lm.to(dtype).score(SPANS)
        storages = {p.untyped_storage() for p in lm.parameters()}
        assert len(storages) < len(list(lm.parameters()))
        assert sum(s.nbytes() for s in storages) == sum(p.nbytes for p in lm.parameters())
    lm.model.unload().save_pretrained(tmp_path)
    saved = hf.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(saved.state_dict(), model("qwen2").state_dict(), atol=0, rtol=0)


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="no x86 kernels")
@pytest.mark.parametrize("make", [lambda: model("llama"), lambda: tiny.model("gemma3")])
def test_onednn_with_a_packed_and_merged_copy_for_sampling(make, monkeypatch):
    monkeypatch.setattr(cpu, "prefers_onednn", lambda: True)
    monkeypatch.setattr(cpu, "_FEWEST_WEIGHTS", 0)
    lm, product, packed = load(make()), cpu.product, set()
    monkeypatch.setattr(cpu, "product", lambda *x: packed.add(x[1].is_mkldnn) or product(*x))
    for seed in (1, 2):
        tiny.nudge(lm, seed)
        (drawn,) = lm.generate([TRUNK], seeds=[0], max_tokens=4, stop=lambda _: False)
        wanted = tiny.oracle(lm.model, TRUNK, drawn.tokens).tolist()
        assert drawn.log_probs == pytest.approx(wanted, abs=1e-3)
        check(lm)
    assert packed == {True, False}


def test_a_bf16_merge_is_right_on_average_where_rounding_would_lose_it(monkeypatch):
    monkeypatch.setitem(projection._MERGED_AT_ONCE, "cpu", 50_000)
    weight = torch.tensor([1.5, -1.5]).repeat(600, 250).bfloat16()
    down, up = torch.ones(500, 1), torch.tensor([[2**-10, -(2**-9), 0]]).repeat(1, 200)
    assert torch.equal((weight + up.T).bfloat16(), weight)
    added = (found := projection.merged(weight, down, up)).float() - weight.float()
    assert torch.equal(found, projection.merged(weight, down, up))
    assert set(added.abs().unique().tolist()) == {0, 2**-7}
    assert not added[2::3].any()
    means = added.view(200, 3, 250, 2).mean((0, 2))
    torch.testing.assert_close(means, up.T[:3].expand(3, 2), rtol=0.05, atol=0)


@pytest.mark.parametrize("autocast", [False, True])
def test_a_small_adapter_shows_in_a_copy_for_sampling_in_bf16(autocast):
    torch.manual_seed(0)
    base = torch.nn.Linear(
        512, 512, bias=False, dtype=torch.float32 if autocast else torch.bfloat16
    )
    base.weight.data.copy_(torch.tensor([1.5, -1.5]).repeat(512, 256))  # Each row sums to 0.
    adapted = get_peft_model(torch.nn.Sequential(base), LoraConfig(r=1, target_modules=["0"]))
    layer, x = adapted.base_model.model[0], torch.ones(1, 512, dtype=base.weight.dtype)
    layer.lora_A.default.weight.data.fill_(2**-13)
    layer.lora_B.default.weight.data.fill_(1)
    with torch.no_grad(), torch.autocast("cpu", enabled=autocast):
        found = projection.Projection(layer, packed=True)(x)
    assert found.float().mean().item() == pytest.approx(512 * 8 * 2**-13, rel=0.1)


@pytest.mark.parametrize("family", ["qwen2", "mistral"])
def test_attention_by_plain_products(family, monkeypatch):
    monkeypatch.setattr(kernel.Kernel, "is_fused", lambda *_: False)
    check(load(model(family)))


@pytest.mark.parametrize("softcap", [None, 1.5])
@pytest.mark.parametrize("has_sinks", [False, True])
def test_the_gradient_of_plain_products(softcap, has_sinks, monkeypatch):
    monkeypatch.setattr(kernel.Kernel, "is_fused", lambda *_: False)
    torch.manual_seed(0)
    shapes = (2, 3, 4, 2), (2, 1, 6, 2), (2, 1, 6, 3), (2, 3, 1, 1)
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    mask = kernel.Mask.of(np.tri(4, 6, 2, dtype=bool), inputs[0])
    assert mask.prefix == 3

    def attend(q, k, v, sinks):
        sinks = sinks if has_sinks else None
        return kernel.Kernel(0.7, 0, softcap, sinks)(q, k, v, mask, sinks)

    assert torch.autograd.gradcheck(attend, inputs)


def test_dummy_rows_and_several_blocks_change_nothing(monkeypatch):
    monkeypatch.setattr(llama.LlamaDecoder, "rows", lambda _, tokens: -(-tokens // 7) * 7)
    monkeypatch.setitem(segments._BLOCK, "cpu", 5)
    monkeypatch.setitem(kv_buffers._QUERY_BLOCK, "cpu", 5)
    check(load(model("qwen3")))


def test_an_offset_that_all_keys_share_costs_no_precision_in_bf16(monkeypatch):
    """Qwen2's keys have a large bias, which makes scores in the hundreds."""
    q, k, v = torch.randn(3, 1, 1, 32, 64, generator=torch.Generator().manual_seed(0)).bfloat16()
    k, mask = k + 50, torch.zeros(32, 32).bfloat16()
    wanted = torch.softmax(q.double() @ k.double().mT / 8, -1) @ v.double()
    monkeypatch.setattr(kernel.Kernel, "is_fused", lambda *_: False)
    found = kernel.Kernel(None, 0)(q, k, v, kernel.Mask(mask), None)
    torch.testing.assert_close(found.double(), wanted, atol=0.03, rtol=0)


@pytest.mark.parametrize("make", [lambda: model("llama"), lambda: tiny.model("gemma3")])
def test_a_bf16_adapter_keeps_no_fp32_copy_of_its_inputs(make):
    lm, kept = load(make().bfloat16()), set()
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: kept.add((t.dtype, t.shape[-2:])) or t, lambda t: t
    ):
        lm([Span(TRUNK[:16], (1, 2))])
    assert {dtype for dtype, shape in kept if set(shape) == {17, 48}} == {torch.bfloat16}


@pytest.fixture
def fresh_compiler():
    yield
    pointwise.compiled.cache_clear()
    pointwise.can_compile.cache_clear()


@pytest.mark.slow
def test_compiled_code_gives_the_same_numbers_at_any_length(fresh_compiler):
    lm = load(model("qwen3"))
    lm.compile()
    with warnings.catch_warnings():
        warnings.simplefilter("error", ActPRMWarning)
        check(lm)
    spans = [Span(TRUNK[:33], (1, 2))]
    with torch.compiler.set_stance("fail_on_recompile"):
        found = tiny.gradient(lm, weighted([score.log_probs for score in lm(spans)]))
    tiny.assert_same_gradient(found, tiny.gradient(lm, weighted(expected(lm.model, spans))))


def test_without_a_compiler_it_warns_and_runs_uncompiled(fresh_compiler, monkeypatch):
    def fail(*_):
        raise RuntimeError("No working C++ compiler found")

    monkeypatch.setattr(torch, "compile", lambda *_, **__: fail)
    (lm := load(model("llama"))).compile()
    with pytest.warns(ActPRMWarning, match=r"uncompiled \(No working C\+\+ compiler"):
        check(lm)


@pytest.mark.slow
def test_a_long_run_compiles_and_resumes_to_the_same_weights(fresh_compiler, tmp_path, monkeypatch):
    def rounding_otherwise(gate_and_up):
        return 1.01 * pointwise.gate(gate_and_up)

    changed = {pointwise.gate: rounding_otherwise}
    monkeypatch.setattr(torch, "compile", lambda part, **_: changed.get(part, part))
    monkeypatch.setattr(llama, "_FEWEST_COMPILED", 0)

    def weights(name, *lengths):
        for updates in lengths:
            options = {"updates": updates, "schedule": "constant", "resume": True}
            small_runs.train("sft", tmp_path / name, **options)
        return (tmp_path / name / "final/adapter_model.safetensors").read_bytes()

    short = weights("short", 5)
    monkeypatch.setitem(loaded._WORTH_COMPILING, "cpu", 1)
    assert short != weights("whole", 5) == weights("resumed", 3, 5)
