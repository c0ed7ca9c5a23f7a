"""Whether the prefix tree serves a model exactly: by its config, and then by trying it."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from torchrl_actprm.lm.engine.attention import (
    EAGER_IMPLEMENTATION,
    IMPLEMENTATION,
    UnsupportedAttentionError,
)
from torchrl_actprm.lm.engine.base import Learner
from torchrl_actprm.lm.engine.decoder import Decoder
from torchrl_actprm.lm.engine.plain import PlainEngine, rope_switch
from torchrl_actprm.lm.engine.recurrent import LAYER_TYPES, recurrent_layers
from torchrl_actprm.lm.engine.tree_engine import TreeEngine
from torchrl_actprm.lm.spans import Span, TokenCount

_HALF = (torch.bfloat16, torch.float16)
_TOLERANCE, _HALF_TOLERANCE = 1e-3, 1e-1


class _InFloat32(TorchFunctionMode):
    """Runs a half-precision model in fp32, with a copy of only one weight at a time."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widened(value: Any) -> Any:
            is_half = isinstance(value, torch.Tensor) and value.dtype in _HALF
            return value.float() if is_half else value

        return func(*map(widened, args), **{k: widened(v) for k, v in (kwargs or {}).items()})


class _TrialEngine(TreeEngine):
    """Makes its decoder once, since a decoder cannot join weights while they are widened."""

    def __init__(self, model: PreTrainedModel, own_decoder: bool) -> None:
        super().__init__(model, own_decoder=own_decoder)
        self._decoder = super().decoder()

    def decoder(self, **options: bool) -> Decoder:
        return self._decoder


def _config_obstacle(model: PreTrainedModel, max_tokens: int) -> str | None:
    config = model.config.get_text_config()
    layers = list(getattr(config, "layer_types", None) or ())
    known = {"full_attention", "sliding_attention"}
    if forked := len(recurrent_layers(model)):
        known |= LAYER_TYPES if forked == sum(kind in LAYER_TYPES for kind in layers) else set()
    if others := set(layers) - known:
        return f"it has layers of type {', '.join(sorted(others))}"
    if getattr(model, "_is_stateful", False) and not forked:
        return "it has recurrent layers"
    if not (forked or model.is_backend_compatible()):
        return "its attention cannot be replaced"
    if (switch := rope_switch(model)) is not None and switch < max_tokens:
        return f"its position encoding changes past {switch} tokens, which --max-tokens could avoid"
    return None


def _use_attention(model: PreTrainedModel, name: str) -> None:
    """For the text alone. A vision tower keeps its own."""
    config = model.config
    text = [key for key in config.sub_configs if getattr(config, key) is config.get_text_config()]
    model.set_attn_implementation(dict.fromkeys(text, name) or name)


@torch.no_grad()
def _trial_obstacle(model: PreTrainedModel, own_decoder: bool) -> str | None:
    if model.device.type == "meta":  # It has shapes, but no numbers to compare.
        return None
    tree = _TrialEngine(model, own_decoder)
    spans = [Span((1, 2, 3), (4, 5, 6)), Span((1, 2, 3), (6, 4, 5)), Span((3, 1), (2, 2))]

    def logits(engine: Learner) -> torch.Tensor:
        features, _, rows = engine.packed(spans, TokenCount(), budget=4)
        return engine.head(features[[row for span in rows for row in span]]).float()

    def relative_error() -> float:
        expected = logits(PlainEngine(model))
        return float((logits(tree) - expected).norm() / expected.norm())

    try:
        error_share = relative_error()
    except UnsupportedAttentionError as error:
        return str(error)
    except (AttributeError, TypeError) as error:  # The model took our route for a tensor.
        return f"it handles attention masks in its own way ({error})"
    if model.dtype in _HALF:
        if error_share <= _HALF_TOLERANCE:
            return None
        with _InFloat32():  # Rounding alone can be that large. In fp32, only a wrong tree is.
            error_share = relative_error()
    return None if error_share <= _TOLERANCE else f"a trial was off by {error_share:.2%}"


def keep_soft_cap(model: PreTrainedModel) -> None:
    """SDPA cannot cap attention scores, and transformers 5.17 uses it all the same."""
    config = model.config.get_text_config()
    if getattr(config, "attn_logit_softcapping", None) and config._attn_implementation == "sdpa":
        _use_attention(model, "eager")


def enable_tree(
    model: PreTrainedModel, max_tokens: int, *, own_decoder: bool = False
) -> str | None:
    """Switch ``model`` to tree attention, or leave it as it was and return the reason.

    With ``own_decoder``, it is our decoder of the Llama family that must pass the trial.
    """
    if (obstacle := _config_obstacle(model, max_tokens)) is not None:
        return obstacle
    config = model.config.get_text_config()
    own, caps = config._attn_implementation, getattr(config, "attn_logit_softcapping", None)
    eager = caps or not model._supports_sdpa
    _use_attention(model, EAGER_IMPLEMENTATION if eager else IMPLEMENTATION)
    if (obstacle := _trial_obstacle(model, own_decoder)) is not None:
        _use_attention(model, own)
    return obstacle
