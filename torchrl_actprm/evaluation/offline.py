"""Evaluation without an env: generated actions against logged ones."""

import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase

from torchrl_actprm._errors import ActPRMError, ActPRMWarning
from torchrl_actprm._progress import progress_bar
from torchrl_actprm._tensordicts import get_objects
from torchrl_actprm.collectors.stock import play
from torchrl_actprm.data.conversation import Episode, Message
from torchrl_actprm.data.tool_calls import arguments_of
from torchrl_actprm.envs.replay import LogReplayEnv, steps_of
from torchrl_actprm.evaluation.intervals import wilson_interval
from torchrl_actprm.worlds.moves import match

Marks = dict[str, bool]


@dataclass(frozen=True, kw_only=True)
class Rate:
    """How many of some steps were right, with the Wilson interval of their share.

    Args:
        hits: the steps that were right.
        steps: the steps that were judged.
        rate: ``hits / steps``.
        ci95: the 95% interval of that rate.

    Examples:
        >>> from torchrl_actprm.data import Episode, Message
        >>> from torchrl_actprm.modules import LoggedPolicy
        >>> from torchrl_actprm.trainers import evaluate_logs
        >>> log = Episode((Message("user", "Hello?"), Message("assistant", "Hi.")))
        >>> rate = evaluate_logs([log], LoggedPolicy())["reply_match"]
        >>> rate.hits, rate.steps
        (1, 1)
    """

    hits: int
    steps: int
    rate: float
    ci95: tuple[float, float]


def _comparable(value: Any) -> Any:
    """Equal for equal JSON: keys in any order, and 1 as 1.0 but not as true."""
    if isinstance(value, dict):
        return {key: _comparable(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_comparable, value))
    return isinstance(value, bool), value


def marks_of(logged: Message, made: Message) -> Marks:
    """In what respects an action agrees with the logged one."""
    if not logged.tool_calls:
        return {
            "reply_rate": not made.tool_calls and not made.is_blank,
            "reply_match": match(made, [logged.content or ""]) is not None,
        }
    wanted, got = (
        [(call.name, _comparable(arguments_of(call))) for call in message.tool_calls]
        for message in (logged, made)
    )
    named = sorted(name for name, _ in wanted) == sorted(name for name, _ in got)
    return {
        "parse_rate": bool(got),
        "name_accuracy": named,
        "argument_match": named and all(wanted.count(call) == got.count(call) for call in wanted),
    }


def is_right(marks: Marks) -> bool:
    """Whether an action has the logged calls and arguments, or the logged words."""
    return marks["argument_match" if "argument_match" in marks else "reply_match"]


def replay(
    episodes: Sequence[Episode],
    policy: TensorDictModuleBase,
    *,
    num_envs: int,
    calls_only: bool,
    max_turns: int | None,
    progress: bool,
) -> Iterator[TensorDictBase]:
    """Each logged step once, with the policy's action. Episodes are numbered in their order."""
    lengths = [len(steps_of(episode, calls_only=calls_only)[:max_turns]) for episode in episodes]
    if not (usable := [e for e, length in zip(episodes, lengths, strict=True) if length]):
        raise ActPRMError("the logs have no step to evaluate on")
    env = LogReplayEnv(
        usable,
        num_envs=min(num_envs, len(usable)),
        calls_only=calls_only,
        shuffle=False,
        max_turns=max_turns,
        max_episodes=len(usable),
    )
    with progress_bar("Acting", sum(lengths), show=progress) as advance:
        for steps in play(env, policy):
            yield steps
            advance(len(steps))


def evaluate_logs(
    episodes: Sequence[Episode],
    policy: TensorDictModuleBase,
    *,
    num_envs: int = 4,
    calls_only: bool = False,
    max_turns: int | None = None,
    progress: bool = False,
) -> dict[str, Rate]:
    """Let a policy act at each logged step, after the logged actions and its own past thoughts.

    Where the log has calls, the rates are ``parse_rate`` (it made a well-formed call),
    ``name_accuracy`` (of the same tools) and ``argument_match`` (with the same arguments, in any
    order). Where the log has a plain reply, they are ``reply_rate`` (it replied too) and
    ``reply_match`` (with the same words).

    Args:
        episodes: logs that the policy was not trained on.
        policy: such as an ``Agent``.
        num_envs: how many episodes are worked on at once.
        calls_only: whether only tool calls are steps.
        max_turns: use at most this many steps of an episode.
        progress: whether to show progress on stderr.

    Examples:
        >>> from torchrl_actprm.data import Episode, Message
        >>> from torchrl_actprm.modules import LoggedPolicy
        >>> from torchrl_actprm.trainers import evaluate_logs
        >>> log = Episode((Message("user", "Hello?"), Message("assistant", "Hi.")))
        >>> evaluate_logs([log], LoggedPolicy())["reply_match"].rate
        1.0
    """
    marks = defaultdict(list)
    for steps in replay(
        episodes,
        policy,
        num_envs=num_envs,
        calls_only=calls_only,
        max_turns=max_turns,
        progress=progress,
    ):
        actions = (get_objects(steps, key) for key in ("logged_action", "action"))
        for logged, reply in zip(*actions, strict=True):
            if reply.fault is not None:
                warnings.warn(f"a step is left out, as {reply.fault}", ActPRMWarning, stacklevel=2)
                continue
            for name, right in marks_of(logged, reply.message).items():
                marks[name].append(right)
    if not marks:
        raise ActPRMError("every step was lost to a fault; the warnings above give the causes")
    counts = {name: (sum(each), len(each)) for name, each in marks.items()}
    return {
        name: Rate(hits=hits, steps=count, rate=hits / count, ci95=wilson_interval(hits, count))
        for name, (hits, count) in counts.items()
    }
