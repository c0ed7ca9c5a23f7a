"""Weights are named by their content, and an adapter runs only on the base it was trained on."""

import json
import shutil

import pytest
import torch

import tiny
from torchrl_actprm import ActPRMError
from torchrl_actprm.lm import LanguageModel, Span, export_model, stored_fingerprint

SPANS = [Span((1, 2, 3), (4, 5))]


@pytest.mark.parametrize("lora", [0, 2])
def test_a_fingerprint_follows_the_weights_and_nothing_else(model_folder, tmp_path, lora):
    base = stored_fingerprint(model_folder)
    lm = LanguageModel.from_pretrained(model_folder, lora=lora)
    assert lm.fingerprint() == base
    trained = tiny.nudge(lm, size=1e-5).fingerprint()
    lm.save(tmp_path)
    assert stored_fingerprint(tmp_path) == trained != base
    assert LanguageModel.from_pretrained(tmp_path, precision="bf16").fingerprint() == trained
    assert tiny.nudge(lm, 2, size=1e-3).fingerprint() != trained


def test_a_fingerprint_is_the_same_however_the_weights_are_stored(model_folder, tmp_path):
    model = tiny.model("llama")
    model.config.save_pretrained(tmp_path / "pickled")
    torch.save(model.state_dict(), tmp_path / "pickled/pytorch_model.bin")
    model.bfloat16().save_pretrained(tmp_path / "shards", max_shard_size="20KB")
    assert len(list(tmp_path.glob("shards/*.safetensors"))) > 1
    folders = model_folder, tmp_path / "pickled", tmp_path / "shards"
    assert len(set(map(stored_fingerprint, folders))) == 1
    model.config.save_pretrained(tmp_path)
    with pytest.raises(ActPRMError, match="holds no weights"):
        stored_fingerprint(tmp_path)


def scores(source, **options):
    lm = LanguageModel.from_pretrained(source, **options)
    return lm.score(SPANS) + lm.score(SPANS, frozen=True)


def train_parent(source, folder, seed):
    """As a run does, it replaces the whole folder."""
    lm = tiny.nudge(LanguageModel.from_pretrained(source, lora=0), seed)
    shutil.rmtree(folder, ignore_errors=True)
    lm.save(folder)


@pytest.mark.slow
@pytest.mark.parametrize("meanwhile", [False, True])
def test_a_child_outlives_the_further_training_of_its_parent(model_folder, tmp_path, meanwhile):
    train_parent(model_folder, parent := tmp_path / "parent", 1)
    child = tiny.nudge(LanguageModel.from_pretrained(parent, lora=2))
    expected = child.score(SPANS) + child.score(SPANS, frozen=True)
    if meanwhile:
        train_parent(parent, parent, 2)
    child.save(tmp_path / "child")
    train_parent(parent, parent, 3)
    torch.testing.assert_close(scores(tmp_path / "child"), expected)
    LanguageModel.from_pretrained(tmp_path / "child").save(tmp_path / "grandchild")
    shutil.rmtree(tmp_path / "child")
    export_model(tmp_path / "grandchild", tmp_path / "out", think=False)
    torch.testing.assert_close(scores(tmp_path / "out")[0], expected[0], atol=1e-4, rtol=1e-4)


def test_so_does_a_child_on_quantized_weights(model_folder, tmp_path):
    pytest.importorskip("bitsandbytes")
    tiny.model("llama", hidden_size=64, intermediate_size=64, head_dim=32).save_pretrained(
        base := shutil.copytree(model_folder, tmp_path / "base")
    )
    train_parent(base, parent := tmp_path / "parent", 1)
    child = tiny.nudge(LanguageModel.from_pretrained(parent, lora=2, quantize="nf4"))
    expected = child.score(SPANS)
    shutil.rmtree(parent)
    child.save(tmp_path / "child")
    torch.testing.assert_close(child.score(SPANS, cache="other"), expected)
    torch.testing.assert_close(scores(tmp_path / "child")[:1], expected, atol=1e-3, rtol=1e-3)


def test_a_replaced_base_is_refused_with_a_remedy_that_works(model_folder, tmp_path):
    base, adapter = shutil.copytree(model_folder, tmp_path / "base"), tmp_path / "adapter"
    tiny.nudge(LanguageModel.from_pretrained(base, lora=2)).save(adapter)
    expected = scores(adapter)
    tiny.model("llama", initializer_range=0.1).save_pretrained(base)
    for use in (
        lambda: scores(adapter),
        lambda: scores(adapter, frozen=True),
        lambda: export_model(adapter, tmp_path / "out"),
        lambda: export_model(adapter, tmp_path / "out", adapter_only=True),
    ):
        with pytest.raises(ActPRMError, match=r"other weights.*set base_model_name_or_path"):
            use()
    config = json.loads((path := adapter / "adapter_config.json").read_text())
    path.write_text(json.dumps(config | {"base_model_name_or_path": model_folder}))
    torch.testing.assert_close(scores(adapter), expected)


@pytest.mark.parametrize("has_parent", [False, True])
@pytest.mark.parametrize("adapter_only", [False, True])
def test_an_export_holds_no_path(model_folder, tmp_path, monkeypatch, has_parent, adapter_only):
    base = shutil.copytree(model_folder, tmp_path / "base")
    if has_parent:
        train_parent(base, base := tmp_path / "parent", 1)
    (lm := tiny.nudge(LanguageModel.from_pretrained(base, lora=2))).save(tmp_path / "adapter")
    export_model(tmp_path / "adapter", tmp_path / "out", adapter_only=adapter_only, think=False)
    files = [path for path in (tmp_path / "out").rglob("*") if path.is_file()]
    assert [path.name for path in files if bytes(tmp_path) in path.read_bytes()] == []
    monkeypatch.chdir(tmp_path)
    torch.testing.assert_close(scores("out")[:1], lm.score(SPANS), atol=1e-4, rtol=1e-4)
