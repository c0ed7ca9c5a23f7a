"""The Act-PRM loss: weighted likelihood of thoughts and logged actions, on a packed tree."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor

from torchrl_actprm._choices import Views
from torchrl_actprm._errors import ActPRMError, check_choice, check_range
from torchrl_actprm._tensordicts import get_objects
from torchrl_actprm.data.conversation import Conversation, Message
from torchrl_actprm.data.reply import NO_THOUGHT, Thought, Tokens, View
from torchrl_actprm.data.worked_examples import WorkedExample, read_examples
from torchrl_actprm.envs.flags import check_objects, is_in_play
from torchrl_actprm.lm.model import LanguageModel
from torchrl_actprm.lm.spans import Scores, Span
from torchrl_actprm.modules.common import weights_checksum
from torchrl_actprm.modules.critic import Critic
from torchrl_actprm.modules.draws import thought_span
from torchrl_actprm.objectives.base import TreeLoss


@dataclass(frozen=True)
class _CandidateTerm:
    """One candidate in one view, with weights that are already normalised."""

    span: Span
    thought: Thought
    rescoring: Span | None
    thought_weight: float
    action_weight: float
    share: float
    value: "_ValueTerm | None" = None

    @property
    def spans(self) -> list[Span]:
        valued = None if self.value is None else self.value.span
        return [span for span in (self.span, self.rescoring, valued) if span is not None]


@dataclass(frozen=True)
class _ValueTerm:
    """A step's state, and what the critic should say of it."""

    span: Span
    target: float
    share: float


class ActPRMLoss(TreeLoss):
    """``-sum(weight * log p) / logged steps``, over the tokens of every candidate.

    Sampled tokens take the ``thought_weight``. The delimiters and the logged action take the
    ``action_weight``. A thought that came as text is encoded here, and if that text is empty, only
    the action is trained. Calling the module returns ``loss_actprm``, ``loss_kl`` and
    ``loss_critic``, with one graph for the whole batch. :meth:`backward` gives the same gradient in
    bounded memory.

    Args:
        lm: the model.
        view: ``"state"`` trains ``log p(z, x | s)``, ``"hindsight"`` trains ``log p(z | s, x)``,
            and ``"both"`` their sum.
        examples: the worked examples of the hindsight prompt. Give the same ones as to the
            sampler. By default, the generic ones.
        kl_coeff: weighs the exact KL to the base model, summed over a thought's sampled tokens and
            averaged over candidates.
        max_ratio: if given, each sampled token is also weighed by its importance ratio, capped
            here. That applies only to thoughts that the policy drew, at temperature 1, in the view
            being trained. The ratio is exactly 1 until the weights change.
        critic: if given, it is trained on ``value_target``, in the same pass.
        critic_coeff: weighs its squared error.
        thought_dropout: the share of each step's weight that trains its action after an empty
            thought. The loss is the mean over dropping thoughts at this rate, so nothing is
            drawn. Above 0, the model needs ``optional_thoughts=True``.

    Examples:
        >>> from tensordict.nn import TensorDictSequential
        >>> from torchrl_actprm.data import Episode, Message
        >>> from torchrl_actprm.envs import LogReplayEnv
        >>> from torchrl_actprm.lm import LanguageModel
        >>> from torchrl_actprm.modules import ActionScorer, ThoughtSampler
        >>> from torchrl_actprm.objectives import ActPRMLoss, BanditWeights
        >>> lm = LanguageModel.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> policy = TensorDictSequential(ThoughtSampler(lm, num_thoughts=2), ActionScorer(lm))
        >>> log = Episode((Message("user", "Hello?"), Message("assistant", "Hi.")))
        >>> batch = BanditWeights()(LogReplayEnv([log]).rollout(1, policy))
        >>> ActPRMLoss(lm)(batch)["loss_actprm"].backward()
    """

    @dataclass
    class _AcceptedKeys:
        """The entries that the loss reads. Rename them with ``set_keys``."""

        observation: NestedKey = "observation"
        logged_action: NestedKey = "logged_action"
        candidates: NestedKey = "candidates"
        thought_weight: NestedKey = "thought_weight"
        action_weight: NestedKey = "action_weight"
        share: NestedKey = "share"
        value_target: NestedKey = "value_target"

    default_keys = _AcceptedKeys
    out_keys = ["loss_actprm", "loss_kl", "loss_critic"]  # noqa: RUF012

    def __init__(
        self,
        lm: LanguageModel,
        *,
        view: Views = "state",
        examples: Sequence[WorkedExample] | None = None,
        kl_coeff: float = 0.0,
        max_ratio: float | None = None,
        critic: Critic | None = None,
        critic_coeff: float = 0.5,
        thought_dropout: float = 0.0,
    ) -> None:
        super().__init__(lm, critic, kl_coeff=kl_coeff, critic_coeff=critic_coeff)
        check_choice("view", view, Views)
        check_range("max_ratio", max_ratio, 1)
        check_range("thought_dropout", thought_dropout, 0, 1)
        if thought_dropout and view == "hindsight":
            raise ActPRMError("thought_dropout needs the state view, which trains the action")
        if thought_dropout and not lm.chat.no_thought:
            raise ActPRMError("thought_dropout needs a LanguageModel with optional_thoughts=True")
        self.view, self.max_ratio, self.thought_dropout = view, max_ratio, thought_dropout
        self.examples = read_examples() if examples is None else tuple(examples)
        if kl_coeff > 0:
            lm.keep_base()

    @property
    def in_keys(self) -> list[NestedKey]:
        keys = vars(self.tensor_keys).items()
        return [key for name, key in keys if name != "value_target" or self.critic is not None]

    def _views(self, state: Conversation, action: Message) -> Iterator[tuple[View, Tokens, Tokens]]:
        """Each trained view, with what comes before and after a thought in it."""
        chat = self.lm.chat
        if self.view != "hindsight":
            tokens = chat.action_tokens(action)
            yield "state", chat.prompt(state, action_length=len(tokens)), tokens
        if self.view != "state":
            yield "hindsight", chat.hindsight_prompt(state, action, self.examples), ()

    def _terms(self, batch: TensorDictBase) -> list[_CandidateTerm]:
        keys = self.tensor_keys
        check_objects(batch, keys.observation, keys.logged_action, keys.candidates)
        states = get_objects(batch, keys.observation)
        actions = get_objects(batch, keys.logged_action)
        groups = get_objects(batch, keys.candidates)
        rows = [row for row, state in enumerate(states) if is_in_play(state)]
        if not rows:
            raise ActPRMError("the batch has no logged step to train on")
        if batch.get("rho", None) is not None and (self.view != "state" or self.max_ratio):
            raise ActPRMError("V-trace's weights hold a ratio already, and fit the state view only")
        names = (keys.thought_weight, keys.action_weight, keys.share)
        weights = torch.stack([batch[name] for name in names], -1).reshape(len(states), -1, 3)[rows]
        if not weights.isfinite().all() or (weights[..., 1:] < 0).any():
            raise ActPRMError("weights must be finite, and only a thought's may be negative")
        weights = weights.double() / weights[..., 2].double().sum()
        weights[..., :2] *= 1 - self.thought_dropout
        terms, checksum = [], weights_checksum(self.lm)
        for row, group_weights in zip(rows, weights.tolist(), strict=True):
            share = sum(weight[2] for weight in group_weights)
            weighted = [
                (thought, weight)
                for thought, weight in zip(groups[row].thoughts, group_weights, strict=True)
                if weight[0] or weight[1] or self.kl_coeff or self.critic is not None
            ]
            if self.thought_dropout:
                weighted.append((NO_THOUGHT, [0.0, self.thought_dropout * share, 0.0]))
            encoded = [(self.lm.chat.encode_thought(thought), w) for thought, w in weighted]
            own = [
                _CandidateTerm(
                    self._trained(states[row], prompt, z, after),
                    z,
                    None
                    if z.drawn_by == checksum
                    else self._rescoring(states[row], view, prompt, z),
                    *weight,
                )
                for view, prompt, after in self._views(states[row], actions[row])
                for z, weight in encoded
                if z.sampled or after
            ]
            if self.critic is not None:
                target = float(batch[keys.value_target].reshape(-1)[row])
                own[0] = replace(
                    own[0], value=_ValueTerm(self.critic.span(states[row]), target, share)
                )
            terms += own
        return terms

    def _trained(
        self, state: Conversation, prompt: Tokens, thought: Thought, after: Tokens
    ) -> Span:
        """The thought and what follows it. Quotes are scored as they were drawn: among quotes."""
        if not thought.sampled:
            return Span(prompt, thought.tokens + after, start=len(thought.tokens))
        allowed = ((),) * len(thought.opening) + self.lm.chat.allowed(state, thought)
        return Span(prompt, thought.tokens + after, allowed=allowed)

    def _rescoring(
        self, state: Conversation, view: View, prompt: Tokens, thought: Thought
    ) -> Span | None:
        """The span that gives a thought's importance ratios, if it has any in this view."""
        has_ratio = thought.proposal == view and not thought.frozen and thought.temperature == 1
        if self.max_ratio is None or not has_ratio or not thought.log_probs:
            return None
        if view == "state" and prompt != self.lm.chat.prompt(state):
            return None  # A long action shortened the prompt since sampling.
        return thought_span(self.lm.chat, state, prompt, thought)

    def _losses(self, terms: Sequence[_CandidateTerm], scores: Iterator[Scores]) -> Tensor:
        likelihood = kl = error = torch.zeros((), device=self.lm.model.device)
        for term in terms:
            score, start = next(scores), len(term.thought.opening)
            sampled = slice(start, start + len(term.thought.sampled))
            weights = torch.full_like(score.log_probs, term.action_weight)
            weights[sampled] = term.thought_weight
            if term.rescoring is not None:
                log_ratio = next(scores).log_probs.detach() - weights.new_tensor(
                    term.thought.log_probs
                )
                weights[sampled] *= log_ratio.exp().clamp(max=self.max_ratio)
            likelihood = likelihood + (weights * score.log_probs).sum()
            if score.kl is not None:
                kl = kl + term.share * score.kl[sampled].sum()
            if self.critic is not None and (value := term.value) is not None:
                missed = self.critic.value(next(scores).hidden) - value.target
                error = error + value.share * missed**2
        return torch.stack([-likelihood, self.kl_coeff * kl, self.critic_coeff * error])

    def _output(self, losses: Tensor) -> TensorDictBase:
        return TensorDict(dict(zip(self.out_keys, losses, strict=True)))

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        terms = self._terms(tensordict)
        scores = self.lm([span for term in terms for span in term.spans], kl=self.kl_coeff > 0)
        losses = self._losses(terms, iter(scores))
        if not terms:  # Every weight is 0, and so is the gradient.
            losses = losses + 0 * self.lm.trainable_parameters()[0].sum()
        return self._output(losses)

    def backward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Add the batch's gradient to the model, a part at a time, and return the losses."""
        terms = self._terms(tensordict)
        total = torch.zeros(len(self.out_keys), device=self.lm.model.device)

        def part(indices: list[int], scores: list[Scores]) -> Tensor:
            losses = self._losses([terms[index] for index in indices], iter(scores))
            total.add_(losses.detach())
            return losses.sum()

        self.lm.backward([term.spans for term in terms], part, kl=self.kl_coeff > 0)
        return self._output(total)
