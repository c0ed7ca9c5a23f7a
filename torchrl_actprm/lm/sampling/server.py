"""What the samplers on a server share: requests in parallel, with our stop rules and constraints.

A server only continues a prompt, under a temperature and a bias on some logits. Where a sample ends
is decided here, and a constraint becomes one request for each token that it leaves open.
"""

import json
import tempfile
import urllib.error
import urllib.request
from abc import abstractmethod
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cached_property
from http.client import HTTPException
from pathlib import Path
from typing import IO, Any

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm._seeds import derive_seed
from torchrl_actprm.endpoint.urls import without_key
from torchrl_actprm.lm.loaded import LoadedModel
from torchrl_actprm.lm.sampling.base import Request, Sampler, SamplerError
from torchrl_actprm.lm.spans import Sample

Draws = Generator[tuple[int, float], None, None]  # Tokens with their log-probs.
_BIAS = 100.0  # The most that vLLM takes. A token that lacks it is e^-100 times as likely.
_TIMEOUT_SECONDS = 600


class ServerSampler(Sampler):
    """A sampler that reaches a server over HTTP, and hands it adapters as files."""

    _url: str
    _key: str
    _parallel: int  # The most requests in flight.
    _proxies: dict[str, str] | None = None  # By default, the environment's.
    _outer: str | None = None  # The folder of the sampler that this one is a copy of.

    @abstractmethod
    def _send_adapter(self, lm: LoadedModel) -> None:
        """Have the server use the model's present adapter."""

    @abstractmethod
    def _continue(self, request: Request, bias: dict[int, float]) -> Draws:
        """Draw up to ``max_tokens``. The ``bias`` stands for the bans and the constraint."""

    @cached_property
    def _folder(self) -> tempfile.TemporaryDirectory[str]:
        # A worker may be killed. If its folder lies in the learner's, it goes with that one.
        outer = self._outer if self._outer and Path(self._outer).is_dir() else None
        return tempfile.TemporaryDirectory(prefix="actprm-sampler-", dir=outer)

    @cached_property
    def _opener(self) -> urllib.request.OpenerDirector:
        return urllib.request.build_opener(urllib.request.ProxyHandler(self._proxies))

    def _path(self, name: str) -> Path:
        return Path(self._folder.name, name)

    def close(self) -> None:
        if (folder := self.__dict__.pop("_folder", None)) is not None:
            folder.cleanup()

    def accepts(self, request: Request) -> bool:
        return True

    def load(self, lm: LoadedModel) -> None:
        if not lm.has_adapter:
            raise ActPRMError("a server is sent adapters; give a LoRA rank above 0, or no sampler")
        self._send_adapter(lm)
        self._version, self._decode = lm.version, lm.chat.decode

    def sample(self, requests: Sequence[Request]) -> list[Sample]:
        pool = ThreadPoolExecutor(self._parallel)
        try:
            return list(pool.map(self._sample, requests))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)  # Ctrl-C does not wait for the server.

    def _sample(self, request: Request) -> Sample:
        tokens, log_probs, stopped = list[int](), list[float](), False
        while not stopped and (before := len(tokens)) < request.max_tokens:
            with closing(self._draws_after(request, tokens)) as draws:
                for token, log_prob in draws:
                    tokens.append(token)
                    log_probs.append(log_prob if request.sampling.temperature else 0.0)
                    if stopped := request.stop.is_met(tokens, self._decode):
                        break
            if len(tokens) == before:
                raise SamplerError(f"the sampler at {self._url} drew no token")
        return Sample(tuple(tokens), tuple(log_probs), stopped, self._version)

    def _draws_after(self, request: Request, tokens: Sequence[int]) -> Draws:
        """Some further tokens. The server may end early, at a stop token of its own."""
        allowed = () if request.constraint is None else request.constraint.allowed(tokens)[-1]
        if len(allowed) == 1:
            yield allowed[0], 0.0
            return
        rest = replace(
            request,
            prompt=(*request.prompt, *tokens),
            seed=derive_seed(request.seed, len(tokens)),
            max_tokens=1 if allowed else request.max_tokens - len(tokens),
        )
        bias = dict.fromkeys(allowed, _BIAS) or dict.fromkeys(request.sampling.banned, -_BIAS)
        yield from self._continue(rest, bias)

    @contextmanager
    def _open(self, path: str, body: object = None) -> Iterator[IO[bytes]]:
        """The response to a POST of ``body``, or to a GET if there is none."""
        data = None if body is None else json.dumps(body).encode()
        call = urllib.request.Request(self._url + path, data, {"Content-Type": "application/json"})
        call.add_unredirected_header("Authorization", f"Bearer {self._key}")
        try:
            with self._opener.open(call, timeout=_TIMEOUT_SECONDS) as response:
                yield response
        except (OSError, HTTPException, json.JSONDecodeError) as error:
            cause = str(error)
            if isinstance(error, urllib.error.HTTPError):
                with error:
                    cause += f", {without_key(error.read().decode(errors='replace'))[:400]}"
            raise SamplerError(f"the sampler at {self._url}{path} failed ({cause})") from None

    def _json(self, path: str, body: object = None) -> Any:
        with self._open(path, body) as response:
            return json.load(response)
