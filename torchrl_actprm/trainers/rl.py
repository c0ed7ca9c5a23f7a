"""The online RL loop."""

import math
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from tensordict import TensorDictBase

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm._files import PathLike
from torchrl_actprm._seeds import derive_seed
from torchrl_actprm.collectors import episode_statistics
from torchrl_actprm.collectors.lag import lag
from torchrl_actprm.collectors.late import joined
from torchrl_actprm.collectors.resumable import ResumableCollector
from torchrl_actprm.envs import ConversationReward, get_objects, make_env
from torchrl_actprm.envs.flags import faults, learnable
from torchrl_actprm.envs.world import WorldEnv
from torchrl_actprm.evaluation.metrics import rl_metrics
from torchrl_actprm.evaluation.validation import live_rows, play_validation
from torchrl_actprm.lm import LanguageModel
from torchrl_actprm.modules import Agent, Critic
from torchrl_actprm.objectives import GroupAdvantage, PolicyLoss, TurnGAE, TurnVTrace
from torchrl_actprm.runs.folder import Run, trained_tasks
from torchrl_actprm.runs.preflight import check_template
from torchrl_actprm.runs.resume import digest, keep_forms
from torchrl_actprm.runs.samples import MetricsAndSamples, turn_samples
from torchrl_actprm.settings import EVAL_TEMPERATURE, RLSettings
from torchrl_actprm.settings.rl import load_reward
from torchrl_actprm.trainers.driver import TrainingDriver, train
from torchrl_actprm.trainers.optimizer import Optimizer, default_learning_rate
from torchrl_actprm.trainers.spec import RunSpec, Stateful, TrainingLoop
from torchrl_actprm.worlds import World

_Estimator = Callable[[TensorDictBase], TensorDictBase | None]
_FULL_ENOUGH = 0.75  # Or a few late turns would double an update.


def _estimator(critic: Critic | None, settings: RLSettings) -> _Estimator:
    gamma, normalize = settings.gamma, settings.normalize
    if critic is None:
        sizes = {"rollouts": settings.rollouts, "min_turns": settings.turns_per_update}
        return GroupAdvantage(gamma=gamma, normalize=normalize, **sizes)
    if settings.estimator == "gae":
        return TurnGAE(critic, gamma=gamma, lmbda=settings.lmbda, normalize=normalize)
    clips = {"rho_thresh": settings.rho_thresh, "c_thresh": settings.c_thresh}
    return TurnVTrace(critic, gamma=gamma, normalize=normalize, **clips)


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
    for _ in range(settings.epochs):
        places = torch.randperm(int(fragment[-1]) + 1, generator=generator)
        order = places[fragment].argsort(stable=True)
        for indices in order.tensor_split(math.ceil(len(turns) / settings.minibatch_size)):
            yield turns[indices]


class _LearnerState:
    """The generator of the minibatches' order, and the versions that the learner has had."""

    def __init__(self, seed: int) -> None:
        self.generator, self.versions = torch.Generator().manual_seed(seed), set[int]()

    def state_dict(self) -> dict[str, Any]:
        return {"generator": self.generator.get_state(), "versions": list(self.versions)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.generator.set_state(state["generator"])
        self.versions = set(state["versions"])


def _loop(
    spec: RunSpec, agent: Agent, env: WorldEnv, settings: RLSettings, driver: TrainingDriver
) -> TrainingLoop:
    if driver.attempt and not env.replayable:  # Other tasks, so that no action is taken twice.
        env.set_seed(derive_seed(settings.seed, "resumed", driver.attempt))
    loss = PolicyLoss(
        agent.lm,
        critic=spec.critic,
        clip_epsilon=settings.clip_epsilon,
        entropy_coeff=settings.entropy_coeff,
        kl_coeff=settings.kl_coeff,
        critic_coeff=settings.critic_coeff,
    )
    collector = ResumableCollector(
        env,
        agent,
        frames_per_batch=settings.frames_per_batch,
        workers=settings.workers,
        asynchronous=settings.asynchronous,
        max_lag=settings.max_lag,
        ray=settings.ray,
    )
    optimizer = Optimizer(agent.lm, spec.critic, settings, driver.process_group)
    estimate, memory = _estimator(spec.critic, settings), _LearnerState(settings.seed)

    def updates(done: int) -> Generator[MetricsAndSamples, None, None]:
        """Collect, estimate, loss, step."""
        with collector:
            batches = _estimated(_filled(collector, settings.turns_per_update), estimate)
            for update, (turns, episodes, lost) in enumerate(batches, done):
                memory.versions.add(agent.lm.version)  # Turns age while they wait for their group.
                turns["policy_lag"] = lag(turns["weight_version"], memory.versions)
                loss.critic_only = update < settings.critic_warmup
                steps = [
                    optimizer.step(loss.backward(minibatch), len(minibatch))
                    for minibatch in minibatches(turns, settings, memory.generator)
                ]
                optimizer.decay()
                metrics = rl_metrics(turns, episodes, torch.stack(steps).mean(0))
                if not env.states_success and metrics.get("episode_success") == 0:
                    del metrics["episode_success"]
                yield MetricsAndSamples(metrics | {"faults": lost}, {"turns": turn_samples(turns)})

    parts: dict[str, Stateful] = {"memory": memory}
    if env.replayable:
        parts["source"] = collector
        parts |= {"waiting": estimate} if isinstance(estimate, GroupAdvantage) else {}
    return TrainingLoop(
        updates=updates,
        optimizer=optimizer,
        parts=parts,
        optional_parts=("source", "waiting"),  # A user may change the world's ``replayable``.
        constants=loss.reference_weights(),
        repeatable=env.replayable,
    )


def _env_factory(env: str | type[World] | Callable[..., WorldEnv]) -> Callable[..., WorldEnv]:
    if isinstance(env, str):
        return partial(make_env, env)
    if isinstance(env, type) and issubclass(env, World):
        return partial(WorldEnv, env)
    return cast(Callable[..., WorldEnv], env)


def _rewarded(make: Callable[..., WorldEnv], reward: Callable[..., float], **options: Any) -> Any:
    return make(**options).append_transform(ConversationReward(reward))


def train_rl(
    lm: LanguageModel,
    env: str | type[World] | Callable[..., WorldEnv],
    out: PathLike,
    *,
    settings: RLSettings | None = None,
    critic: Critic | None = None,
    resume: bool = False,
    notes: Mapping[str, Any] | None = None,
    progress: bool = False,
) -> Run:
    """Improve ``lm`` in place by playing a live env, and leave a run folder.

    Args:
        lm: the model.
        env: a name such as ``"babyai:GoToObj"``, a ``World`` class, or a function that makes
            the env from the keywords ``num_envs``, ``rollouts``, ``split``, ``max_turns``,
            ``max_episodes`` and ``seed``. That env may have reward transforms.
        out: a new or empty folder.
        settings: how to train.
        critic: one to go on training. By default, a new one.
        resume: go on with the run in ``out``, if there is one. Give the same model, env and
            settings as it began with.
        notes: JSON values to keep in the run's record.
        progress: whether to show progress on stderr.
    """
    settings = RLSettings() if settings is None else settings
    if settings.learning_rate is None:
        settings = replace(settings, learning_rate=default_learning_rate(lm))
    if settings.estimator != "group":
        critic = Critic(lm) if critic is None else critic
    elif critic is not None:
        raise ActPRMError("the group estimator has no use for a critic; leave it out")
    if resume:
        keep_forms(lm, out)
    make = partial(_env_factory(env), max_turns=settings.max_turns)
    if settings.reward is not None:
        make = partial(_rewarded, make, load_reward(settings.reward))
    agent = partial(Agent, lm, think=settings.think, decoding=settings.decoding)

    def validate(updates: int) -> MetricsAndSamples:
        count = settings.eval_episodes
        rows = min(count, live_rows(lm))
        tasks = make(num_envs=rows, rollouts=1, split="validation", max_episodes=count, seed=0)
        if lm.folder is not None:
            tasks.leave_out(trained_tasks(lm.folder.parent).has_id)
        found = play_validation(agent(temperature=EVAL_TEMPERATURE), tasks)
        if settings.reward is not None:  # The user's own measure picks the best model.
            found.metrics["return_with_reward"] = found.metrics["mean_return"]
        return found

    world = make(
        num_envs=settings.num_envs,
        rollouts=settings.rollouts,
        split="train",
        max_episodes=None,
        seed=settings.seed,
    )
    try:
        tools = any(state.tools for state in get_objects(world.reset(), "observation"))
        check_template(lm, think=settings.think, tools=tools)
        if settings.workers:  # They start worlds of their own.
            world.close()
        data = {"env": world.name, "tools": tools, "digest": digest(world.tasks or ())}
        spec = RunSpec(
            kind="rl", lm=lm, critic=critic, settings=settings, data=data, validate=validate
        )
        explorer = agent(temperature=settings.temperature, seed=settings.seed)
        loop = partial(_loop, spec, explorer, world, settings)
        return train(spec, loop, out, resume=resume, notes=notes, progress=progress)
    finally:
        world.close(raise_if_closed=False)
