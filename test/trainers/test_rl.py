"""The RL trainer, and Act-PRM with a critic."""

import pytest
import torch

import small_runs
import tiny
import toy
from torchrl_actprm import ActPRMError
from torchrl_actprm.collectors import make_collector
from torchrl_actprm.envs import LogReplayEnv, get_objects
from torchrl_actprm.lm import LanguageModel
from torchrl_actprm.modules import Agent, Critic, UniformPolicy
from torchrl_actprm.objectives import ActPRMLoss, AdvantageWeights, TurnGAE, TurnVTrace
from torchrl_actprm.trainers import ActPRMSettings, RLSettings, evaluate, train_actprm, train_rl
from torchrl_actprm.trainers.stages.rl import minibatches
from torchrl_actprm.worlds import Outcome

LOGS = [tiny.episode("a", 2), tiny.episode("b", 5, calls=True), tiny.episode("c", 3)]
QUICK = {"turns_per_update": 16, "minibatch_size": 8, "eval_episodes": 32, "learning_rate": 0.02}


def novice(model_folder):
    """A new adapter, whose first pulls mostly lose."""
    torch.manual_seed(0)
    return LanguageModel.from_pretrained(model_folder, lora=2, context=tiny.CONTEXT)


def curve(run, name):
    return [value for _, value in run.metrics()[name]]


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"critic_warmup": 1},
        {"estimator": "group", "num_envs": 2},
        {"estimator": "vtrace", "workers": 1, "asynchronous": True},
    ],
)
def test_rl_learns_to_pull_the_right_lever(model_folder, tmp_path, changes):
    lm = novice(model_folder)
    settings = RLSettings(updates=10, eval_every=5, think=False, **QUICK | changes)
    run = train_rl(lm, toy.maker(toy.Lever), tmp_path, settings=settings)
    success = curve(run, "validation/success_rate")
    assert success[0] < 0.7 < 0.9 < success[-1]
    assert run.settings() == settings.replace(schedule="linear")
    assert curve(run, "train/episodes") == [16] * 10
    assert (max(curve(run, "train/policy_lag_max")) > 0) == ("asynchronous" in changes)
    if settings.estimator.value == "vtrace":
        assert min(curve(run, "train/rho_min")) < 0.99
    best = LanguageModel.from_pretrained(run.best)
    tasks = toy.env(toy.Lever, num_envs=32, split="test", max_episodes=32)
    assert evaluate(tasks, Agent(best, think=False, temperature=0.7)).success_rate > 0.9
    if settings.estimator.value != "group":
        (critic := Critic(best)).load(run.best)
        assert critic(toy.env(toy.Lever).reset())["state_value"].min() > 0.05


@pytest.mark.slow
def test_the_start_stays_best_if_training_makes_things_worse(model_folder, tmp_path):
    class Misleading(toy.Lever):
        def step(self, action):
            outcome = super().step(action)
            return type(outcome)(**vars(outcome) | {"success": not outcome.success})

    lm = novice(model_folder)
    start = [p.detach().clone() for p in lm.trainable_parameters()]
    settings = RLSettings(updates=10, think=False, **QUICK)
    run = train_rl(lm, toy.maker(Misleading), tmp_path, settings=settings)
    first, last = curve(run, "validation/success_rate")
    assert first > last
    assert run.record["best"]["update"] == 0
    torch.testing.assert_close(
        LanguageModel.from_pretrained(run.best).trainable_parameters(), start
    )


@pytest.mark.slow
def test_warm_up_leaves_the_policy_alone_and_a_run_is_repeatable(tmp_path):
    def weights(name, **changes):
        lm, settings = tiny.language_model(), RLSettings(max_turns=3, **QUICK | changes)
        train_rl(lm, toy.maker(toy.Corridor), tmp_path / name, settings=settings)
        return torch.cat([p.flatten() for p in lm.trainable_parameters()])

    start = torch.cat([p.flatten() for p in tiny.language_model().trainable_parameters()])
    assert torch.equal(weights("a", updates=2, critic_warmup=2), start)
    trained = weights("b", updates=2, critic_warmup=1)
    assert not torch.equal(trained, start)
    assert torch.equal(weights("c", updates=2, critic_warmup=1), trained)


@pytest.mark.slow
def test_turns_that_wait_for_their_group_are_logged_as_lagging(lm, tmp_path):
    sizes = {"num_envs": 2, "group_size": 2, "turns_per_update": 4, "eval_episodes": 1}
    settings = RLSettings(estimator="group", updates=5, think=False, learning_rate=0.01, **sizes)
    run = train_rl(lm, toy.maker(toy.Corridor), tmp_path, settings=settings)
    assert min(curve(run, "train/turns")) >= 4
    assert max(curve(run, "train/policy_lag_max")) >= 1


def test_minibatches_hold_each_turn_once_an_epoch_and_keep_fragments_together():
    (batch,) = toy.take(make_collector(toy.env(), UniformPolicy(), frames_per_batch=22), 1)
    turns = batch.reshape(-1).set("index", torch.arange(22))
    settings = RLSettings(epochs=2, minibatch_size=8)
    parts = list(minibatches(turns, settings, torch.Generator().manual_seed(0)))
    assert [len(part) for part in parts] == [8, 7, 7] * 2
    first, second = torch.cat(parts[:3]), torch.cat(parts[3:])
    assert first["index"].tolist() != second["index"].tolist()
    for epoch in (first, second):
        assert sorted(epoch["index"].tolist()) == list(range(22))
        assert (epoch["index"].diff()[~epoch["next", "done"][:-1, 0]] == 1).all()


def replayed(lm, count, **sampler):
    env = LogReplayEnv(LOGS, num_envs=2, rollouts=2, max_turns=4)
    policy = tiny.policy(lm, num_thoughts=1, scorer={"penalize": "reward"}, **sampler)
    return toy.take(make_collector(env, policy, frames_per_batch=12), count)


@pytest.mark.slow
@pytest.mark.parametrize("estimator", [TurnGAE, TurnVTrace])
def test_act_prm_weighs_thoughts_by_advantages_and_trains_the_critic(lm, estimator):
    batches, critic = replayed(lm, 3), toy.critic(tiny.nudge(lm, seed=3, size=0.01))
    weigh = AdvantageWeights(estimator(critic, gamma=0.9), rollouts=2)
    for batch in batches:
        rows = toy.fragments(batch, critic)
        expected = toy.gae(rows, 0.9, 0.95) if estimator is TurnGAE else toy.vtrace(rows, 0.9, 1, 1)
        advantage, target = expected.view(2, 2, 3, 2).transpose(1, 2).reshape(-1, 2).T
        steps = weigh(batch)
        toy.assert_close(steps["thought_weight"].flatten(), advantage)

    wanted = 0
    objects = (get_objects(steps, key) for key in ("observation", "action"))
    for row, (state, reply) in enumerate(zip(*objects, strict=True)):
        thought = reply.thought
        log_probs = tiny.oracle(
            lm.model, lm.chat.prompt(state), thought.tokens + reply.action_tokens
        )
        sampled = log_probs[len(thought.opening) :][: len(thought.sampled)].sum()
        wanted -= (advantage[row] * sampled + (log_probs.sum() - sampled) / 2) / 6
        wanted += 30 * (toy.value(critic, state) - target[row]) ** 2 / 12
    expected = tiny.gradient(lm, wanted)
    ActPRMLoss(lm, critic=critic, critic_coeff=30).backward(steps)
    tiny.assert_same_gradient(tiny.gradient(lm), expected, 2e-3)


def test_the_logged_action_never_reaches_the_critic(lm):
    critic, (batch,) = toy.critic(lm), replayed(lm, 1)
    values = critic(batch.clone())["state_value"]
    blind = batch.exclude("logged_action", "candidates", "action", "next")
    torch.testing.assert_close(critic(blind)["state_value"], values)


@pytest.mark.slow
def test_vtrace_applies_only_where_the_trained_distribution_was_sampled(lm):
    weigh = AdvantageWeights(TurnVTrace(Critic(lm)), rollouts=2)
    with pytest.raises(ActPRMError, match="use state proposals"):
        weigh(replayed(lm, 1, proposal="hindsight")[0])
    for options in ({"view": "hindsight"}, {"max_ratio": 2}):
        with pytest.raises(ActPRMError, match="V-trace"):
            ActPRMLoss(lm, **options)(weigh(replayed(lm, 1)[0]))


@pytest.mark.parametrize("estimator", ["gae", "vtrace"])
def test_with_a_critic_the_trainer_waits_for_no_episode(lm, tmp_path, estimator):
    sizes = {"num_thoughts": 2, "updates": 3, "steps_per_update": 1, "held_out": 0}
    settings = ActPRMSettings(mode="rollouts", estimator=estimator, proposal="state", **sizes)
    run = train_actprm(lm, LOGS, tmp_path, settings=settings)
    assert curve(run, "train/steps") == [1, 1, 1]
    (critic := Critic(lm)).load(run.best)
    assert critic.head.weight.any()


class LuckyStart(toy.Lever):
    """Tasks 4 to 7 are won. The others do not say whether they were."""

    replayable = True

    def reset(self, seed):
        self.won = 4 <= seed // 3 < 8
        return super().reset(seed)

    def step(self, action):
        return Outcome(observation="over", reward=0.0, terminated=True, success=self.won or None)


def test_the_win_rate_is_logged_from_the_first_win_on_and_after_a_resume(tmp_path):
    with small_runs.stopped_after(3):
        small_runs.train("rl", tmp_path, data=LuckyStart, think=False)
    run = small_runs.train("rl", tmp_path, data=LuckyStart, think=False, resume=True)
    assert run.metrics()["train/episode_success"] == [(2, 1), (3, 0), (4, 0), (5, 0)]
