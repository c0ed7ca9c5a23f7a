"""Thoughts that quote the evidence for the logged action."""

from collections.abc import Sequence

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm.data.conversation import Conversation, Message
from torchrl_actprm.evidence import EvidenceModel, as_thought
from torchrl_actprm.evidence.quotes import NOTHING
from torchrl_actprm.lm import Chat
from torchrl_actprm.modules.proposer import Proposer


class QuoteProposer(Proposer):
    """Proposes, in hindsight, the chain of quotes that best explains each logged action.

    Where nothing is worth quoting, the thought is a dash, so that an agent learns to say so.

    Args:
        evidence: a fitted model of the logs.
        chat: the student's. If given, only what the student sees can be quoted.

    Examples:
        >>> from torchrl_actprm.data import Episode, Message
        >>> from torchrl_actprm.envs import LogReplayEnv, get_objects
        >>> from torchrl_actprm.evidence import EvidenceModel
        >>> from torchrl_actprm.modules import QuoteProposer
        >>> def log(n):
        ...     text = f"Box {n} holds X{n}7. Box {n + 1} holds Y{n}3. What is in box {n}?"
        ...     return Episode((Message("user", text), Message("assistant", f"X{n}7")))
        >>> proposer = QuoteProposer(EvidenceModel.fit(log(n) for n in range(20)))
        >>> step = proposer(LogReplayEnv([log(90)]).reset())
        >>> get_objects(step, "candidates")[0].thoughts[0].text
        'Box 90 holds X907.'
    """

    def __init__(self, evidence: EvidenceModel, *, chat: Chat | None = None) -> None:
        super().__init__(num_thoughts=1, proposal="hindsight")
        self.evidence, self._chat = evidence, chat

    def propose(
        self,
        states: Sequence[Conversation],
        actions: Sequence[Message | None],
        seeds: Sequence[int],
    ) -> list[list[str]]:
        thoughts = []
        for state, action in zip(states, actions, strict=True):
            if action is None:
                raise ActPRMError("QuoteProposer needs the logged action, so keep it in hindsight")
            seen = state if self._chat is None else self._chat.visible(state)
            thoughts.append([as_thought(self.evidence.chain(seen, action).quotes) or NOTHING])
        return thoughts
