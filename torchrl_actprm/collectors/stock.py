"""``make_collector``: TorchRL's collectors, with the options that conversations need."""

from collections.abc import Callable, Iterator
from functools import partial
from operator import methodcaller
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torchrl.collectors import BaseCollector, Collector
from torchrl.collectors.utils import split_trajectories
from torchrl.envs import Compose, StepCounter, TransformedEnv

from torchrl_actprm._errors import ActPRMError, check_range, require
from torchrl_actprm._torchrl import is_buffered_parallel_env
from torchrl_actprm.collectors.lag import LagLimiter
from torchrl_actprm.collectors.postprocessor import BatchPostprocessor
from torchrl_actprm.collectors.state import (
    MultiAsyncTextCollector,
    MultiSyncTextCollector,
    TextCollector,
    WorkerCollector,
)
from torchrl_actprm.collectors.weights import TrainableWeights, language_models
from torchrl_actprm.collectors.workers import thread_counts, watch_workers, worker_factories
from torchrl_actprm.envs.base import TextEnv, base_env
from torchrl_actprm.envs.position import PositionTracker
from torchrl_actprm.envs.transforms import CandidateRewards, EpisodeReturn
from torchrl_actprm.modules.baselines import ExpertPolicy

_UNSAFE = {
    "set_truncated": "cuts must be marked",
    "use_buffers": "buffers return stale observations and flags",
    "max_frames_per_traj": "the env would not know that an episode ended; give it max_turns",
    "trajs_per_batch": "fragments would be taken for episodes",
    "collector_class": "workers run the stock one",
    "compact_obs": "the critic needs the next observation",
}


def _check_options(env: TextEnv, policy: TensorDictModuleBase, options: dict[str, Any]) -> None:
    if unsafe := sorted(_UNSAFE.keys() & options.keys()):
        raise ActPRMError(f"leave out {unsafe[0]}: {_UNSAFE[unsafe[0]]}")
    if any(isinstance(m, StepCounter) and m.max_steps is not None for m in env.modules()):
        raise ActPRMError(f"leave out StepCounter's max_steps: {_UNSAFE['max_frames_per_traj']}")
    if is_buffered_parallel_env(base_env(env)):
        raise ActPRMError("ParallelEnv's buffers cannot hold a Reply; pass use_buffers=False")


def _storing_device(policy: TensorDictModuleBase, options: dict[str, Any]) -> Any:
    """Take the devices out of the options, and return the one that batches go to, if any.

    A stock collector that is given a device fails on conversations, and moves a copy of the model
    that no update would reach.
    """
    device = options.pop("device", None)
    if options.pop("env_device", None) not in (None, "cpu", torch.device("cpu")):
        raise ActPRMError("a text env runs on the CPU; leave out env_device")
    if (wanted := options.pop("policy_device", device)) is not None:
        for lm in language_models(policy):
            if torch.empty(0, device=wanted).device != lm.model.device:
                raise ActPRMError(
                    f"the model is on {lm.model.device}; load it with device='{wanted}'"
                )
    return options.pop("storing_device", device)


def _complete_transforms(env: TransformedEnv, policy: TensorDictModuleBase) -> None:
    """Make the episodes' returns, and every candidate thought's reward, follow the transforms."""
    last = env.transform
    while isinstance(last, Compose) and len(last):
        last = last[-1]
    has_candidates = "candidate_reward" in getattr(policy, "out_keys", ())
    if has_candidates and not any(isinstance(m, CandidateRewards) for m in env.modules()):
        env.append_transform(CandidateRewards())
    if not isinstance(last, EpisodeReturn):
        env.append_transform(EpisodeReturn())


def make_collector(
    env: TextEnv,
    policy: TensorDictModuleBase,
    *,
    frames_per_batch: int,
    workers: int = 0,
    asynchronous: bool = False,
    max_lag: int | None = None,
    ray: str | None = None,
    postproc: Callable[[TensorDictBase], TensorDictBase] | None = None,
    **options: Any,
) -> BaseCollector:
    """A stock collector that marks its cuts as truncations, keeps no buffers, and checks batches.

    Each worker gets a copy of the policy, and a copy of the env with its own share of the episodes.
    The trainable weights are sent at every batch and by ``update_policy_weights_()``, and a worker
    loads them between turns. With a language model, batches gain ``policy_lag``: for how many
    batches the learner has changed the weights since they drew that reply.

    Its ``state_dict()`` holds the env's position, so a new collector that loads it goes on with the
    same episodes. A transformed env gains an :class:`~torchrl_actprm.envs.EpisodeReturn` and, for
    Act-PRM, :class:`~torchrl_actprm.envs.CandidateRewards`.

    Args:
        env: a text env.
        policy: it is only read, and stays the learner's.
        frames_per_batch: the frames in each batch that the collector yields.
        workers: processes that collect. With 0 it is a ``Collector`` of ``[rows, time]`` batches,
            and otherwise a ``MultiSyncCollector`` of ``[workers, rows, time]`` batches.
        asynchronous: makes it a ``MultiAsyncCollector``, whose workers go on while the learner
            works. Each batch is one worker's ``[rows, time]``. Iterate over it once, and after
            that only shut it down. Rows do not wait for a slow world, so some frames may be idle.
        max_lag: the greatest ``policy_lag``, at least ``workers`` and by default twice that. Fast
            workers wait rather than let a slow one pass it, so no batch is dropped. Only a turn
            that its world answers in a later batch can be older.
        ray: makes it a ``RayCollector`` with the same batches, on a ``"local"`` instance or at this
            address. Its workers load new weights between batches.
        postproc: applied to each batch, in this process.
        options: go to the collector, such as ``total_frames``, devices and ``replay_buffer``. With
            workers, this process extends that buffer, and the batches are still yielded.

    Examples:
        >>> from torchrl_actprm.collectors import make_collector
        >>> from torchrl_actprm.envs import make_env
        >>> from torchrl_actprm.modules import UniformPolicy
        >>> env = make_env("babyai:GoToObj", num_envs=2)
        >>> next(iter(make_collector(env, UniformPolicy(), frames_per_batch=6))).shape
        torch.Size([2, 3])
    """
    check_range("workers", workers, int(asynchronous or ray is not None))
    if max_lag is not None and not asynchronous:
        raise ActPRMError("max_lag needs asynchronous collection")
    check_range("max_lag", max_lag, workers)
    _check_options(env, policy, options)
    rows = env.batch_size.numel() * (1 if asynchronous else max(1, workers))
    if frames_per_batch < 1 or frames_per_batch % rows:
        raise ActPRMError(
            f"frames_per_batch must be a positive multiple of the batch's {rows} rows, "
            f"not {frames_per_batch}"
        )
    options = {"auto_register_policy_transforms": False} | options
    options |= {"frames_per_batch": frames_per_batch, "set_truncated": True, "use_buffers": False}
    steps = [] if postproc is None else [postproc]
    if (device := _storing_device(policy, options)) is not None:
        steps.insert(0, methodcaller("to", device))
    if options.pop("split_trajs", False):  # The stock collector would split before the check.
        if workers:
            raise ActPRMError("split_trajs needs one process, as workers' batches can hold gaps")
        steps.insert(0, partial(split_trajectories, prefix="collector"))
    if isinstance(env, TransformedEnv):
        _complete_transforms(env, policy)
    if not isinstance(inner := base_env(env), TextEnv):  # A SerialEnv or a ParallelEnv.
        if workers:
            raise ActPRMError("give workers the env itself, and not a batch of its copies")
        if len((row_ids := inner.reset()["row_id"]).unique()) < row_ids.numel():
            inner.set_seed(0)  # Each copy then has its own seed.
        return Collector(env, policy, postproc=BatchPostprocessor(policy, None, steps), **options)
    tracker = PositionTracker(inner, workers)
    # Conversations cannot be written to shared memory, so the learner fills the workers' buffer.
    buffer = options.pop("replay_buffer", None) if workers else None
    postprocessor = partial(BatchPostprocessor, policy, tracker, steps, buffer)
    options["tracker"] = tracker
    if workers == 0:
        return TextCollector(env, policy, postproc=postprocessor(), **options)

    if any(isinstance(module, ExpertPolicy) for module in policy.modules()):
        raise ActPRMError("an expert reads the env in this process; collect it without workers")
    if asynchronous and max_lag is None:
        max_lag = 2 * workers
    if ray is not None:
        require("ray")
        from torchrl_actprm.collectors.remote import RemoteCollector

        options |= {"address": ray, "workers": workers, "max_lag": max_lag}
        return RemoteCollector(env, policy, postproc=postprocessor(), **options)

    weights = TrainableWeights(policy)
    limiter, options["collector_class"] = None, WorkerCollector
    if max_lag is not None:
        limiter = LagLimiter(workers, max_lag)
        options["collector_class"] = partial(limiter.collector)  # A partial takes attributes.
    kind = MultiAsyncTextCollector if asynchronous else MultiSyncTextCollector
    options = thread_counts(workers, asynchronous=asynchronous) | options
    with worker_factories(env, policy, workers, lockstep=not asynchronous) as factories:
        collector = kind(
            **factories,
            weight_sync_schemes={"policy": weights},
            update_at_each_batch=True,
            postproc=postprocessor(limiter),
            **options,
        )
    watch_workers(collector)
    return collector


def play(env: TextEnv, policy: TensorDictModuleBase) -> Iterator[TensorDictBase]:
    """Yield turns as their worlds answer, until all episodes are played. Then close the env."""
    base_env(env).lockstep, collector = False, None
    try:
        collector = make_collector(env, policy, frames_per_batch=env.batch_size.numel())
        for batch in collector:
            if (playing := batch["episode"][:, 0, 0] >= 0).any():
                yield batch[:, 0][playing]
            if env.exhausted:
                return
    finally:
        if collector is not None:
            collector.shutdown(close_env=False)
        base_env(env).lockstep = True
        env.close(raise_if_closed=False)
