"""What part of a conversation a policy sees.

The view is a function of the conversation alone, so training and acting always agree on it.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from torchrl_actprm._errors import ActPRMError, check_range
from torchrl_actprm.data.conversation import Message, task_length

Messages = tuple[Message, ...]
HIDDEN = "[hidden]"
_SHORTEST_CHARS = 40
_BLOCKS_TRIED_FIRST = 8


@dataclass(frozen=True, kw_only=True)
class Context:
    """What a policy sees of a conversation, and how much it may write. Saved with a model.

    Args:
        max_tokens: the most that a prompt and its reply may take. By default, the model's limit.
        history: how many past turns to show, at most. By default, all that fit.
        observations: how many of the latest observations to show. Older ones read ``[hidden]``.
        keep_thoughts: whether past thoughts stay in the context.
        thought_tokens: the longest thought.
        action_tokens: the longest generated action. A logged action may be longer.

    Examples:
        >>> from torchrl_actprm.data import Context
        >>> from torchrl_actprm.lm import LanguageModel
        >>> name, context = "HuggingFaceTB/SmolLM2-135M-Instruct", Context(history=0)
        >>> lm = LanguageModel.from_pretrained(name, context=context)  # It sees no past turns.
    """

    max_tokens: int | None = None
    history: int | None = None
    observations: int | None = None
    keep_thoughts: bool = True
    thought_tokens: int = 128
    action_tokens: int = 256

    def __post_init__(self) -> None:
        check_range("history", self.history, 0)
        for name in ("max_tokens", "observations", "thought_tokens", "action_tokens"):
            check_range(name, getattr(self, name), 1)


@dataclass(frozen=True)
class Window:
    """The messages that fit, and what fitting them cost."""

    messages: Messages
    dropped_turns: int = 0
    shortened: int = 0


def _turns(messages: Messages) -> list[Messages]:
    """Each turn is the observations and the action on them. The last has no action yet."""
    turns: list[list[Message]] = [[]]
    for message in messages:
        turns[-1].append(message)
        if message.role == "assistant":
            turns.append([])
    return [tuple(turn) for turn in turns]


def _shown(message: Message, context: Context, age: int) -> Message:
    if message.role == "assistant":
        return message.action(thought=message.thought if context.keep_thoughts else None)
    too_old = context.observations is not None and age >= context.observations
    return replace(message, content=HIDDEN) if too_old and message.role != "system" else message


def _blocks(turns: Sequence[Messages], first: int, block_chars: int) -> list[int]:
    """The turns at which a window may start.

    They lie a block apart, counted from the episode's start, so that the next turns keep the same
    window and its cache.
    """
    cuts, size = [first], 0
    for index, turn in enumerate(turns[:-1], 1):
        size += sum(
            len(m.content or "") + sum(len(c.name + c.arguments) for c in m.tool_calls)
            for m in turn
        )
        if size >= block_chars:
            size = 0
            if index > first:
                cuts.append(index)
    return cuts


def _shorten(message: Message, chars: int) -> Message:
    text = message.content or ""
    note = f"\n[... {len(text) - chars} characters cut ...]\n"
    if message.role == "system" or len(text) <= chars + len(note):
        return message
    return replace(message, content=text[: chars - chars // 4] + note + text[-(chars // 4) :])


def _squeeze(kept: Messages, loose: Messages, fits: Callable[[Messages], bool]) -> Messages | None:
    """Shorten the longest of the ``loose`` messages as little as will do, if any amount will."""

    def cut_to(chars: int) -> Messages:
        return kept + tuple(_shorten(message, chars) for message in loose)

    if not fits(cut_to(_SHORTEST_CHARS)):
        return None
    low, high = _SHORTEST_CHARS, max(len(message.content or "") for message in loose)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if fits(cut_to(middle)) else (low, middle)
    return cut_to(low)


def fit(
    messages: Messages, context: Context, *, limit: int, fits: Callable[[Messages], bool]
) -> Window:
    """Apply ``context`` to a conversation, then drop and shorten until ``fits`` accepts it.

    Args:
        messages: the conversation so far.
        context: what to show.
        limit: the context length in tokens. It sizes the blocks in which turns drop out.
        fits: whether these messages make a prompt that is short enough.
    """
    head = task_length(messages)
    task = tuple(_shown(message, context, age=0) for message in messages[:head])
    whole = _turns(messages[head:])
    turns = [
        tuple(_shown(message, context, age=len(whole) - 1 - index) for message in turn)
        for index, turn in enumerate(whole)
    ]
    first = 0 if context.history is None else max(0, len(turns) - 1 - context.history)

    def starting_at(cut: int) -> Messages:
        return task + tuple(message for turn in turns[cut:] for message in turn)

    # At about four characters a token, this many characters fill a quarter of the context.
    blocks = _blocks(whole, first, block_chars=limit)
    cuts = blocks + list(range(blocks[-1] + 1, len(turns)))  # In the last block, any turn will do.
    # A late start that is too long already saves rendering the whole of a long episode.
    too_long = max(0, len(blocks) - _BLOCKS_TRIED_FIRST)
    if too_long == 0 or fits(starting_at(cuts[too_long])):
        if fits(starting_at(first)):
            return Window(starting_at(first))
        too_long = 0
    found = bisect_left(cuts, True, lo=too_long + 1, key=lambda cut: fits(starting_at(cut)))
    if found < len(cuts):
        return Window(starting_at(cuts[found]), cuts[found] - first)
    latest = task + turns[-1]
    squeezed = _squeeze(task, turns[-1], fits) or _squeeze((), latest, fits)
    if squeezed is None:
        raise ActPRMError(
            f"the system prompt, the tools and the reply do not fit a context of {limit} tokens; "
            "raise max_tokens, or shorten them"
        )
    shortened = sum(new is not old for new, old in zip(squeezed, latest, strict=True))
    return Window(squeezed, len(turns) - 1 - first, shortened)
