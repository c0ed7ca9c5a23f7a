"""What a policy produces.

Token ids are the ones that were sampled, never a re-encoding of their text. They are tuples
because a tensor inside an object costs a file descriptor whenever it crosses processes.
"""

from dataclasses import KW_ONLY, dataclass, field
from typing import Literal

from torchrl_actprm.data.conversation import Message

Tokens = tuple[int, ...]
View = Literal["state", "hindsight"]


@dataclass(frozen=True, kw_only=True)
class Thought:
    """A thought: forced opening tokens, sampled tokens, forced closing tokens.

    A thought from a teacher or a log has only its ``text``. The scorer and the loss encode it as
    the model would write it, and it carries no log-probs.

    Args:
        text: the sampled tokens as text, without delimiters.
        opening: forced tokens before the sampled ones.
        sampled: the tokens that were drawn, with the one that ended the thought if it was drawn.
        closing: forced tokens between the sampled ones and the action.
        log_probs: of each sampled token, under the distribution that it was drawn from.
        capped: whether the length limit ended the thought.
        proposal: whether it was drawn from the state alone or in hindsight.
        frozen: whether the base model drew it, and not the policy.
        temperature: at which it was drawn.
        quoted: whether only quotes of the context could be drawn.
        drawn_by: a checksum of the policy's weights when it was drawn.

    Examples:
        >>> from torchrl_actprm.data import Thought
        >>> Thought(text="The order is late.").log_probs
        ()
    """

    text: str
    opening: Tokens = ()
    sampled: Tokens = ()
    closing: Tokens = ()
    log_probs: tuple[float, ...] = ()
    capped: bool = False
    proposal: View = "state"
    frozen: bool = False
    temperature: float = 1.0
    quoted: bool = False
    drawn_by: int | None = field(default=None, compare=False, repr=False)

    @property
    def tokens(self) -> Tokens:
        """All the tokens that come before the action."""
        return self.opening + self.sampled + self.closing


@dataclass(frozen=True)
class Candidates:
    """The thoughts proposed for one step.

    Args:
        thoughts: in the order in which they were drawn.

    Examples:
        >>> from torchrl_actprm.data import Candidates, Thought
        >>> len(Candidates((Thought(text="It is late."), Thought(text="Track it."))).thoughts)
        2
    """

    thoughts: tuple[Thought, ...] = ()


@dataclass(frozen=True)
class Reply:
    """An env's action: an assistant message, and how a model produced it.

    Args:
        message: the action and its thought, as the env and later turns see them.
        thought: the thought's tokens, if a model thought.
        action_tokens: the action's tokens, with the end of the turn.
        action_log_probs: of each random draw behind the action: one a token if it was generated,
            one in all if it was chosen among admissible actions, none if it was logged.
        chosen: whether the action was chosen among admissible ones.
        temperature: at which the action was drawn.
        fault: why the policy has no action, such as a server's outage. A live env then gives the
            episode up, and nothing scores the turn.
        capped: whether a length limit ended the action.
        prompt_length: the tokens of the prompt, if the policy knows them.
        drawn_by: a checksum of the policy's weights, if it drew this reply from the state alone.

    Examples:
        >>> from torchrl_actprm.data import Message, Reply
        >>> Reply(Message("assistant", "turn left")).message.content
        'turn left'
    """

    message: Message
    _: KW_ONLY
    thought: Thought | None = None
    action_tokens: Tokens = ()
    action_log_probs: tuple[float, ...] = ()
    chosen: bool = False
    temperature: float = 1.0
    fault: str | None = None
    capped: bool = False
    prompt_length: int = 0
    drawn_by: int | None = field(default=None, compare=False, repr=False)

    @property
    def log_probs(self) -> tuple[float, ...]:
        """Of each random draw, in order: the thought's tokens, and then the action's draws."""
        return (self.thought.log_probs if self.thought else ()) + self.action_log_probs

    @property
    def log_prob(self) -> float:
        """The log-probability of everything that was sampled."""
        return sum(self.log_probs, 0.0)


NO_ACTION = Message("assistant", "")
NO_REPLY = Reply(NO_ACTION)
NO_THOUGHT = Thought(text="")
