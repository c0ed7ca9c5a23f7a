"""The decoder of the Llama family, in few and large operations, on transformers' own weights."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm
from transformers import PreTrainedModel

from torchrl_actprm.lm.engine import pointwise
from torchrl_actprm.lm.engine.attention import AttentionPlan, using_plan
from torchrl_actprm.lm.engine.decoder import recomputed
from torchrl_actprm.lm.engine.kernel import Kernel
from torchrl_actprm.lm.engine.projection import Projection, has_hooks

_FAMILY = {"Llama", "Qwen2", "Qwen3", "Mistral", "SmolLM3", "Granite"}
_ROW_BUCKET = 32  # A CPU takes about 2 ms to prepare each new shape of matrix product.
_FEWEST_COMPILED = 32  # Tokens. For fewer, a CPU takes longer to call compiled code than to run it.


def is_llama_like(model: PreTrainedModel) -> bool:
    """Whether it has that family's layers, with nothing on them that this decoder would skip."""
    family = type(model.base_model).__name__.removesuffix("Model")
    if family not in _FAMILY or model.config.hidden_act != "silu":
        return False
    return not any(
        has_hooks(layer) or (name.endswith("norm") and type(layer).__name__ != f"{family}RMSNorm")
        for name, layer in model.base_model.named_modules()
    )


class _Layer:
    def __init__(self, layer: Any, next_norm: Any, config: Any, packed: bool) -> None:
        attention, mlp, project = layer.self_attn, layer.mlp, partial(Projection, packed=packed)
        self._attention, self._epsilon = attention, config.rms_norm_eps
        self._qkv = project(attention.q_proj, attention.k_proj, attention.v_proj)
        self._gate_and_up = project(mlp.gate_proj, mlp.up_proj)
        self._out, self._down = project(attention.o_proj), project(mlp.down_proj)
        self._norms = layer.post_attention_layernorm.weight, next_norm.weight
        self._multiplier = getattr(layer, "residual_multiplier", 1)
        self._heads = queries, keys = config.num_attention_heads, config.num_key_value_heads
        self._head_norm = None
        if hasattr(attention, "q_norm"):
            norms = (attention.q_norm.weight, queries), (attention.k_norm.weight, keys)
            self._head_norm = torch.cat([w.view(2, -1).expand(n, 2, -1) for w, n in norms])
        kinds = getattr(config, "layer_types", None) or ()
        slides = "sliding_attention" in kinds[attention.layer_idx : attention.layer_idx + 1]
        window = config.sliding_window if slides or config.model_type == "mistral" else None
        offset = attention.k_proj.bias is not None or self._head_norm is not None
        self._kernel = Kernel(attention.scaling, window or 0, offset_keys=offset)

    def __call__(
        self,
        plan: AttentionPlan,
        parts: pointwise.Pointwise,
        angles: tuple[Tensor, Tensor],
        read: Tensor | None,
        stream: Tensor,
        normed: Tensor,
    ) -> tuple[Tensor, Tensor]:
        (queries, keys), epsilon = self._heads, self._epsilon
        heads = self._qkv(normed).view(len(normed), queries + 2 * keys, 2, -1)
        qk, v = heads.split_with_sizes((queries + keys, keys), 1)
        if getattr(self._attention, "use_rope", True):
            qk = parts.rotate(qk, *angles, self._head_norm, epsilon)
        q, k = qk.flatten(2).split_with_sizes(self._heads, 1)
        mixed = plan.attend(self._attention, q, k, v.flatten(2), self._kernel).flatten(1)
        if read is not None:
            stream, mixed, parts = stream[read], mixed[read], pointwise.EAGER
        add, (middle, last) = parts.add_and_norm, self._norms
        stream, normed = add(stream, self._out(mixed), self._multiplier, middle, epsilon)
        update = self._down(parts.gate(self._gate_and_up(normed)))
        return add(stream, update, self._multiplier, last, epsilon)


class LlamaDecoder:
    """Runs a model that :func:`is_llama_like`.

    Args:
        model: it has the weights, and any adapter.
        recompute: whether each layer's activations are computed again in the backward pass.
        packed: as for a :class:`Projection`.
        compiled: whether the parts between the matrix products are.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        *,
        recompute: bool = False,
        packed: bool = False,
        compiled: bool = False,
    ) -> None:
        self._model, self.device = model.base_model, model.device
        self._recompute, self._compiled = recompute, compiled
        layers = self._model.layers
        self._first_norm, *norms = *(layer.input_layernorm for layer in layers), self._model.norm
        self._layers = [
            _Layer(layer, norm, model.config, packed)
            for layer, norm in zip(layers, norms, strict=True)
        ]

    def rows(self, tokens: int) -> int:
        return tokens if tokens <= 2 * _ROW_BUCKET else -(-tokens // _ROW_BUCKET) * _ROW_BUCKET

    def _angles(self, like: Tensor, positions: Any) -> tuple[Tensor, Tensor]:
        found = self._model.rotary_emb(like, torch.as_tensor(positions, device=self.device)[None])
        cos, sin = (each.view(len(like), 1, 2, -1) for each in found)
        return cos, torch.cat([-sin[:, :, :1], sin[:, :, 1:]], 2)

    def __call__(
        self, plan: AttentionPlan, tokens: Any, positions: Any, read: Tensor | None = None
    ) -> Tensor:
        model, norm, last = self._model, self._first_norm, self._layers[-1]
        stream = model.embed_tokens(torch.as_tensor(tokens, device=self.device))
        if hasattr(model, "embedding_multiplier"):
            stream = stream * model.embedding_multiplier
        angles, size = self._angles(stream, positions), stream.shape
        is_compiled = self._compiled and (size[0] >= _FEWEST_COMPILED or not stream.is_cpu)
        parts = pointwise.compiled() if is_compiled else pointwise.EAGER
        states = stream, rms_norm(stream, size[1:], norm.weight, norm.variance_epsilon)

        setting = partial(using_plan, plan)
        with setting():
            for layer in self._layers:
                run = partial(layer, plan, parts, angles, read if layer is last else None)
                if self._recompute:
                    run = partial(recomputed, run, setting, self.device)
                states = run(*states)
        _, hidden = states
        return hidden if read is None else hidden.new_zeros(size).index_copy(0, read, hidden)
