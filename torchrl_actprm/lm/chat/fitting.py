"""The logged steps that a model cannot be trained on: too long, or with calls it cannot write."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from torchrl_actprm._errors import ActPRMError, ActPRMWarning
from torchrl_actprm.data.conversation import Conversation, Episode, Message, task_length
from torchrl_actprm.data.hindsight import with_hindsight
from torchrl_actprm.data.worked_examples import WorkedExample
from torchrl_actprm.lm.chat.encoding import Chat
from torchrl_actprm.lm.chat.overflow import message_tokens

# Upper bounds: the characters of a fully shortened message, and the tokens of its markup.
_SHORTENED, _MARKUP = 80, 32


def skip_broken_calls(chat: Chat, episodes: Sequence[Episode]) -> list[Episode]:
    """The episodes, in which a call that would not read back is only context, and no step."""
    if chat.forms_version < 3:  # A run that began with earlier forms must resume on the same steps.
        return list(episodes)
    kept, skipped = [], 0
    for episode in episodes:
        messages = list(episode.messages)
        for index in episode.step_indices:
            if not chat.reads_back(messages[index]):
                messages[index] = replace(messages[index], trained=False)
                skipped += 1
        kept.append(replace(episode, messages=tuple(messages)))
    if skipped:
        message = (
            f"skipped {skipped} steps whose calls would not be read back as they were logged: "
            "their arguments are cut off, or hold what the model's chat template cannot write"
        )
        warnings.warn(message, ActPRMWarning, stacklevel=2)
    return kept


def _shortened(message: Message) -> Message:
    if message.role == "system" or len(message.content or "") <= _SHORTENED:
        return message
    # These take at least as many tokens as what is left of any text.
    return replace(message, content="\U0010ffff" * (_SHORTENED // 2) + "0" * (_SHORTENED // 2))


@dataclass(frozen=True)
class UnfitStep:
    """A step that cannot fit. ``index`` is its place in the episode's messages."""

    index: int
    problem: str


class FitCheck:
    """Finds the steps that cannot fit a model's context, and renders only those that come close.

    Args:
        chat: the model's rendering.
        examples: those of the hindsight prompts, or ``None`` if there will be no such prompts.
        scored_after: the worked examples that the scorer's prompts show.
        thoughts: whether each step's logged thought is trained on, however long it is.
    """

    def __init__(
        self,
        chat: Chat,
        *,
        examples: Sequence[WorkedExample] | None,
        scored_after: Sequence[WorkedExample] = (),
        thoughts: bool = False,
    ) -> None:
        self._chat, self._examples, self._thoughts = chat, examples, thoughts
        self._scored_after = scored_after
        shown = with_hindsight((), Message("assistant"), examples or scored_after)
        self._shown = message_tokens(chat.tokenizer, shown) + _MARKUP * len(shown)
        self._opening: tuple[Conversation, int] | None = None

    def _opening_length(self, opening: Conversation) -> int:
        """Most episodes have the system prompt and the tools of the one before."""
        if self._opening is None or self._opening[0] != opening:
            self._opening = opening, self._chat.length(opening)
        return self._opening[1]

    def unfit(self, episode: Episode, steps: Iterable[int], number: int) -> Iterator[UnfitStep]:
        """Those of these steps that cannot fit. ``number`` names an episode that has no id."""
        chat, messages = self._chat, episode.messages
        for index in steps:
            head = task_length(messages[:index])
            start = next(
                (i for i in range(index, head, -1) if messages[i - 1].role == "assistant"), head
            )
            task = tuple(message.shown(thoughts=False) for message in messages[:head])
            turn, action = messages[start:index], messages[index].action()
            room = length = len(chat.action_tokens(action))
            if self._thoughts and (thought := messages[index].logged_thought):
                allowed = len(chat.empty_thought) + chat.context.thought_tokens
                room += len(chat.thought_tokens(thought)) - allowed
            # A token has at least one byte.
            most = sum(
                len((_shortened(m).content or "").encode(errors="replace")) + _MARKUP for m in turn
            )
            most += self._opening_length(
                Conversation(tuple(map(_shortened, task)) or turn, tools=episode.tools)
            )
            most += len(chat.empty_thought) + chat.context.thought_tokens + self._shown
            if most + 2 * max(room, length, chat.context.action_tokens) <= chat.max_tokens:
                continue
            state = Conversation(task + turn, tools=episode.tools)
            try:
                chat.prompt(state, action_length=room, examples=self._scored_after)
                if self._examples is not None:
                    chat.hindsight_prompt(state, action, self._examples)
            except ActPRMError as error:
                name = f"number {number}" if episode.id is None else repr(episode.id)
                where = f"episode {name}, whose message {index + 1} takes {length} tokens"
                yield UnfitStep(index, f"{where}: {error}")
