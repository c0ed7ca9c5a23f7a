"""The conversation that asks for the thought behind an action."""

from collections.abc import Sequence
from dataclasses import replace

from torchrl_actprm.data.conversation import Message, as_text
from torchrl_actprm.data.worked_examples import WorkedExample

_INSTRUCTION = (
    "When you are told your next action, first write the short thought that leads to it. Reason "
    "from what you have seen, as if you were deciding for yourself."
)
_EXAMPLES_NOTE = " The first {} exchanges are examples, and no part of the task."


def _reveal(action: Message) -> Message:
    return Message("user", f"Your next action: {as_text(action)}")


def with_hindsight(
    state: Sequence[Message], action: Message, examples: Sequence[WorkedExample]
) -> tuple[Message, ...]:
    """``state`` between the examples, which all episodes share, and the revealed action."""
    system = next((i for i, m in enumerate(state) if m.role != "system"), len(state))
    note = _EXAMPLES_NOTE.format(len(examples)) if examples else ""
    shown = [Message("system", _INSTRUCTION + note)]
    for example in examples:
        shown += [
            Message("user", example.observation),
            _reveal(example.action),
            replace(example.action, thought=example.thought),
        ]
    return (*state[:system], *shown, *state[system:], _reveal(action))
