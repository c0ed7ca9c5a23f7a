"""Whether the prefix tree serves a model exactly: by its config, and then by trying it."""

import torch
from transformers import PreTrainedModel

from torchrl_actprm.lm.attention import IMPLEMENTATION, UnsupportedAttentionError
from torchrl_actprm.lm.engines import Engine, PlainEngine, TreeEngine
from torchrl_actprm.lm.linear import use_onednn
from torchrl_actprm.lm.spans import Span, TokenCount

_LENGTH_DEPENDENT_ROPE = ("dynamic", "longrope")


def _config_obstacle(model: PreTrainedModel) -> str | None:
    config = model.config.get_text_config()
    layers = set(getattr(config, "layer_types", None) or ())
    if others := layers - {"full_attention", "sliding_attention"}:
        return f"it has layers of type {', '.join(sorted(others))}"
    if getattr(model, "_is_stateful", False):
        return "it has recurrent layers"
    if getattr(config, "attn_logit_softcapping", None) is not None:
        return "it caps its attention scores"
    if not (model.is_backend_compatible() and model._supports_sdpa):
        return "its attention cannot be replaced"
    rope = getattr(config, "rope_parameters", None) or {}
    for parameters in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        if parameters.get("rope_type") in _LENGTH_DEPENDENT_ROPE:
            return "its position encoding depends on the sequence's length"
    return None


@torch.no_grad()
def _trial_obstacle(model: PreTrainedModel) -> str | None:
    spans = [Span((1, 2, 3), (4, 5, 6)), Span((1, 2, 3), (6, 4, 5)), Span((3, 1), (2, 2))]

    def logits(engine: Engine) -> torch.Tensor:
        features, _, rows = engine.packed(spans, TokenCount(), budget=4)
        return engine.head(features[[row for span in rows for row in span]]).float()

    expected = logits(PlainEngine(model))
    try:
        found = logits(TreeEngine(model))
    except UnsupportedAttentionError as error:
        return str(error)
    except (AttributeError, TypeError) as error:  # The model took our route for a tensor.
        return f"it handles attention masks in its own way ({error})"
    tolerance = 1e-3 if model.dtype in (torch.float32, torch.float64) else 1e-1
    error_share = float((found - expected).norm() / expected.norm())
    return None if error_share <= tolerance else f"a trial was off by {error_share:.2%}"


def enable_tree(model: PreTrainedModel) -> str | None:
    """Switch ``model`` to tree attention, or leave it as it is and return the reason."""
    if (obstacle := _config_obstacle(model)) is not None:
        return obstacle
    own = model.config._attn_implementation
    model.set_attn_implementation(IMPLEMENTATION)
    if (obstacle := _trial_obstacle(model)) is not None:
        model.set_attn_implementation(own)
    else:
        use_onednn(model)
    return obstacle
