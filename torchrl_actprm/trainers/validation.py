"""Validation during a run: each time the same held-out steps and live tasks, seeded alike."""

from collections.abc import Sequence
from statistics import fmean

from tensordict.nn import TensorDictModule, TensorDictSequential

from torchrl_actprm._tensordicts import get_objects
from torchrl_actprm.collectors.stock import play
from torchrl_actprm.data.conversation import Episode
from torchrl_actprm.data.values import Record
from torchrl_actprm.envs import LogReplayEnv, make_env
from torchrl_actprm.envs.registry import action_options
from torchrl_actprm.envs.world import WorldEnv
from torchrl_actprm.lm.model import LanguageModel
from torchrl_actprm.modules import ActionScorer, Agent
from torchrl_actprm.settings import ActPRMSettings, LogSettings
from torchrl_actprm.trainers.live import evaluate
from torchrl_actprm.trainers.metrics import thought_metrics
from torchrl_actprm.trainers.parts import make_sampler
from torchrl_actprm.trainers.samples import STEPS, Measurement, episode_samples, step_samples

LIVE_ROWS = 32
_FIGURES = {
    "likelihood_state": "candidate_log_reward",
    "likelihood_no_thought": "no_thought_log_reward",
    "likelihood_hindsight": "hindsight_log_reward",
}


def score_held_out(
    lm: LanguageModel, episodes: Sequence[Episode], settings: ActPRMSettings
) -> Measurement:
    """The logged actions' mean likelihood a token, after one thought of each kind.

    No thought is picked by its score, and only state thoughts stay in the context, so no logged
    action reaches the state figure.
    """
    scorer = ActionScorer(lm)
    policy = TensorDictSequential(
        make_sampler(lm, settings, proposal="hindsight", num_thoughts=1),
        scorer,
        TensorDictModule(lambda score: score, ["candidate_log_reward"], ["hindsight_log_reward"]),
        make_sampler(lm, settings, proposal="state", num_thoughts=1),
        scorer,
    )
    env = LogReplayEnv(
        episodes,
        num_envs=min(settings.episodes_at_once, len(episodes), settings.eval_steps),
        calls_only=settings.calls_only,
        max_turns=settings.max_turns,
        max_episodes=len(episodes),
        seed=settings.seed,
    )
    figures: dict[str, list[float]] = {name: [] for name in _FIGURES}
    replies, shown = [], list[Record]()
    for steps in play(env, policy):
        replies += get_objects(steps, "action")
        shown += step_samples(steps) if len(shown) < STEPS else []
        for name, key in _FIGURES.items():
            figures[name] += steps[key].exp().flatten().tolist()
        if len(replies) >= settings.eval_steps:
            break
    means = {name: fmean(values) for name, values in figures.items()}
    metrics = means | thought_metrics([reply.thought for reply in replies])
    return Measurement(metrics | {"steps": len(replies)}, {"steps": shown[:STEPS]})


def validation_env(name: str, settings: LogSettings, *, tools: bool) -> WorldEnv:
    return make_env(
        name,
        num_envs=min(settings.env_episodes, LIVE_ROWS),
        split="validation",
        max_turns=settings.env_max_turns,
        max_episodes=settings.env_episodes,
        **action_options(name, tools=tools),
    )


def play_validation(agent: Agent, env: WorldEnv) -> Measurement:
    result = evaluate(env, agent)
    names = ("success_rate", "mean_return", "mean_turns", "faults", "score")
    metrics = {name: value for name in names if (value := getattr(result, name)) is not None}
    return Measurement(metrics, {"episodes": episode_samples(result.transcripts)})
