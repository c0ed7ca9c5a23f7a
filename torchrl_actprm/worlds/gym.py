"""A gymnasium env with text observations and actions, as a world."""

from typing import Any

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm.data.conversation import Conversation, Message
from torchrl_actprm.worlds.base import Outcome, World
from torchrl_actprm.worlds.moves import say


class GymWorld(World):
    """The first observation is the task. The env's ``info`` and ``expert()`` are optional."""

    _refusal = "Invalid action. Reply in plain text."

    def __init__(self, env: Any) -> None:
        self._env = env
        self.replayable = env.has_wrapper_attr("replayable") and env.get_wrapper_attr("replayable")

    def _text(self, observation: Any) -> str:
        if not isinstance(observation, str):
            kind = type(observation).__name__
            raise ActPRMError(f"the env's observation is a {kind}; wrap the env so that it is text")
        return observation

    def _admissible(self, info: dict[str, Any]) -> tuple[Message, ...] | None:
        return tuple(map(say, info["admissible"])) if "admissible" in info else None

    def _action(self, message: Message) -> Any:
        """What the env is given, or ``None`` if the message is no action."""
        return None if message.tool_calls else (message.content or "").strip()

    def reset(self, task: int) -> Conversation:
        observation, info = self._env.reset(seed=task)
        messages = (Message("user", self._text(observation)),)
        return Conversation(messages, admissible=self._admissible(info) or ())

    def step(self, action: Message) -> Outcome:
        if (taken := self._action(action)) is None:
            return Outcome(observation=self._refusal, invalid=True)
        seen, reward, terminated, truncated, info = self._env.step(taken)
        return Outcome(
            observation=self._text(seen),
            reward=float(reward),
            terminated=bool(terminated),
            truncated=bool(truncated),
            success=info.get("success", info.get("is_success")),
            invalid=bool(info.get("invalid", False)),
            admissible=self._admissible(info),
        )

    def expert(self) -> Message:
        if not self._env.has_wrapper_attr("expert"):
            raise ActPRMError("the env has no expert; give it an expert() that returns an action")
        return say(str(self._env.get_wrapper_attr("expert")()))

    def close(self) -> None:
        self._env.close()


def as_world(made: object) -> World:
    """What a user's factory returned, as a world."""
    if isinstance(made, World):
        return made
    import gymnasium

    if not isinstance(made, gymnasium.Env):
        kind = type(made).__name__
        raise ActPRMError(
            f"a factory must return a World, a gymnasium env or a ChatEnv, not a {kind}"
        )
    return GymWorld(made)
