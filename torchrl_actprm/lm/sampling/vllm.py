"""Sampling on a vLLM server, by token ids."""

import shutil
import uuid
import warnings
from typing import Any

from torchrl_actprm._errors import ActPRMError, ActPRMWarning, check_range
from torchrl_actprm.endpoint.urls import api_key, check_url
from torchrl_actprm.lm.loaded import LoadedModel
from torchrl_actprm.lm.sampling.base import Request, SamplerError
from torchrl_actprm.lm.sampling.server import Draws, ServerSampler

_MOST_BIASES = 1024
_TRIAL_TEXT = 'Thought: order #A12 costs 3.50 €.\n\tAction: {"id": 7}'
# What a model's generation_config could otherwise turn on.
_UNSHAPED = {"top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
_UNSHAPED |= {"presence_penalty": 0.0, "frequency_penalty": 0.0}


class VLLMSampler(ServerSampler):
    """Samples on a vLLM server that holds the base model, and sends it each new adapter.

    Start the server with ``VLLM_ALLOW_RUNTIME_LORA_UPDATING=1``, ``--enable-lora`` and
    ``--logprobs-mode processed_logprobs``. It reads the adapters from this process's temporary
    folder. Its key, if it has one, is taken from ``OPENAI_API_KEY``.

    Args:
        url: the server's, with or without ``/v1``.
        requests: the most that are in flight at once.

    Examples:
        >>> from torchrl_actprm.lm import VLLMSampler
        >>> lm.use_sampler(VLLMSampler("http://localhost:8000"))  # doctest: +SKIP
    """

    def __init__(self, url: str, requests: int = 128) -> None:
        check_url(url)
        check_range("requests", requests, 1)
        self._url, self._key = url.rstrip("/").removesuffix("/v1"), api_key()
        self._parallel, self._base = requests, ""
        self._adapter: str | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._url, self._parallel), {"_outer": self._folder.name}

    def accepts(self, request: Request) -> bool:
        constraint, biased = request.constraint, len(request.sampling.banned)
        if constraint is not None:  # No choice has more options than there are sequences.
            biased = max(len(constraint.first), len(constraint.later) + 1)
        return biased <= _MOST_BIASES

    def _models(self) -> list[dict[str, Any]]:
        listing = self._json("/v1/models")
        models = listing.get("data") if isinstance(listing, dict) else None
        if not (models and models[0].get("max_model_len")):
            raise ActPRMError(f"{self._url} is no vLLM server")
        return models

    def _check_server(self, lm: LoadedModel) -> None:
        """The weights are checked by their log-probs, whatever the server calls them."""
        base = self._models()[0]
        if (length := base["max_model_len"]) < lm.chat.max_tokens:
            raise ActPRMError(
                f"the server's context has {length} tokens, and ours {lm.chat.max_tokens}; "
                f"give --max-tokens {length}, or raise the server's --max-model-len"
            )
        text = _TRIAL_TEXT + (lm.chat.tokenizer.eos_token or "")
        body = {"model": base["id"], "prompt": text, "add_special_tokens": False}
        ours = lm.chat.tokenizer.encode(text, add_special_tokens=False)
        if self._json("/tokenize", body)["tokens"] != ours:
            raise ActPRMError(
                f"the server's {base['id']} has another tokenizer than {lm.model.name_or_path}"
            )
        self._base = base["id"]

    def _send_adapter(self, lm: LoadedModel) -> None:
        if not self._base:
            self._check_server(lm)
        self._unload()
        name = f"actprm-{lm.version}-{uuid.uuid4().hex}"  # The server's prefix cache goes by name.
        lm.save_adapter(self._path(name))
        body = {"lora_name": name, "lora_path": str(self._path(name))}
        try:
            with self._open("/v1/load_lora_adapter", body):
                self._adapter = name
        except SamplerError as error:
            raise SamplerError(
                f"{error}. It needs VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, --enable-lora, a "
                f"--max-lora-rank of at least ours, and to read {self._folder.name} (see TMPDIR)"
            ) from None

    def _unload(self) -> None:
        if (name := self._adapter) is None:
            return
        if any(model["id"] == name for model in self._models()):  # It may have been restarted.
            with self._open("/v1/unload_lora_adapter", {"lora_name": name}):
                pass
        self._adapter = None
        shutil.rmtree(self._path(name), ignore_errors=True)

    def close(self) -> None:
        try:
            self._unload()
        except SamplerError as error:
            message = f"could not unload the adapter {self._adapter}, as {error}"
            warnings.warn(message, ActPRMWarning, stacklevel=2)
        super().close()

    def _continue(self, request: Request, bias: dict[int, float]) -> Draws:
        body = {
            "model": self._base if request.frozen else self._adapter,
            "prompt": request.prompt,
            "seed": request.seed,
            "max_tokens": request.max_tokens,
            "temperature": request.sampling.temperature,
            "logit_bias": bias or None,
            "stop": request.stop.texts,
            "stop_token_ids": request.stop.tokens,
            "ignore_eos": True,
            "skip_special_tokens": False,  # A stop text may be one.
            "logprobs": 0,
            "return_token_ids": True,
        }
        (choice,) = self._json("/v1/completions", body | _UNSHAPED)["choices"]
        if choice["finish_reason"] not in ("stop", "length"):
            raise SamplerError(f"the sampler at {self._url} gave up: {choice['finish_reason']}")
        yield from zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True)
