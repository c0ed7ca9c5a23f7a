"""The weights and the loss that Act-PRM's settings describe."""

from collections.abc import Callable

from tensordict import TensorDictBase

from torchrl_actprm.data.worked_examples import read_examples
from torchrl_actprm.lm.model import LanguageModel
from torchrl_actprm.modules import Critic
from torchrl_actprm.objectives import (
    ActPRMLoss,
    AdvantageWeights,
    BanditWeights,
    RolloutWeights,
    TurnGAE,
    TurnVTrace,
)
from torchrl_actprm.settings import ActPRMSettings


def make_loss(lm: LanguageModel, critic: Critic | None, settings: ActPRMSettings) -> ActPRMLoss:
    if settings.thought_dropout:
        lm.chat.optional_thoughts = True
    return ActPRMLoss(
        lm,
        view=settings.view,
        examples=read_examples(settings.examples),
        kl_coeff=settings.kl_coeff,
        max_ratio=settings.max_ratio,
        critic=critic,
        critic_coeff=settings.critic_coeff,
        thought_dropout=settings.thought_dropout,
    )


def make_weights(
    critic: Critic | None, settings: ActPRMSettings
) -> Callable[[TensorDictBase], TensorDictBase | None]:
    """A function from a collector's batch to weighted steps along the first dimension, if any."""
    if critic is not None:
        estimator = (
            TurnGAE(critic, gamma=settings.gamma, lmbda=settings.lmbda)
            if settings.estimator == "gae"
            else TurnVTrace(critic, gamma=settings.gamma)
        )
        return AdvantageWeights(estimator, rollouts=settings.num_thoughts)
    if settings.mode == "rollouts":
        return RolloutWeights(
            rollouts=settings.num_thoughts,
            gamma=settings.gamma,
            rule=settings.rule,
            top_k=settings.top_k,
        )
    weights = BanditWeights(rule=settings.rule, top_k=settings.top_k)
    return lambda batch: weights(batch.reshape(-1))
