"""Rescoring a sampled reply under the present weights, one draw at a time.

A draw is a sampled token, or the one choice among admissible actions. Acting and rescoring build
their prompts and distributions from the same code, so a draw is rescored as it was made.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm.data.conversation import Conversation
from torchrl_actprm.data.reply import Reply, Thought, Tokens
from torchrl_actprm.lm.chat.encoding import Chat
from torchrl_actprm.lm.engine.logits import entropy_of, log_distribution
from torchrl_actprm.lm.model import LanguageModel
from torchrl_actprm.lm.spans import Sampling, Scores, Span
from torchrl_actprm.modules.limits import forced_tokens


@dataclass(frozen=True)
class Turn:
    """A reply up to its action.

    ``options`` are the admissible actions, if it is to choose. ``forced`` is the start of a
    generated action that must be a call.
    """

    state: Conversation
    prompt: Tokens
    options: Sequence[Tokens]
    thought: Thought | None = None
    lead: Tokens = ()
    forced: Tokens = ()

    @classmethod
    def open(cls, chat: Chat, state: Conversation, *, choose: bool) -> Self:
        if choose and not state.admissible:
            raise ActPRMError("the env lists no admissible actions; use free decoding")
        options = [chat.action_tokens(action) for action in state.admissible] if choose else []
        prompt = chat.prompt(state, action_length=max(map(len, options), default=0))
        return cls(state, prompt, options, lead=chat.no_thought, forced=forced_tokens(chat, state))

    def option_spans(self) -> list[Span]:
        return [Span(self.prompt, self.lead + o, start=len(self.lead)) for o in self.options]


def choice_distribution(log_probs: Sequence[Tensor], temperature: float) -> Tensor:
    """Log-probs over some actions, from those of their tokens."""
    likelihoods = torch.stack([option.sum() for option in log_probs])
    return log_distribution(likelihoods, Sampling(temperature=temperature))


@dataclass(frozen=True, kw_only=True)
class ScoringPlan:
    """The spans that one frame needs from a pass.

    Args:
        written: the sampled tokens of the thought, and of a generated action.
        options: the admissible actions, if one was chosen.
        chosen: which of them.
        temperature: of that choice.
        state: what the critic reads, if it is to.
    """

    written: Sequence[Span] = ()
    options: Sequence[Span] = ()
    chosen: int = 0
    temperature: float = 1.0
    state: Span | None = None

    @property
    def spans(self) -> list[Span]:
        return [*self.written, *self.options, *filter(None, [self.state])]


@dataclass(frozen=True)
class Draws:
    """One value a draw, or none where it wasn't asked for, and the plan's hidden ``state``."""

    log_probs: Tensor
    entropy: Tensor
    kl: Tensor
    state: Tensor | None


def thought_span(chat: Chat, state: Conversation, prompt: Tokens, thought: Thought) -> Span:
    """A thought's sampled tokens, under the distribution that they were drawn from."""
    sampling, allowed = chat.thought_sampling(thought.temperature), chat.allowed(state, thought)
    return Span(prompt + thought.opening, thought.sampled, sampling=sampling, allowed=allowed)


def plan_draws(chat: Chat, state: Conversation, reply: Reply) -> ScoringPlan:
    """The spans of all that the policy drew. A logged action was not drawn, and so has none."""
    turn, written = Turn.open(chat, state, choose=reply.chosen), []
    if (thought := reply.thought) is not None:
        if thought.proposal != "state" or thought.frozen:
            raise ActPRMError(
                "a hindsight thought was not drawn from the policy, so it has no importance "
                "ratio; use state proposals"
            )
        turn = replace(turn, lead=thought.tokens)
        written.append(thought_span(chat, state, turn.prompt, thought))
    if not (reply.action_tokens and reply.log_probs):
        raise ActPRMError("no language model drew this reply; collect with an Agent")
    if reply.chosen:
        return ScoringPlan(
            written=written,
            options=turn.option_spans(),
            chosen=turn.options.index(reply.action_tokens),
            temperature=reply.temperature,
        )
    if reply.action_log_probs:
        sampling = chat.action_sampling(reply.temperature)
        before = turn.prompt + turn.lead + turn.forced
        written.append(Span(before, reply.action_tokens, sampling=sampling))
    return ScoringPlan(written=written)


def _choice(plan: ScoringPlan, scores: Sequence[Scores]) -> Scores:
    """The choice among the options, as if it were one token."""
    own = choice_distribution([score.log_probs for score in scores], plan.temperature)
    choice = Scores(own[plan.chosen, None], scores[0].hidden)
    if scores[0].entropy is not None:
        choice = replace(choice, entropy=entropy_of(own)[None])
    if others := [s.reference_log_probs for s in scores if s.reference_log_probs is not None]:
        other = choice_distribution(others, plan.temperature)
        choice = replace(choice, kl=(own.exp() * (own - other)).sum()[None])
    return choice


def draws_of(plans: Sequence[ScoringPlan], found: Sequence[Scores]) -> list[Draws]:
    """What the scores of the plans' spans say of their draws."""
    scores, nothing, draws = iter(found), torch.zeros(0, device=found[0].log_probs.device), []
    for plan in plans:
        parts = [next(scores) for _ in plan.written]
        if plan.options:
            parts.append(_choice(plan, [next(scores) for _ in plan.options]))
        log_probs, entropies, kls = (
            torch.cat([nothing, *(x for part in parts if (x := getattr(part, name)) is not None)])
            for name in ("log_probs", "entropy", "kl")
        )
        state = None if plan.state is None else next(scores).hidden
        draws.append(Draws(log_probs, entropies, kls, state))
    return draws


def read_draws(lm: LanguageModel, plans: Sequence[ScoringPlan], **options: Any) -> list[Draws]:
    """Carry out the plans, in one pass over one tree. The options are those of the model's call."""
    if not lm.shares_prefixes and len(plans) > 1:  # A plain pass holds all its logits.
        return [draws for plan in plans for draws in read_draws(lm, [plan], **options)]
    spans = [span for plan in plans for span in plan.spans]
    return draws_of(plans, lm(spans, **options)) if spans else []
