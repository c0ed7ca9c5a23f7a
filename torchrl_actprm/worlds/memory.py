"""A door that opens only for an agent that remembers the colour of its key."""

import random
import re

from torchrl_actprm._errors import ActPRMError, check_range
from torchrl_actprm.data.conversation import Conversation, Message
from torchrl_actprm.worlds.base import Outcome, World
from torchrl_actprm.worlds.moves import match, say

_COLOURS = ("red", "green", "blue", "white")
_OTHERS = ("rug", "lamp", "chair", "book", "hat", "cup", "box", "bed", "coat", "clock", "bag")
_GO_ON = ("go on",)
_DOORS = tuple(f"open {colour}" for colour in _COLOURS)
_FACT = re.compile(rf"\b(key|{'|'.join(_OTHERS)}) is ({'|'.join(_COLOURS)})\b", re.I)


class MemoryWorld(World):
    """The first room shows three coloured things. Later, only the door in the key's colour wins.

    No action before the last depends on the key. So where old observations are hidden, as with
    ``Context(observations=1)``, only a thought can carry its colour to the doors.

    Args:
        corridors: the turns between the room and the doors.
    """

    parallel = "none"
    replayable = states_success = True

    def __init__(self, *, corridors: int = 0) -> None:
        if not isinstance(corridors, int) or isinstance(corridors, bool):
            raise ActPRMError(f"corridors must be a whole number, not {corridors!r}")
        check_range("corridors", corridors, 0)
        self._corridors = corridors
        self.max_turns = corridors + 4

    def reset(self, task: int) -> Conversation:
        rng = random.Random(task)
        things = rng.sample(["key", *rng.sample(_OTHERS, 2)], 3)
        colours = dict(zip(things, rng.sample(_COLOURS, 3), strict=True))
        self._answer, self._steps_left = f"open {colours['key']}", self._corridors + 1
        room = " ".join(f"The {thing} is {colour}." for thing, colour in colours.items())
        messages = (
            Message("system", "You are in a house. Each turn, give one command."),
            Message("user", "Go on to the doors, and open the right one."),
            Message("user", room),
        )
        return Conversation(messages, admissible=tuple(map(say, _GO_ON)))

    def step(self, action: Message) -> Outcome:
        commands = _GO_ON if self._steps_left else _DOORS
        if (command := match(action, commands)) is None:
            refusal = f"Invalid action. Say {' or '.join(commands)}."
            return Outcome(observation=refusal, invalid=True)
        if self._steps_left == 0:
            won = command == self._answer
            text = "It opens." if won else "It stays shut."
            return Outcome(observation=text, reward=float(won), terminated=True, success=won)
        self._steps_left -= 1
        if self._steps_left:
            return Outcome(observation="A corridor.")
        return Outcome(observation="Four doors.", admissible=tuple(map(say, _DOORS)))

    def expert(self) -> Message:
        return say(_GO_ON[0] if self._steps_left else self._answer)

    @staticmethod
    def judge_thought(state: Conversation, thought: str) -> bool | None:
        """In the first room: true if it gives the key's colour, and no thing a wrong one."""
        if not (shown := set(_FACT.findall(state.messages[-1].content or ""))):
            return None
        stated = set(_FACT.findall(thought.lower()))
        return stated <= shown and any(thing == "key" for thing, _ in stated)
