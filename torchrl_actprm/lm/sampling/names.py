"""The samplers that a name stands for."""

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm.endpoint.urls import is_url
from torchrl_actprm.lm.sampling.base import Sampler
from torchrl_actprm.lm.sampling.llama_cpp import LlamaCppSampler
from torchrl_actprm.lm.sampling.vllm import VLLMSampler


def make_sampler(name: str) -> Sampler | None:
    """``None`` for ``"local"``, where the model draws its own samples."""
    if is_url(name):
        return VLLMSampler(name)
    if name.lower() == "llama.cpp":
        return LlamaCppSampler()
    if name.lower() != "local":
        raise ActPRMError("sampler must be local, llama.cpp, or a URL like http://localhost:8000")
    return None
