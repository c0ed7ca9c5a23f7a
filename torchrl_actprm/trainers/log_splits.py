"""The training and held-out episodes of a run on logs."""

from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm.data import Episode, WorkedExample, read_examples, split_by_task
from torchrl_actprm.data.formats.canonical import episode_record
from torchrl_actprm.envs.replay import steps_of
from torchrl_actprm.evaluation.diagnostics import Judge
from torchrl_actprm.evaluation.validation import validation_env
from torchrl_actprm.lm import LanguageModel
from torchrl_actprm.lm.chat.fitting import skip_broken_calls
from torchrl_actprm.relabeling.worked_examples import check_examples, sources_of
from torchrl_actprm.runs import migrations
from torchrl_actprm.runs.preflight import check_actions, fit_check
from torchrl_actprm.runs.record import has_record, read_record
from torchrl_actprm.runs.resume import digest
from torchrl_actprm.settings.common import LogSettings, Steps
from torchrl_actprm.settings.recipe import Recipe

_SPLIT_VERSION = 2
_HELD_OUT = 0.1
_WANTED_STEPS, _LEAST_STEPS = 32, 8  # Held-out steps: to aim for, and to pick the best model by.


@dataclass(frozen=True)
class LogSplits:
    """A run's logs.

    Args:
        train: the episodes to learn from.
        held_out: those to validate on.
        examples: the recipe's worked examples.
        record: what ``run.json`` says of them. A resumed run must have the same.
        judge: the live env's check of a thought, if there is an env.
        can_pick_best: whether there are enough held-out steps to pick a model by them.
    """

    train: list[Episode]
    held_out: list[Episode]
    examples: tuple[WorkedExample, ...]
    record: dict[str, Any]
    judge: Judge | None
    can_pick_best: bool


def trained_steps(episode: Episode, steps: Steps) -> list[int]:
    return steps_of(episode, calls_only=steps.calls_only)[: steps.max_turns]


def with_steps(episodes: Sequence[Episode], steps: Steps) -> list[Episode]:
    if not (usable := [episode for episode in episodes if trained_steps(episode, steps)]):
        kind = "tool call" if steps.calls_only else "action"
        raise ActPRMError(f"the logs have no {kind} to train on")
    return usable


def logged_thoughts(episodes: Sequence[Episode], steps: Steps) -> list[str]:
    """Those that the logs have at the steps which are trained on."""
    messages = (e.messages[index] for e in episodes for index in trained_steps(e, steps))
    return [message.logged_thought for message in messages if message.logged_thought]


def split_version(out: Path, *, resume: bool) -> int:
    """That of the rules which split the logs. A stored run keeps the split that it began with."""
    stored = read_record(out).get("data", {}) if resume and has_record(out) else {}
    return stored.get("split_version", _SPLIT_VERSION)


def examples_of(recipe: Recipe) -> tuple[WorkedExample, ...]:
    source = recipe.options().get("examples")
    return () if source is None else read_examples(source)


def hold_out(
    episodes: Sequence[Episode], recipe: Recipe, share: float | None, *, seed: int, version: int
) -> tuple[list[Episode], list[Episode]]:
    """Split the logs. A task that a worked example shows is trained on, and so never held out."""
    settings = _settings_of(recipe)
    if version == 1:
        return migrations.split_of_version_1(episodes, _HELD_OUT if share is None else share, seed)
    return split_by_task(
        episodes,
        held_out=_HELD_OUT if share is None else share,
        seed=seed,
        must_train=set(sources_of(examples_of(recipe), episodes)).__contains__,
        least_steps=_at_most(_WANTED_STEPS, settings) if share is None else 0,
        count_steps=lambda episode: len(trained_steps(episode, settings.steps)),
    )


def _at_most(steps: int, settings: LogSettings) -> int:
    """So many held-out steps, unless validation is to score fewer."""
    return min(steps, settings.validation.eval_steps or steps)


def _settings_of(recipe: Recipe) -> LogSettings:
    if recipe.on_logs is None:
        raise ActPRMError("the recipe has no stage that learns from logs")
    return recipe.on_logs


def split_logs(
    lm: LanguageModel,
    episodes: Sequence[Episode],
    recipe: Recipe,
    version: int,
    chosen: Collection[int] | None = None,
) -> LogSplits:
    """Hold out the ``chosen`` episodes, or some tasks. Refuse now what would stop the run later."""
    settings, examples = _settings_of(recipe), examples_of(recipe)
    steps, validation = settings.steps, settings.validation
    episodes = skip_broken_calls(lm.chat, episodes)
    check_actions(lm, episodes, calls_only=steps.calls_only, fit=fit_check(lm.chat, recipe.stages))
    usable = with_steps(episodes, steps)
    check_examples(examples, usable, calls_only=steps.calls_only)
    if chosen is None:
        train, held_out = hold_out(usable, recipe, validation.held_out, seed=0, version=version)
    else:
        train = with_steps([e for i, e in enumerate(episodes) if i not in chosen], steps)
        held_out = [episodes[i] for i in sorted(chosen) if trained_steps(episodes[i], steps)]
    tools = any(e.tools or any(m.tool_calls for m in e.messages) for e in usable)
    judge = None
    if validation.env is not None:
        (env := validation_env(validation.env, tools=tools, trained=train)).close()
        judge = env.judge_thought
    counts = [sum(len(trained_steps(e, steps)) for e in side) for side in (train, held_out)]
    record = {
        "train_episodes": len(train),
        "train_steps": counts[0],
        "held_out_episodes": len(held_out),
        "held_out_steps": counts[1],
        "episodes_without_steps": len(episodes) - len(usable),
        "tools": tools,
        "digest": digest(chain(map(episode_record, usable), map(asdict, examples))),
        "split_version": version,
    }
    enough = counts[1] >= _at_most(_LEAST_STEPS, settings)
    return LogSplits(train, held_out, examples, record, judge, enough)
