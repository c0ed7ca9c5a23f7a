"""The proposer, the reward and the other models that a stage's settings name."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch

from torchrl_actprm._errors import ActPRMError, at
from torchrl_actprm.data.conversation import Conversation, Episode, Message
from torchrl_actprm.data.reply import Thought
from torchrl_actprm.data.worked_examples import read_examples
from torchrl_actprm.evidence import EvidenceModel
from torchrl_actprm.lm import LanguageModel, folders
from torchrl_actprm.modules import (
    ActionLikelihood,
    EndpointTeacher,
    JointLikelihood,
    ModelTeacher,
    Proposer,
    QuoteProposer,
    ThoughtReward,
    ThoughtSampler,
)
from torchrl_actprm.settings.relabel import Quotes, RelabelSettings, ServedTeacher
from torchrl_actprm.settings.thoughts import HindsightProposal, Scoring, StateProposal


def load_frozen(name: str, student: LanguageModel, history: int | None = None) -> LanguageModel:
    """A model that sees what the student sees, but for past thoughts, stored as it is."""
    limit = min(student.chat.max_tokens, folders.load_chat(name).max_tokens)
    context = replace(student.chat.context, keep_thoughts=False, max_tokens=limit)
    return LanguageModel.from_pretrained(
        name,
        context=context if history is None else replace(context, history=history),
        device=student.model.device,
        precision="bf16" if student.describe()["dtype"] == str(torch.bfloat16) else "fp32",
        frozen=True,
        quantize=student.describe()["quantize"],
    )


def size_of(lm: LanguageModel) -> int:
    """Its parameters, without an adapter's."""
    adapter = lm.trainable_parameters() if lm.has_adapter else []
    return sum(p.numel() for p in lm.model.parameters()) - sum(p.numel() for p in adapter)


def weighted_tokens(lm: LanguageModel, student: LanguageModel) -> float:
    """The tokens that a model has computed, times its size over the student's."""
    return lm.tokens["inference"].computed * size_of(lm) / size_of(student)


class Unscored(ThoughtReward):
    """A constant reward, for thoughts that have no rival to be ranked against."""

    def log_rewards(
        self,
        states: Sequence[Conversation],
        thoughts: Sequence[Thought],
        actions: Sequence[Message],
    ) -> Sequence[float]:
        return [0.0] * len(thoughts)


def make_reward(
    lm: LanguageModel, scoring: Scoring, examples: str, teacher: LanguageModel | None = None
) -> ThoughtReward:
    """The settings' reward, by their scorer. Without a local teacher, the base model is one."""
    frozen = scoring.scorer == "base" or (scoring.scorer == "teacher" and teacher is None)
    if teacher is not None and scoring.scorer in ("teacher", teacher.describe()["base"]):
        lm = teacher
    elif scoring.other_model is not None:
        with at("scorer is none of policy, base and teacher"):
            lm = load_frozen(scoring.other_model, lm)
    if scoring.reward == "joint":
        return JointLikelihood(lm, examples=read_examples(examples), frozen=frozen)
    return ActionLikelihood(lm, per_token=scoring.reward == "mean", frozen=frozen)


def make_sampler(
    lm: LanguageModel, proposal: HindsightProposal | StateProposal, examples: str, **options: float
) -> ThoughtSampler:
    """The model's own thoughts. The options are those of ``ThoughtSampler``."""
    frozen = isinstance(proposal, HindsightProposal) and proposal.frozen_hindsight
    return ThoughtSampler(
        lm,
        proposal=proposal.value,
        examples=read_examples(examples),
        frozen_hindsight=frozen,
        **options,  # type: ignore[arg-type]
    )


class NothingToQuoteError(ActPRMError):
    """No chain of quotes explains the held-out actions better than none does."""


def make_quoter(lm: LanguageModel, episodes: Iterable[Episode], calls_only: bool) -> QuoteProposer:
    evidence = EvidenceModel.fit(episodes, calls_only=calls_only)
    if not evidence.gain.helps:
        raise NothingToQuoteError("no quotes from the context explain these logs' actions")
    return QuoteProposer(evidence, chat=lm.chat)


def make_proposer(lm: LanguageModel, settings: RelabelSettings, seed: int) -> Proposer:
    """The settings' teacher or, without one, the model itself."""
    count = 1 if settings.best is None else settings.best.num_thoughts
    teacher, proposal = settings.teacher, settings.proposal
    assert not isinstance(proposal, Quotes)
    temperature = proposal.temperature
    if teacher is None:
        return make_sampler(
            lm, proposal, settings.examples, num_thoughts=count, temperature=temperature, seed=seed
        )
    examples = read_examples(settings.examples)
    if isinstance(teacher, ServedTeacher):
        return EndpointTeacher(
            lm,
            teacher.value,
            str(teacher.teacher_model),
            num_thoughts=count,
            proposal=proposal.value,
            examples=examples,
            temperature=temperature,
            requests=teacher.teacher_requests,
            cache=teacher.teacher_cache,
        )
    with at("teacher"):
        frozen = load_frozen(teacher.value, lm, teacher.teacher_history)
    return ModelTeacher(
        frozen,
        num_thoughts=count,
        proposal=proposal.value,
        examples=examples,
        temperature=temperature,
        seed=seed,
    )
