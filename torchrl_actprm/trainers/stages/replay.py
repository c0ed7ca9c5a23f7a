"""Act-PRM's batches: logs replayed through a proposer and a scorer, with each thought weighed."""

import math
from collections.abc import Callable, Sequence

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictSequential

from torchrl_actprm._process_group import ProcessGroup
from torchrl_actprm.collectors.resumable import ResumableCollector
from torchrl_actprm.data import Episode
from torchrl_actprm.envs.replay import LogReplayEnv
from torchrl_actprm.modules import ActionScorer, Proposer
from torchrl_actprm.modules.rewards import ModelReward
from torchrl_actprm.relabeling.parts import weighted_tokens
from torchrl_actprm.settings.actprm import ActPRMSettings

Weigh = Callable[[TensorDictBase], TensorDictBase | None]


class WeightedReplay:
    """Yields one update's weighted steps at a time.

    Args:
        episodes: the logs.
        proposer: gives each step's thoughts.
        scorer: scores them.
        weigh: from a collector's batch to weighted steps along the first dimension, if any.
        settings: the stage's.
        ranks: they share the steps of an update.
        thoughts: whether the logs' own thoughts are replayed.
    """

    def __init__(
        self,
        episodes: Sequence[Episode],
        proposer: Proposer,
        scorer: ActionScorer,
        weigh: Weigh,
        settings: ActPRMSettings,
        ranks: ProcessGroup,
        *,
        thoughts: bool = False,
    ) -> None:
        self._steps = math.ceil(settings.batch_size / ranks.world_size)
        workers = settings.workers
        copies = 1 if workers is None else workers.value
        rows = min(settings.num_envs or 1, math.ceil(self._steps / copies))
        env = LogReplayEnv(
            episodes,
            num_envs=rows,
            rollouts=settings.rollouts,
            calls_only=settings.steps.calls_only,
            thoughts=thoughts,
            max_turns=settings.steps.max_turns,
            seed=settings.seed,
        )
        env.shard(ranks.rank, ranks.world_size)
        at_once = rows * copies
        self.collector = ResumableCollector(
            env,
            TensorDictSequential(proposer, scorer),
            frames_per_batch=math.ceil(self._steps / at_once) * at_once * settings.rollouts,
            workers=0 if workers is None else workers.value,
            ray=None if workers is None else workers.ray,
        )
        self.weigh, self._scorer, self._charged = weigh, scorer, 0
        self._charge_scoring()

    def __next__(self) -> TensorDictBase:
        ready: list[TensorDictBase] = []
        while sum(map(len, ready)) < self._steps:
            if (weighted := self.weigh(next(self.collector))) is not None:
                ready.append(weighted)
        self._charge_scoring()
        return torch.cat(ready)

    def _charge_scoring(self) -> None:
        """Add what another model has computed as the scorer to the tokens of the run."""
        lm, reward = self._scorer.lm, self._scorer.reward
        if isinstance(reward, ModelReward) and reward.lm is not lm:
            total = round(weighted_tokens(reward.lm, lm))
            lm.tokens["inference"].computed += total - self._charged
            self._charged = total
