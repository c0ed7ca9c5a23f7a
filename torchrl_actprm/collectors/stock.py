"""``make_collector``: TorchRL's collectors, with the options that conversations need."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torchrl.collectors import BaseCollector, Collector, MultiAsyncCollector, MultiSyncCollector
from torchrl.collectors.utils import split_trajectories
from torchrl.envs import Compose, StepCounter, TransformedEnv

from torchrl_actprm._errors import ActPRMError, check_range, require
from torchrl_actprm.collectors.lag import LagLimiter
from torchrl_actprm.collectors.postprocessor import BatchPostprocessor
from torchrl_actprm.collectors.state import WorkerCollector, track_position
from torchrl_actprm.collectors.weights import TrainableWeights
from torchrl_actprm.collectors.workers import copies, threads, watch
from torchrl_actprm.envs.base import TextEnv, base_env
from torchrl_actprm.envs.position import PositionTracker
from torchrl_actprm.envs.transforms import EpisodeReturn
from torchrl_actprm.modules.baselines import ExpertPolicy

_UNSAFE = {
    "set_truncated": "cuts must be marked",
    "use_buffers": "buffers return stale observations and flags",
    "max_frames_per_traj": "the env would not know that an episode ended; give it max_turns",
    "trajs_per_batch": "fragments would be taken for episodes",
    "collector_class": "workers run the stock one",
    "replay_buffer": "batches would go unchecked; extend the buffer with them yourself",
    "compact_obs": "the critic needs the next observation",
} | dict.fromkeys(
    ("device", "env_device", "policy_device", "storing_device"),
    "batches stay on the CPU, and the model runs on its own device",
)


def _sum_shaped_rewards(env: TextEnv) -> None:
    if isinstance(env, TransformedEnv):
        last = env.transform
        while isinstance(last, Compose) and len(last):
            last = last[-1]
        if not isinstance(last, EpisodeReturn):
            env.append_transform(EpisodeReturn())


def _split_then(
    postproc: Callable[[TensorDictBase], TensorDictBase] | None, batch: TensorDictBase
) -> TensorDictBase:
    """The stock collector would split the batch before it is checked."""
    batch = split_trajectories(batch, prefix="collector")
    return batch if postproc is None else postproc(batch)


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
    takes them up between turns. With a language model, batches gain ``policy_lag``: for how many
    batches the learner has changed the weights since they drew that reply.

    Its ``state_dict()`` holds the env's position, so a new collector that loads it goes on with the
    same episodes. A transformed env gains an :class:`~torchrl_actprm.envs.EpisodeReturn`.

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
            address. Its workers take up new weights between batches.
        postproc: applied to each batch, in this process.
        options: go to the collector.

    Examples:
        >>> env = make_env("babyai:GoToObj", num_envs=2)
        >>> next(iter(make_collector(env, UniformPolicy(), frames_per_batch=6))).shape
        torch.Size([2, 3])
    """
    check_range("workers", workers, int(asynchronous or ray is not None))
    if max_lag is not None and not asynchronous:
        raise ActPRMError("max_lag needs asynchronous collection")
    check_range("max_lag", max_lag, workers)
    for name in _UNSAFE.keys() & options.keys():
        raise ActPRMError(f"leave out {name}: {_UNSAFE[name]}")
    if any(isinstance(m, StepCounter) and m.max_steps is not None for m in env.modules()):
        raise ActPRMError(f"leave out StepCounter's max_steps: {_UNSAFE['max_frames_per_traj']}")
    rows = env.batch_size.numel() * (1 if asynchronous else max(1, workers))
    if frames_per_batch < 1 or frames_per_batch % rows:
        raise ActPRMError(
            f"frames_per_batch must be a positive multiple of the batch's {rows} rows, "
            f"not {frames_per_batch}"
        )
    options = {"auto_register_policy_transforms": False} | options
    options |= {"frames_per_batch": frames_per_batch, "set_truncated": True, "use_buffers": False}
    if options.pop("split_trajs", False):
        if workers:
            raise ActPRMError("split_trajs needs one process, as workers' batches can hold gaps")
        postproc = partial(_split_then, postproc)
    _sum_shaped_rewards(env)
    inner = base_env(env)
    tracker = PositionTracker(inner, workers) if isinstance(inner, TextEnv) else None
    postprocessor = partial(BatchPostprocessor, policy, tracker, postproc)
    if workers == 0:
        return track_position(Collector(env, policy, postproc=postprocessor(), **options), tracker)

    if any(isinstance(module, ExpertPolicy) for module in policy.modules()):
        raise ActPRMError("an expert reads the env in this process; collect it without workers")
    if asynchronous and max_lag is None:
        max_lag = 2 * workers
    if ray is not None:
        require("ray")
        from torchrl_actprm.collectors.remote import RemoteCollector

        options |= {"address": ray, "workers": workers, "max_lag": max_lag}
        return RemoteCollector(env, policy, postproc=postprocessor(), tracker=tracker, **options)

    weights = TrainableWeights(policy)
    limiter, options["collector_class"] = None, WorkerCollector
    if max_lag is not None:
        limiter = LagLimiter(workers, max_lag)
        options["collector_class"] = partial(limiter.collector)  # A partial takes attributes.
    with copies(env, policy, workers, lockstep=not asynchronous) as factories:
        collector = (MultiAsyncCollector if asynchronous else MultiSyncCollector)(
            **factories,
            weight_sync_schemes={"policy": weights},
            update_at_each_batch=True,
            postproc=postprocessor(limiter),
            **threads(workers, asynchronous=asynchronous) | options,
        )
    watch(collector)
    return track_position(collector, tracker)


def play(env: TextEnv, policy: TensorDictModuleBase) -> Iterator[TensorDictBase]:
    """Turns as their worlds answer, until the env has nothing left to deal. It is then closed."""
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
