"""How an agent keeps to an observation's ``ReplyLimits``.

No limit changes the distribution of a sampled token: a limit forces the first tokens of an action,
or ends it early. So a reply is rescored under the distribution that it was drawn from.
"""

import json
from itertools import takewhile

from torchrl_actprm.data.conversation import Conversation, Message, ToolCall
from torchrl_actprm.data.reply import Thought, Tokens
from torchrl_actprm.lm.chat.encoding import Chat


def forced_tokens(chat: Chat, state: Conversation) -> Tokens:
    """If a call is required, the tokens with which every allowed call begins."""
    if state.limits.tool_choice != "required":
        return ()
    names = [json.loads(tool)["function"]["name"] for tool in state.tools]
    calls = [
        chat.action_tokens(Message("assistant", tool_calls=(ToolCall(name, arguments),)))
        for name in (names if state.limits.tool is None else [state.limits.tool])
        for arguments in ("{}", '{"a": 1}')
    ]
    shared = takewhile(lambda column: len(set(column)) == 1, zip(*calls, strict=False))
    return tuple(column[0] for column in shared)


def _within(usual: int, limit: int | None, spent: int) -> int:
    return max(1, usual if limit is None else min(usual, limit - spent))


def thought_room(chat: Chat, state: Conversation) -> int:
    """The most tokens to sample for the thought. One is left for the action."""
    return _within(chat.context.thought_tokens, state.limits.max_tokens, spent=1)


def action_room(chat: Chat, state: Conversation, thought: Thought | None, forced: Tokens) -> int:
    """The most tokens to sample for the action."""
    spent = 0 if thought is None else len(thought.sampled)
    return _within(chat.context.action_tokens - len(forced), state.limits.max_tokens, spent)


def read_action(chat: Chat, state: Conversation, tokens: Tokens) -> Message:
    """The action that these tokens spell, up to the first stop text."""
    text = chat.decode(tokens[:-1] if chat.ends_action(tokens) else tokens)
    text = text[: min((text.index(s) for s in state.limits.stop if s in text), default=None)]
    if state.limits.tool_choice == "none":
        return Message("assistant", text.strip())
    return chat.parse_action(text, tools=state.tools)
