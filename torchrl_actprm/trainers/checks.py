"""What would stop or spoil an Act-PRM job, found before it starts."""

import warnings
from collections.abc import Iterable

from torchrl_actprm._errors import ActPRMError, ActPRMWarning
from torchrl_actprm.data import Conversation, Episode
from torchrl_actprm.envs.replay import steps_of
from torchrl_actprm.lm import LanguageModel
from torchrl_actprm.settings import ActPRMSettings

_TAGS = ("<think>", "<tool_call>")


def check_actions(lm: LanguageModel, episodes: Iterable[Episode], *, calls_only: bool) -> None:
    """Each episode's longest action must fit the context, and none should be markup."""
    tagged = 0
    for number, episode in enumerate(episodes, 1):
        steps = {i: episode.messages[i].action() for i in steps_of(episode, calls_only=calls_only)}
        tagged += sum(any(tag in (a.content or "") for tag in _TAGS) for a in steps.values())
        if not steps:
            continue
        length, index = max((len(lm.chat.action_tokens(a)), i) for i, a in steps.items())
        opening = Conversation(episode.messages[: min(steps)], tools=episode.tools)
        try:
            lm.chat.prompt(opening, action_length=length)
        except ActPRMError as error:
            name = f"number {number}" if episode.id is None else repr(episode.id)
            raise ActPRMError(
                f"episode {name}, whose message {index + 1} takes {length} tokens: {error}"
            ) from error
    if tagged:
        message = (
            f"{tagged} actions hold {' or '.join(_TAGS)} as text, and are learned as plain "
            "replies; move thoughts to 'reasoning_content' and calls to 'tool_calls'"
        )
        warnings.warn(message, ActPRMWarning, stacklevel=3)


def check_context(lm: LanguageModel, settings: ActPRMSettings) -> None:
    """Past thoughts must stay where they are credited for later actions."""
    context = lm.chat.context
    remembers = context.keep_thoughts and context.history != 0
    if settings.mode == "rollouts" and settings.gamma > 0 and not remembers:
        raise ActPRMError(
            "with gamma above 0 a thought is credited for later actions, so it must stay in the "
            "context: keep thoughts and some history, or set gamma to 0"
        )
    if remembers and not lm.chat.forms["keeps_thoughts"]:
        message = (
            "the model's chat template drops past thoughts, but this run keeps them; to serve the "
            "model elsewhere with that template, train without keep_thoughts"
        )
        warnings.warn(message, ActPRMWarning, stacklevel=3)
