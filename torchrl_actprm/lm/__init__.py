"""The language model: chat rendering, the prefix cache and tree packing.

This is the only subpackage that knows transformers and peft.
"""

from torchrl_actprm.lm.bases import stored_fingerprint
from torchrl_actprm.lm.chat.encoding import Chat
from torchrl_actprm.lm.constraint import Constraint
from torchrl_actprm.lm.engine.base import Engine, Features
from torchrl_actprm.lm.export import export_model
from torchrl_actprm.lm.model import LanguageModel
from torchrl_actprm.lm.spans import Sampling, Span

__all__ = [
    "Chat",
    "Constraint",
    "Engine",
    "Features",
    "LanguageModel",
    "Sampling",
    "Span",
    "export_model",
    "stored_fingerprint",
]
