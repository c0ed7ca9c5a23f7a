"""The conversations of an episode whose observations are whole requests."""

from collections.abc import Iterable
from dataclasses import replace

from torchrl_actprm.data.conversation import Conversation, Message
from torchrl_actprm.data.tool_calls import arguments_of


def _said(message: Message) -> object:
    """What stays the same when a program sends a message back, perhaps without its thought."""
    calls = [(call.name, arguments_of(call)) for call in message.tool_calls]
    return message.role, calls or (message.content or "").strip()


def _continues(request: Conversation, earlier: Conversation) -> bool:
    said = [_said(message) for message in earlier.messages]
    start = [_said(message) for message in request.messages[: len(said)]]
    return start == said and request.tools == earlier.tools


def conversations(turns: Iterable[tuple[Conversation, Message]]) -> list[Conversation]:
    """Each reply once as a step, after the request that it answered. The latest comes last.

    A request that continues a conversation joins it. Any other, such as one after a handoff, begins
    a new conversation, in which the earlier replies are only context.
    """
    found: list[Conversation] = []
    for request, reply in turns:
        messages = [replace(each, trained=each.role != "assistant") for each in request.messages]
        continued = (earlier for earlier in found if _continues(request, earlier))
        if earlier := max(continued, key=lambda each: len(each.messages), default=None):
            found.remove(earlier)
            for index, own in enumerate(earlier.messages):
                messages[index] = replace(messages[index], thought=own.thought, trained=own.trained)
        found.append(Conversation((*messages, replace(reply, extra="{}")), tools=request.tools))
    return found
