"""Scoring each step's candidate thoughts, and picking the best."""

import math
from dataclasses import replace
from typing import Literal

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase

from torchrl_actprm._errors import ActPRMError, check_choice, check_range
from torchrl_actprm._keys import Renamable, renamable
from torchrl_actprm._tensordicts import get_objects
from torchrl_actprm.data.conversation import Conversation, Message
from torchrl_actprm.data.reply import NO_THOUGHT, Candidates, Reply, Thought
from torchrl_actprm.lm.model import LanguageModel
from torchrl_actprm.modules import common
from torchrl_actprm.modules.rewards import ActionLikelihood, JointLikelihood, ThoughtReward

Penalize = Literal["log", "reward"]
_MAX_LOG_REWARD = 80  # Its exponential still fits a float32.


class ActionScorer(Renamable, TensorDictModuleBase):
    """Scores each candidate in natural order (state, thought, action), and picks the best.

    Reads ``observation``, ``logged_action`` and ``candidates``. Writes, as ``[..., G]``:

    - ``candidate_log_reward``: the log of each reward, before any penalty;
    - ``candidate_penalty``: ``length_penalty`` times the thought's share of the longest length;
    - ``candidate_reward``: each reward after the penalty;

    and one a row:

    - ``no_thought_log_reward``: the same score after an empty thought;
    - ``action``: the logged action with the best thought, which is candidate number ``chosen``;
    - ``chosen_reward``: its reward after the penalty, which a replay env passes on;
    - ``action_log_prob``: the log-prob of that thought under its proposal.

    A candidate that came as text is encoded for ``lm``, and written back to ``candidates``.

    Args:
        lm: the model in training.
        reward: what thoughts are ranked by. By default, ``ActionLikelihood(lm)``.
        length_penalty: what a thought of the greatest allowed length loses.
        penalize: whether that comes off the ``"log"`` of the reward, as ``em`` weights take it, or
            off the ``"reward"``, as the other rules do.
        keep_best: if not, the first candidate is chosen whatever its score, as a control.

    Examples:
        >>> from tensordict.nn import TensorDictSequential
        >>> from torchrl_actprm.data import Episode, Message
        >>> from torchrl_actprm.envs import LogReplayEnv
        >>> from torchrl_actprm.lm import LanguageModel
        >>> from torchrl_actprm.modules import ActionScorer, ThoughtSampler
        >>> lm = LanguageModel.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> policy = TensorDictSequential(ThoughtSampler(lm, num_thoughts=2), ActionScorer(lm))
        >>> log = Episode((Message("user", "Hello?"), Message("assistant", "Hi.")))
        >>> LogReplayEnv([log]).rollout(1, policy)["candidate_log_reward"].shape
        torch.Size([1, 1, 2])
    """

    def __init__(
        self,
        lm: LanguageModel,
        *,
        reward: ThoughtReward | None = None,
        length_penalty: float = 0.0,
        penalize: Penalize = "log",
        keep_best: bool = True,
    ) -> None:
        super().__init__()
        if not isinstance(reward, ThoughtReward | None):
            raise ActPRMError(
                f"reward must be a ThoughtReward, such as ActionLikelihood(lm), not {reward!r}"
            )
        check_choice("penalize", penalize, Penalize)
        check_range("length_penalty", length_penalty, 0)
        self.in_keys = ["observation", "logged_action", "candidates"]
        self.out_keys = [
            "candidate_log_reward",
            "candidate_penalty",
            "candidate_reward",
            "no_thought_log_reward",
            "chosen",
            "chosen_reward",
            "action",
            "action_log_prob",
            "candidates",
        ]
        self.lm, self.reward = lm, ActionLikelihood(lm) if reward is None else reward
        self.length_penalty, self.penalize, self.keep_best = length_penalty, penalize, keep_best

    def _log_rewards(self, steps: list[tuple[Conversation, Thought, Message]]) -> list[float]:
        if not steps:
            return []
        reward = self.reward
        states, thoughts, actions = map(list, zip(*steps, strict=True))
        if getattr(reward, "lm", None) is not self.lm:  # Tokens mean nothing to another model.
            thoughts = [
                replace(z, opening=(), sampled=(), closing=(), log_probs=()) for z in thoughts
            ]
        found = [float(value) for value in reward.log_rewards(states, thoughts, actions)]
        if len(found) != len(steps):
            name = type(reward).__name__
            raise ActPRMError(f"{name} gave {len(found)} log-rewards for {len(steps)} thoughts")
        own = isinstance(reward, ActionLikelihood | JointLikelihood)
        if not (own or all(-math.inf < value <= _MAX_LOG_REWARD for value in found)):
            name = type(reward).__name__
            raise ActPRMError(f"{name} must give finite log-rewards of at most {_MAX_LOG_REWARD}")
        return found

    def _penalised(self, log_reward: float, penalty: float) -> tuple[float, float]:
        """The penalised reward, and what breaks ties between rewards that underflow."""
        if self.penalize == "log":
            return math.exp(log_reward - penalty), log_reward - penalty
        return math.exp(log_reward) - penalty, log_reward

    @renamable
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        chat = self.lm.chat
        states = common.states_in_play(tensordict)
        actions = get_objects(tensordict, "logged_action")
        groups = [group.thoughts for group in get_objects(tensordict, "candidates")]
        tokens = {row: chat.action_tokens(actions[row]) for row in states}
        for row in states:
            groups[row] = tuple(map(chat.encode_thought, groups[row]))
        steps = [(s, z, actions[r]) for r, s in states.items() for z in (*groups[r], NO_THOUGHT)]
        scores = iter(self._log_rewards(steps))

        log_rewards, penalties, baselines, chosen, rewards, replies = {}, {}, {}, {}, {}, {}
        candidate_rewards = {}
        per_token = self.length_penalty / chat.context.thought_tokens
        for row in states:
            log_rewards[row] = [next(scores) for _ in groups[row]]
            baselines[row] = [next(scores)]
            penalties[row] = [per_token * len(thought.sampled) for thought in groups[row]]
            ranked = list(map(self._penalised, log_rewards[row], penalties[row]))
            best = ranked.index(max(ranked)) if self.keep_best else 0
            candidate_rewards[row] = [reward for reward, _ in ranked]
            chosen[row], rewards[row], thought = [best], [ranked[best][0]], groups[row][best]
            drawn_by = thought.drawn_by if thought.proposal == "state" else None
            message = actions[row].action(thought=thought.text)
            replies[row] = Reply(
                message, thought=thought, action_tokens=tokens[row], drawn_by=drawn_by
            )

        common.set_numbers(tensordict, "candidate_log_reward", log_rewards, width=len(groups[0]))
        common.set_numbers(tensordict, "candidate_penalty", penalties, width=len(groups[0]))
        common.set_numbers(tensordict, "candidate_reward", candidate_rewards, width=len(groups[0]))
        common.set_numbers(tensordict, "no_thought_log_reward", baselines)
        common.set_numbers(tensordict, "chosen", chosen, dtype=torch.int64)
        common.set_numbers(tensordict, "chosen_reward", rewards)
        common.set_replies(tensordict, replies)
        common.set_objects(tensordict, "candidates", dict(enumerate(map(Candidates, groups))), None)
        return tensordict
