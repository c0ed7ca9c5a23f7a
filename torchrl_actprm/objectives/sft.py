"""Cloning, on a packed tree."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm._tensordicts import get_objects
from torchrl_actprm.envs.flags import check_objects
from torchrl_actprm.lm.model import LanguageModel
from torchrl_actprm.lm.spans import Scores, Span
from torchrl_actprm.modules.common import states_in_play
from torchrl_actprm.objectives.base import TreeLoss


def _sum(scores: Sequence[Scores]) -> Tensor:
    return -torch.cat([score.log_probs for score in scores]).sum()


class SFTLoss(TreeLoss):
    """``-log p`` of each turn's thought and action, summed over tokens and averaged over turns.

    Calling the module returns ``loss_sft``. :meth:`backward` gives the same gradient in bounded
    memory.

    Args:
        lm: the model.
        think: whether thoughts are trained. A turn that has none then trains only its action,
            after an empty thought. If not, the reply is that of ``Agent(think=False)``.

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

    def __init__(self, lm: LanguageModel, *, think: bool = True) -> None:
        super().__init__(lm, None, kl_coeff=0, critic_coeff=0)
        self.think = think

    @property
    def in_keys(self) -> list[NestedKey]:
        return list(vars(self.tensor_keys).values())

    def spans(self, batch: TensorDictBase) -> list[Span]:
        """What is trained, for each turn."""
        check_objects(batch, *self.in_keys)
        chat, replies, spans = self.lm.chat, get_objects(batch, self.tensor_keys.action), []
        for row, state in states_in_play(batch, self.tensor_keys.observation).items():
            thought = replies[row].message.thought if self.think else None
            lead = chat.thought_tokens(thought or "") if self.think else chat.no_thought
            tokens = lead + chat.action_tokens(replies[row].message)
            room = len(chat.empty_thought) + chat.context.thought_tokens
            prompt = chat.prompt(state, action_length=len(tokens) - room)
            spans.append(Span(prompt, tokens, start=len(lead) if self.think and not thought else 0))
        if not spans:
            raise ActPRMError("the batch has no turn to train on")
        return spans

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        spans = self.spans(tensordict)
        return TensorDict({"loss_sft": _sum(self.lm(spans)) / len(spans)})

    def backward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Add the batch's gradient to the model, a part at a time, and return the loss."""
        spans = self.spans(tensordict)
        total = torch.zeros((), device=self.lm.model.device)

        def part(indices: list[int], scores: list[Scores]) -> Tensor:
            total.add_((loss := _sum(scores) / len(spans)).detach())
            return loss

        self.lm.backward([[span] for span in spans], part)
        return TensorDict({"loss_sft": total})
