"""Act-PRM's proposal step."""

from collections.abc import Sequence

from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase

from torchrl_actprm._errors import check_choice, check_range
from torchrl_actprm._seeds import derive_seed
from torchrl_actprm._tensordicts import get_objects
from torchrl_actprm.data.reply import NO_THOUGHT, Candidates, View
from torchrl_actprm.data.worked_examples import WorkedExample, read_examples
from torchrl_actprm.lm.model import LanguageModel
from torchrl_actprm.modules import common


class ThoughtSampler(TensorDictModuleBase):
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
        super().__init__()
        check_range("num_thoughts", num_thoughts, 1)
        check_choice("proposal", proposal, View)
        check_range("temperature", temperature, 0)
        self.in_keys = ["observation", "logged_action", *common.SEED_KEYS]
        self.out_keys = ["candidates", "weight_version"]
        self.lm, self.num_thoughts, self.proposal = lm, num_thoughts, proposal
        self.examples = read_examples() if examples is None else tuple(examples)
        self.frozen_hindsight, self.temperature, self.seed = frozen_hindsight, temperature, seed
        if proposal == "hindsight" and frozen_hindsight:
            lm.keep_base()

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        check_choice("proposal", self.proposal, View)
        chat, count = self.lm.chat, self.num_thoughts
        states = common.states_in_play(tensordict)
        if hindsight := self.proposal == "hindsight":
            actions = get_objects(tensordict, "logged_action")
            prompts = [
                chat.hindsight_prompt(s, actions[r], self.examples) for r, s in states.items()
            ]
        else:
            prompts = [chat.prompt(state) for state in states.values()]
        seeds = common.step_seeds(tensordict, self.seed)
        thoughts = common.think(
            self.lm,
            [prompt for prompt in prompts for _ in range(count)],
            [derive_seed(seeds[row], candidate) for row in states for candidate in range(count)],
            temperature=self.temperature,
            proposal=self.proposal,
            frozen=hindsight and self.frozen_hindsight,
        )
        groups = {
            row: Candidates(tuple(thoughts[index * count : (index + 1) * count]))
            for index, row in enumerate(states)
        }
        common.set_objects(tensordict, "candidates", groups, Candidates((NO_THOUGHT,) * count))
        common.stamp_version(tensordict, self.lm)
        return tensordict
