"""A model that plays the user of a tool world."""

import re
from collections.abc import Sequence
from dataclasses import replace
from threading import Lock
from typing import Any

from torchrl_actprm._errors import ActPRMError, check_range
from torchrl_actprm._seeds import derive_seed
from torchrl_actprm.data.conversation import Conversation, Message
from torchrl_actprm.data.openai_messages import request_of
from torchrl_actprm.endpoint.replies import CutOffError
from torchrl_actprm.endpoint.urls import check_url, is_url
from torchrl_actprm.lm.model import LanguageModel

END = "[END]"
_ENDS = re.compile(r"\[\s*end\s*\]|^\W*(end|(good ?)?bye)\W*$", re.IGNORECASE)
_ROLE = (
    "You are a person who is chatting with an assistant. Your goal:\n\n{goal}\n\nWrite only your "
    "next message, and keep it short. Give a fact when you are asked for it, and invent none. Once "
    f"your goal is met, or cannot be met, write {END} and nothing else."
)


class SimulatedUser:
    """Plays a user who has a goal, for ``ToolWorld(user=...)``. One serves any number of worlds.

    Args:
        source: an OpenAI-compatible server's URL, a hub name, a model folder, or a loaded model
            that nothing else uses meanwhile. A name or a folder is loaded when first needed.
        model: the server's name for the model, if ``source`` is a URL.
        temperature: of the user's messages.

    Examples:
        >>> from torchrl_actprm.data import Message
        >>> from torchrl_actprm.modules import SimulatedUser
        >>> user = SimulatedUser("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> talk = [Message("user", "Where is my order?"), Message("assistant", "Which one?")]
        >>> isinstance(user("Find order 12.", talk), str | None)
        True
    """

    def __init__(
        self, source: str | LanguageModel, *, model: str | None = None, temperature: float = 0.0
    ) -> None:
        check_range("temperature", temperature, 0)
        if (isinstance(source, str) and is_url(source)) != (model is not None):
            raise ActPRMError(
                "a simulated user takes a URL with its model's name, or a local model"
            )
        if model is not None:
            check_url(str(source))
        self._source, self._model, self._temperature = source, model, temperature
        self._lock, self._speaker = Lock(), None  # type: tuple[Lock, Any]

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_lock": None, "_speaker": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = state | {"_lock": Lock()}

    def _served(self, state: Conversation, model: str) -> str:
        from torchrl_actprm.endpoint.client import Client

        with self._lock:
            self._speaker = self._speaker or Client(str(self._source), model)
        reply = self._speaker.request(**request_of(state, ""), temperature=self._temperature)[0]
        if reply.cut:
            raise CutOffError(self._speaker.url)
        return reply.message.content or ""

    def _local(self, state: Conversation) -> str:
        with self._lock:  # Worlds run in threads, and a model's cache serves one call at a time.
            if self._speaker is None and isinstance(self._source, str):
                self._speaker = LanguageModel.from_pretrained(self._source, frozen=True)
            lm = self._source if isinstance(self._source, LanguageModel) else self._speaker
            (sample,) = lm.generate(
                [lm.chat.prompt(state) + lm.chat.no_thought],
                seeds=[derive_seed("user", *(message.content or "" for message in state.messages))],
                max_tokens=lm.chat.context.action_tokens,
                stop=lm.chat.action_stop(),
                sampling=lm.chat.action_sampling(self._temperature),
            )
            return lm.chat.read_action(sample.tokens).content or ""

    def __call__(self, goal: str, dialogue: Sequence[Message]) -> str | None:
        """The user's next message, or ``None`` to end the talk."""
        # The model speaks as an assistant, so the roles change places.
        turns = (
            replace(m, role="user" if m.role == "assistant" else "assistant") for m in dialogue
        )
        opening = Message("system", _ROLE.format(goal=goal)), Message("user", "How can I help?")
        state = Conversation((*opening, *turns))
        text = self._local(state) if self._model is None else self._served(state, self._model)
        return None if _ENDS.search(text) else text
