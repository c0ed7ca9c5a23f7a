"""What the learner does with each batch that a collector yields: its ``postproc``."""

from collections.abc import Callable, Sequence

from tensordict import TensorDictBase
from torch import nn
from torchrl.data import ReplayBuffer

from torchrl_actprm.collectors.lag import LagLimiter, lag
from torchrl_actprm.collectors.late import LateTurns
from torchrl_actprm.collectors.weights import language_models
from torchrl_actprm.envs.flags import check_batch, check_cuts
from torchrl_actprm.envs.position import PositionTracker


class BatchPostprocessor:
    """Pairs late turns, checks the batch, tracks the position, and writes ``policy_lag``.

    It then applies the further ``steps``, and extends any ``buffer`` with the result.
    """

    def __init__(
        self,
        policy: nn.Module,
        tracker: PositionTracker | None,
        steps: Sequence[Callable[[TensorDictBase], TensorDictBase]],
        buffer: ReplayBuffer | None = None,
        limiter: LagLimiter | None = None,
    ) -> None:
        self._models, self._limiter = language_models(policy), limiter
        self._steps, self._buffer = steps, buffer
        self._versions: set[int] = set()
        self._late, self.tracker = LateTurns(), tracker

    def __call__(self, batch: TensorDictBase) -> TensorDictBase:
        if self._limiter is not None:
            self._limiter.received()
        check_batch(batch := self._late(batch))
        check_cuts(batch)
        if self.tracker is not None:
            self.tracker.update(batch)
        if self._models and (drawn := batch.get("weight_version", None)) is not None:
            self._versions.add(self._models[0].version)
            batch.set("policy_lag", lag(drawn, self._versions))
        for step in self._steps:
            batch = step(batch)
        if self._buffer is not None:
            self._buffer.extend(batch.flatten(0, -2) if batch.ndim > 2 else batch)
        return batch
