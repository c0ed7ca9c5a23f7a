"""Making a recipe ready to run: its defaults filled in, and its mistakes refused."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, cast

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm.envs import get_objects, make_env
from torchrl_actprm.envs.registry import action_options
from torchrl_actprm.envs.world import WorldEnv
from torchrl_actprm.lm import LanguageModel
from torchrl_actprm.modules import Proposer
from torchrl_actprm.runs.resume import digest
from torchrl_actprm.settings.actprm import ActPRMSettings, Rollouts
from torchrl_actprm.settings.common import (
    EVAL_EVERY,
    EVAL_STEPS,
    PLATEAU_PATIENCE,
    STEPS_PER_UPDATE,
    LogSettings,
    StageSettings,
    TrainingSettings,
)
from torchrl_actprm.settings.recipe import Recipe
from torchrl_actprm.settings.relabel import LocalTeacher, RelabelSettings
from torchrl_actprm.settings.rl import RLSettings
from torchrl_actprm.settings.sft import SFTSettings
from torchrl_actprm.trainers.log_splits import LogSplits, logged_thoughts
from torchrl_actprm.trainers.optimizer import usual_rate
from torchrl_actprm.trainers.stages.base import updates_per_pass
from torchrl_actprm.trainers.stages.rl import make_world
from torchrl_actprm.worlds import World

EnvSource = str | type[World] | Callable[..., WorldEnv]
Stage = TypeVar("Stage", bound=StageSettings)
_RL_UPDATES = 100
_KNOWN_BY_HEART = 0.6  # The default of min_loss, in nats a step.
_MOST_PASSES = 20
_BLIND_PASSES, _BLIND_UPDATES = 3, 30  # How long to clone, where no validation can tell.


def with_defaults(recipe: Recipe, lm: LanguageModel, logs: LogSplits | None) -> Recipe:
    """The recipe with every default that depends on the model or on the logs filled in."""
    stages, labelled = list[StageSettings](), False
    is_limited = recipe.limit.updates or recipe.limit.token_limit
    for stage in recipe.stages:
        labelled |= isinstance(stage, RelabelSettings)
        if is_limited and isinstance(stage, TrainingSettings):
            left = sum(isinstance(each, TrainingSettings) for each in recipe.stages[len(stages) :])
            if not _has_end(stage) and stage.until.share == 1:
                stage = stage.replace(share=1 / left)  # Or later stages would get nothing.
        if isinstance(stage, SFTSettings) and logs is not None:
            stage = _for_cloning(stage, logs, labelled)
        if isinstance(stage, TrainingSettings):
            stage = _filled(stage, **_usual(stage, lm))
            if not is_limited and not _has_end(stage):
                stage = stage.replace(**_default_end(stage, logs, labelled))
        stages.append(stage)
    return recipe.with_stages(stages)


def _filled(stage: Stage, **defaults: Any) -> Stage:
    """The stage, with these values for those of its options that are not set."""
    own = stage.options()
    return stage.replace(**{k: v for k, v in defaults.items() if k in own and own[k] is None})


def _usual(stage: TrainingSettings, lm: LanguageModel) -> dict[str, Any]:
    found: dict[str, Any] = {"schedule": "linear", "steps_per_update": STEPS_PER_UPDATE}
    found |= {"eval_every": EVAL_EVERY, "eval_steps": EVAL_STEPS}
    if not (isinstance(stage, SFTSettings) or stage.optimization.keep_optimizer):
        found["learning_rate"] = usual_rate(lm)
    if isinstance(stage, ActPRMSettings):
        found["num_envs"] = 1 if isinstance(stage.mode, Rollouts) else 4  # Each has its own cache.
    return found


def _for_cloning(stage: SFTSettings, logs: LogSplits, labelled: bool) -> SFTSettings:
    """Unless its length is given, cloning is sized to the logs, and goes on while it helps."""
    has_thoughts = labelled or bool(logged_thoughts(logs.train, stage.steps))
    if stage.think and not has_thoughts:
        raise ActPRMError("the logs have no thought to train on; relabel them, or pass --no-think")
    stage = _filled(stage, think=has_thoughts)
    if _has_end(stage) or stage.optimization.schedule is not None:
        return stage
    steps, validation = logs.record["train_steps"], stage.validation
    stage = _filled(stage, steps_per_update=8 if steps < 2_000 else 16 if steps < 20_000 else 32)
    if not logs.can_pick_best and validation.env is None:
        return stage.replace(passes=_BLIND_PASSES, min_updates=_BLIND_UPDATES)
    scored = min(logs.record["held_out_steps"], validation.eval_steps or EVAL_STEPS)
    scored += 0 if validation.env is None else validation.env.env_episodes
    # Validation then takes about a fifth of the time.
    every = 10 * math.ceil(scored / stage.batch_size / 5)
    plateau = _real_plateau(steps / stage.batch_size)
    patience = math.ceil(plateau / (stage.eval_every or every))
    stage = _filled(stage, eval_every=every, patience=max(PLATEAU_PATIENCE, patience))
    stage = _filled(stage, schedule="plateau", min_loss=_KNOWN_BY_HEART)
    return stage.replace(passes=_MOST_PASSES, min_updates=2 * plateau)


def _real_plateau(updates_per_pass: float) -> int:
    """For how many updates validation must stall before cloning ends.

    Cloning can sit at the level of a guess for 50 updates, and then solve the task. So the stall
    must last 100 updates, or six passes over few logs, or half a pass over many.
    """
    return math.ceil(max(50, min(100, 6 * updates_per_pass), updates_per_pass / 2))


def _has_end(stage: TrainingSettings) -> bool:
    limits = map(stage.options().get, ("updates", "token_limit", "passes"))
    return any(limits) or stage.optimization.schedule == "plateau"


def _default_end(stage: TrainingSettings, logs: LogSplits | None, labelled: bool) -> dict[str, Any]:
    if not isinstance(stage, LogSettings) or logs is None:
        return {"updates": _RL_UPDATES}
    if labelled and isinstance(stage, SFTSettings) and stage.think:
        return {"passes": 1}  # How many steps are kept is not known yet.
    return {"updates": math.ceil(updates_per_pass(logs.train, stage))}


def needs_base(stage: StageSettings) -> bool:
    """Whether the stage uses the base model, which full training would otherwise overwrite."""
    options = stage.options()
    if isinstance(stage, RLSettings):
        return False
    teacher, scorer = getattr(stage, "teacher", None), options.get("scorer")
    proposes = options.get("frozen_hindsight", False) and teacher is None
    scores = scorer == "base" or (scorer == "teacher" and not isinstance(teacher, LocalTeacher))
    return proposes or scores or options.get("kl_coeff", 0) > 0


def env_factory(
    env: EnvSource | None, recipe: Recipe, logs: LogSplits | None
) -> Callable[..., WorldEnv] | None:
    """What makes the env of the recipe's RL stages, if it has any."""
    live = None if recipe.on_logs is None else recipe.on_logs.validation.env
    if not any(isinstance(stage, RLSettings) for stage in recipe.stages):
        if env is not None:
            raise ActPRMError(
                "env has no effect without an rl stage; to validate there, set it in the recipe"
            )
        return None
    if logs is not None and live is None:
        raise ActPRMError(
            "a recipe of logs and RL needs env, in which all its stages are validated"
        )
    if env is None and live is not None and logs is not None:
        return partial(
            make_env, live.value, **action_options(live.value, tools=logs.record["tools"])
        )
    if env is None:
        raise ActPRMError("an rl stage needs an env")
    if isinstance(env, str):
        return partial(make_env, env)
    if isinstance(env, type) and issubclass(env, World):
        return partial(WorldEnv, env)
    return cast(Callable[..., WorldEnv], env)


def describe_env(env: Callable[..., WorldEnv], recipe: Recipe) -> dict[str, Any]:
    """What ``run.json`` says of the env. A resumed run must have the same."""
    stage = next(stage for stage in recipe.stages if isinstance(stage, RLSettings))
    world = make_world(env, stage, num_envs=1, rollouts=1)
    try:
        tools = any(state.tools for state in get_objects(world.reset(), "observation"))
        return {"env": world.name, "tools": tools, "digest": digest(world.tasks or ())}
    finally:
        world.close(raise_if_closed=False)


def with_own_parts(
    recipe: Recipe,
    *,
    labels: object | None,
    proposer: Proposer | None,
    reward: object | None,
    critic: object | None,
) -> Recipe:
    """Refuse a user's part that no stage would use. A proposer sets a stage's ``num_thoughts``."""
    stages, first = list(recipe.stages), recipe.first_proposing
    if labels is not None and not isinstance(stages[0], RelabelSettings):
        raise ActPRMError("labels has no effect unless the first stage relabels")
    if critic is not None and not any("critic_coeff" in stage.options() for stage in stages):
        raise ActPRMError("the group estimator has no use for a critic; leave it out")
    if first is None and (proposer is not None or reward is not None):
        raise ActPRMError("no stage proposes thoughts, so a proposer or a reward has no effect")
    if first is None or proposer is None:
        return recipe
    options = stages[first].options()
    if options.get("teacher") is not None:
        raise ActPRMError("a proposer takes the teacher's place; give one or the other")
    if options.get("mode") == "rollouts" and proposer.num_thoughts != 1:
        raise ActPRMError("in rollouts mode each row has one thought; give the proposer 1")
    if options.get("mode") != "rollouts" and "num_thoughts" in options:
        stages[first] = stages[first].replace(num_thoughts=proposer.num_thoughts)
    return recipe.with_stages(stages)


def check_optimizer(recipe: Recipe, optimizer: object | None, scheduler: object | None) -> None:
    for options in (stage.options() for stage in recipe.stages):
        if optimizer is not None and options.get("learning_rate") is not None:
            raise ActPRMError("learning_rate has no effect with your own optimizer; set it there")
        if scheduler is not None and (optimizer is None or options.get("schedule") == "constant"):
            raise ActPRMError("a scheduler needs its optimizer, and takes the schedule's place")


def check_stages(recipe: Recipe, *, distributed: bool) -> None:
    recipe.check_extras()
    for stage in recipe.stages:
        if distributed and stage.options().get("workers"):
            raise ActPRMError("under torchrun each rank collects for itself; leave out workers")
