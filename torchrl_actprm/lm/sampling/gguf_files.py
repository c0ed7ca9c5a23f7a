"""A model's weights and its adapter as GGUF files, for a llama-server that is given token ids.

The files have a stand-in vocabulary, in which each token spells its own number. So no tokenizer is
converted, and no token is part of a character, for which the server would give no probability.
"""

from pathlib import Path
from typing import Any

import gguf
import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm.lm.loaded import LoadedModel

_ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mistral": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
}


class _Writer(gguf.GGUFWriter):
    """Takes tensors by their names in transformers."""

    def __init__(self, path: Path, config: Any) -> None:
        self._config, self._architecture = config, _ARCHITECTURES[config.model_type]
        self._names = gguf.get_tensor_name_map(self._architecture, config.num_hidden_layers)
        super().__init__(path, gguf.MODEL_ARCH_NAMES[self._architecture])

    def in_rotary_order(self, layer: str, weight: Tensor) -> Tensor:
        """Where transformers rotates a head's two halves, llama.cpp's Llama rotates neighbours."""
        config = self._config
        heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
        count = heads.get(layer.rpartition(".")[2])
        if count is None or self._architecture != gguf.MODEL_ARCH.LLAMA:
            return weight
        return weight.unflatten(0, (count, 2, -1)).transpose(1, 2).flatten(0, 2)

    def add_weight(self, layer: str, suffix: str, weight: Tensor) -> None:
        name, weight = f"{self._names.get_name(layer)}.{suffix}", weight.detach().cpu().contiguous()
        if weight.dtype == torch.bfloat16 and weight.ndim == 2:
            bits = weight.view(torch.int16).numpy()
            self.add_tensor(name, bits, raw_dtype=gguf.GGMLQuantizationType.BF16)
        else:
            self.add_tensor(name, weight.float().numpy())

    def finish(self) -> None:
        self.write_header_to_file()
        self.write_kv_data_to_file()
        self.write_tensors_to_file()
        self.close()


def _check_model(lm: LoadedModel) -> None:
    model = lm.model.get_base_model()
    config = model.config
    if config.model_type not in _ARCHITECTURES:
        kinds = ", ".join(_ARCHITECTURES)
        raise ActPRMError(f"the llama.cpp sampler runs {kinds}, and not {config.model_type}")
    if getattr(model, "is_quantized", False):
        raise ActPRMError("the llama.cpp sampler takes no quantized model; leave out --quantize")
    if (rotary := config.rope_parameters["rope_type"]) not in ("default", "llama3"):
        raise ActPRMError(f"the llama.cpp sampler has no {rotary} rotary encoding")
    if (window := getattr(config, "sliding_window", None)) and window < lm.chat.max_tokens:
        raise ActPRMError(f"the llama.cpp sampler has no windows; give --max-tokens {window}")


def write_base(lm: LoadedModel, path: Path) -> None:
    """The weights under the adapter, in their own precision."""
    _check_model(lm)
    model = lm.model.get_base_model()
    config, rotary = model.config, model.model.rotary_emb
    writer, width = _Writer(path, config), 2 * len(rotary.inv_freq)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(width)
    writer.add_value_length(width)
    writer.add_rope_dimension_count(width)
    writer.add_rope_freq_base(theta := float(config.rope_parameters["rope_theta"]))
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_tokenizer_model("llama")
    writer.add_token_list([f"[{token}]" for token in range(config.vocab_size)])
    writer.add_eos_token_id(lm.chat.end_tokens[0])
    if config.rope_parameters["rope_type"] != "default":
        usual = theta ** -(torch.arange(0, width, 2) / width)
        writer.add_tensor("rope_freqs.weight", (usual / rotary.inv_freq.float().cpu()).numpy())
    # A tied output layer is listed too if it is adapted, since the adapter must find its tensor.
    is_adapted = isinstance(model.get_output_embeddings(), LoraLayer)
    for name, weight in model.named_parameters(remove_duplicate=not is_adapted):
        if ".lora_" not in name:
            layer, _, kind = name.replace(".base_layer", "").rpartition(".")
            writer.add_weight(layer, kind, writer.in_rotary_order(layer, weight))
    writer.finish()


def write_adapter(lm: LoadedModel, path: Path) -> None:
    """Each layer's scale goes into its second matrix, as the format has one alpha for all."""
    model = lm.model.get_base_model()
    writer, active = _Writer(path, model.config), lm.model.active_adapter
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    for name, layer in model.named_modules():
        if isinstance(layer, LoraLayer):
            second = layer.lora_B[active].weight * layer.scaling[active]
            writer.add_weight(name, "weight.lora_a", layer.lora_A[active].weight)
            writer.add_weight(name, "weight.lora_b", writer.in_rotary_order(name, second))
    writer.finish()
