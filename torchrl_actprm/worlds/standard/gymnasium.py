"""A registered gymnasium env, with its discrete spaces and its picture as text."""

import json
import re
from typing import Any

import gymnasium
from gymnasium import spaces

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm.data.conversation import Conversation, Message
from torchrl_actprm.worlds.gym import GymWorld
from torchrl_actprm.worlds.moves import match, say
from torchrl_actprm.worlds.standard.base import SeededWorld, making

_TURNS = 200  # For an env that has no time limit.
_COLOURS = ["gray", "red", "green", "yellow", "blue", "magenta", "cyan", "white"]
_COLOURS += ["crimson", "plain"]  # gymnasium's code 38, and the terminal's default.
_READABLE = (spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary, spaces.Text)
_COLOURED = re.compile(r"\x1b\[[34](\d)[;\d]*m")


def _is_readable(space: spaces.Space[Any]) -> bool:
    if isinstance(space, spaces.Tuple | spaces.Dict):
        return all(map(_is_readable, space.values() if isinstance(space, spaces.Dict) else space))
    return isinstance(space, _READABLE)


def _plain(picture: str) -> str:
    """An ``ansi`` picture whose colours, which may mark the player, are words: ``[red S]``."""
    named = _COLOURED.sub(lambda code: f"[{_COLOURS[int(code[1])]} ", picture)
    return re.sub(r"\x1b\[[;\d]*m", "", named.replace("\x1b[0m", "]")).strip("\n")


def _manual(env: Any) -> str:
    """The sections of an env's docstring that tell a player the rules."""
    wanted = ("Description", "Action Space", "Observation Space")
    lines = (line.strip() for line in (env.unwrapped.__doc__ or "").splitlines())
    sections = "\n".join(lines).split("\n## ")
    return "\n\n".join(section.strip() for section in sections[1:] if section.startswith(wanted))


class GymnasiumWorld(SeededWorld, GymWorld):
    """A gymnasium env whose actions are discrete or text.

    Args:
        id: its registered name, or ``module:ID`` for one that a module registers.
        instructions: the system prompt. By default, the rules in the env's docstring.
        hold_out: as in :class:`SeededWorld`.
        options: for ``gymnasium.make``.
    """

    parallel = "none"

    def __init__(
        self, id: str, *, instructions: str | None = None, hold_out: bool = True, **options: Any
    ) -> None:
        SeededWorld.__init__(self, name := f"gymnasium:{id}", hold_out=hold_out)
        with making(name):
            env = gymnasium.make(id, **options)
            if "ansi" in env.metadata.get("render_modes", ()):
                env.close()
                options["render_mode"] = "ansi"
                env = gymnasium.make(id, **options)
        GymWorld.__init__(self, env)
        self._shows_values = _is_readable(env.observation_space)
        if not self._shows_values and env.render_mode != "ansi":
            raise ActPRMError(
                f"{name} has no picture, and observations that are not discrete or text"
            )
        self._actions: dict[str, int] = {}
        self._rules = _manual(env) if instructions is None else instructions
        if isinstance(space := env.action_space, spaces.Discrete):
            self._actions = {str(n): n for n in range(space.start, space.start + space.n)}
            self._rules += "\n\nEach turn, reply with the number of an action."
            self._refusal = "Invalid action. Reply with the number of an action."
        elif not isinstance(space, spaces.Text):
            raise ActPRMError(f"the actions of {name} are not discrete or text, but {space}")
        self.max_turns = (env.spec and env.spec.max_episode_steps) or _TURNS

    def _text(self, observation: Any) -> str:
        lines = [_plain(self._env.render())] if self._env.render_mode == "ansi" else []
        if isinstance(observation, str):
            lines.append(observation)
        elif self._shows_values:
            lines.append(f"Observation: {json.dumps(observation, default=lambda a: a.tolist())}")
        return "\n".join(lines)

    def _admissible(self, info: dict[str, Any]) -> tuple[Message, ...] | None:
        if not self._actions:
            return super()._admissible(info)
        allowed = info.get("action_mask", [True] * len(self._actions))
        return tuple(say(name) for name, ok in zip(self._actions, allowed, strict=True) if ok)

    def _action(self, message: Message) -> Any:
        if not self._actions:
            return super()._action(message)
        return self._actions.get(match(message, self._actions) or "")

    def start(self, seed: int) -> Conversation:
        state = GymWorld.reset(self, seed)
        rules = (Message("system", self._rules.strip()),) if self._rules else ()
        return Conversation(rules + state.messages, admissible=state.admissible)
