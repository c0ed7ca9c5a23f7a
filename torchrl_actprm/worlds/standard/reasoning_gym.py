"""Reasoning Gym's generated questions (Stojanovski et al., 2025)."""

import re
from typing import Any

from torchrl_actprm._errors import require
from torchrl_actprm.data.conversation import Conversation, Message
from torchrl_actprm.worlds.base import ExpertError, Outcome
from torchrl_actprm.worlds.moves import say
from torchrl_actprm.worlds.standard.base import SeededWorld, making

# Some datasets give an answer to ``eval``. One that would reach beyond arithmetic is not scored.
_CODE = re.compile(
    r"__|\b(breakpoint|eval|exec|exit|getattr|globals|help|input|locals|open|quit|vars)\s*\("
)


class ReasoningGymWorld(SeededWorld):
    """One question an episode. The reward is the dataset's own score, and full marks are a win.

    Args:
        dataset: such as ``"chain_sum"``.
        instructions: the system prompt.
        hold_out: as in :class:`SeededWorld`.
        options: the dataset's, such as ``max_terms``.
    """

    parallel = "none"
    states_success = True

    def __init__(
        self,
        dataset: str,
        *,
        instructions: str = "Reply with the answer alone.",
        hold_out: bool = True,
        **options: Any,
    ) -> None:
        require("reasoning_gym", extra="reasoning-gym")
        super().__init__(f"reasoning-gym:{dataset}", hold_out=hold_out)
        self._dataset_name, self._instructions, self._options = dataset, instructions, options
        with making(self._name):
            self.start(0)

    def start(self, seed: int) -> Conversation:
        import reasoning_gym

        options = self._options | {"seed": seed, "size": 1}
        self._dataset = reasoning_gym.create_dataset(self._dataset_name, **options)
        self._entry = self._dataset[0]
        question = Message("user", self._entry["question"])
        return Conversation((Message("system", self._instructions), question))

    def step(self, action: Message) -> Outcome:
        from reasoning_gym.utils import extract_answer

        text = (action.content or "").strip()
        answer = extract_answer(text) or text
        if _CODE.search(answer) and answer != self._entry["answer"]:
            return Outcome(observation="That is code.", terminated=True, invalid=True)
        reward = self._dataset.score_answer(answer, self._entry)
        return Outcome(observation="Done.", reward=reward, terminated=True, success=reward >= 1)

    def expert(self) -> Message:
        if self._entry["answer"] is None:
            raise ExpertError("the dataset gives no answer")
        return say(str(self._entry["answer"]))
