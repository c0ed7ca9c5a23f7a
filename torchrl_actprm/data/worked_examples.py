"""Worked examples, which show a hindsight proposal what kind of thought is wanted."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm._files import PathLike
from torchrl_actprm.data.conversation import Message
from torchrl_actprm.data.files import read_records
from torchrl_actprm.data.formats.canonical import parse_message
from torchrl_actprm.data.values import expect, lower_keys

BUILT_IN = ("generic", "babyai", "babyai-local", "babyai-goto", "lookup")


@dataclass(frozen=True, kw_only=True)
class WorkedExample:
    """An observation, the action taken on it, and the thought that leads from one to the other.

    Args:
        observation: what the agent saw.
        thought: the reasoning that the example shows.
        action: what the agent then did.

    Examples:
        >>> from torchrl_actprm.data import Message, WorkedExample
        >>> action = Message("assistant", "light the lamp")
        >>> WorkedExample(observation="Dark.", thought="I need light.", action=action).thought
        'I need light.'
    """

    observation: str
    thought: str
    action: Message


def _parse(record: Any) -> WorkedExample:
    record = lower_keys(record, "an example", ("observation", "thought", "action"))
    action = expect(record.get("action"), "'action'", str, dict)
    body = {"content": action} if isinstance(action, str) else {"tool_calls": [action]}
    example = WorkedExample(
        observation=expect(record.get("observation"), "'observation'", str),
        thought=expect(record.get("thought"), "'thought'", str),
        action=parse_message({"role": "assistant", **body}),
    )
    if example.action.is_blank or not example.thought.strip():
        raise ActPRMError("an example's 'thought' and 'action' must not be empty")
    return example


def read_examples(source: PathLike = "generic") -> tuple[WorkedExample, ...]:
    """The worked examples in a file, or a model-written set of ours.

    Ours are ``generic``, ``lookup``, ``babyai``, ``babyai-goto`` and ``babyai-local``.

    The file is JSONL or a JSON list. A record has an ``observation``, a ``thought`` and an
    ``action``, which is a plain reply or a call such as ``{"name": "ls", "arguments": {}}``.

    Args:
        source: the file, or the name of a set.

    Examples:
        >>> from torchrl_actprm.data import read_examples
        >>> read_examples("babyai")[0].action.role
        'assistant'
    """
    if source in BUILT_IN:
        source = Path(__file__).parent / "examples" / f"{source}.jsonl"
    return tuple(read_records(source, _parse))
