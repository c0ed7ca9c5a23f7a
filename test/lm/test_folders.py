"""Weights are named by their content, and an adapter runs only on the base it was trained on."""

import pytest
import torch

import tiny
from torchrl_actprm import ActPRMError
from torchrl_actprm.lm import LanguageModel, stored_fingerprint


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
    with pytest.raises(ActPRMError, match="holds no weights"):
        stored_fingerprint(tmp_path)
