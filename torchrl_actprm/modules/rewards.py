"""Thought rewards: how well a thought explains a logged action."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import nn

from torchrl_actprm.data.conversation import Conversation, Message
from torchrl_actprm.data.reply import Thought
from torchrl_actprm.data.worked_examples import WorkedExample, read_examples
from torchrl_actprm.lm.model import LanguageModel
from torchrl_actprm.lm.spans import Span


class ThoughtReward(nn.Module, ABC):
    """What an :class:`ActionScorer` ranks thoughts by. To make your own, write :meth:`log_rewards`.

    Examples:
        >>> from torchrl_actprm.lm import LanguageModel
        >>> from torchrl_actprm.modules import ActionScorer, ThoughtReward
        >>> class Brevity(ThoughtReward):
        ...     def log_rewards(self, states, thoughts, actions):
        ...         return [-0.1 * len(thought.text.split()) for thought in thoughts]
        >>> lm = LanguageModel.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> scorer = ActionScorer(lm, reward=Brevity())
    """

    @abstractmethod
    def log_rewards(
        self,
        states: Sequence[Conversation],
        thoughts: Sequence[Thought],
        actions: Sequence[Message],
    ) -> Sequence[float]:
        """The log of each thought's reward. Higher is better.

        The arguments are equally long: a step's state and action are repeated for each of its
        thoughts. Its last thought is an empty one, which gives the no-thought score.
        """


class ModelReward(ThoughtReward):
    """A reward from a language model's log-probs. It takes tokens only from that model."""

    def __init__(self, lm: LanguageModel, *, frozen: bool = False) -> None:
        super().__init__()
        self.lm, self.frozen = lm, frozen
        if frozen:
            lm.keep_base()


class ActionLikelihood(ModelReward):
    """``p(x | s, z)``: how likely the thought makes the logged action.

    Args:
        lm: the model that scores.
        per_token: whether to take the mean log-prob of the action's tokens, and not their sum.
        frozen: whether its base model scores, and not the policy.

    Examples:
        >>> from torchrl_actprm.data import Conversation, Message, Thought
        >>> from torchrl_actprm.lm import LanguageModel
        >>> from torchrl_actprm.modules import ActionLikelihood
        >>> lm = LanguageModel.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> state, action = Conversation((Message("user", "Hello?"),)), Message("assistant", "Hi.")
        >>> ActionLikelihood(lm).log_rewards([state], [Thought(text="Greet.")], [action])[0] < 0
        True
    """

    def __init__(self, lm: LanguageModel, *, per_token: bool = True, frozen: bool = False) -> None:
        super().__init__(lm, frozen=frozen)
        self.per_token = per_token

    def log_rewards(
        self,
        states: Sequence[Conversation],
        thoughts: Sequence[Thought],
        actions: Sequence[Message],
    ) -> Sequence[float]:
        chat, spans = self.lm.chat, []
        encoded = {action: chat.action_tokens(action) for action in set(actions)}
        for state, thought, action in zip(states, thoughts, actions, strict=True):
            lead, tokens = chat.encode_thought(thought).tokens, encoded[action]
            prompt = chat.prompt(state, action_length=len(tokens))
            spans.append(Span(prompt, lead + tokens, start=len(lead)))
        reduce = torch.mean if self.per_token else torch.sum
        return [float(reduce(scores)) for scores in self.lm.score(spans, frozen=self.frozen)]


class JointLikelihood(ModelReward):
    """``p(z, x | s)``: how likely the thought is, and then the action, after the worked examples.

    A hindsight thought has seen the action, so ``p(x | s, z)`` alone rewards any thought that ends
    in it. The thought's own likelihood is what catches a false step on the way there.

    The log-reward is the mean over the tokens of both, because their sum favours a short thought
    that would fit anywhere. The empty thought gets the mean over the action's tokens.

    Args:
        lm: the model that scores.
        examples: shown as earlier turns. By default, the generic ones.
        frozen: whether its base model scores, and not the policy.

    Examples:
        >>> from torchrl_actprm.data import read_examples
        >>> from torchrl_actprm.lm import LanguageModel
        >>> from torchrl_actprm.modules import ActionScorer, JointLikelihood
        >>> lm = LanguageModel.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> scorer = ActionScorer(lm, reward=JointLikelihood(lm, examples=read_examples("lookup")))
    """

    def __init__(
        self,
        lm: LanguageModel,
        *,
        examples: Sequence[WorkedExample] | None = None,
        frozen: bool = False,
    ) -> None:
        super().__init__(lm, frozen=frozen)
        self.examples = read_examples() if examples is None else tuple(examples)

    def log_rewards(
        self,
        states: Sequence[Conversation],
        thoughts: Sequence[Thought],
        actions: Sequence[Message],
    ) -> Sequence[float]:
        chat, spans = self.lm.chat, []
        encoded = {action: chat.action_tokens(action) for action in set(actions)}
        for state, thought, action in zip(states, thoughts, actions, strict=True):
            thought, tokens = chat.encode_thought(thought), encoded[action]
            prompt = chat.prompt(state, action_length=len(tokens), examples=self.examples)
            start = len(thought.opening if thought.text else thought.tokens)
            spans.append(Span(prompt, thought.tokens + tokens, start=start))
        scores = self.lm.score(spans, frozen=self.frozen, cache="joint")
        return [float(each.mean()) for each in scores]
