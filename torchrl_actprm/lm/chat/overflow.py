"""What takes up the room in a prompt that is too long.

Old turns drop out of a prompt and observations are shortened. The system messages, the tools, the
action and the worked examples stay whole, so only they can make it too long.
"""

from collections.abc import Iterable, Sequence

from transformers import PreTrainedTokenizerBase

from torchrl_actprm.data.context import Context
from torchrl_actprm.data.conversation import Conversation, Message, as_text, task_length


def _tokens(tokenizer: PreTrainedTokenizerBase, texts: Iterable[str]) -> int:
    return len(tokenizer.encode("\n".join(texts), add_special_tokens=False, verbose=False))


def message_tokens(tokenizer: PreTrainedTokenizerBase, messages: Iterable[Message]) -> int:
    """The tokens of some messages and their thoughts, without the template's markup."""
    return _tokens(tokenizer, ((message.thought or "") + as_text(message) for message in messages))


def why_too_long(
    tokenizer: PreTrainedTokenizerBase,
    context: Context,
    state: Conversation,
    action_room: int,
    added: Sequence[Message],
) -> str:
    """The parts that cannot be shortened, largest first, and what to do about the largest.

    Args:
        tokenizer: the model's.
        context: with its ``max_tokens`` set.
        state: the conversation so far.
        action_room: the tokens that are kept free for the action.
        added: the worked examples and the revealed action that the prompt holds too.
    """
    head = task_length(state.messages)
    last = max([head - 1, *(i for i, m in enumerate(state.messages) if m.role == "assistant")])
    first, later = (
        message_tokens(tokenizer, (m for m in messages if m.role == "system"))
        for messages in (state.messages[:head], state.messages[last + 1 :])
    )
    is_logged = action_room > context.action_tokens
    parts = [
        (_tokens(tokenizer, state.tools), f"{len(state.tools)} tools", "offer fewer tools"),
        (first, "the system prompt", "shorten the system prompt"),
        (later, "a system message in mid-episode", "shorten that message"),
        (context.thought_tokens, "the thought", "lower --thought-tokens"),
        (action_room, "the action", "shorten the action" if is_logged else "lower --action-tokens"),
        (
            message_tokens(tokenizer, added),
            "the worked examples and the revealed action",
            "give shorter --examples or actions",
        ),
    ]
    parts = sorted((part for part in parts if part[0]), reverse=True)
    sizes = ", ".join(f"{size} for {name}" for size, name, _ in parts)
    return (
        f"the prompt and the reply do not fit a context of {context.max_tokens} tokens, of which "
        f"they need {sizes}; {parts[0][2]}, or raise max_tokens if the model allows it"
    )
