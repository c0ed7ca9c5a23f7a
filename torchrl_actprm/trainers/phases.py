"""Where an Act-PRM run's weighted batches come from, and when its first phase ends."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictSequential

from torchrl_actprm._tensordicts import get_objects
from torchrl_actprm.collectors.resumable import ResumableCollector
from torchrl_actprm.data import Episode
from torchrl_actprm.data.reply import Candidates, View
from torchrl_actprm.envs.replay import LogReplayEnv
from torchrl_actprm.modules import ActionLikelihood, Proposer, ThoughtReward
from torchrl_actprm.modules.factories import make_sampler, make_scorer
from torchrl_actprm.modules.rewards import ModelReward
from torchrl_actprm.objectives import RolloutWeights
from torchrl_actprm.relabeling.labellers import weighted_tokens
from torchrl_actprm.relabeling.selection import StoredScores, StoredThoughts
from torchrl_actprm.runs.budget import patience_of
from torchrl_actprm.runs.monitor import Metrics
from torchrl_actprm.runs.process_group import ProcessGroup
from torchrl_actprm.runs.state import TrainerState
from torchrl_actprm.settings import ActPRMSettings
from torchrl_actprm.settings.actprm import own_thought_settings
from torchrl_actprm.trainers.components import make_weights
from torchrl_actprm.trainers.spec import RunSpec, Stateful

_FIRST_PHASE_SHARE = 0.5  # Of a limit on updates, tokens or time.
_FIRST_PHASE_PATIENCE = 2
_PASSES, _LEAST_UPDATES = 5, 15  # By then the steps are known by heart, and thoughts lose variety.
_REHEARSED = 0.25  # Labelled steps for each of the model's own.


class Phase:
    """Replays logs through a proposer and a scorer, and weighs the thoughts."""

    def __init__(
        self,
        spec: RunSpec,
        episodes: Sequence[Episode],
        settings: ActPRMSettings,
        process_group: ProcessGroup,
        proposer: Proposer,
        reward: ThoughtReward,
    ) -> None:
        rollouts = settings.num_thoughts if settings.mode == "rollouts" else 1
        steps = math.ceil(settings.steps_per_update / process_group.world_size)
        workers = max(1, settings.workers)
        rows = min(settings.episodes_at_once, math.ceil(steps / workers))
        env = LogReplayEnv(
            episodes,
            num_envs=rows,
            rollouts=rollouts,
            calls_only=settings.calls_only,
            max_turns=settings.max_turns,
            seed=settings.seed,
        )
        env.shard(process_group.rank, process_group.world_size)
        scorer = make_scorer(spec.lm, settings, keep_best=settings.rule != "uniform", reward=reward)
        self.collector = ResumableCollector(
            env,
            TensorDictSequential(proposer, scorer),
            frames_per_batch=math.ceil(steps / (rows * workers)) * rows * workers * rollouts,
            workers=settings.workers,
            ray=settings.ray,
        )
        self._lm, self._proposer, self._settings, self._steps = spec.lm, proposer, settings, steps
        self._weigh = make_weights(spec.critic, settings)
        scoring = reward.lm if isinstance(reward, ModelReward) else spec.lm
        self._other = None if scoring is spec.lm else scoring
        self._charged = self._other_tokens()

    def _other_tokens(self) -> int:
        return 0 if self._other is None else round(weighted_tokens(self._other, self._lm))

    def parts(self) -> dict[str, Stateful]:
        """What a checkpoint must hold of it."""
        waiting = {"waiting": self._weigh} if isinstance(self._weigh, RolloutWeights) else {}
        return {"source": self.collector, **waiting}

    def propose_from(self, proposal: View) -> None:
        if self._settings.workers and self._proposer.proposal != proposal:
            self.collector.stop()  # Only new workers get a new kind of proposal.
        self._proposer.proposal = proposal

    def next_batch(self) -> TensorDictBase:
        """An update's weighted steps. Another model's scoring is added to the run's tokens."""
        ready: list[TensorDictBase] = []
        while sum(map(len, ready)) < self._steps:
            if (weighted := self._weigh(next(self.collector))) is not None:
                ready.append(weighted)
        self._lm.tokens["inference"].computed += (total := self._other_tokens()) - self._charged
        self._charged = total
        return torch.cat(ready)


def stored_phase(
    spec: RunSpec,
    labelled: Sequence[Episode],
    settings: ActPRMSettings,
    process_group: ProcessGroup,
) -> Phase:
    """The thoughts and scores that labelling stored."""
    count = settings.num_thoughts
    return Phase(
        spec,
        labelled,
        settings,
        process_group,
        StoredThoughts(num_thoughts=count),
        StoredScores(count),
    )


def _undrawn_mass(group: Candidates) -> float:
    """The chance that one more draw gives a new thought: Good-Turing's estimate, kept above 0."""
    counts = Counter(thought.text for thought in group.thoughts)
    return (list(counts.values()).count(1) + 1) / (len(group.thoughts) + 1)


def own_thought_weights(batch: TensorDictBase) -> TensorDictBase:
    """EM weights for thoughts that the model drew itself, made safe against drift.

    The mean weight is taken off each thought. In expectation that changes nothing, but a reward
    that is flat then moves no thought, where the model would otherwise wander by cloning its own
    samples.

    The right thought may not have been drawn, and training the action after wrong ones teaches the
    model to ignore its thoughts. So a step counts only by the share of the posterior that the drawn
    thoughts hold. The others are taken to explain the action as well as no thought does.
    """
    log_rewards = batch["candidate_log_reward"]
    drawn = log_rewards.logsumexp(-1, keepdim=True) - math.log(log_rewards.shape[-1])
    mass = drawn.new_tensor([[_undrawn_mass(group)] for group in get_objects(batch, "candidates")])
    posterior = torch.sigmoid(drawn - mass.log() - batch["no_thought_log_reward"])
    batch["thought_weight"] = (batch["thought_weight"] - batch["share"]) * posterior
    batch["action_weight"] = batch["action_weight"] * posterior
    return batch


class OwnPhase:
    """The model's own state thoughts at all the steps, weighed by the action's likelihood.

    Each update also rehearses a few ``labelled`` steps, to keep the teacher's thought format.
    """

    def __init__(
        self,
        spec: RunSpec,
        labelled: Sequence[Episode],
        settings: ActPRMSettings,
        process_group: ProcessGroup,
    ) -> None:
        own = own_thought_settings(settings)
        sampler = make_sampler(spec.lm, own, proposal="state", num_thoughts=own.num_thoughts)
        reward = ActionLikelihood(spec.lm, per_token=False)
        self._is_control = own.rule == "uniform"
        self._phases = {
            "own_source": Phase(spec, spec.episodes, own, process_group, sampler, reward)
        }
        if labelled:
            fewer = replace(settings, steps_per_update=math.ceil(own.steps_per_update * _REHEARSED))
            self._phases["rehearsal_source"] = stored_phase(spec, labelled, fewer, process_group)

    def parts(self) -> dict[str, ResumableCollector]:
        return {name: phase.collector for name, phase in self._phases.items()}

    def next_batch(self) -> TensorDictBase:
        own, *rehearsed = (phase.next_batch() for phase in self._phases.values())
        own = own if self._is_control else own_thought_weights(own)
        return torch.cat([own.exclude("weight_version", "policy_lag"), *rehearsed])


def is_time_to_hand_over(
    settings: ActPRMSettings, steps: int, state: TrainerState, metrics: Metrics
) -> bool:
    """Whether the first phase, which learns from this many logged ``steps``, is over."""
    patience = patience_of(settings)
    if settings.handover is None:
        stalled = patience is not None and state.stale >= patience
        return stalled or state.update >= (settings.hindsight_updates or 0)
    ready = state.update > 0 and metrics.get("thought_dependence", -1) >= settings.handover
    stalled = state.stale >= min(_FIRST_PHASE_PATIENCE, patience or _FIRST_PHASE_PATIENCE)
    known = state.update >= max(_LEAST_UPDATES, _PASSES * steps / settings.steps_per_update)
    return ready or stalled or known or state.spent >= _FIRST_PHASE_SHARE
