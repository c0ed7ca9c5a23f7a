"""What ``sft`` and ``train`` do with no flags: tune, stop, skip, pick, and say so."""

import json
import math
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import small_runs
import tiny
from torchrl_actprm import ActPRMError
from torchrl_actprm.data import Context, Episode, Message, write_logs
from torchrl_actprm.evaluation import validation
from torchrl_actprm.lm import LanguageModel
from torchrl_actprm.runs.ranking import can_be_beaten, takes_place_of
from torchrl_actprm.runs.state import TrainerState
from torchrl_actprm.settings.default_recipe import default_recipe
from torchrl_actprm.trainers import Recipe, Run, SFTSettings, planning
from torchrl_actprm.trainers.log_splits import split_logs
from torchrl_actprm.trainers.rate_search import find_learning_rate

CONTEXT = Context(thought_tokens=24, action_tokens=6)


def boxes(count=28, answer="X{}7", thought=None):
    """The answer can be quoted from the context."""
    text = "Box {0} holds X{0}7. Box {1} holds Y{0}3. What is in box {0}?"
    return [
        Episode(
            (
                Message("user", text.format(n, n + 1)),
                Message("assistant", answer.format(n), thought=thought),
            )
        )
        for n in range(count)
    ]


def model():
    torch.manual_seed(0)
    return LanguageModel(tiny.model("llama"), tiny.tokenizer(), lora=2, context=CONTEXT)


@pytest.fixture(autouse=True)
def _few_steps_of_evidence(monkeypatch):
    monkeypatch.setattr("torchrl_actprm.evidence.model._ITERATIONS", 5)


@pytest.fixture
def accuracies(monkeypatch):
    """A tiny model learns nothing, so each kind of agent is given the accuracy that it shows."""
    given, real = {}, validation._accuracies

    def shown(marks):
        return real(marks) | {"accuracy": given["thinks" if given["lm"].chat.quoting else "not"]}

    def act(lm, *arguments, real=validation._act):
        given["lm"] = lm
        return real(lm, *arguments)

    monkeypatch.setattr(validation, "_accuracies", shown)
    monkeypatch.setattr(validation, "_act", act)
    return given


def train(out, logs=None, **changes):
    recipe = default_recipe({"updates": 5, "steps_per_update": 2, "num_thoughts": 2} | changes)
    return small_runs.train(recipe, out, lm=model(), data=logs or boxes(), resume=True)


def skipped(run):
    return [stage.get("skipped") for stage in run.record["stages"]]


@pytest.mark.parametrize(
    ("distance", "wanted"),
    [
        # The gain at a rate r is d² - (d - r)². Here the best of the tried rates is 9e-4.
        (1e-3, 3e-4 + 6e-4 * (0.6 * 0.99 - 0.51) / (0.99 - 0.51)),
        (1e-6, 1e-4 / 3),
        (1.0, 1e-3),
    ],
)
def test_the_rate_is_where_a_first_step_has_most_of_its_gain(distance, wanted):
    weight = torch.zeros(1, dtype=torch.float64, requires_grad=True)
    (weight - distance).square().sum().backward()
    rate = find_learning_rate([weight], lambda: float((weight - distance).square()), 1e-4)
    assert rate == pytest.approx(wanted, rel=0.02)
    assert weight.item() == 0


def test_rounding_that_hides_the_gain_of_a_small_step_does_not_end_the_search():
    weight, losses = torch.ones(1, requires_grad=True), iter([90, 90.2, 89, 85, 70, 95])
    weight.sum().backward()
    found = find_learning_rate([weight], lambda: next(losses), 1e-4)
    assert found == pytest.approx(3e-4 + (12 - 5) / (20 - 5) * 6e-4)  # Where the gain is 12 of 20.


def test_an_interrupted_search_leaves_the_weights_as_they_were():
    weight, losses = torch.ones(2, requires_grad=True), iter([2.0, 1.0])
    weight.sum().backward()
    with pytest.raises(StopIteration):
        find_learning_rate([weight], lambda: next(losses), 0.1)
    assert weight.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("steps", "held_out", "sizes"),
    [
        (20, 8, (8, 10, 5)),
        (400, 40, (8, 10, 10)),
        (5000, 500, (16, 40, 4)),
        (10**5, 999, (32, 20, 79)),
    ],
)
def test_cloning_is_sized_to_the_logs(lm, steps, held_out, sizes):
    logs = split_logs(lm, boxes(), recipe := Recipe([SFTSettings()]), 2)
    logs.record.update(train_steps=steps, held_out_steps=held_out)
    options = planning.with_defaults(recipe, lm, logs).options()
    assert tuple(map(options.get, ("steps_per_update", "eval_every", "patience"))) == sizes
    assert (options["schedule"], options["learning_rate"]) == ("plateau", None)
    told = planning.with_defaults(recipe.replace(updates=7), lm, logs).options()
    assert (told["schedule"], told["patience"], told["steps_per_update"]) == ("linear", None, 16)


def stalls(accuracies, loss=1.0):
    state, found = TrainerState(), []
    for accuracy in accuracies:
        state.losses.append(loss)
        metrics = {"accuracy": accuracy, "likelihood_logged": 0.5, "steps": 100}
        state.record_validation(metrics, patience=10, min_loss=0.6)
        found.append("learned" if state.learned else state.stale)
    return found


def test_noise_is_no_gain_but_small_gains_add_up():
    assert stalls([0.5, 0.54, 0.46, 0.54, 0.56, 0.6, 0.62]) == [0, 1, 2, 3, 0, 1, 0]


def test_only_a_model_that_knows_the_logs_by_heart_stops_at_its_first_stall():
    assert stalls([0.5, 0.7, 0.7], loss=0.1) == [0, 0, "learned"]
    assert stalls([1.0, 1.0], loss=0.1) == [0, "learned"]
    assert stalls([1.0, 1.0], loss=0.13) == [0, 1]
    assert stalls([0.5, 0.5], loss=0.29) == [0, "learned"]
    assert stalls([0.6, 0.6], loss=0.29) == [0, 1]


@pytest.mark.parametrize(("loss", "halvings"), [(0.1, 2), (0.2, 0)])
def test_the_rate_drops_once_when_the_logs_are_known_by_heart(loss, halvings):
    state = TrainerState()
    for accuracy in (0.8, 0.9, 1.0):
        state.losses.append(loss)
        state.record_validation({"accuracy": accuracy, "steps": 100}, patience=10, min_loss=0.6)
    assert (state.halvings, state.learned) == (halvings, False)


@pytest.mark.parametrize(("name", "counted"), [("accuracy", "steps"), ("success_rate", "episodes")])
def test_thinking_must_win_by_more_than_a_standard_error(name, counted):
    def agent(share, thinks):
        return {name: share, counted: 25, "thinks": thinks, "picked_by": name}

    assert [can_be_beaten(agent(right / 25, False)) for right in (23, 24)] == [True, False]
    bar = 0.8 + math.sqrt(0.8 * 0.2 / 25)
    assert not takes_place_of(agent(bar - 0.01, True), agent(0.8, False), offline=True)
    assert takes_place_of(agent(bar + 0.01, True), agent(0.8, False), offline=True)
    assert takes_place_of(agent(0.81, True), agent(0.8, True), offline=True)
    assert takes_place_of(agent(0.8, False), agent(0.8, True), offline=True)
    assert [can_be_beaten(agent(share, False)) for share in (0.92, 0.98, 1)] == [True, False, False]


def test_a_stored_best_model_is_not_replaced_for_lack_of_an_accuracy():
    stored = {"likelihood_logged": 0.9, "picked_by": "likelihood_logged"}
    new = {"accuracy": 0.1, "thinks": False}
    assert not takes_place_of(new | {"likelihood_logged": 0.8}, stored, offline=True)
    assert takes_place_of(new | {"likelihood_logged": 0.95}, stored, offline=True)


@pytest.mark.slow
@pytest.mark.parametrize(("thinking", "thinks"), [(0.75, True), (0.625, False)])
def test_validation_picks_the_agent_and_both_are_kept(tmp_path, accuracies, thinking, thinks):
    accuracies.update({"not": 0.5, "thinks": thinking})
    run = train(tmp_path, updates=10)
    assert run.record["best"] == run.record["thinking" if thinks else "thoughtless"]
    assert skipped(run)[3] == (None if thinks else "no agent that thinks has beaten cloning")
    assert run.settings().options().get("think", True) is thinks
    for name, quotes in {"thoughtless": False, "thinking": True, "best": thinks}.items():
        assert json.loads((tmp_path / name / "actprm.json").read_text())["quoting"] is quotes
        assert Run(tmp_path / name).settings().options().get("think", True) is quotes
    kept = run.samples("train")[run.record["stages"][0]["updates"]]["steps"]
    assert all(s["thoughts"] == [f"Box {s['action'][1:-1]} holds {s['action']}."] for s in kept)


@pytest.mark.slow
def test_stages_that_cannot_help_are_skipped(tmp_path, accuracies):
    accuracies.update({"not": 1.0})
    perfect = train(tmp_path / "a")
    assert skipped(perfect) == [None, *["validation leaves no room for a gain"] * 3, None]
    assert [perfect.record["stages"][index]["updates"] for index in (0, 4)] == [2, 5]
    assert skipped(train(tmp_path / "b", boxes(5)))[1].startswith("too few steps are held out")
    accuracies.update({"not": 0.5})
    reasons = skipped(train(tmp_path / "c", boxes(answer="yes")))
    assert reasons[1].startswith("no quotes from the context explain")
    assert reasons[2] == "there are no thoughts to learn"
    own = train(tmp_path / "d", boxes(thought="I look."))
    assert skipped(own)[1:3] == ["the logs have thoughts of their own", None]
    assert not json.loads((tmp_path / "d/thinking/actprm.json").read_text())["quoting"]
    with pytest.raises(ActPRMError, match="no thoughts to learn; give --teacher"):
        train(tmp_path / "e", boxes(answer="yes"), think=True)


@pytest.mark.slow
def test_the_default_recipe_resumes_in_any_stage(tmp_path, accuracies):
    accuracies.update({"not": 0.25, "thinks": 0.75})
    whole = train(tmp_path / "whole", save_every=1, updates=10)
    assert [stage.get("updates") for stage in whole.record["stages"]] == [4, None, 9, 10]
    for update in (4, 6, 9):
        with small_runs.stopped_after(update):
            train(tmp_path / "stopped", save_every=1, updates=10)
    small_runs.assert_same_runs(train(tmp_path / "stopped", save_every=1, updates=10), whole)


def test_a_teacher_or_a_mode_adapts_the_recipe():
    def kinds(**options):
        return [stage.kind for stage in default_recipe(options).stages]

    thinking = ["relabel", "sft", "actprm"]
    assert kinds() == ["sft", *thinking]
    assert kinds(teacher="big") == kinds(examples="lookup") == ["sft", *thinking, *thinking]
    assert kinds(think=True) == kinds(think=True, teacher="big") == thinking
    assert kinds(think=False) == ["sft"]
    assert kinds(mode="rollouts") == kinds(reward="exact") == ["actprm"]


@pytest.mark.slow
def test_with_no_flags_train_begins_as_sft_does_and_both_say_how_it_went(
    actprm, model_folder, monkeypatch
):
    write_logs(boxes(answer="yes"), "logs.jsonl")
    monkeypatch.setattr(planning, "_real_plateau", lambda _: 10)
    monkeypatch.setattr(planning, "_MOST_PASSES", 1)
    said = [actprm(f"{command} logs.jsonl --model {model_folder}") for command in ("sft", "train")]
    assert re.search(r"A learning rate of \S+ suits.*may take up to about", actprm.err, re.DOTALL)
    cloned, trained = Run("runs/sft"), Run("runs/train")
    found, wanted = (
        load_file(each.best / "adapter_model.safetensors") for each in (trained, cloned)
    )
    torch.testing.assert_close(found, wanted, atol=0, rtol=0)
    assert cloned.record["updates"] == 20
    hits = round(8 * cloned.record["best"]["accuracy"])
    for text in said:
        assert f"{hits} of 8 held-out actions were exactly right" in text
        assert "Before training: 0%." in text
        assert ("That is a poor result. Try" in text) is (hits < 6)
    assert "Thinking was not tried" in said[1]
    assert "--resume needs the run's folder" in actprm("sft logs.jsonl --resume", status=2)
    assert not Path("runs/sft-2").exists()
