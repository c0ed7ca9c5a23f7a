"""The language model: chat rendering, the prefix cache and tree packing.

This is the only subpackage that knows transformers and peft.
"""

from torchrl_actprm.lm.bases import stored_fingerprint
from torchrl_actprm.lm.chat.encoding import Chat
from torchrl_actprm.lm.constraint import Constraint
from torchrl_actprm.lm.engine.base import Features, Learner
from torchrl_actprm.lm.export import export_model
from torchrl_actprm.lm.model import LanguageModel
from torchrl_actprm.lm.sampling.base import Request, Sampler
from torchrl_actprm.lm.sampling.llama_cpp import LlamaCppSampler
from torchrl_actprm.lm.sampling.vllm import VLLMSampler
from torchrl_actprm.lm.spans import Sample, Sampling, Span, Stop

__all__ = [
    "Chat",
    "Constraint",
    "Features",
    "LanguageModel",
    "Learner",
    "LlamaCppSampler",
    "Request",
    "Sample",
    "Sampler",
    "Sampling",
    "Span",
    "Stop",
    "VLLMSampler",
    "export_model",
    "stored_fingerprint",
]
