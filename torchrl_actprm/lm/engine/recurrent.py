"""The layers of hybrid models that carry a state from token to token, run along a plan.

These are LFM2's short convolution, and the gated delta rule of Qwen3-Next and Qwen3.5.
"""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import conv1d, softplus
from transformers.activations import ACT2FN

from torchrl_actprm.lm.engine.attention import AttentionPlan, current_plan

LAYER_TYPES = {"conv", "linear_attention"}


def _convolve(plan: AttentionPlan, layer: nn.Conv1d, x: Tensor) -> Tensor:
    """A causal convolution of ``[tokens, channels]``. Its state is the last few inputs."""
    past = layer.kernel_size[0] - 1

    def step(inputs: Sequence[Tensor], lengths: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        whole = torch.cat([state, inputs[0]], 1)
        output = conv1d(whole.mT, layer.weight, layer.bias, groups=layer.groups).mT
        last = lengths[:, None] + torch.arange(past, device=lengths.device)
        return output, whole.take_along_dim(last[..., None], 1)

    return plan.scan((layer, "window"), step, [x], x.new_zeros(past, x.shape[1]))


def _short_convolution(layer: Any, plan: AttentionPlan, x: Tensor) -> Tensor:
    input_gate, output_gate, values = layer.in_proj(x)[0].chunk(3, -1)
    return layer.out_proj((output_gate * _convolve(plan, layer.conv, input_gate * values))[None])


def _delta_projections(layer: Any, x: Tensor) -> Sequence[Tensor]:
    """Queries, keys and values in one tensor; the output's gate; the step size; the decay."""
    if hasattr(layer, "in_proj_qkv"):
        parts = layer.in_proj_qkv, layer.in_proj_z, layer.in_proj_b, layer.in_proj_a
        return [part(x)[0] for part in parts]
    fused = layer.fix_query_key_value_ordering(layer.in_proj_qkvz(x), layer.in_proj_ba(x))
    *qkv, gate, size, decay = (each[0].flatten(1) for each in fused)
    return torch.cat(qkv, 1), gate, size, decay


def _gated_delta_rule(layer: Any, plan: AttentionPlan, x: Tensor) -> Tensor:
    stock = sys.modules[type(layer).__module__]

    def step(inputs: Sequence[Tensor], lengths: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Padding has a step size and a log-decay of 0, and so leaves the state as it is."""
        q, k, v, log_decay, size = inputs
        single = q.shape[1] == 1 and not torch.is_grad_enabled()
        rule = (
            stock.torch_recurrent_gated_delta_rule if single else stock.torch_chunk_gated_delta_rule
        )
        options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
        return rule(q, k, v, g=log_decay, beta=size, initial_state=state, **options)

    mixed, gate, size, decay = _delta_projections(layer, x)
    mixed = ACT2FN[layer.activation](_convolve(plan, layer.conv1d, mixed))
    q, k, v = mixed.split([layer.key_dim, layer.key_dim, layer.value_dim], 1)
    heads, copies = layer.num_v_heads, layer.num_v_heads // layer.num_k_heads
    q, k = (
        each.unflatten(1, (layer.num_k_heads, -1)).repeat_interleave(copies, 1) for each in (q, k)
    )
    log_decay = -layer.A_log.float().exp() * softplus(decay.float() + layer.dt_bias)
    first = x.new_zeros(heads, layer.head_k_dim, layer.head_v_dim, dtype=torch.float32)
    inputs = q, k, v.unflatten(1, (heads, -1)), log_decay, size.sigmoid()
    output = plan.scan((layer, "memory"), step, inputs, first)
    normed = layer.norm(output.reshape(-1, layer.head_v_dim), gate.reshape(-1, layer.head_v_dim))
    return layer.out_proj(normed.reshape(1, len(mixed), -1))


_PLANNED = {
    **dict.fromkeys(("Lfm2ShortConv", "Lfm2MoeShortConv"), _short_convolution),
    **dict.fromkeys(
        ("Qwen3NextGatedDeltaNet", "Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet"),
        _gated_delta_rule,
    ),
}


def _forward(layer: nn.Module, hidden_states: Tensor, **_: Any) -> Tensor:
    plan = current_plan.get()
    assert plan is not None
    return _PLANNED[type(layer).__name__](layer, plan, hidden_states)


def recurrent_layers(model: nn.Module) -> list[nn.Module]:
    """Those of the kinds that can follow a plan."""
    return [module for module in model.modules() if type(module).__name__ in _PLANNED]


def planned_forwards(model: nn.Module) -> dict[nn.Module, Callable[..., Tensor]]:
    """For each of the model's recurrent layers, a ``forward`` that follows the current plan."""
    return {layer: partial(_forward, layer) for layer in recurrent_layers(model)}
