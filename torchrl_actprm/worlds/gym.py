"""A gymnasium env with text observations and actions, as a world."""

from collections.abc import Mapping
from typing import Any

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm.data.conversation import Conversation, Message
from torchrl_actprm.worlds.base import Outcome, World
from torchrl_actprm.worlds.moves import say


def _text(observation: object) -> str:
    if not isinstance(observation, str):
        kind = type(observation).__name__
        raise ActPRMError(f"the env's observation is a {kind}; wrap the env so that it is text")
    return observation


def _admissible(info: Mapping[str, Any]) -> tuple[Message, ...] | None:
    return tuple(map(say, info["admissible"])) if "admissible" in info else None


class GymWorld(World):
    """The first observation is the task. The env's ``info`` and ``expert()`` are optional."""

    def __init__(self, env: Any) -> None:
        self._env = env
        self.replayable = env.has_wrapper_attr("replayable") and env.get_wrapper_attr("replayable")

    def reset(self, task: int) -> Conversation:
        observation, info = self._env.reset(seed=task)
        messages = (Message("user", _text(observation)),)
        return Conversation(messages, admissible=_admissible(info) or ())

    def step(self, action: Message) -> Outcome:
        if action.tool_calls:
            return Outcome(observation="Invalid action. Reply in plain text.", invalid=True)
        seen, reward, terminated, truncated, info = self._env.step((action.content or "").strip())
        return Outcome(
            observation=_text(seen),
            reward=float(reward),
            terminated=bool(terminated),
            truncated=bool(truncated),
            success=info.get("success", info.get("is_success")),
            invalid=bool(info.get("invalid", False)),
            admissible=_admissible(info),
        )

    def expert(self) -> Message:
        if not self._env.has_wrapper_attr("expert"):
            raise ActPRMError("the env has no expert; give it an expert() that returns an action")
        return say(self._env.get_wrapper_attr("expert")())

    def close(self) -> None:
        self._env.close()


def as_world(made: object) -> World:
    """What a user's factory returned, as a world."""
    if isinstance(made, World):
        return made
    import gymnasium

    if not isinstance(made, gymnasium.Env):
        kind = type(made).__name__
        raise ActPRMError(f"a factory must return a World or a gymnasium env, not a {kind}")
    return GymWorld(made)
