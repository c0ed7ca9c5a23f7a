"""The base class of whatever proposes thoughts."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import cycle, islice

from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase

from torchrl_actprm._errors import ActPRMError, check_choice, check_range
from torchrl_actprm._keys import Renamable, renamable
from torchrl_actprm._tensordicts import get_objects
from torchrl_actprm.data.conversation import Conversation, Message
from torchrl_actprm.data.reply import NO_THOUGHT, Candidates, Thought, View
from torchrl_actprm.modules import common


class Proposer(Renamable, TensorDictModuleBase, ABC):
    """Proposes thoughts for each step. To make your own, write :meth:`propose`.

    Reads ``observation``, and ``logged_action`` for a hindsight proposal only. Writes
    ``candidates``.

    Args:
        num_thoughts: thoughts a step.
        proposal: ``"state"`` sees the state alone, and ``"hindsight"`` the logged action too.
        seed: with the episode and the turn, decides each step's seed.

    Examples:
        >>> from torchrl_actprm.data import Episode, Message
        >>> from torchrl_actprm.envs import LogReplayEnv, get_objects
        >>> from torchrl_actprm.modules import Proposer
        >>> class Echo(Proposer):
        ...     def propose(self, states, actions, seeds):
        ...         return [[f"I read {state.messages[-1].content!r}."] for state in states]
        >>> log = Episode((Message("user", "Hello?"), Message("assistant", "Hi.")))
        >>> step = Echo(num_thoughts=1)(LogReplayEnv([log]).reset())
        >>> get_objects(step, "candidates")[0].thoughts[0].text
        "I read 'Hello?'."
    """

    def __init__(
        self, *, num_thoughts: int = 4, proposal: View = "hindsight", seed: int = 0
    ) -> None:
        super().__init__()
        check_range("num_thoughts", num_thoughts, 1)
        check_choice("proposal", proposal, View)
        self.in_keys = ["observation", "logged_action", *common.SEED_KEYS]
        self.out_keys = ["candidates"]
        self.num_thoughts, self.proposal, self.seed = num_thoughts, proposal, seed

    @abstractmethod
    def propose(
        self,
        states: Sequence[Conversation],
        actions: Sequence[Message | None],
        seeds: Sequence[int],
    ) -> Sequence[Sequence[str | Thought]]:
        """Up to ``num_thoughts`` thoughts for each state.

        Blank texts are dropped, and the rest are repeated to fill the group. A step that is left
        with none gets empty thoughts, after which only its action is trained.

        Args:
            states: the conversations so far.
            actions: the logged action of each, or ``None`` for a state proposal.
            seeds: one a state, for whatever is random.
        """

    def _candidates(self, proposed: Sequence[str | Thought]) -> Candidates:
        name, most = type(self).__name__, self.num_thoughts
        if isinstance(proposed, str) or len(proposed) > most:
            raise ActPRMError(
                f"{name}.propose must give each state a list of up to {most} thoughts"
            )
        thoughts = []
        for each in proposed:
            if not isinstance(each, str | Thought):
                raise ActPRMError(f"{name}.propose gave {each!r}, which is no text and no Thought")
            if isinstance(each, Thought):
                thoughts.append(each)
            elif each.strip():
                thoughts.append(Thought(text=each.strip(), proposal=self.proposal))
        return Candidates(tuple(islice(cycle(thoughts or [NO_THOUGHT]), most)))

    @renamable
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        return self._write_candidates(tensordict)

    def _write_candidates(self, tensordict: TensorDictBase) -> TensorDictBase:
        check_choice("proposal", self.proposal, View)
        states = common.states_in_play(tensordict)
        logged = get_objects(tensordict, "logged_action") if self.proposal == "hindsight" else None
        actions = [None if logged is None else logged[row] for row in states]
        seeds = common.step_seeds(tensordict, self.seed)
        proposed = self.propose(list(states.values()), actions, [seeds[row] for row in states])
        if len(proposed) != len(states):
            raise ActPRMError(
                f"{type(self).__name__}.propose gave {len(proposed)} lists for {len(states)} states"
            )
        groups = dict(zip(states, map(self._candidates, proposed), strict=True))
        common.set_objects(tensordict, "candidates", groups, self._candidates([]))
        return tensordict
