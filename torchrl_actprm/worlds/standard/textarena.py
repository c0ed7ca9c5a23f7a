"""TextArena's games for one player (Guertler et al., 2025)."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Lock
from typing import Any

from torchrl_actprm._errors import require
from torchrl_actprm.data.conversation import Conversation, Message
from torchrl_actprm.worlds.base import Outcome
from torchrl_actprm.worlds.standard.base import SeededWorld, making

_RANDOM = Lock()


class TextArenaWorld(SeededWorld):
    """A TextArena game. It pays one reward at its end, and does not say whether that is a win.

    A game's own turn limit is one of its rules, and is graded like any other end. So it terminates
    the episode, and only the env's ``max_turns`` truncates it.

    Args:
        id: its registered name, such as ``"GuessTheNumber-v0"``.
        hold_out: as in :class:`SeededWorld`.
        options: for ``textarena.make``.
    """

    parallel = "none"
    max_turns = 1000
    _random_state: Any

    def __init__(self, id: str, *, hold_out: bool = True, **options: Any) -> None:
        require("textarena")
        super().__init__(f"textarena:{id}", hold_out=hold_out)
        self._id, self._options = id, options
        with making(f"{self._name} for one player"):
            self.start(0)

    @contextmanager
    def _own_random_state(self) -> Iterator[None]:
        """The games draw from Python's global generator, which all rows would otherwise share."""
        with _RANDOM:
            outer = random.getstate()
            random.setstate(self._random_state)
            try:
                yield
            finally:
                self._random_state = random.getstate()
                random.setstate(outer)

    def _news(self) -> str:
        """What the game has said since the last turn. Its wrappers would repeat all of its past."""
        import textarena

        game = self._env
        while isinstance(game, textarena.Wrapper):
            game = game.env
        _, messages = game.get_observation()
        own = textarena.ObservationType.PLAYER_ACTION
        return "\n".join(text for _, text, kind in messages if kind != own)

    def start(self, seed: int) -> Conversation:
        import textarena

        self._random_state = random.Random(seed).getstate()
        with self._own_random_state():
            self._env = textarena.make(self._id, **self._options)
            self._env.reset(num_players=1, seed=seed)
            return Conversation((Message("user", self._news()),))

    def step(self, action: Message) -> Outcome:
        with self._own_random_state():
            done, _ = self._env.step((action.content or "").strip())
            news = self._news()
        if not done:
            return Outcome(observation=news, invalid=self._env.state.error_count > 0)
        rewards, players = self._env.close()
        return Outcome(
            observation=f"{news}\n{players[0].get('reason') or ''}".strip(),
            reward=rewards[0],
            terminated=True,
            invalid=players[0]["invalid_move"],
        )
