"""A new adapter covers all that must be trained, and an export is the model that was trained."""

import json

import pytest
import torch
import transformers as hf
from peft import LoraConfig

import small_runs
import tiny
from oracles import check_swept
from torchrl_actprm.data import Conversation, Message
from torchrl_actprm.lm import LanguageModel, Span, export_model

SPAN = Span((1, 2, 3), tuple(range(4, 20)))


def stored(model, folder):
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def without_chat_training():
    """Its end token has the same embedding as three other tokens."""
    model, end = tiny.model("llama", tie_word_embeddings=True), tiny.tokenizer().eos_token_id
    model.lm_head.weight.data[-3:] = model.lm_head.weight.data[end]
    return model


def check_export(lm, folder):
    lm.save(folder / "adapter")
    export_model(folder / "adapter", folder / "out", think=False)
    served = hf.AutoModelForCausalLM.from_pretrained(folder / "out")
    teacher = LanguageModel.from_pretrained(folder / "adapter", frozen=True)
    for found in (tiny.oracle(served, SPAN.prompt, SPAN.tokens), *teacher.score([SPAN])):
        torch.testing.assert_close(found, lm.score([SPAN])[0], atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_an_end_token_that_was_never_trained_can_be_learned(tmp_path):
    lm = LanguageModel.from_pretrained(stored(without_chat_training(), tmp_path / "base"), lora=2)
    prompt = lm.chat.prompt(Conversation((Message("user", "Go."),)))
    span = Span(prompt, lm.chat.action_tokens(Message("assistant", "left")))
    optimizer = torch.optim.Adam(lm.trainable_parameters(), 0.03)
    for _ in range(30):
        optimizer.zero_grad()
        (-lm([span])[0].log_probs.sum()).backward()
        optimizer.step()
    assert lm.score([span])[0][-1].exp() > 0.9  # With its twins, it could not pass a quarter.
    check_export(lm, tmp_path)


def test_a_chat_model_keeps_its_output_layer(lm):
    assert not any("lm_head" in name for name, p in lm.named_parameters() if p.requires_grad)


@pytest.mark.filterwarnings("ignore:Model with `tie_word_embeddings=True`")
@pytest.mark.parametrize("layers", [["lm_head"], ["embed_tokens"], ["lm_head", "embed_tokens"]])
def test_lora_on_tied_layers_exports_exactly(tmp_path, layers):
    base = stored(tiny.model("llama", tie_word_embeddings=True), tmp_path / "base")
    lm = LanguageModel.from_pretrained(base, lora=LoraConfig(r=2, target_modules=layers))
    check_export(tiny.nudge(lm), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gpt_oss", "qwen3_5_moe", "qwen3_next"])
def test_experts_are_trained_and_exported(tmp_path, kind):
    base = stored(tiny.model(kind), tmp_path / "base")
    lm = tiny.nudge(LanguageModel.from_pretrained(base, lora=4, tree_tokens=8))
    check_swept(lm, [[SPAN]])
    check_export(lm, tmp_path)
    before, after = (hf.AutoModelForCausalLM.from_pretrained(f) for f in (base, tmp_path / "out"))
    experts = {name: p for name, p in before.named_parameters() if ".experts." in name}
    changed = [not p.equal(after.get_parameter(name)) for name, p in experts.items() if p.ndim == 3]
    assert changed
    assert all(changed)


def test_a_graph_keeps_no_copy_of_the_experts():
    lm, kept = tiny.language_model("gpt_oss"), []
    experts = next(p for name, p in lm.named_parameters() if name.endswith("gate_up_proj"))
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        lm([SPAN])
    copies = [t for t in kept if t.untyped_storage().nbytes() == experts.nbytes and t.ndim == 3]
    assert not [t for t in copies if not isinstance(t, torch.nn.Parameter)]


@pytest.mark.slow
@pytest.mark.parametrize("model", [without_chat_training, lambda: tiny.model("gpt_oss")])
def test_a_run_that_adapted_fewer_layers_resumes(tmp_path, model):
    def load(lora):
        return LanguageModel(model(), tiny.tokenizer(), lora=lora, context=tiny.CONTEXT)

    linear = LoraConfig(r=2, lora_alpha=4, target_modules="all-linear", task_type="CAUSAL_LM")
    small_runs.train("sft", tmp_path, lm=load(linear), updates=1)
    record = json.loads((path := tmp_path / "run.json").read_text())
    del record["model"]["adapter_version"]  # As earlier releases wrote it.
    path.write_text(json.dumps(record))
    for updates in (2, 3):
        with pytest.warns(UserWarning, match="now ends"):
            run = small_runs.train("sft", tmp_path, lm=load(2), updates=updates, resume=True)
        assert run.record["updates"] == updates
