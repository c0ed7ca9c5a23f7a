"""The value of a state, read off the policy's own backbone."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torch.nn.functional import layer_norm

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm._files import PathLike
from torchrl_actprm._keys import Renamable, renamable
from torchrl_actprm._tensordicts import get_objects
from torchrl_actprm.data.conversation import Conversation
from torchrl_actprm.envs.flags import check_objects
from torchrl_actprm.lm.model import LanguageModel
from torchrl_actprm.lm.spans import Span
from torchrl_actprm.modules import common
from torchrl_actprm.modules.draws import ScoringPlan, read_draws

FORMAT_VERSION = 1
FILE = "critic.safetensors"


class Critic(Renamable, TensorDictModuleBase):
    """A linear value head on the last token of a state's prompt. It starts at 0 everywhere.

    Writes ``state_value`` for ``observation`` and, in a collector's batch, for
    ``("next", "observation")``. That is the real next state at a turn limit or a cut, and it is
    worth 0 after a termination. The values carry no gradient: the losses read the head again, in
    the policy's own pass. They are what TorchRL's estimators take with ``value_network=None``.

    Args:
        lm: the policy's model.

    Attributes:
        head: the critic's own weights. Give them to the optimizer beside the model's.

    Examples:
        >>> lm = LanguageModel.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> Critic(lm)(make_env("babyai:GoToObj").rollout(2))["next", "state_value"].shape
        torch.Size([1, 2, 1])
    """

    def __init__(self, lm: LanguageModel) -> None:
        super().__init__()
        following = [("next", key) for key in ("observation", "terminated", "fault")]
        self.in_keys = ["observation", *following]
        self.out_keys = ["state_value", ("next", "state_value")]
        self.lm = lm
        self.head = nn.Linear(lm.hidden_size, 1, device=lm.model.device)
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)

    def span(self, state: Conversation) -> Span:
        """The span whose hidden state is valued. It adds no token beyond the prompt to a tree."""
        prompt = self.lm.chat.prompt(state)
        return Span(prompt, prompt[-1:])

    def value(self, hidden: Tensor) -> Tensor:
        """The value of that hidden state."""
        hidden = hidden.to(self.head.weight.dtype)
        # At unit length, one learning rate suits models of any width.
        return self.head(layer_norm(hidden, hidden.shape[-1:]) / hidden.shape[-1] ** 0.5)[..., 0]

    @torch.no_grad()
    def assess(
        self, batch: TensorDictBase, replies: Mapping[int, ScoringPlan]
    ) -> dict[int, Tensor]:
        """Write the values and, in the same pass, rescore the draws of these frames."""
        check_objects(batch, "observation")
        states = common.states_to_learn(batch)
        following = {}
        if "next" in batch.keys():  # noqa: SIM118
            ended = batch["next", "terminated"].reshape(-1).tolist()
            after = get_objects(batch, ("next", "observation"))
            following = {row: self.span(after[row]) for row in states if not ended[row]}
        plans = [
            replace(replies.get(r, ScoringPlan()), state=self.span(s)) for r, s in states.items()
        ]
        planned = {plan.state for plan in plans}
        leaves = dict.fromkeys(following.values())
        plans += [ScoringPlan(state=leaf) for leaf in leaves if leaf not in planned]

        found = read_draws(self.lm, plans)
        hidden = [draws.state for draws in found if draws.state is not None]
        numbers = self.value(torch.stack(hidden)).tolist() if hidden else []
        values = {plan.state: number for plan, number in zip(plans, numbers, strict=True)}

        now = {row: [values[plans[index].state]] for index, row in enumerate(states)}
        common.set_numbers(batch, "state_value", now)
        if "next" in batch.keys():  # noqa: SIM118
            then = {row: [values[span]] for row, span in following.items()}
            common.set_numbers(batch, ("next", "state_value"), then)
        return {row: found[index].log_probs for index, row in enumerate(states) if row in replies}

    @renamable
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        self.assess(tensordict, {})
        return tensordict

    def save(self, folder: PathLike) -> None:
        """Write the head into a model's folder."""
        Path(folder).mkdir(parents=True, exist_ok=True)
        metadata = {"format_version": str(FORMAT_VERSION)}
        save_file(self.head.state_dict(), Path(folder) / FILE, metadata)

    def load(self, folder: PathLike) -> None:
        """Take the head that :meth:`save` wrote."""
        path = Path(folder) / FILE
        try:
            with safe_open(path, "pt") as file:
                if (file.metadata() or {}).get("format_version") != str(FORMAT_VERSION):
                    raise ActPRMError(f"{path} has an unknown format; upgrade torchrl_actprm")
                self.head.load_state_dict({key: file.get_tensor(key) for key in ("weight", "bias")})
        except (OSError, SafetensorError, RuntimeError) as error:
            raise ActPRMError(f"{path} holds no critic for this model ({error})") from error
