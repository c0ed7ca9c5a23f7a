"""The proposer and the scorer that label logs, with the other models that the settings name."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch

from torchrl_actprm._errors import at
from torchrl_actprm.data.conversation import Conversation, Episode, Message
from torchrl_actprm.data.reply import Thought, View
from torchrl_actprm.data.worked_examples import read_examples
from torchrl_actprm.endpoint.urls import is_url
from torchrl_actprm.lm import LanguageModel, folders
from torchrl_actprm.modules import (
    ActionLikelihood,
    ActionScorer,
    EndpointTeacher,
    JointLikelihood,
    ModelTeacher,
    Proposer,
    ThoughtReward,
)
from torchrl_actprm.modules.factories import make_sampler, make_scorer
from torchrl_actprm.settings import ActPRMSettings


def load_frozen(name: str, student: LanguageModel) -> LanguageModel:
    """A model that sees what the student sees, but for past thoughts, stored as it is."""
    limit = min(student.chat.max_tokens, folders.load_chat(name).max_tokens)
    halved = student.describe()["dtype"] == str(torch.bfloat16)
    return LanguageModel.from_pretrained(
        name,
        context=replace(student.chat.context, keep_thoughts=False, max_tokens=limit),
        device=student.model.device,
        precision="bf16" if halved else "fp32",
        frozen=True,
        quantize=student.describe()["quantize"],
    )


def _size(lm: LanguageModel) -> int:
    adapter = lm.trainable_parameters() if lm.has_adapter else []
    return sum(p.numel() for p in lm.model.parameters()) - sum(p.numel() for p in adapter)


def weighted_tokens(lm: LanguageModel, student: LanguageModel) -> float:
    """The tokens that a model has computed, times its size over the student's."""
    return lm.tokens["inference"].computed * _size(lm) / _size(student)


class Unscored(ThoughtReward):
    """A constant reward, for labelling that has no candidates to rank."""

    def log_rewards(
        self,
        states: Sequence[Conversation],
        thoughts: Sequence[Thought],
        actions: Sequence[Message],
    ) -> Sequence[float]:
        return [0.0] * len(thoughts)


def make_reward(
    lm: LanguageModel, settings: ActPRMSettings, teacher: LanguageModel | None = None
) -> ThoughtReward:
    """The settings' reward, by their scorer. Where there is no teacher, the base model is one."""
    frozen = settings.scorer == "base" or (settings.scorer == "teacher" and teacher is None)
    if teacher is not None and settings.scorer in ("teacher", settings.teacher):
        lm = teacher
    elif settings.scorer not in ("policy", "base", "teacher"):
        with at("scorer is none of policy, base and teacher"):
            lm = load_frozen(settings.scorer, lm)
    if settings.reward == "joint":
        return JointLikelihood(lm, examples=read_examples(settings.examples), frozen=frozen)
    return ActionLikelihood(lm, per_token=settings.reward == "mean", frozen=frozen)


def make_proposer(
    lm: LanguageModel, settings: ActPRMSettings, proposal: View, num_thoughts: int | None = None
) -> Proposer:
    """The settings' teacher or, without one, the model itself."""
    count = settings.num_thoughts if num_thoughts is None else num_thoughts
    if (teacher := settings.teacher) is None:
        return make_sampler(lm, settings, proposal=proposal, num_thoughts=count)
    if is_url(teacher):
        assert settings.teacher_model is not None
        return EndpointTeacher(
            lm,
            teacher,
            settings.teacher_model,
            num_thoughts=count,
            proposal=proposal,
            examples=read_examples(settings.examples),
            temperature=settings.temperature,
            requests=settings.teacher_requests,
        )
    with at("teacher"):
        frozen = load_frozen(teacher, lm)
    return ModelTeacher(
        frozen,
        num_thoughts=count,
        proposal=proposal,
        examples=read_examples(settings.examples),
        temperature=settings.temperature,
        seed=settings.seed,
    )


@dataclass(frozen=True)
class ProposerAndScorer:
    """A proposer and a scorer. Dropping them frees the models that were loaded for them."""

    proposer: Proposer
    scorer: ActionScorer
    settings: ActPRMSettings

    @classmethod
    def load(
        cls,
        lm: LanguageModel,
        settings: ActPRMSettings,
        *,
        proposal: View,
        num_thoughts: int | None = None,
        proposer: Proposer | None = None,
        reward: ThoughtReward | None = None,
    ) -> "ProposerAndScorer":
        """Those that the settings describe, unless ``proposer`` or ``reward`` is given."""
        if proposer is None:
            proposer = make_proposer(lm, settings, proposal, num_thoughts)
        if reward is None:
            teacher = proposer.lm if isinstance(proposer, ModelTeacher) else None
            reward = make_reward(lm, settings, teacher)
        return cls(proposer, make_scorer(lm, settings, reward=reward), settings)

    def rows(self, wanted: int) -> int:
        """How many episodes to work on at once, so that a server is kept busy."""
        served = isinstance(self.proposer, EndpointTeacher)
        return max(wanted, self.settings.teacher_requests) if served else wanted

    def tokens(self) -> float:
        """What all the models have computed so far, each weighted by its size."""
        student = self.scorer.lm
        parts = (*self.proposer.modules(), *self.scorer.modules())
        local = sum(weighted_tokens(m, student) for m in set(parts) if isinstance(m, LanguageModel))
        if not isinstance(self.proposer, EndpointTeacher):
            return local
        billions = self.settings.teacher_size
        weight = 1.0 if billions is None else billions * 1e9 / _size(student)
        return local + weight * self.proposer.endpoint.tokens

    def forecast(self, work: Iterable[tuple[Episode, Sequence[int]]]) -> str | None:
        """What a server will be asked for these steps of these episodes, in words."""
        if not isinstance(teacher := self.proposer, EndpointTeacher):
            return None
        from torchrl_actprm.endpoint.answers import estimated_tokens

        count, cached, asked, tokens = teacher.num_thoughts, 0, 0, 0
        for episode, indices in work:
            for index in indices:
                state = Conversation(episode.messages[:index], tools=episode.tools)
                action = episode.messages[index].action()
                request = teacher.request(
                    state, action if teacher.proposal == "hindsight" else None
                )
                if teacher.endpoint.is_cached(request, count):
                    cached += 1
                else:
                    asked, tokens = asked + 1, tokens + estimated_tokens(request)
        text = (
            f"The teacher will get {asked:,} requests, with about {tokens:,} tokens in and up to "
            f"{asked * count * teacher.max_tokens:,} out. {cached:,} more steps are cached."
        )
        several = f" A server that ignores n takes {count} times the requests and tokens in."
        thinking = " A model that thinks by itself writes more."
        return text + (several * (count > 1) + thinking) * (asked > 0)
