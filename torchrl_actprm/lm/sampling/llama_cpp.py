"""Sampling on a ``llama-server`` that this process starts and stops."""

import json
import math
import os
import secrets
import shutil
import socket
import subprocess
import time
from collections.abc import Sequence
from typing import Any

import torch

from torchrl_actprm._errors import ActPRMError, check_range, require
from torchrl_actprm._supervisor import SUPERVISED
from torchrl_actprm.lm.loaded import LoadedModel
from torchrl_actprm.lm.sampling.base import Request, SamplerError
from torchrl_actprm.lm.sampling.server import Draws, ServerSampler
from torchrl_actprm.lm.spans import Sample

_SERVER = "llama-server"
_START_SECONDS = 600
_SEEDS = 2**31  # It takes 32 bits, and the highest value means a random seed.
_LEAST_CONTEXT = 256


class LlamaCppSampler(ServerSampler):
    """Samples on a private ``llama-server``, which it looks for on ``PATH``.

    The base model is written once as GGUF, into the temporary folder. The server cannot load an
    adapter while it runs, so it is started again after each update. It ends with this process.

    Args:
        slots: the most samples that are drawn at once.

    Examples:
        >>> from torchrl_actprm.lm import LlamaCppSampler
        >>> lm.use_sampler(LlamaCppSampler())  # doctest: +SKIP
    """

    _proxies = {}  # noqa: RUF012

    def __init__(self, slots: int = 32) -> None:
        check_range("slots", slots, 1)
        require("gguf", extra="llama-cpp")
        if shutil.which(_SERVER) is None:
            raise ActPRMError(f"{_SERVER} is not on PATH; install llama.cpp, as from conda-forge")
        self._parallel, self._key, self._size = slots, secrets.token_hex(16), (1, _LEAST_CONTEXT)
        self._process: subprocess.Popen[bytes] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._parallel,), {"_outer": self._folder.name}

    def _send_adapter(self, lm: LoadedModel) -> None:
        from torchrl_actprm.lm.sampling import gguf_files

        self._stop()
        if not self._path("base.gguf").exists():
            gguf_files.write_base(lm, self._path("base.partial"))
            self._path("base.partial").rename(self._path("base.gguf"))
        gguf_files.write_adapter(lm, self._path("adapter.gguf"))
        self._device = lm.model.device

    def sample(self, requests: Sequence[Request]) -> list[Sample]:
        # The server sets aside all its cache at the start, so it gets no more than has been needed.
        longest = max(len(request.prompt) + request.max_tokens for request in requests)
        needed = min(len(requests), self._parallel), 1 << (longest + 1).bit_length()
        size = max(self._size[0], needed[0]), max(self._size[1], needed[1])
        if self._process is None or size != self._size:
            self._stop()
            self._size = size
            self._start()
        return super().sample(requests)

    def _start(self) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self._url, (slots, context) = f"http://127.0.0.1:{port}", self._size
        flags = {
            "--host": "127.0.0.1",
            "--port": port,
            "--model": self._path("base.gguf"),
            "--lora": self._path("adapter.gguf"),
            "--parallel": slots,
            "--ctx-size": slots * context,
            "--threads": torch.get_num_threads(),
            "--cache-ram": 0,
        }
        if self._device.type == "cuda":
            flags |= {"--split-mode": "none", "--main-gpu": self._device.index or 0}
        else:
            flags["--device"] = "none"
        command = [_SERVER, "--offline", "--no-webui", "--no-warmup"]
        command += [str(word) for flag in flags.items() for word in flag]
        with self._path("log").open("wb") as log:
            self._process = subprocess.Popen(
                [*SUPERVISED, *command],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=os.environ | {"LLAMA_API_KEY": self._key},
                start_new_session=True,
            )
        deadline = time.monotonic() + _START_SECONDS
        while not self._is_ready():
            if self._process.poll() is not None or time.monotonic() > deadline:
                self._stop()
                said = self._path("log").read_text(errors="replace").strip()[-400:]
                raise SamplerError(f"{_SERVER} did not start, and said: {said}")
            time.sleep(0.02)

    def _is_ready(self) -> bool:
        try:
            return self._json("/health")["status"] == "ok"
        except SamplerError:
            return False

    def _stop(self) -> None:
        if self._process is not None:
            self._process.communicate(b"\n")  # Any input tells the supervisor to end it.
            self._process = None

    def close(self) -> None:
        self._stop()
        super().close()

    def _continue(self, request: Request, bias: dict[int, float]) -> Draws:
        """Tokens are streamed, and closing the connection ends the server's work on them."""
        body = {
            "prompt": request.prompt,
            "seed": request.seed % _SEEDS,
            "n_predict": request.max_tokens,
            "samplers": ["temperature"],
            "temperature": request.sampling.temperature,
            "logit_bias": list(bias.items()),
            "lora": [{"id": 0, "scale": 0.0 if request.frozen else 1.0}],
            "n_probs": 1,
            "post_sampling_probs": True,
            "stream": True,
        }
        with self._open("/completion", body) as response:
            for line in filter(bytes.strip, response):
                if "error" in (event := json.loads(line.removeprefix(b"data:"))):
                    raise SamplerError(f"{_SERVER} failed: {event['error']}")
                if event["stop"]:
                    return
                for drawn in event.get("completion_probabilities", ()):
                    yield drawn["id"], math.log(drawn["prob"])
        raise SamplerError(f"{_SERVER} stopped in the middle of a sample")
