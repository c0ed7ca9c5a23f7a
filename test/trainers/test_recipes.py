"""Runs of several stages, and of a user's own optimizer, scheduler and logger."""

import signal

import pytest
import torch
from torchrl.record.loggers import CSVLogger

import small_runs
import tiny
from torchrl_actprm import ActPRMError
from torchrl_actprm.envs import LogReplayEnv
from torchrl_actprm.lm import LanguageModel
from torchrl_actprm.modules import LoggedPolicy
from torchrl_actprm.objectives import SFTLoss
from torchrl_actprm.runs.samples import MetricsAndSamples
from torchrl_actprm.trainers import (
    ActPRMSettings,
    Recipe,
    RelabelSettings,
    RLSettings,
    Run,
    SFTSettings,
)

pytestmark = pytest.mark.filterwarnings("ignore:by update")
SMALL = {"steps_per_update": 4, "num_envs": 2, "eval_steps": 2, "learning_rate": 0.02}


def every_kind():
    stages = [
        SFTSettings(think=False, updates=2, name="clone"),
        RelabelSettings(proposal="state", scorer="policy", keep=0.5),
        SFTSettings(updates=2, start="initial", thought_dropout=0.1),
        ActPRMSettings(mode="self-training", updates=2, keep_optimizer=True),
        RLSettings(updates=2, start="clone", think=False, turns_per_update=4, max_turns=3),
    ]
    live = {"env": "small_runs:Corridor", "env_episodes": 2, "env_max_turns": 2}
    return Recipe(stages, num_thoughts=2, save_every=1, **live, **SMALL)


@pytest.mark.slow
def test_a_run_that_is_stopped_in_every_stage_ends_as_one_that_never_stopped(tmp_path):
    whole, out = small_runs.train(every_kind(), tmp_path / "whole"), tmp_path / "parts"
    assert [stage.get("updates") for stage in whole.record["stages"]] == [2, None, 4, 6, 8]
    for update in range(1, 8):
        with small_runs.stopped_after(update, signal.SIGTERM if update % 2 else signal.SIGINT):
            small_runs.train(every_kind(), out, resume=True)
    small_runs.assert_same_runs(small_runs.train(every_kind(), out, resume=True), whole)


@pytest.mark.slow
def test_a_stage_that_starts_from_the_initial_model_is_a_run_of_its_own(tmp_path, model_folder):
    def trained(name, *stages):
        torch.manual_seed(0)
        lm = LanguageModel.from_pretrained(model_folder, lora=2, context=tiny.CONTEXT)
        small_runs.train(Recipe(stages, **SMALL), tmp_path / name, lm=lm)
        return small_runs.weights(lm)

    first, second = SFTSettings(updates=2, name="first"), SFTSettings(updates=3, seed=1)
    assert trained("both", first, second.replace(start="initial")).equal(trained("b", second))
    kept = LanguageModel.from_pretrained(Run(tmp_path / "both/stage-first").model)
    assert small_runs.weights(kept).equal(trained("a", first))
    assert not trained("joined", first, second).equal(trained("c", second))


@pytest.mark.slow
def test_the_best_model_is_that_of_any_stage_and_acts_as_its_stage_did(tmp_path, monkeypatch):
    rates = iter([0.9, 0.2])
    monkeypatch.setattr(
        "torchrl_actprm.trainers.stages.base.play_validation",
        lambda *_: MetricsAndSamples({"success_rate": next(rates)}),
    )
    stages = [SFTSettings(think=False, updates=1), ActPRMSettings(num_thoughts=2, updates=1)]
    run = small_runs.train(Recipe(stages, env="toy:Corridor", **SMALL), tmp_path)
    assert (run.record["best"]["stage"], run.settings().think) == (0, False)
    assert Run(tmp_path / "final").settings().kind == "actprm"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("until", "updates", "ended_by"),
    [
        ({"target_metric": "likelihood_logged", "target": 0.35}, 3, "target"),
        ({"patience": 1}, 4, "patience"),
        ({"passes": 0.4}, 2, "updates"),  # The logs have 17 to 20 steps, and an update takes 4.
        ({"passes": 0.1, "min_updates": 3}, 3, "updates"),
        ({"share": 0.5}, 5, "updates"),
    ],
)
def test_what_ends_a_stage(tmp_path, monkeypatch, until, updates, ended_by):
    curve = iter([0.1, 0.2, 0.3, 0.4, 0.4, *[0.1] * 9])
    monkeypatch.setattr(
        "torchrl_actprm.trainers.stages.sft.score_actions",
        lambda *_, **__: MetricsAndSamples({"likelihood_logged": next(curve), "steps": 100}),
    )
    stages = [SFTSettings(updates=9, think=False, **until), SFTSettings(think=False)]
    record = small_runs.train(Recipe(stages, updates=10, eval_every=1, **SMALL), tmp_path).record
    assert (record["stages"][0]["updates"], record["stages"][0]["ended_by"]) == (updates, ended_by)
    assert record["updates"] == 10


@pytest.mark.slow
def test_stages_with_no_end_share_the_runs_limit_and_take_the_logs_in_new_orders(tmp_path):
    recipe = Recipe([SFTSettings()] * 3, updates=3, **SMALL | {"learning_rate": 0})
    run = small_runs.train(recipe, tmp_path)
    assert [stage["updates"] for stage in run.record["stages"]] == [1, 2, 3]
    assert len({loss for _, loss in run.metrics()["train/loss_sft"]}) > 1


def test_a_model_with_another_context_than_the_recipes_is_refused(tmp_path):
    with pytest.raises(ActPRMError, match="Context"):
        small_runs.train(Recipe.from_preset("babyai"), tmp_path)


def test_thought_dropout_mixes_the_loss_with_that_of_no_thought(lm):
    log = tiny.episode("a", 1, calls=True)
    with_thought, without = (
        LogReplayEnv([log], thoughts=kept).rollout(1, LoggedPolicy()) for kept in (True, False)
    )
    whole, bare = (SFTLoss(lm)(batch)["loss_sft"] for batch in (with_thought, without))
    expected = tiny.gradient(lm, 0.75 * whole + 0.25 * bare)
    SFTLoss(lm, thought_dropout=0.25).backward(with_thought)
    tiny.assert_same_gradient(tiny.gradient(lm), expected)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sft", "rl"])
def test_a_users_optimizer_scheduler_and_logger_are_used_and_resumed(tmp_path, kind):
    def train(name, rates):
        lm = small_runs.model()
        optimizer = torch.optim.SGD(lm.trainable_parameters(), lr=0.1, momentum=0.9)
        optimizer.register_step_pre_hook(lambda sgd, *_: rates.append(sgd.param_groups[0]["lr"]))
        parts = {
            "optimizer": optimizer,
            "scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5),
            "logger": CSVLogger(name, log_dir=str(tmp_path / "logger")),
        }
        options = {"updates": 3, "learning_rate": None} | (
            {"minibatch_size": 4} if kind == "rl" else {}
        )
        return small_runs.train(kind, tmp_path / name, lm=lm, resume=True, parts=parts, **options)

    whole = train("whole", rates := [])
    assert rates == pytest.approx([0.1, 0.05, 0.025])
    logged = (tmp_path / "logger/whole/scalars/train/grad_norm.csv").read_text()
    assert logged == (tmp_path / "whole/metrics/scalars/train/grad_norm.csv").read_text()
    with small_runs.stopped_after(1):
        train("parts", [])
    small_runs.assert_same_runs(train("parts", []), whole)


def test_a_part_that_would_have_no_effect_is_refused(tmp_path, lm):
    optimizer = torch.optim.SGD(lm.trainable_parameters(), lr=0.1)
    for parts, cause in [
        ({"optimizer": optimizer}, "learning_rate has no effect"),
        ({"labels": tmp_path}, "labels has no effect"),
        ({"reward": object()}, "no stage proposes"),
    ]:
        with pytest.raises(ActPRMError, match=cause):
            small_runs.train("sft", tmp_path, lm=lm, parts=parts)
