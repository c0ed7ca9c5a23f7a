"""A chain of look-ups, which a small model cannot follow without writing its steps down."""

import json
import random
import re
from collections.abc import Sequence
from itertools import pairwise

from torchrl_actprm._errors import ActPRMError, check_choice, check_range
from torchrl_actprm.data.conversation import Conversation, Message, ToolCall
from torchrl_actprm.worlds.base import Outcome, World
from torchrl_actprm.worlds.moves import ActionForm, match, say, tool_schema

MAX_DEPTH = 8
_WIDTH = 4  # Facts a group, so a guess wins one task in four.
_ITEMS = "tent lamp book desk bike drum kite sofa clock chair piano radio"
_PEOPLE = (
    "Kim Ben Ann Tom Eve Sam Joe Amy Max Dan Lee Bob "
    "Paul Mary Jack Kate Mark Jane Luke Emma Carl Lucy Fred Nick"
)
_CITIES = "Sydney Paris London Tokyo Rome Berlin Boston Cairo Dublin Madrid Moscow Toronto"
_DEPOTS = ("red", "green", "blue", "purple")
_COMMANDS = tuple(f"use {depot}" for depot in _DEPOTS)
_RULE = f"Answer with {', '.join(_COMMANDS[:-1])} or {_COMMANDS[-1]}."
_TOOL = tool_schema(
    "look_up",
    "The records on an item, a person or a city.",
    {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]},
)
_NAME = re.compile(rf"\b({'|'.join([*f'{_ITEMS} {_PEOPLE} {_CITIES}'.split(), *_DEPOTS])})\b", re.I)


def _fact_forms(depth: int) -> list[str]:
    """The sentence that links each group of names to the next."""
    last = "{} uses the {} depot."
    if depth < 3:
        return ["The {} goes to {}.", last] if depth == 2 else [f"The {last}"]
    return ["The {} is for {}.", *["{} gives it to {}."] * (depth - 3), "{} lives in {}.", last]


def _name_groups(depth: int, rng: random.Random) -> list[list[str]]:
    """``depth + 1`` groups. The names at one index make one chain, from an item to its depot."""
    people = rng.sample(_PEOPLE.split(), _WIDTH * max(0, depth - 2))
    return [
        rng.sample(_ITEMS.split(), _WIDTH),
        *(people[start : start + _WIDTH] for start in range(0, len(people), _WIDTH)),
        *([rng.sample(_CITIES.split(), _WIDTH)] if depth > 1 else []),
        rng.sample(_DEPOTS, _WIDTH),
    ]


def _names(text: str) -> list[str]:
    return [name.lower() for name in _NAME.findall(text)]


def _known_chain(messages: Sequence[Message]) -> list[str]:
    """The names from the item that was asked for, as far as the facts seen so far lead."""
    lines = [line for m in messages if m.role in ("user", "tool") for line in _sentences(m)]
    links = {names[0]: names[1] for line in lines if len(names := _names(line)) == 2}
    chain = [name for line in lines if line.endswith("?") for name in _names(line)][:1]
    while chain and chain[-1] in links and len(chain) <= MAX_DEPTH:
        chain.append(links[chain[-1]])
    return chain


def _sentences(message: Message) -> list[str]:
    return re.split(r"(?<=[.?])\s+", message.content or "")


class LookupWorld(World):
    """Which depot ships an item? Each group of four facts holds one link of the answer.

    Args:
        depth: the look-ups that a task takes.
        min_depth: if given, each task draws its depth from here up to ``depth``.
        actions: with ``"commands"`` all the facts are shown, and the task takes one turn. With
            ``"tools"`` each call of ``look_up`` returns the group of facts about one name.
    """

    parallel = "none"
    replayable = states_success = True

    def __init__(
        self, *, depth: int = 3, min_depth: int | None = None, actions: ActionForm = "commands"
    ) -> None:
        for name, value in (("depth", depth), ("min_depth", min_depth)):
            if not isinstance(value, int | None) or isinstance(value, bool):
                raise ActPRMError(f"{name} must be a whole number, not {value!r}")
        check_range("depth", depth, 1, MAX_DEPTH)
        check_range("min_depth", min_depth, 1, depth)
        check_choice("actions", actions, ActionForm)
        self._depths = range(depth if min_depth is None else min_depth, depth + 1)
        self._as_tools = actions == "tools"
        self.max_turns = 2 * depth + 1 if self._as_tools else 1

    def reset(self, task: int) -> Conversation:
        rng = random.Random(task)
        depth = rng.choice(self._depths)
        groups = _name_groups(depth, rng)
        self._chain, self._links_seen = [group[0] for group in groups], 0
        self._pages: dict[str, str] = {}
        for form, (sources, targets) in zip(_fact_forms(depth), pairwise(groups), strict=True):
            facts = rng.sample(list(map(form.format, sources, targets)), _WIDTH)
            self._pages |= dict.fromkeys(map(str.lower, sources), " ".join(facts))
        question = f"Which depot ships the {self._chain[0]}?"
        if self._as_tools:
            system = Message("system", f"Look up what you need. {_RULE}")
            return Conversation((system, Message("user", question)), tools=(_TOOL,))
        text = "\n".join([*dict.fromkeys(self._pages.values()), question])
        messages = (Message("system", _RULE), Message("user", text))
        return Conversation(messages, admissible=tuple(map(say, _COMMANDS)))

    def _look_up(self, call: ToolCall) -> str | None:
        names = _names(call.arguments)
        if not (self._as_tools and call.name == "look_up" and len(names) == 1):
            return None
        if names[0] == self._chain[self._links_seen].lower() and names[0] in self._pages:
            self._links_seen += 1
        return self._pages.get(names[0])

    def step(self, action: Message) -> Outcome:
        if action.tool_calls:
            pages = [self._look_up(call) for call in action.tool_calls]
            results = tuple("There is no such record." if page is None else page for page in pages)
            return Outcome(observation=results, invalid=None in pages)
        if (command := match(action, _COMMANDS)) is None:
            return Outcome(observation=f"Invalid action. {_RULE}", invalid=True)
        won = command == f"use {self._chain[-1]}"
        text = "It arrived." if won else "It never arrived."
        return Outcome(observation=text, reward=float(won), terminated=True, success=won)

    def expert(self) -> Message:
        if self._as_tools and self._links_seen < len(self._chain) - 1:
            arguments = json.dumps({"name": self._chain[self._links_seen]})
            return Message("assistant", tool_calls=(ToolCall("look_up", arguments),))
        return say(f"use {self._chain[-1]}")

    @staticmethod
    def judge_thought(state: Conversation, thought: str) -> bool | None:
        """True if it names the chain in order and nothing else. After a call, its end will do."""
        if len(chain := _known_chain(state.messages)) < 2:
            return None
        named = list(dict.fromkeys(_names(thought)))
        if state.tools:
            return len(named) >= 2 and named == chain[-len(named) :]
        return named == chain
