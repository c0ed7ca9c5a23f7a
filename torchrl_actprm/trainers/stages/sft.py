"""The cloning loop."""

import math
import warnings
from collections.abc import Callable, Sequence

from torchrl_actprm._errors import ActPRMError, ActPRMWarning
from torchrl_actprm.collectors.resumable import ResumableCollector
from torchrl_actprm.collectors.stock import play
from torchrl_actprm.data import Episode
from torchrl_actprm.envs.replay import LogReplayEnv
from torchrl_actprm.evaluation.validation import replay_steps, score_actions, score_thoughts
from torchrl_actprm.modules import LoggedPolicy
from torchrl_actprm.objectives import SFTLoss
from torchrl_actprm.runs.samples import MetricsAndSamples
from torchrl_actprm.settings.sft import SFTSettings
from torchrl_actprm.trainers.log_splits import logged_thoughts
from torchrl_actprm.trainers.optimizer import Optimizer
from torchrl_actprm.trainers.stages.base import Loop, StageInputs, Updates, updates_per_pass


class SFTLoop(Loop):
    """Clones the latest labels if it thinks and there are any, and otherwise the logs."""

    def __init__(self, inputs: StageInputs, settings: SFTSettings) -> None:
        assert inputs.logs is not None
        self.inputs, self.settings, self.logs = inputs, settings, inputs.logs
        self.think, ranks = bool(settings.think), inputs.process_group
        self.episodes = episodes = (inputs.labelled if self.think else None) or self.logs.train
        if self.think and not logged_thoughts(episodes, settings.steps):
            raise ActPRMError(
                "there are no thoughts to learn; give --teacher, or leave out --think"
            )
        steps = math.ceil(settings.batch_size / ranks.world_size)
        env = LogReplayEnv(
            episodes,
            num_envs=min(settings.num_envs, steps, len(episodes)),
            calls_only=settings.steps.calls_only,
            thoughts=self.think,
            max_turns=settings.steps.max_turns,
            seed=settings.seed,
        )
        env.shard(ranks.rank, ranks.world_size)
        frames = math.ceil(steps / env.numel()) * env.numel()
        self.collector = ResumableCollector(env, LoggedPolicy(), frames_per_batch=frames)
        self.loss = SFTLoss(inputs.lm, think=self.think, thought_dropout=settings.thought_dropout)
        self.parts = {"source": self.collector}
        self.updates_per_pass = updates_per_pass(episodes, settings)
        if self.think:
            self._warn_of_long_thoughts(episodes)

    def updates(self, optimizer: Optimizer, done: int) -> Updates:
        probe = self._probe() if optimizer.needs_rate else None
        with self.collector:
            for batch in self.collector:
                losses = optimizer.step(self.loss.backward(batch), batch.numel(), probe=probe)
                metrics = {name: float(value) for name, value in losses.items()}
                yield MetricsAndSamples(metrics | {"steps": batch.numel()})

    def validate(self, update: int) -> MetricsAndSamples:
        lm, held_out, found = self.inputs.lm, self.logs.held_out, MetricsAndSamples()
        ranks, examples = self.inputs.process_group, self.logs.examples
        if held_out and self.think:
            found = score_thoughts(lm, held_out, self.settings, examples=examples, ranks=ranks)
        elif held_out:
            found = score_actions(lm, held_out, self.settings, ranks)
        return found | self.inputs.play(think=self.think) if update else found

    def _probe(self) -> Callable[[], float]:
        """The loss on a few steps from all over the logs, by which a learning rate is found."""
        few = self.settings.replace(eval_steps=max(1, self.settings.batch_size // 2))
        batches = play(replay_steps(self.episodes, few, thoughts=self.think), LoggedPolicy())
        spans = [span for batch in batches for span in self.loss.spans(batch)]
        return lambda: -sum(float(each.sum()) for each in self.inputs.lm.score(spans))

    def _warn_of_long_thoughts(self, episodes: Sequence[Episode]) -> None:
        chat, thoughts = self.inputs.lm.chat, logged_thoughts(episodes, self.settings.steps)
        room = len(chat.empty_thought) + chat.context.thought_tokens
        if long := sum(len(chat.thought_tokens(thought)) > room for thought in thoughts):
            message = f"{long} thoughts are longer than the agent may write; raise thought_tokens"
            warnings.warn(message, ActPRMWarning, stacklevel=2)
