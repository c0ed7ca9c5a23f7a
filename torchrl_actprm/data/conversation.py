"""What was said and done.

Everything here is immutable and hashable, so a TensorDict carries it by reference. JSON values
are held as text for the same reason.
"""

import json
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Literal

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm.data.values import dumps

Role = Literal["system", "user", "assistant", "tool"]
# The field that marks a user's message as rules or a demonstration, which precede the task.
PREAMBLE = "preamble"


@dataclass(frozen=True)
class ToolCall:
    """A call of a tool.

    Args:
        name: the tool's name.
        arguments: JSON text, exactly as it was logged.
        id: the id by which a tool's result refers to this call, if it has one.

    Examples:
        >>> from torchrl_actprm.data import Message, ToolCall
        >>> call = ToolCall("track", '{"order": 12}')
        >>> Message("assistant", tool_calls=(call,)).is_blank
        False
    """

    name: str
    arguments: str = "{}"
    _: KW_ONLY
    id: str | None = None


@dataclass(frozen=True)
class Message:
    """One message. Every assistant message is an action: its calls, or else its content.

    Args:
        role: who speaks.
        content: the text. Beside tool calls it is narration, which is no part of the action.
        thought: the reasoning before an action.
        tool_calls: the calls that an assistant makes.
        tool_call_id: the call that a tool message answers.
        trained: whether an assistant's message is a step to learn from, and not only context.
        extra: the log's other fields as a JSON object, kept only to be written back.

    Examples:
        >>> from torchrl_actprm.data import Message, ToolCall
        >>> logged = Message("assistant", "Let me look.", tool_calls=(ToolCall("search"),))
        >>> logged.action().content is None
        True
    """

    role: Role
    content: str | None = None
    _: KW_ONLY
    thought: str | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    trained: bool = True
    extra: str = field(default="{}", repr=False)

    def action(self, *, thought: str | None = None) -> "Message":
        """The action alone, without narration, and with ``thought`` as its only reasoning."""
        return replace(self, content=None if self.tool_calls else self.content, thought=thought)

    @property
    def logged_thought(self) -> str | None:
        """The thought, or else the narration beside the calls."""
        narration = (self.content or "").strip() if self.tool_calls else ""
        return self.thought or narration or self.thought

    def shown(self, *, thoughts: bool) -> "Message":
        """The message as a model sees it in a log: with its logged thought, or with none."""
        if self.role != "assistant":
            return self
        return self.action(thought=self.logged_thought if thoughts else None)

    @property
    def is_blank(self) -> bool:
        """Whether the message has neither a call nor any text."""
        return not self.tool_calls and not (self.content or "").strip()


@dataclass(frozen=True, kw_only=True)
class ReplyLimits:
    """What a request asks of its reply.

    Args:
        stop: the action ends before the first of these texts. They do not end a thought.
        max_tokens: the most tokens to sample, for the thought and the action together.
        tool_choice: whether the action may be a call, must not be one, or must be one.
        tool: the tool that a required call is of. By default, any.

    Examples:
        >>> from torchrl_actprm.data import Conversation, Message, ReplyLimits
        >>> Conversation((Message("user", "Hi."),), limits=ReplyLimits(stop=("!",))).limits.stop
        ('!',)
    """

    stop: tuple[str, ...] = ()
    max_tokens: int | None = None
    tool_choice: Literal["auto", "none", "required"] = "auto"
    tool: str | None = None


NO_LIMITS = ReplyLimits()


def _make_hashable(holder: "Conversation") -> None:
    """Take lists for tuples, and dicts for schemas."""
    if isinstance(holder.messages, list):
        object.__setattr__(holder, "messages", tuple(holder.messages))
    if holder.messages and isinstance(holder.messages[0], dict):
        raise ActPRMError("a Conversation holds Message objects; give dicts to Agent.reply")
    if not isinstance(holder.tools, list | tuple):
        raise ActPRMError(f"tools must be a list of schemas, not a {type(holder.tools).__name__}")
    if isinstance(holder.tools, list) or not all(isinstance(tool, str) for tool in holder.tools):
        if not all(isinstance(tool, str | dict) for tool in holder.tools):
            raise ActPRMError("each tool must be a JSON schema, as a dict or as text")
        tools = tuple(tool if isinstance(tool, str) else dumps(tool) for tool in holder.tools)
        object.__setattr__(holder, "tools", tools)


@dataclass(frozen=True)
class Conversation:
    """An agent's observation: everything up to the point where it must act.

    Args:
        messages: oldest first. The *task* is everything up to the first user message that is no
            preamble, inclusive. A conversation without messages marks an env row that has nothing
            left to play.
        tools: one JSON schema a tool, as text. A dict becomes text.
        admissible: the actions that the env accepts now, where it can list them.
        limits: on a generated reply, where the observation is a program's request.

    Examples:
        >>> from torchrl_actprm.data import Conversation, Message
        >>> state = Conversation((Message("user", "Hello?"),))
        >>> len(state.extended(Message("assistant", "Hi.")).messages), len(state.messages)
        (2, 1)
    """

    messages: tuple[Message, ...] = ()
    _: KW_ONLY
    tools: tuple[str, ...] = ()
    admissible: tuple[Message, ...] = ()
    limits: ReplyLimits = field(default=NO_LIMITS, repr=False)

    def __post_init__(self) -> None:
        _make_hashable(self)

    def extended(self, *messages: Message) -> "Conversation":
        """This conversation, followed by ``messages``."""
        return replace(self, messages=self.messages + messages)


@dataclass(frozen=True)
class Episode:
    """A logged episode.

    Args:
        messages: the whole episode, oldest first.
        tools: one JSON schema a tool, as text.
        id: names the episode in messages.
        task_id: episodes with one task id always fall on the same side of a split.
        reward: the outcome, where it was recorded. Unless ``success`` says otherwise, a win is a
            reward of at least 1.
        extra: the log's other fields as a JSON object, kept only to be written back.

    Examples:
        >>> from torchrl_actprm.data import Episode, Message
        >>> Episode((Message("user", "Hello?"), Message("assistant", "Hi."))).step_indices
        [1]
    """

    messages: tuple[Message, ...]
    _: KW_ONLY
    tools: tuple[str, ...] = ()
    id: str | int | None = None
    task_id: str | int | None = None
    reward: float | None = None
    extra: str = field(default="{}", repr=False)

    @property
    def success(self) -> bool | None:
        """Whether the episode was won, where its log says so in a ``success`` field."""
        stated = json.loads(self.extra).get("success") if '"success"' in self.extra else None
        return stated if isinstance(stated, bool) else None

    @property
    def has_system_prompt(self) -> bool:
        """Whether it opens with one."""
        return bool(self.messages) and self.messages[0].role == "system"

    @property
    def action_indices(self) -> list[int]:
        """Where in ``messages`` the actions are."""
        return [i for i, message in enumerate(self.messages) if message.role == "assistant"]

    @property
    def step_indices(self) -> list[int]:
        """Those of them that are learned from. An opening greeting follows from no state."""
        messages = self.messages
        first = next((i for i, m in enumerate(messages) if m.role != "system"), 0)
        opens = bool(messages) and (first == 0 or not messages[first].tool_calls)
        return [
            i for i in self.action_indices if messages[i].trained and not (opens and i == first)
        ]


def as_text(message: Message) -> str:
    """The calls as ``name(arguments)``, or else the content."""
    calls = "\n".join(f"{call.name}({call.arguments})" for call in message.tool_calls)
    return calls or message.content or ""


def is_preamble(message: Message) -> bool:
    return PREAMBLE in message.extra and json.loads(message.extra).get(PREAMBLE) is True


def task_length(messages: tuple[Message, ...]) -> int:
    """How many of the first messages state the task."""
    preamble = 0
    for index, message in enumerate(messages):
        if message.role == "user":
            if not is_preamble(message):
                return index + 1
            preamble = index + 1
        elif message.tool_calls and not preamble:
            break  # The agent set to work unasked, so the system prompt is the task.
    if preamble:
        return preamble
    return next((i for i, m in enumerate(messages) if m.role != "system"), len(messages))
