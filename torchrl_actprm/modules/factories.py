"""The sampler and the scorer that Act-PRM's settings describe."""

from torchrl_actprm.data.reply import View
from torchrl_actprm.data.worked_examples import read_examples
from torchrl_actprm.lm.model import LanguageModel
from torchrl_actprm.modules import (
    ActionLikelihood,
    ActionScorer,
    JointLikelihood,
    ThoughtReward,
    ThoughtSampler,
)
from torchrl_actprm.settings import ActPRMSettings


def make_sampler(
    lm: LanguageModel, settings: ActPRMSettings, *, proposal: View, num_thoughts: int
) -> ThoughtSampler:
    return ThoughtSampler(
        lm,
        num_thoughts=num_thoughts,
        proposal=proposal,
        examples=read_examples(settings.examples),
        frozen_hindsight=settings.frozen_hindsight,
        temperature=settings.temperature,
        seed=settings.seed,
    )


def make_scorer(
    lm: LanguageModel,
    settings: ActPRMSettings,
    *,
    keep_best: bool = True,
    reward: ThoughtReward | None = None,
) -> ActionScorer:
    """Without a ``reward``, the policy or the base model scores."""
    frozen = settings.scorer == "base"
    if reward is None and settings.reward == "joint":
        reward = JointLikelihood(lm, frozen=frozen)
    elif reward is None:
        reward = ActionLikelihood(lm, per_token=settings.reward == "mean", frozen=frozen)
    return ActionScorer(
        lm,
        reward=reward,
        length_penalty=settings.length_penalty,
        penalize="log" if settings.rule == "em" else "reward",
        keep_best=keep_best,
    )
