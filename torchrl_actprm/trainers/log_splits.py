"""The training and held-out episodes of a run on logs."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import chain
from typing import Any

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm.data import Episode, read_examples, split_by_task
from torchrl_actprm.data.formats.canonical import episode_record
from torchrl_actprm.envs.replay import steps_of
from torchrl_actprm.evaluation.diagnostics import Judge
from torchrl_actprm.evaluation.validation import live_rows, play_validation, validation_env
from torchrl_actprm.lm import LanguageModel
from torchrl_actprm.lm.chat.fitting import skip_broken_calls
from torchrl_actprm.modules import Agent
from torchrl_actprm.relabeling.worked_examples import check_examples
from torchrl_actprm.runs.budget import patience_of
from torchrl_actprm.runs.preflight import check_actions, fit_check
from torchrl_actprm.runs.resume import digest
from torchrl_actprm.runs.samples import MetricsAndSamples
from torchrl_actprm.settings import EVAL_TEMPERATURE, ActPRMSettings, LogSettings


@dataclass(frozen=True)
class LogSplits:
    train: list[Episode]
    held_out: list[Episode]
    lengths: list[int]
    record: dict[str, Any]
    judge: Judge | None = None

    def play(self, lm: LanguageModel, settings: LogSettings, *, think: bool) -> MetricsAndSamples:
        """Play the settings' env, if they name one."""
        if settings.env is None:
            return MetricsAndSamples()
        env = validation_env(
            settings.env,
            settings,
            tools=self.record["tools"],
            trained=self.train,
            rows=live_rows(lm),
        )
        return play_validation(Agent(lm, think=think, temperature=EVAL_TEMPERATURE), env)


def with_steps(episodes: Sequence[Episode], settings: LogSettings) -> list[Episode]:
    calls_only = settings.calls_only
    if not (usable := [e for e in episodes if steps_of(e, calls_only=calls_only)]):
        raise ActPRMError(f"the logs have no {'tool call' if calls_only else 'action'} to train on")
    return usable


def logged_thoughts(episodes: Sequence[Episode], settings: LogSettings) -> list[str]:
    """Those that the logs have at the steps which are trained on."""
    return [
        thought
        for episode in episodes
        for index in steps_of(episode, calls_only=settings.calls_only)[: settings.max_turns]
        if (thought := episode.messages[index].logged_thought)
    ]


def split_logs(lm: LanguageModel, episodes: Sequence[Episode], settings: LogSettings) -> LogSplits:
    """Split the logs, and refuse now what would otherwise stop the run later."""
    calls_only = settings.calls_only
    episodes = skip_broken_calls(lm.chat, episodes)
    check_actions(lm, episodes, calls_only=calls_only, fit=fit_check(lm.chat, settings))
    usable = with_steps(episodes, settings)
    train, held_out = split_by_task(usable, held_out=settings.held_out)
    lengths = [len(steps_of(e, calls_only=calls_only)[: settings.max_turns]) for e in train]
    tools = any(e.tools or any(m.tool_calls for m in e.messages) for e in usable)
    if patience_of(settings) is not None and not held_out and settings.env is None:
        name = "the plateau schedule" if settings.patience is None else "patience"
        raise ActPRMError(f"{name} needs something to validate on: held-out tasks, or an env")
    judge = None
    if settings.env is not None:
        (env := validation_env(settings.env, settings, tools=tools, trained=train)).close()
        judge = env.judge_thought
    shown = read_examples(settings.examples) if isinstance(settings, ActPRMSettings) else ()
    if isinstance(settings, ActPRMSettings):
        check_examples(shown, usable, calls_only=calls_only)
    record = {
        "train_episodes": len(train),
        "train_steps": sum(lengths),
        "held_out_episodes": len(held_out),
        "episodes_without_steps": len(episodes) - len(usable),
        "tools": tools,
        "digest": digest(chain(map(episode_record, usable), map(asdict, shown))),
    }
    return LogSplits(train, held_out, lengths, record, judge)
