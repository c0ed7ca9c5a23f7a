"""The Act-PRM loop."""

import math
from contextlib import ExitStack
from itertools import count

import torch

from torchrl_actprm.evaluation.collapse import FlatnessCheck
from torchrl_actprm.evaluation.metrics import batch_metrics
from torchrl_actprm.evaluation.validation import score_thoughts
from torchrl_actprm.modules import ActionLikelihood, ActionScorer, Critic, ThoughtSampler
from torchrl_actprm.objectives import (
    ActPRMLoss,
    AdvantageWeights,
    BanditWeights,
    RolloutWeights,
)
from torchrl_actprm.relabeling.parts import Unscored, make_reward, make_sampler
from torchrl_actprm.runs.samples import MetricsAndSamples, step_samples
from torchrl_actprm.settings.actprm import ActPRMSettings, PaperMode, Rollouts, SelfTraining
from torchrl_actprm.trainers.optimizer import Optimizer
from torchrl_actprm.trainers.stages.base import (
    Loop,
    StageInputs,
    Updates,
    make_estimator,
    updates_per_pass,
)
from torchrl_actprm.trainers.stages.replay import Weigh, WeightedReplay
from torchrl_actprm.trainers.stages.self_training import LoggedThoughts, posterior_weights

_OF_THE_LOSS = ("view", "kl_coeff", "max_ratio", "critic_coeff", "thought_dropout")
_OF_THE_POLICY = ("weight_version", "policy_lag")  # Rehearsed steps have neither.


class ActPRMLoop(Loop):
    """Proposes thoughts for the logged steps, weighs them by their reward, and trains on them."""

    def __init__(self, inputs: StageInputs, settings: ActPRMSettings) -> None:
        assert inputs.logs is not None
        self.inputs, self.settings, self.logs = inputs, settings, inputs.logs
        mode, options = settings.mode, settings.options()
        self.critic = None if settings.critic is None else inputs.critic or Critic(inputs.lm)
        if isinstance(mode, SelfTraining):
            self.sources = {"source": self._own_thoughts(), **self._rehearsal(mode)}
        else:
            self.sources = {"source": self._proposals(mode)}
        self.loss = ActPRMLoss(
            inputs.lm,
            examples=self.logs.examples,
            critic=self.critic,
            **{name: options[name] for name in _OF_THE_LOSS if name in options},
        )
        self.parts = {name: source.collector for name, source in self.sources.items()}
        if isinstance(weigh := self.sources["source"].weigh, RolloutWeights):
            self.parts["waiting"] = weigh
        self.updates_per_pass = updates_per_pass(self.logs.train, settings)

    def updates(self, optimizer: Optimizer, done: int) -> Updates:
        check_flatness = FlatnessCheck(self.settings.options())
        with ExitStack() as running:
            for source in self.sources.values():
                running.enter_context(source.collector)
            for update in count(done + 1):
                proposed, *rehearsed = (next(source) for source in self.sources.values())
                batch = torch.cat([proposed.exclude(*_OF_THE_POLICY), *rehearsed])
                losses = optimizer.step(self.loss.backward(batch), len(batch))
                metrics = batch_metrics(proposed, losses)
                check_flatness(update, metrics["effective_size"])
                yield MetricsAndSamples(metrics, {"steps": step_samples(proposed)})

    def validate(self, update: int) -> MetricsAndSamples:
        mode, found, hindsight = self.settings.mode, MetricsAndSamples(), None
        if isinstance(mode, PaperMode) and mode.proposal.value == "hindsight":
            hindsight = None if self.inputs.proposer else self._sampler(mode, num_thoughts=1)
        if held_out := self.logs.held_out:
            found = score_thoughts(
                self.inputs.lm,
                held_out,
                self.settings,
                examples=self.logs.examples,
                hindsight=hindsight,
                ranks=self.inputs.process_group,
            )
        return found | self.inputs.play(think=True) if update else found

    def _sampler(self, mode: PaperMode, num_thoughts: int) -> ThoughtSampler:
        settings = self.settings
        sampling = {"temperature": mode.temperature, "seed": settings.seed}
        return make_sampler(
            self.inputs.lm, mode.proposal, settings.examples, num_thoughts=num_thoughts, **sampling
        )

    def _proposals(self, mode: PaperMode) -> WeightedReplay:
        inputs, settings = self.inputs, self.settings
        proposer = inputs.proposer or self._sampler(
            mode, settings.num_thoughts // settings.rollouts
        )
        scorer = ActionScorer(
            inputs.lm,
            reward=inputs.reward or make_reward(inputs.lm, mode.scoring, settings.examples),
            length_penalty=mode.scoring.length_penalty,
            penalize="log" if settings.rule == "em" else "reward",
            keep_best=settings.rule != "uniform",
        )
        weigh = self._weights()
        return WeightedReplay(
            self.logs.train, proposer, scorer, weigh, settings, inputs.process_group
        )

    def _own_thoughts(self) -> WeightedReplay:
        lm, settings, is_control = self.inputs.lm, self.settings, self.settings.rule == "uniform"
        return WeightedReplay(
            self.logs.train,
            ThoughtSampler(
                lm, num_thoughts=settings.num_thoughts, proposal="state", seed=settings.seed
            ),
            ActionScorer(
                lm, reward=ActionLikelihood(lm, per_token=False), keep_best=not is_control
            ),
            self._weights() if is_control else posterior_weights,
            settings,
            self.inputs.process_group,
        )

    def _rehearsal(self, mode: SelfTraining) -> dict[str, WeightedReplay]:
        """A few labelled steps in each update keep the form of the teacher's thoughts."""
        steps = math.ceil(self.settings.batch_size * mode.rehearsal)
        if self.inputs.labelled is None or steps == 0:
            return {}
        best = BanditWeights(rule="top-k")
        source = WeightedReplay(
            self.inputs.labelled,
            LoggedThoughts(num_thoughts=self.settings.num_thoughts),
            ActionScorer(self.inputs.lm, reward=Unscored()),
            lambda batch: best(batch.reshape(-1)),
            self.settings.replace(steps_per_update=steps, workers=0),
            self.inputs.process_group,
            thoughts=True,
        )
        return {"rehearsal": source}

    def _weights(self) -> Weigh:
        settings, mode = self.settings, self.settings.mode
        rule = {"rule": settings.rule, "top_k": settings.options().get("top_k", 1)}
        if not isinstance(mode, Rollouts):
            weights = BanditWeights(**rule)
            return lambda batch: weights(batch.reshape(-1))
        if self.critic is None:
            return RolloutWeights(rollouts=settings.rollouts, gamma=mode.gamma, **rule)
        return AdvantageWeights(
            make_estimator(self.critic, settings.critic, mode.gamma), rollouts=settings.rollouts
        )
