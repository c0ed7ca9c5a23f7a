"""Actions as commands in plain text or, where there is a fixed list of them, as tools."""

import json
from collections.abc import Iterable, Mapping
from typing import Literal

from torchrl_actprm._errors import check_choice
from torchrl_actprm.data.conversation import Message, ToolCall

ActionForm = Literal["commands", "tools"]


def say(command: str) -> Message:
    return Message("assistant", command)


def _plain(text: str) -> str:
    return " ".join(text.lower().split()).removesuffix(".")


def match(action: Message, commands: Iterable[str]) -> str | None:
    """The command that an action states, whatever its case, spacing and full stop."""
    said = None if action.tool_calls else _plain(action.content or "")
    return next((command for command in commands if _plain(command) == said), None)


def tool_schema(name: str, description: str, parameters: Mapping[str, object]) -> str:
    function = {"name": name, "description": description, "parameters": parameters}
    return json.dumps({"type": "function", "function": function})


class Moves:
    """A fixed list of actions without arguments. As a tool, each has underscores for its spaces."""

    def __init__(self, descriptions: Mapping[str, str], actions: ActionForm) -> None:
        check_choice("actions", actions, ActionForm)
        self._as_tools = as_tools = actions == "tools"
        self._names = {move: move.replace(" ", "_") if as_tools else move for move in descriptions}
        *most, last = self._names.values()
        listing = f"{', '.join(most)} or {last}"
        self.rule = f"Each turn, {'call one tool' if as_tools else 'take one action'}: {listing}."
        self.refusal = f"Invalid action. Use one of {listing}."
        self.admissible = tuple(map(self.action, descriptions))
        self.tools = tuple(
            tool_schema(self._names[move], text, {"type": "object", "properties": {}})
            for move, text in descriptions.items()
            if as_tools
        )

    def action(self, move: str) -> Message:
        if self._as_tools:
            return Message("assistant", tool_calls=(ToolCall(self._names[move]),))
        return say(move)

    def read(self, action: Message) -> str | None:
        """The move that an action makes, if it is valid."""
        if not self._as_tools:
            return match(action, self._names)
        called = [call.name for call in action.tool_calls]
        return next((move for move, name in self._names.items() if called == [name]), None)
