"""Act-PRM's proposal step."""

from collections.abc import Sequence

from tensordict import TensorDictBase

from torchrl_actprm._errors import check_range
from torchrl_actprm._keys import renamable
from torchrl_actprm._seeds import derive_seed
from torchrl_actprm.data.conversation import Conversation, Message
from torchrl_actprm.data.reply import Thought, Tokens, View
from torchrl_actprm.data.worked_examples import WorkedExample, read_examples
from torchrl_actprm.lm.model import LanguageModel
from torchrl_actprm.modules import common
from torchrl_actprm.modules.proposer import Proposer


class ThoughtSampler(Proposer):
    """Proposes thoughts for each step, as branches of one cached prompt.

    Reads ``observation``, and ``logged_action`` for a hindsight proposal only. Writes
    ``candidates`` and ``weight_version``.

    Args:
        lm: the model.
        num_thoughts: thoughts a row. In ``rollouts`` mode, where each has its own row, use 1.
        proposal: ``"state"`` sees the state alone, and ``"hindsight"`` the logged action too. For
            a curriculum, set this attribute between batches.
        examples: shown to a hindsight proposal. By default, the generic ones.
        frozen_hindsight: whether the base model, and not the policy, makes hindsight proposals.
            Drawn from the policy in training, they tend to decay into a private code.
        temperature: of the sampling.
        seed: with the episode, the turn and the candidate, decides each thought.

    Examples:
        >>> from torchrl_actprm.data import Episode, Message
        >>> from torchrl_actprm.envs import LogReplayEnv, get_objects
        >>> from torchrl_actprm.lm import LanguageModel
        >>> from torchrl_actprm.modules import ThoughtSampler
        >>> lm = LanguageModel.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> log = Episode((Message("user", "Hello?"), Message("assistant", "Hi.")))
        >>> step = ThoughtSampler(lm, num_thoughts=2)(LogReplayEnv([log]).reset())
        >>> len(get_objects(step, "candidates")[0].thoughts)
        2
    """

    def __init__(
        self,
        lm: LanguageModel,
        *,
        num_thoughts: int = 4,
        proposal: View = "hindsight",
        examples: Sequence[WorkedExample] | None = None,
        frozen_hindsight: bool = True,
        temperature: float = 1.0,
        seed: int = 0,
    ) -> None:
        super().__init__(num_thoughts=num_thoughts, proposal=proposal, seed=seed)
        check_range("temperature", temperature, 0)
        self.out_keys = ["candidates", "weight_version"]
        self.lm = lm
        self.examples = read_examples() if examples is None else tuple(examples)
        self.frozen_hindsight, self.temperature = frozen_hindsight, temperature
        if self._is_frozen():
            lm.keep_base()

    def _prompt(self, state: Conversation, action: Message | None) -> Tokens:
        if action is None:
            return self.lm.chat.prompt(state)
        return self.lm.chat.hindsight_prompt(state, action, self.examples)

    def _is_frozen(self) -> bool:
        return self.proposal == "hindsight" and self.frozen_hindsight

    def propose(
        self,
        states: Sequence[Conversation],
        actions: Sequence[Message | None],
        seeds: Sequence[int],
    ) -> Sequence[Sequence[str | Thought]]:
        return self._sample(states, actions, seeds)

    def _sample(
        self,
        states: Sequence[Conversation],
        actions: Sequence[Message | None],
        seeds: Sequence[int],
    ) -> list[list[Thought]]:
        count = self.num_thoughts
        thoughts = common.think(
            self.lm,
            [prompt for prompt in map(self._prompt, states, actions) for _ in range(count)],
            [derive_seed(seed, candidate) for seed in seeds for candidate in range(count)],
            states=[s for s in states for _ in range(count)] if self.proposal == "state" else (),
            temperature=self.temperature,
            proposal=self.proposal,
            frozen=self._is_frozen(),
        )
        return [thoughts[start : start + count] for start in range(0, len(thoughts), count)]

    @renamable
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        common.stamp_version(self._write_candidates(tensordict), self.lm)
        return tensordict
