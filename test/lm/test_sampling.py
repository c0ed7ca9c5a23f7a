"""A sampled log-prob is that of the distribution that was really drawn from."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import tiny
from torchrl_actprm.data import Context, Conversation, Message
from torchrl_actprm.lm import LanguageModel, Sampling, Span
from torchrl_actprm.lm.engine.logits import draw
from torchrl_actprm.modules.common import think

PROMPTS = [(5, 6, 7, 8, 9, 10, 11), (5, 6, 7, 8, 9, 10, 11), (5, 6, 20), (30,)]


def uneven(tokens):
    return tokens[-1] % 7 == 0


@pytest.mark.parametrize("kind", ["llama", "qwen3", "gpt2", "mistral", "gemma3"])
@pytest.mark.parametrize("temperature", [0.3, 1.0, 1.7])
@pytest.mark.parametrize("share", [True, False])
def test_sampled_log_probs_equal_rescored_ones(kind, temperature, share):
    lm = tiny.language_model(kind, share_prefixes=share)
    lm.model.generation_config.update(do_sample=True, top_k=2, repetition_penalty=5.0)
    sampling = Sampling(temperature=temperature, banned=tuple(range(100)))
    samples = lm.generate(PROMPTS, seeds=range(4), max_tokens=12, stop=uneven, sampling=sampling)
    assert len({len(sample.tokens) for sample in samples}) > 1
    spans = [Span(p, s.tokens, sampling=sampling) for p, s in zip(PROMPTS, samples, strict=True)]
    for span, sample, cached, packed in zip(
        spans, samples, lm.score(spans), lm(spans), strict=True
    ):
        wanted = tiny.oracle(lm.model, span.prompt, span.tokens, **vars(sampling)).tolist()
        for found in (sample.log_probs, cached.tolist(), packed.log_probs.tolist()):
            assert found == pytest.approx(wanted, abs=2e-4)
        assert sample.stopped == uneven(sample.tokens)
        assert not any(token % 7 == 0 for token in sample.tokens[:-1])


def test_the_end_token_is_scored_although_it_is_the_pad_token(lm):
    end = lm.chat.tokenizer.eos_token_id
    assert end == lm.chat.tokenizer.pad_token_id
    sampling = Sampling(banned=tuple(t for t in range(tiny.VOCAB) if t not in (end, 7)))
    prompt = (5, end, 6, end)
    (sample,) = lm.generate(
        [prompt], seeds=[0], max_tokens=30, stop=lm.chat.ends_action, sampling=sampling
    )
    assert sample.tokens[-1] == end
    wanted = tiny.oracle(lm.model, prompt, sample.tokens, banned=sampling.banned).tolist()
    assert sample.log_probs == pytest.approx(wanted, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("template", ["smollm2", "qwen3"])
def test_thoughts_keep_the_ids_that_were_sampled(template):
    lm = tiny.language_model(template=template, context=replace(tiny.CONTEXT, thought_tokens=60))
    chat = lm.chat
    prompt = chat.prompt(Conversation((Message("user", "question"),)))
    thoughts = think(lm, [prompt] * 24, range(24), temperature=1.3)
    assert {thought.capped for thought in thoughts} == {True, False}
    encode = chat.tokenizer.encode
    assert any(tuple(encode(chat.decode(t.sampled))) != t.sampled for t in thoughts)
    for thought in thoughts:
        options = vars(chat.thought_sampling(1.3))
        wanted = tiny.oracle(lm.model, prompt + thought.opening, thought.sampled, **options)
        assert thought.log_probs == pytest.approx(wanted.tolist(), abs=1e-4)
        whole = chat.decode(thought.tokens)
        assert whole.endswith("</think>\n\n" if template == "qwen3" else "\nAction:\n")
        assert whole.count("</think>" if template == "qwen3" else "Action:") == 1
        assert "<|im_" not in whole


def test_a_sample_depends_on_its_own_prompt_and_seed_alone(lm):
    def generate(indices):
        prompts = [PROMPTS[index] for index in indices]
        return [s.tokens for s in lm.generate(prompts, seeds=indices, max_tokens=10, stop=uneven)]

    together = generate([0, 1, 2, 3])
    assert together[0] != together[1]
    assert generate([3, 1, 2, 0]) == [together[index] for index in (3, 1, 2, 0)]
    assert [generate([index])[0] for index in range(4)] == together


def test_finished_and_agreeing_branches_cost_nothing(lm):
    samples = lm.generate(PROMPTS * 2, seeds=[0, 1, 2, 3] * 2, max_tokens=12, stop=uneven)
    sequences = [p + s.tokens[:-1] for p, s in zip(PROMPTS * 2, samples, strict=True)]
    assert lm.tokens["inference"].computed == len(
        {s[: n + 1] for s in sequences for n in range(len(s))}
    )
    assert lm.tokens["inference"].unshared == sum(map(len, sequences))


def test_temperature_zero_is_stock_greedy_decoding(lm):
    greedy = Sampling(temperature=0.0)
    (sample,) = lm.generate(
        [PROMPTS[0]], seeds=[0], max_tokens=8, stop=lambda _: False, sampling=greedy
    )
    stock = lm.model.generate(
        input_ids=torch.tensor([PROMPTS[0]]), max_new_tokens=8, do_sample=False
    )
    assert sample.tokens == tuple(stock[0, -8:].tolist())
    assert sample.log_probs == (0.0,) * 8


def test_draws_follow_the_distribution():
    probs, count = torch.tensor([0.0, 0.4, 0.05, 0.0, 0.0, 0.0, 0.25, 0.3]), 20_000
    drawn = draw(probs.log().expand(count, -1), [np.random.default_rng(0)] * count)
    shares = drawn.bincount(minlength=8) / count
    assert ((shares - probs).abs() <= 4 * (probs * (1 - probs) / count).sqrt()).all()


@pytest.mark.parametrize("clear", [LanguageModel.forget, lambda lm: setattr(lm, "version", 1)])
def test_after_an_update_bf16_samples_are_those_of_a_resumed_model(clear):
    def draw(lm, prompts):
        options = {"max_tokens": 9, "stop": uneven, "frozen": True, "cache": "hindsight"}
        before = lm.tokens["inference"].computed
        samples = lm.generate(prompts, seeds=range(len(prompts)), **options)
        return samples, lm.tokens["inference"].computed - before

    lm, resumed = (LanguageModel(tiny.model("llama").bfloat16(), tiny.tokenizer()) for _ in "ab")
    draw(lm, [tuple(range(40))])
    clear(lm)
    later = [tuple(range(90))] * 2 + [tuple(range(30))]
    assert draw(lm, later) == draw(resumed, later)


@pytest.mark.parametrize("lora", [0, 2])
def test_a_saved_model_loads_with_its_weights_and_context(model_folder, tmp_path, lora):
    context = Context(history=0, keep_thoughts=False, thought_tokens=9)
    lm = tiny.nudge(LanguageModel.from_pretrained(model_folder, lora=lora, context=context))
    lm.save(tmp_path)
    loaded, spans = LanguageModel.from_pretrained(tmp_path), [Span((1, 2), (3, 4))]
    assert loaded.chat.context == context
    torch.testing.assert_close(loaded.score(spans), lm.score(spans))


@pytest.mark.filterwarnings("error:Could not find a config file")
def test_saving_an_adapter_does_not_look_up_its_base(model_folder, tmp_path):
    base = shutil.copytree(model_folder, tmp_path / "base")
    lm = LanguageModel.from_pretrained(base, lora=2)
    shutil.rmtree(base)  # To peft, it is now a hub model that cannot be reached.
    lm.save(tmp_path / "saved")
    assert all("lora_" in key for key in load_file(tmp_path / "saved/adapter_model.safetensors"))


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_resized_embeddings_are_saved_with_the_adapter(model_folder, tmp_path):
    lm = LanguageModel.from_pretrained(model_folder, lora=2)
    size = lm.model.config.vocab_size + 8
    lm.model.resize_token_embeddings(size, mean_resizing=False)
    lm.save(tmp_path)
    saved = load_file(tmp_path / "adapter_model.safetensors")
    assert len(saved["base_model.model.model.embed_tokens.weight"]) == size
