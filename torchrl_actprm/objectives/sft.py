"""Cloning, on a packed tree."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor

from torchrl_actprm._errors import ActPRMError, check_range
from torchrl_actprm._tensordicts import get_objects
from torchrl_actprm.envs.flags import check_objects
from torchrl_actprm.lm.model import LanguageModel
from torchrl_actprm.lm.spans import Scores, Span
from torchrl_actprm.modules.common import states_in_play
from torchrl_actprm.objectives.base import TreeLoss


def _loss(scores: Sequence[Scores], weights: Sequence[float]) -> Tensor:
    terms = zip(scores, weights, strict=True)
    return -torch.stack([weight * score.log_probs.sum() for score, weight in terms]).sum()


class SFTLoss(TreeLoss):
    """``-log p`` of each turn's thought and action, summed over tokens and averaged over turns.

    Calling the module returns ``loss_sft``. :meth:`backward` gives the same gradient in bounded
    memory.

    Args:
        lm: the model.
        think: whether thoughts are trained. A turn that has none then trains only its action,
            after an empty thought. If not, the reply is that of ``Agent(think=False)``.
        thought_dropout: the share of each turn's weight that trains its action after an empty
            thought. Give the model's chat ``optional_thoughts``, so that it can act that way.

    Examples:
        >>> from torchrl_actprm.data import Episode, Message
        >>> from torchrl_actprm.envs import LogReplayEnv
        >>> from torchrl_actprm.lm import LanguageModel
        >>> from torchrl_actprm.modules import LoggedPolicy
        >>> from torchrl_actprm.objectives import SFTLoss
        >>> lm = LanguageModel.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> log = Episode((Message("user", "Hello?"), Message("assistant", "Hi.", thought="Hm.")))
        >>> batch = LogReplayEnv([log], thoughts=True).rollout(1, LoggedPolicy())
        >>> SFTLoss(lm)(batch)["loss_sft"].backward()
    """

    @dataclass
    class _AcceptedKeys:
        """The entries that the loss reads. Rename them with ``set_keys``."""

        observation: NestedKey = "observation"
        action: NestedKey = "action"

    default_keys = _AcceptedKeys
    out_keys = ["loss_sft"]  # noqa: RUF012

    def __init__(
        self, lm: LanguageModel, *, think: bool = True, thought_dropout: float = 0.0
    ) -> None:
        super().__init__(lm, None, kl_coeff=0, critic_coeff=0)
        check_range("thought_dropout", thought_dropout, 0, 1)
        self.think, self.thought_dropout = think, thought_dropout

    @property
    def in_keys(self) -> list[NestedKey]:
        return list(vars(self.tensor_keys).values())

    def spans(self, batch: TensorDictBase, *, thoughts: bool = True) -> list[Span]:
        """What is trained for each turn, with its thought or as if it had none."""
        check_objects(batch, *self.in_keys)
        chat, replies, spans = self.lm.chat, get_objects(batch, self.tensor_keys.action), []
        for row, state in states_in_play(batch, self.tensor_keys.observation).items():
            thought = replies[row].message.thought if self.think and thoughts else None
            lead = chat.thought_tokens(thought or "") if self.think else chat.no_thought
            tokens = lead + chat.action_tokens(replies[row].message)
            room = len(chat.empty_thought) + chat.context.thought_tokens
            prompt = chat.prompt(state, action_length=len(tokens) - room)
            spans.append(Span(prompt, tokens, start=len(lead) if self.think and not thought else 0))
        if not spans:
            raise ActPRMError("the batch has no turn to train on")
        return spans

    def _weighted(self, batch: TensorDictBase) -> tuple[list[Span], list[float]]:
        spans = self.spans(batch)
        weights = [(1 - self.thought_dropout) / len(spans)] * len(spans)
        if not self.thought_dropout:
            return spans, weights
        dropped = self.spans(batch, thoughts=False)
        return spans + dropped, weights + [self.thought_dropout / len(spans)] * len(spans)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        spans, weights = self._weighted(tensordict)
        return TensorDict({"loss_sft": _loss(self.lm(spans), weights)})

    def backward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Add the batch's gradient to the model, a part at a time, and return the loss."""
        spans, weights = self._weighted(tensordict)
        total = torch.zeros((), device=self.lm.model.device)

        def part(indices: list[int], scores: list[Scores]) -> Tensor:
            total.add_((loss := _loss(scores, [weights[index] for index in indices])).detach())
            return loss

        self.lm.backward([[span] for span in spans], part)
        return TensorDict({"loss_sft": total})
