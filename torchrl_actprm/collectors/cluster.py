"""Reaching Ray, and placing copies of a model on it."""

import io
import logging
import math
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle
import ray
import torch
from ray._private import ray_constants

from torchrl_actprm._errors import ActPRMError

LOCAL = "local"
_QUIET: dict[str, Any] = {"logging_level": logging.WARNING}


@contextmanager
def _exported(variables: dict[str, str]) -> Iterator[None]:
    """Set these environment variables for the block, and leave all the others alone."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.update(before)
        for name in variables.keys() - before.keys():
            del os.environ[name]


def _start_locally(home: Path) -> None:
    """Start an instance on loopback. Its servers take their settings only from the environment.

    Unless its home holds the file below, Ray asks the clouds' metadata addresses where it runs,
    even with its statistics off. Ray read the constant's variable when TorchRL imported it.
    """
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
    variables = {
        "HOME": str(home),
        "ACTPRM_HOME": str(Path.home()),
        "HF_HOME": os.environ.get("HF_HOME", str(cache / "huggingface")),
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    clustered, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
    try:
        with _exported(variables):
            ray.init(LOCAL, include_dashboard=False, _node_ip_address="127.0.0.1", **_QUIET)
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = clustered


@contextmanager
def connected(address: str) -> Iterator[None]:
    """To a new local instance, or to a cluster. A Ray that the program started is used as it is."""
    with ExitStack() as stack:
        if not ray.is_initialized():
            home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="actprm-")))
            stack.callback(ray.shutdown)
            handler = signal.getsignal(signal.SIGTERM)
            try:
                if address == LOCAL:
                    _start_locally(home)
                else:
                    ray.init(address, **_QUIET)
            except (ConnectionError, ValueError) as error:
                raise ActPRMError(f"cannot reach Ray at {address!r} ({error})") from error
            if handler is not None and threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, handler)  # Ray has put its own in our place.
        yield


@contextmanager
def plain_errors() -> Iterator[None]:
    """A user's mistake reads the same, whether a worker or this process found it."""
    try:
        yield
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, ActPRMError):
            raise error.cause from error
        raise


@dataclass(frozen=True)
class RayHandle:
    """An object in Ray's store, from which each worker makes its own copy."""

    reference: Any
    threads: int

    @classmethod
    def of(cls, value: object, workers: int) -> "RayHandle":
        torch.save(value, buffer := io.BytesIO(), pickle_module=cloudpickle)
        threads = max(1, int(ray.cluster_resources().get("CPU", 0)) // workers)
        return cls(ray.put(buffer.getvalue()), threads)

    def __call__(self) -> Any:
        if (home := os.environ.pop("ACTPRM_HOME", None)) is not None:
            os.environ["HOME"] = home
        torch.set_num_threads(min(self.threads, os.cpu_count() or 1))

        def place(storage: Any, where: str) -> Any:  # Ray shows a worker its own GPU alone.
            return storage.cuda() if where.startswith("cuda") else storage

        return torch.load(io.BytesIO(ray.get(self.reference)), place, weights_only=False)


def resources(model: torch.nn.Module, workers: int) -> dict[str, float]:
    """The CPU and GPU share of each worker, small enough for all the workers to start."""
    offered = ray.cluster_resources()
    wanted = ["CPU", "GPU"] if any(p.is_cuda for p in model.parameters()) else ["CPU"]
    for name in wanted:
        if not offered.get(name):
            raise ActPRMError(f"the Ray cluster has no {name}, which the model needs")
    # Ray counts in ten-thousandths.
    return {f"num_{n.lower()}s": 10**4 // math.ceil(workers / offered[n]) / 10**4 for n in wanted}
