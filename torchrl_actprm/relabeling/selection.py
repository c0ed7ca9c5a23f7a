"""From stored labels to the steps that later stages learn from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from statistics import fmean

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm.data.conversation import Conversation, Episode, Message
from torchrl_actprm.data.scores import is_scored
from torchrl_actprm.data.values import Record
from torchrl_actprm.data.worked_examples import read_examples
from torchrl_actprm.envs.replay import steps_of
from torchrl_actprm.evaluation.diagnostics import Judge
from torchrl_actprm.runs.samples import STEPS, label_sample
from torchrl_actprm.settings.relabel import RelabelSettings


def _example_steps(log: Episode, settings: RelabelSettings) -> list[Episode]:
    """The worked examples as labelled steps, under this log's system prompt and tools.

    They may be the only steps to show a rare kind of thought, such as that a thing is absent. The
    generic examples are about other tasks, and are left out.
    """
    examples = () if settings.examples == "generic" else read_examples(settings.examples)
    system = tuple(takewhile(lambda message: message.role == "system", log.messages))
    return [
        Episode(
            (*system, Message("user", e.observation), e.action.action(thought=e.thought)),
            tools=log.tools,
        )
        for e in examples
        if e.action.tool_calls or not settings.steps.calls_only
    ]


@dataclass(frozen=True)
class KeptSteps:
    """What a relabel stage hands on.

    Args:
        episodes: labelled logs whose only steps are those to train on.
        figures: how many ``steps`` were labelled and ``kept``, and the shares that are true.
        samples: a few kept steps with their candidates, for the report.
    """

    episodes: list[Episode]
    figures: Record
    samples: list[Record]


def _for_training(message: Message) -> Message:
    if message.role != "assistant":
        return message
    if is_scored(message):
        return replace(message.action(thought=message.thought), extra="{}")
    return replace(message.action(), trained=False, extra="{}")


def _with_thoughts(episodes: Sequence[Episode]) -> list[tuple[Conversation, Message]]:
    return [
        (Conversation(episode.messages[:index], tools=episode.tools), message)
        for episode in episodes
        for index, message in enumerate(episode.messages)
        if is_scored(message) and message.thought
    ]


def _true_share(steps: Sequence[tuple[Conversation, Message]], judge: Judge | None) -> float | None:
    verdicts = (judge(state, step.thought or "") for state, step in steps if judge is not None)
    known = [verdict for verdict in verdicts if verdict is not None]
    return fmean(known) if known else None


def keep_steps(
    labelled: Sequence[Episode], settings: RelabelSettings, judge: Judge | None = None
) -> KeptSteps:
    """Apply the settings' filter. A step for which no thought was proposed is never kept."""
    rule = settings.thought_filter
    if not any(verdicts := rule.verdicts(labelled)):
        raise ActPRMError(
            f"none of the {len(verdicts)} labelled steps has a thought to keep; if the teacher's "
            "replies were cut, raise thought_tokens"
        )
    kept = _with_thoughts(filtered := list(rule.apply(labelled, verdicts)))
    episodes = [replace(e, messages=tuple(map(_for_training, e.messages))) for e in filtered]
    episodes = [e for e in episodes if steps_of(e, calls_only=settings.steps.calls_only)]
    figures = {
        "steps": len(verdicts),
        "kept": len(kept),
        "true": _true_share(_with_thoughts(labelled), judge),
        "kept_true": _true_share(kept, judge),
    }
    samples = [label_sample(state.messages, step) for state, step in kept[:STEPS]]
    return KeptSteps(episodes + _example_steps(labelled[0], settings), figures, samples)
