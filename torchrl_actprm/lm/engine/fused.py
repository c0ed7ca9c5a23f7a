"""LoRA and RMSNorm in fewer operations, and in the model's own precision. Only rounding differs.

peft computes an fp32 adapter in fp32, and so keeps an fp32 copy of every layer's input for the
backward pass. Here the adapter's small weights are cast in its place.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from peft.tuners.lora import LoraLayer, ParamWrapper
from torch import Tensor, nn
from torch.nn.functional import rms_norm
from torch.utils.checkpoint import checkpoint

# These all divide by the root mean square, and multiply by their weight.
_PLAIN_NORMS = {
    f"{family}RMSNorm"
    for family in ("Llama", "Mistral", "Phi3", "Qwen2", "Qwen3", "Qwen3Moe", "SmolLM3", "Lfm2")
}
_casts: ContextVar[dict[nn.Module, list[Tensor]] | None] = ContextVar("casts", default=None)


@contextmanager
def casting_once() -> Iterator[None]:
    """For many passes under the same weights, without gradients."""
    previous = _casts.set({})
    try:
        yield
    finally:
        _casts.reset(previous)


def _lora(layer: Any, name: str, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if args or kwargs or layer.merged or layer.disable_adapters or layer.active_adapters != [name]:
        return type(layer).forward(layer, x, *args, **kwargs)
    rows = x.flatten(0, -2)
    output = layer.base_layer(rows)
    if (casts := _casts.get()) is None:
        casts = {}
    if layer not in casts:
        casts[layer] = [
            part[name].weight.to(output.dtype).T for part in (layer.lora_A, layer.lora_B)
        ]
    down, up = casts[layer]
    # A quantized layer may return a view, which cannot be changed in place.
    add = output.addmm if output._is_view() else output.addmm_
    return add(rows.to(output.dtype) @ down, up, alpha=layer.scaling[name]).unflatten(
        0, x.shape[:-1]
    )


def _norm(layer: Any, x: Tensor) -> Tensor:
    if x.is_cpu or x.dtype != layer.weight.dtype:  # Torch has a fused kernel only for GPUs.
        return type(layer).forward(layer, x)
    return rms_norm(x, layer.weight.shape, layer.weight, layer.variance_epsilon)


def _experts(layer: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Peft adds the adapter to a copy of all the experts. No graph may keep one for each layer."""
    return checkpoint(partial(type(layer).forward, layer), *args, use_reentrant=False, **kwargs)


def _is_plain_lora(layer: Any) -> bool:
    if not (isinstance(layer, LoraLayer) and isinstance(layer.base_layer, nn.Linear)):
        return False
    one_adapter = list(layer.lora_A) == layer.active_adapters and len(layer.lora_A) == 1
    return one_adapter and not layer.lora_variant and not any(layer.lora_bias.values())


def fuse(model: nn.Module) -> None:
    """Switch the layers that have a faster form over to it, in place."""
    nested = {layer.base_layer for layer in model.modules() if isinstance(layer, ParamWrapper)}
    for layer in model.modules():
        if isinstance(layer, ParamWrapper):
            if layer not in nested:
                layer.forward = partial(_experts, layer)
        elif _is_plain_lora(layer):
            layer.forward = partial(_lora, layer, *layer.active_adapters)  # type: ignore[misc]
        elif type(layer).__name__ in _PLAIN_NORMS:
            layer.forward = partial(_norm, layer)
