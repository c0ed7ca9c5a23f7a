"""Starting worker processes, and making sure that they end."""

import multiprocessing
import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from torch import nn

from torchrl_actprm.envs.base import TextEnv

_IDLE_STEP_SECONDS = 0.02


def _end_with_learner() -> None:
    """A worker that is writing a batch to a killed learner would wait for ever, model and all."""
    if (learner := multiprocessing.parent_process()) is not None:
        learner.join()
        os._exit(1)


def _load(path: Path) -> Any:
    return torch.load(path, weights_only=False)


def _start_env(path: Path, index: int, count: int, *, lockstep: bool) -> TextEnv:
    threading.Thread(target=_end_with_learner, daemon=True).start()
    env = _load(path)
    env.shard(index, count)
    env.lockstep = lockstep
    if count > 1:  # The others may not get far ahead, so a stalled worker hands in idle batches.
        env.longest_wait = _IDLE_STEP_SECONDS
    return env


@contextmanager
def copies(
    env: TextEnv, policy: nn.Module, workers: int, *, lockstep: bool
) -> Iterator[dict[str, Any]]:
    """A collector's arguments that give each worker its own env and policy. Start it in the block.

    They go through a private folder. A policy passed as such would share its memory with the
    learner's, and change in the middle of a reply. One pickled into a factory would fill the pipe
    to a worker that died at its start, and block the learner.
    """
    with tempfile.TemporaryDirectory(prefix="actprm-") as folder:
        env_path, policy_path = Path(folder, "env"), Path(folder, "policy")
        torch.save(env, env_path, pickle_module=cloudpickle)
        torch.save(policy, policy_path, pickle_module=cloudpickle)
        start = partial(_start_env, env_path, count=workers, lockstep=lockstep)
        yield {
            "create_env_fn": [partial(start, index) for index in range(workers)],
            "policy_factory": partial(_load, policy_path),
        }


def threads(workers: int, *, asynchronous: bool) -> dict[str, int]:
    """Synchronous workers rest while the learner works, so it keeps all its threads."""
    total = torch.get_num_threads()
    each = max(1, total // (workers + asynchronous))
    learner = max(1, total - workers * each) if asynchronous else total
    return {"num_threads": learner, "num_sub_threads": each}
