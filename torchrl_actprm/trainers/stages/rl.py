"""The online RL loop.

Under ``torchrun`` each rank plays its own rows, and then all of them hold the whole batch. They
share its passes through the model, and so make the update that one process would.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from tensordict import TensorDictBase

from torchrl_actprm._seeds import derive_seed
from torchrl_actprm.collectors import episode_statistics
from torchrl_actprm.collectors.lag import lag
from torchrl_actprm.collectors.late import joined
from torchrl_actprm.collectors.resumable import ResumableCollector
from torchrl_actprm.envs import ConversationReward
from torchrl_actprm.envs.base import base_env
from torchrl_actprm.envs.flags import faults, learnable
from torchrl_actprm.envs.world import WorldEnv
from torchrl_actprm.evaluation.metrics import rl_metrics
from torchrl_actprm.evaluation.validation import live_rows, play_validation
from torchrl_actprm.modules import Agent, Critic
from torchrl_actprm.objectives import GroupAdvantage, PolicyLoss
from torchrl_actprm.runs.folder import trained_tasks
from torchrl_actprm.runs.samples import MetricsAndSamples, turn_samples
from torchrl_actprm.settings.common import EVAL_TEMPERATURE
from torchrl_actprm.settings.rl import RLSettings, load_reward
from torchrl_actprm.trainers.optimizer import Optimizer
from torchrl_actprm.trainers.stages.base import Loop, StageInputs, Updates, make_estimator

_Estimator = Callable[[TensorDictBase], TensorDictBase | None]
_FULL_ENOUGH = 0.75  # Or a few late turns would double an update.


def make_world(env: Callable[..., WorldEnv], settings: RLSettings, **options: Any) -> WorldEnv:
    """The stage's training env, unless the options say otherwise."""
    usual = {"num_envs": settings.num_envs, "rollouts": settings.rollouts, "seed": settings.seed}
    usual |= {"split": "train", "max_episodes": None, "max_turns": settings.acting.max_turns}  # type: ignore[dict-item]
    world = env(**usual | options)
    if settings.acting.reward is None:
        return world
    return world.append_transform(ConversationReward(load_reward(settings.acting.reward)))


class RLLoop(Loop):
    """Plays the env, estimates each turn's advantage, and improves the policy by it."""

    optional_parts = ("source", "waiting")  # A user may change the world's ``replayable``.

    def __init__(self, inputs: StageInputs, settings: RLSettings) -> None:
        assert inputs.env is not None
        self.inputs, self.settings, lm = inputs, settings, inputs.lm
        self.make_world, options = partial(make_world, inputs.env, settings), settings.options()
        self.acting: dict[str, Any] = {
            "think": settings.acting.think,
            "decoding": settings.acting.decoding,
        }
        self.ranks = ranks = inputs.process_group
        num_envs = math.ceil(settings.num_envs / ranks.world_size)
        self.world = self.make_world(num_envs=num_envs)
        base_env(self.world).spread(ranks)
        self.states_success = self.world.states_success  # As declared: workers play their copies.
        if inputs.attempt and not self.world.replayable:  # So that no action is taken twice.
            self.world.set_seed(derive_seed(settings.seed, "resumed", inputs.attempt))
        self.critic = None if settings.critic is None else inputs.critic or Critic(lm)
        coefficients = ("clip_epsilon", "entropy_coeff", "kl_coeff", "critic_coeff")
        self.loss = PolicyLoss(
            lm, critic=self.critic, **{key: options[key] for key in coefficients if key in options}
        )
        collection = ("workers", "asynchronous", "max_lag", "ray")
        self.collector = ResumableCollector(
            self.world,
            Agent(lm, temperature=settings.acting.temperature, seed=settings.seed, **self.acting),
            frames_per_batch=settings.frames_per_batch // settings.num_envs * num_envs,
            **{key: options[key] for key in collection if key in options},
        )
        self.estimate, self.memory = self._estimator(), _LearnerState(settings.seed)
        self.constants, self.repeatable = self.loss.reference_weights(), self.world.replayable
        self.parts = {"memory": self.memory}
        if self.world.replayable:
            self.parts["source"] = self.collector
            if isinstance(self.estimate, GroupAdvantage):
                self.parts["waiting"] = self.estimate

    def updates(self, optimizer: Optimizer, done: int) -> Updates:
        settings, memory = self.settings, self.memory
        of_all_ranks = map(self._joined, self.collector)
        batches = _estimated(_filled(of_all_ranks, settings.turns_per_update), self.estimate)
        with self.collector:
            for update, (turns, episodes, lost) in enumerate(batches, done):
                memory.versions.add(self.inputs.lm.version)  # Turns age as they wait for a group.
                turns["policy_lag"] = lag(turns["weight_version"], memory.versions)
                self.loss.critic_only = update < settings.options().get("critic_warmup", 0)
                steps = [
                    self._step(optimizer, minibatch)
                    for minibatch in minibatches(turns, settings, memory.generator)
                ]
                metrics = rl_metrics(turns, episodes, torch.stack(steps).mean(0))
                memory.has_won |= metrics.get("episode_success", 0) > 0
                if not (self.states_success or memory.has_won):  # It may have no wins at all.
                    metrics.pop("episode_success", None)
                yield MetricsAndSamples(metrics | {"faults": lost}, {"turns": turn_samples(turns)})

    def _joined(self, batch: TensorDictBase) -> TensorDictBase:
        """The rows of all the ranks."""
        return batch if self.ranks.world_size == 1 else torch.cat(self.ranks.gather(batch))

    def _step(self, optimizer: Optimizer, minibatch: TensorDictBase) -> TensorDictBase:
        """Each rank takes a share. The mean of the ranks' losses is that of the minibatch."""
        own = minibatch[self.ranks.share(len(minibatch))]
        losses = self.loss.backward(own if len(own) else minibatch[:1])  # That one weighs nothing.
        return optimizer.step(
            losses * (len(own) * self.ranks.world_size / len(minibatch)), len(own)
        )

    def validate(self, update: int) -> MetricsAndSamples:
        if self.inputs.live is not None:
            return self.inputs.play(**self.acting)
        lm, count = self.inputs.lm, self.settings.eval_episodes
        rows = min(count, live_rows(lm))
        tasks = self.make_world(
            num_envs=rows, rollouts=1, split="validation", max_episodes=count, seed=0
        )
        if lm.folder is not None:
            tasks.leave_out(trained_tasks(lm.folder).has_id)
        agent = Agent(lm, temperature=EVAL_TEMPERATURE, **self.acting)
        found = play_validation(agent, tasks, self.ranks)
        if self.settings.acting.reward is not None:  # The user's own measure picks the best model.
            found.metrics["return_with_reward"] = found.metrics["mean_return"]
        return found

    def close(self) -> None:
        self.world.close(raise_if_closed=False)

    def _estimator(self) -> _Estimator:
        settings = self.settings
        if self.critic is None:
            return GroupAdvantage(
                gamma=settings.gamma,
                normalize=settings.normalize,
                rollouts=settings.rollouts,
                min_turns=settings.turns_per_update,
            )
        estimator = make_estimator(self.critic, settings.critic, settings.gamma)

        def estimate(batch: TensorDictBase) -> TensorDictBase:
            batch = self._joined(estimator(batch[self.ranks.share(len(batch))]))
            return estimator.standardise(batch) if settings.normalize else batch

        return estimate


def _filled(batches: Iterable[TensorDictBase], turns: int) -> Iterator[TensorDictBase]:
    """Batches in which rows waited for their worlds are joined until they hold enough turns."""
    held, count = [], 0
    for batch in batches:
        if answered := int((batch["episode"] >= 0).sum()):
            held.append(batch)
            count += answered
        if count >= _FULL_ENOUGH * turns:
            yield batch if len(held) == 1 else joined(held)
            held, count = [], 0


def _estimated(
    batches: Iterable[TensorDictBase], estimate: _Estimator
) -> Iterator[tuple[TensorDictBase, TensorDictBase, int]]:
    """Flat turns with their advantages, and the episodes that ended, and were lost, meanwhile."""
    ended, lost = [], 0
    for batch in batches:
        ended.append(episode_statistics(batch))
        lost += int(faults(batch).sum())
        if (turns := estimate(batch)) is not None and (kept := learnable(turns)).any():
            yield turns.reshape(-1)[kept.flatten()], torch.cat(ended), lost
            ended, lost = [], 0


def minibatches(
    turns: TensorDictBase, settings: RLSettings, generator: torch.Generator
) -> Iterator[TensorDictBase]:
    """Shuffles fragments of episodes and not turns, whose shared prefixes would be torn apart."""
    done = turns["next", "done"][:, 0]
    fragment = done.cumsum(0) - done.long()
    for _ in range(settings.update.epochs):
        places = torch.randperm(int(fragment[-1]) + 1, generator=generator)
        order = places[fragment].argsort(stable=True)
        for indices in order.tensor_split(math.ceil(len(turns) / settings.update.minibatch_size)):
            yield turns[indices]


class _LearnerState:
    """The order of minibatches, the versions that the learner has had, and whether it has won."""

    def __init__(self, seed: int) -> None:
        self.generator, self.versions = torch.Generator().manual_seed(seed), set[int]()
        self.has_won = False

    def state_dict(self) -> dict[str, Any]:
        order = self.generator.get_state()
        return {"generator": order, "versions": list(self.versions), "has_won": self.has_won}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.generator.set_state(state["generator"])
        self.versions = set(state["versions"])
        self.has_won = state.get("has_won", False)
