"""Our batches in the form that TorchRL's LLM losses read."""

import torch
from tensordict import TensorDictBase
from torch.nn.utils.rnn import pad_sequence
from torchrl.envs import Transform

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm._tensordicts import get_objects
from torchrl_actprm.data.reply import Reply, Tokens
from torchrl_actprm.envs.flags import check_objects
from torchrl_actprm.modules.actor import PADDING, TOKEN_LOG_PROBS, TOKENS
from torchrl_actprm.modules.common import states_to_learn
from torchrl_actprm.modules.ratios import old_log_probs


def _drawn_tokens(reply: Reply) -> Tokens:
    """One token a draw. The first token of a chosen action stands for the whole choice."""
    thought = () if reply.thought is None else reply.thought.sampled
    return thought + reply.action_tokens[: len(reply.action_log_probs)]


class ReplyTokens(Transform):
    """Lays out a batch's replies for TorchRL's ``GRPOLoss``, ``DAPO`` and ``CISPOLoss``.

    Call it on a batch that has an ``advantage``, or make it a replay buffer's transform. It returns
    the turns, flat and without idle frames or faults. Their ``("tokens", "full")`` and
    ``("log_probs", "full")`` have a column for each sampled token, and one for a choice among
    admissible actions, and are padded on the left. ``advantage`` becomes ``[turns, 1, 1]``.

    Examples:
        >>> from torchrl.objectives.llm import GRPOLoss
        >>> from torchrl_actprm.envs import make_env
        >>> from torchrl_actprm.lm import LanguageModel
        >>> from torchrl_actprm.modules import Agent
        >>> from torchrl_actprm.objectives import GroupAdvantage, ReplyTokens
        >>> lm = LanguageModel.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> batch = make_env("babyai:GoToObj", rollouts=2, max_turns=1).rollout(1, Agent(lm))
        >>> turns = ReplyTokens()(GroupAdvantage(rollouts=2)(batch))
        >>> GRPOLoss(Agent(lm))(turns).loss_objective.backward()
    """

    def __init__(self) -> None:
        super().__init__(
            in_keys=["observation", "action", "advantage"],
            out_keys=[TOKENS, TOKEN_LOG_PROBS, "advantage"],
        )

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        check_objects(tensordict, "observation", "action")
        if "advantage" not in tensordict:
            raise ActPRMError("the batch has no 'advantage'; pass it through an estimator first")
        if not (rows := list(states_to_learn(tensordict))):
            raise ActPRMError("the batch has no turn to train on")
        turns = tensordict.reshape(-1)[torch.tensor(rows)]
        tokens = [torch.tensor(_drawn_tokens(reply)) for reply in get_objects(turns, "action")]
        log_probs = [torch.tensor(old.values) for old in old_log_probs(turns)]
        turns[TOKENS] = pad_sequence(tokens, True, PADDING, padding_side="left")
        turns[TOKEN_LOG_PROBS] = pad_sequence(log_probs, True, padding_side="left")
        return turns.set("advantage", turns["advantage"].reshape(-1, 1, 1))
