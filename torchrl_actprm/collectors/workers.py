"""Starting worker processes, and making sure that they end."""

import multiprocessing
import os
import signal
import tempfile
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from torch import nn

from torchrl_actprm._torchrl import queue_writer
from torchrl_actprm.collectors.weights import language_models
from torchrl_actprm.envs.base import TextEnv, base_env

_IDLE_STEP_SECONDS = 0.02
_GRACE_SECONDS = 5


def _end_with_learner() -> None:
    """A worker that is writing a batch to a killed learner would wait for ever, model and all."""
    if (learner := multiprocessing.parent_process()) is not None:
        learner.join()
        os._exit(1)


def _start_env(path: Path, index: int, count: int, *, lockstep: bool) -> TextEnv:
    threading.Thread(target=_end_with_learner, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The learner handles Ctrl-C.
    return shard_env(torch.load(path, weights_only=False), index, count, lockstep=lockstep)


def shard_env(env: TextEnv, index: int, count: int, *, lockstep: bool) -> TextEnv:
    """A worker's copy of the env, set to its share of the episodes."""
    (inner := base_env(env)).shard(index, count)
    inner.lockstep = lockstep
    if count > 1:  # The others may not get far ahead, so a stalled worker hands in idle batches.
        inner.longest_wait = _IDLE_STEP_SECONDS
    return env


@contextmanager
def worker_factories(
    env: TextEnv, policy: nn.Module, workers: int, *, lockstep: bool
) -> Iterator[dict[str, Any]]:
    """A collector's arguments that give each worker its own env and policy. Start it in the block.

    They go through a private folder. A policy passed as such would share its memory with the
    learner's, and change in the middle of a reply. One pickled into a factory would fill the pipe
    to a worker that died at its start, and block the learner.
    """
    for lm in language_models(policy):
        lm.memory.workers = workers
    with tempfile.TemporaryDirectory(prefix="actprm-") as folder:
        env_path, policy_path = Path(folder, "env"), Path(folder, "policy")
        torch.save(env, env_path, pickle_module=cloudpickle)
        torch.save(policy, policy_path, pickle_module=cloudpickle)
        start = partial(_start_env, env_path, count=workers, lockstep=lockstep)
        yield {
            "create_env_fn": [partial(start, index) for index in range(workers)],
            "policy_factory": partial(torch.load, policy_path, weights_only=False),
        }


def watch_workers(collector: Any) -> None:
    """Keep a worker that dies in the middle of sending a batch from hanging the learner.

    The stock collector looks for dead workers only between messages. A read of half a message ends
    only when no process can write the rest.
    """
    processes, writer = list(collector.procs), queue_writer(collector)
    sentinels = [os.dup(process.sentinel) for process in processes] if os.name == "posix" else []
    alive = weakref.ref(collector)

    def end_the_others() -> None:
        wait(sentinels)
        time.sleep(_GRACE_SECONDS)
        if not getattr(alive(), "closed", True):
            for process in processes:
                if not process._closed:
                    process.kill()
            writer.close()
        for sentinel in sentinels:
            os.close(sentinel)

    if sentinels:
        threading.Thread(target=end_the_others, daemon=True).start()


def thread_counts(workers: int, *, asynchronous: bool) -> dict[str, int]:
    """Synchronous workers rest while the learner works, so it keeps all its threads."""
    total = torch.get_num_threads()
    each = max(1, total // (workers + 1 if asynchronous else workers))
    learner = max(1, total - workers * each) if asynchronous else total
    return {"num_threads": learner, "num_sub_threads": each}
