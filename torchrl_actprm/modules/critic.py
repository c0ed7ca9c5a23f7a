"""The value of a state, read off the policy's own backbone."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torch.nn.functional import layer_norm

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm._files import PathLike
from torchrl_actprm._keys import Renamable
from torchrl_actprm._tensordicts import get_objects
from torchrl_actprm.data.conversation import Conversation
from torchrl_actprm.envs.flags import check_objects, is_in_play
from torchrl_actprm.lm.model import LanguageModel
from torchrl_actprm.lm.spans import Span
from torchrl_actprm.modules.draws import Draws, ScoringPlan, read_draws

FORMAT_VERSION = 1
FILE = "critic.safetensors"


class _OutsideVmap(torch.autograd.Function):
    """Calls a function on a whole tensor, even under ``vmap``, where a transformer cannot run."""

    @staticmethod
    def forward(tensor: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        return function(tensor)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """There is no backward pass to prepare."""

    @staticmethod
    def vmap(
        info: Any, in_dims: Any, tensor: Tensor, function: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, int]:
        return function(tensor.movedim(in_dims[0], 0)), 0


def _flatten(nested: Any) -> list[Any]:
    return [x for item in nested for x in _flatten(item)] if isinstance(nested, list) else [nested]


class Critic(Renamable, TensorDictModuleBase):
    """A linear value head on the last token of a state's prompt. It starts at 0 everywhere.

    It is a ``value_network`` for TorchRL's estimators. It reads ``observation`` and ``terminated``,
    and writes ``state_value``, which is 0 after a termination. Called on a collector's batch, it
    does the same under ``"next"``, where a turn limit or a cut leaves the real next state. Each
    distinct state is valued once. The values carry no gradient: the losses read the head again, in
    the policy's own pass.

    Args:
        lm: the policy's model.

    Attributes:
        head: the critic's own weights. Give them to the optimizer beside the model's.

    Examples:
        >>> from torchrl.objectives.value import GAE
        >>> from torchrl_actprm.envs import make_env
        >>> from torchrl_actprm.lm import LanguageModel
        >>> from torchrl_actprm.modules import Critic
        >>> lm = LanguageModel.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> advantage = GAE(gamma=0.9, lmbda=0.9, value_network=Critic(lm))
        >>> advantage(make_env("babyai:GoToObj").rollout(2))["next", "state_value"].shape
        torch.Size([1, 2, 1])
    """

    def __init__(self, lm: LanguageModel) -> None:
        super().__init__()
        self.in_keys = ["observation", "terminated"]
        self.out_keys = ["state_value"]
        self.lm = lm
        self.head = nn.Linear(lm.hidden_size, 1, device=lm.model.device)
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Of the head alone. An estimator would otherwise unfreeze the model's frozen weights."""
        self.head.requires_grad_(requires_grad)
        return self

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
    def _values(
        self, states: Sequence[Conversation], terminated: Tensor, plans: Sequence[ScoringPlan] = ()
    ) -> tuple[Tensor, list[Draws]]:
        """Values in the shape of ``terminated``, and the draws of the plans, from one pass."""
        spans = [
            self.span(state) if is_in_play(state) and not ended else None
            for state, ended in zip(states, terminated.flatten().tolist(), strict=True)
        ]
        distinct = list(dict.fromkeys(filter(None, spans)))
        found = read_draws(self.lm, [*plans, *(ScoringPlan(state=span) for span in distinct)])
        hidden = [draws.state for draws in found if draws.state is not None]
        numbers = self.value(torch.stack(hidden)).tolist() if hidden else []
        by_span: dict[Span | None, float] = dict(zip(distinct, numbers, strict=True))
        values = torch.tensor([by_span.get(span, 0.0) for span in spans], device=terminated.device)
        return values.view(terminated.shape), found[: len(plans)]

    def value_batch(self, batch: TensorDictBase, plans: Sequence[ScoringPlan] = ()) -> list[Draws]:
        """Write the values of the states and the next states, and score the plans in that pass."""
        check_objects(batch, "observation")
        states = get_objects(batch, "observation") + get_objects(batch, ("next", "observation"))
        ended = batch["next", "terminated"]
        values, draws = self._values(states, torch.stack([torch.zeros_like(ended), ended]), plans)
        batch["state_value"], batch["next", "state_value"] = values
        return draws

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        keys = self.tensor_keys
        if ("next", keys.observation) in tensordict:
            self.value_batch(view := self.with_default_keys(tensordict))
            tensordict.set(("next", keys.state_value), view["next", "state_value"])
            return tensordict.set(keys.state_value, view["state_value"])
        check_objects(tensordict, keys.observation)
        # An estimator stacks the states and the next states, and maps over the two. The objects
        # of both arrive here together, so they are nested deeper than the batch size says.
        states = _flatten(tensordict.get(keys.observation).tolist())
        ended = tensordict.get(keys.terminated, torch.zeros(*tensordict.shape, 1, dtype=torch.bool))
        values = _OutsideVmap.apply(ended, lambda whole: self._values(states, whole)[0])
        return tensordict.set(keys.state_value, values)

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
