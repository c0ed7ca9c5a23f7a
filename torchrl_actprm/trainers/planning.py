"""Making a recipe ready to run: its defaults filled in, and its mistakes refused."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, cast

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm.envs import get_objects, make_env
from torchrl_actprm.envs.registry import action_options
from torchrl_actprm.envs.world import WorldEnv
from torchrl_actprm.lm import LanguageModel
from torchrl_actprm.modules import Proposer
from torchrl_actprm.runs.resume import digest
from torchrl_actprm.settings.actprm import ActPRMSettings, Rollouts
from torchrl_actprm.settings.common import LogSettings, StageSettings, TrainingSettings
from torchrl_actprm.settings.recipe import Recipe
from torchrl_actprm.settings.relabel import LocalTeacher, RelabelSettings
from torchrl_actprm.settings.rl import RLSettings
from torchrl_actprm.settings.sft import SFTSettings
from torchrl_actprm.trainers.log_splits import LogSplits, logged_thoughts
from torchrl_actprm.trainers.stages.base import updates_per_pass
from torchrl_actprm.trainers.stages.rl import make_world
from torchrl_actprm.worlds import World

EnvSource = str | type[World] | Callable[..., WorldEnv]
_RL_UPDATES = 100


def with_defaults(recipe: Recipe, lm: LanguageModel, logs: LogSplits | None) -> Recipe:
    """The recipe with every default that depends on the model or on the logs filled in."""
    stages, labelled = list[StageSettings](), False
    for stage in recipe.stages:
        labelled |= isinstance(stage, RelabelSettings)
        if isinstance(stage, TrainingSettings):
            defaults = _defaults(stage, lm, logs, labelled)
            is_limited = recipe.limit.updates or recipe.limit.token_limit
            left = sum(isinstance(each, TrainingSettings) for each in recipe.stages[len(stages) :])
            if is_limited and not _has_end(stage) and stage.until.share == 1:
                defaults["share"] = 1 / left  # Or it would leave nothing to the later stages.
            elif not is_limited and not _has_end(stage):
                defaults |= _default_end(stage.replace(**defaults), logs, labelled)
            stage = stage.replace(**defaults)
        stages.append(stage)
    return recipe.with_stages(stages)


def _defaults(
    stage: TrainingSettings, lm: LanguageModel, logs: LogSplits | None, labelled: bool
) -> dict[str, Any]:
    found: dict[str, Any] = {}
    if stage.optimization.learning_rate is None:
        found["learning_rate"] = 1e-4 if lm.has_adapter else 1e-5
    if isinstance(stage, ActPRMSettings) and stage.num_envs is None:
        found["num_envs"] = 1 if isinstance(stage.mode, Rollouts) else 4  # Each has its own cache.
    if isinstance(stage, SFTSettings) and logs is not None:
        has_thoughts = labelled or bool(logged_thoughts(logs.train, stage.steps))
        if stage.think and not has_thoughts:
            raise ActPRMError(
                "the logs have no thought to train on; relabel them, or pass --no-think"
            )
        found["think"] = has_thoughts if stage.think is None else stage.think
    return found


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
        if distributed and isinstance(stage, RLSettings):
            raise ActPRMError("rl has one learner; start it without torchrun, and with --workers")
        if distributed and isinstance(stage, ActPRMSettings) and stage.workers is not None:
            raise ActPRMError("under torchrun each rank collects for itself; leave out workers")
