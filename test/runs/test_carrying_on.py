"""Longer runs, runs from other runs, and which tasks a run has seen."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

import small_runs
import tiny
import toy
from torchrl_actprm import ActPRMError, ActPRMWarning
from torchrl_actprm.data import Message, split_by_task, write_logs
from torchrl_actprm.runs import checkpoints
from torchrl_actprm.trainers import RLSettings, Run, train_rl


@pytest.fixture
def rates(monkeypatch):
    found, step = [], torch.optim.Adam.step

    def stepping(adam):
        found.append(adam.param_groups[0]["lr"])
        return step(adam)

    monkeypatch.setattr(torch.optim.Adam, "step", stepping)
    return found


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "options"),
    [("sft", {}), ("actprm", {}), ("curriculum", {}), ("rl", {"minibatch_size": 4})],
)
def test_a_finished_run_goes_on_for_more_updates(tmp_path, rates, kind, options):
    small_runs.train(kind, tmp_path, updates=2, **options)
    with pytest.warns(ActPRMWarning, match="was to end at update 2, and now ends at 5"):
        run = small_runs.train(kind, tmp_path, updates=5, resume=True, **options)
    assert rates == pytest.approx([0.02 * share for share in (1, 1 / 2, 3 / 5, 2 / 5, 1 / 5)])
    assert (run.record["updates"], run.record["finished"]) == (5, True)
    assert [update for update, _ in run.metrics()["train/grad_norm"]] == [1, 2, 3, 4, 5]
    with pytest.raises(ActPRMError, match="updates was 5 and is 4"):
        small_runs.train(kind, tmp_path, updates=4, resume=True, **options)


@pytest.mark.slow
def test_a_mistyped_number_of_updates_can_be_taken_back(tmp_path):
    small_runs.train("sft", tmp_path, updates=2)
    with small_runs.stopped_after(3):
        small_runs.train("sft", tmp_path, updates=400, resume=True)
    assert small_runs.train("sft", tmp_path, updates=4, resume=True).record["updates"] == 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda state: state.update(new=1), "holds new"),
        (lambda state: state["standing"].update(new=1), "holds new"),
        (lambda state: state["ranks"][0]["parts"].update(new=1), "holds new"),
        (lambda state: state["ranks"][0]["parts"].clear(), "lacks source"),
    ],
)
def test_no_entry_of_a_checkpoint_is_skipped(tmp_path, change, cause):
    with small_runs.stopped_after(1):
        small_runs.train("sft", tmp_path)
    change(state := checkpoints.load(tmp_path))
    checkpoints.save(tmp_path, 2, state)
    with pytest.raises(ActPRMError, match=cause):
        small_runs.train("sft", tmp_path, resume=True)


@pytest.mark.slow
def test_from_takes_the_final_model_and_says_what_it_leaves(actprm, model_folder):
    write_logs(small_runs.LOGS, "logs.jsonl")
    train = "train logs.jsonl --mode bandit --updates 1 --steps-per-update 2 --eval-steps 1"
    train += " --learning-rate 0"
    own = "--examples lookup --num-thoughts 2"
    actprm(f"{train} --out a --model {model_folder} --thought-tokens 2 {own}")
    tiny.nudge(lm := small_runs.LanguageModel.from_pretrained("a/final")).save("a/final")
    actprm(f"{train} --out b --from a/final")
    assert f"add: {own}" in actprm.err
    assert small_runs.weights(small_runs.LanguageModel.from_pretrained("b/final")).equal(
        small_runs.weights(lm)
    )
    assert (Run("a/final").folder, Run("a").model) == (Path("a"), Path("a/best"))
    actprm(f"{train} --out c --from a {own}")
    assert "add:" not in actprm.err


@pytest.mark.slow
def test_rl_takes_a_world_class(lm, tmp_path):
    settings = RLSettings(updates=1, num_envs=2, turns_per_update=2, eval_episodes=1)
    run = train_rl(lm, toy.Lever, tmp_path, settings=settings)
    assert (run.record["data"]["env"], run.metrics()["train/episodes"]) == ("Lever", [(1, 2)])


def under(system, episode, **changes):
    return replace(episode, messages=(Message("system", system), *episode.messages[1:]), **changes)


def test_a_run_has_seen_the_tasks_of_its_own_domain_only(tmp_path):
    airline = [under("Airline, 15 May.", episode) for episode in small_runs.LOGS]
    run = small_runs.train("sft", tmp_path, data=airline, updates=1, held_out=0.3)
    trained, held_out = split_by_task(airline, held_out=0.3)
    assert run.unseen(airline) == held_out
    assert run.unseen([under("Airline, 16 June.", episode) for episode in trained]) == []
    assert run.unseen([replace(episode, task_id=None) for episode in trained]) == []
    with pytest.warns(ActPRMWarning, match="4 episodes have the id or the request"):
        run.unseen([under("Flights.", episode, task_id=None) for episode in trained])
    retail = [under("Retail.", episode) for episode in trained]
    with pytest.warns(ActPRMWarning, match="4 episodes have the id or the request"):
        assert run.unseen(retail) == retail


def test_what_a_split_holds_out_is_unseen_when_the_task_is_in_the_system_prompt(tmp_path):
    logs = [under(f"Go to room {n}.", tiny.episode("a", n + 1), task_id=None) for n in range(4)]
    run = small_runs.train("sft", tmp_path, data=logs, updates=1, held_out=0.1)
    assert run.unseen(logs) == split_by_task(logs)[1]


@pytest.mark.slow
def test_an_adapter_resumes_after_its_parent_was_trained_further(actprm, model_folder):
    write_logs(small_runs.LOGS, "logs.jsonl")
    sft = "sft logs.jsonl --steps-per-update 2 --eval-steps 1 --learning-rate 0.01"
    actprm(f"{sft} --model {model_folder} --lora-rank 0 --updates 1 --out parent")
    child = f"{sft} --from parent/final --lora-rank 2 --updates 2"
    actprm(f"{child} --out whole")
    actprm(f"{child} --out child --time-limit 0")
    actprm("sft logs.jsonl --out parent --resume --updates 2")
    actprm("sft logs.jsonl --out child --resume")
    found, whole = (Path(run, "final/adapter_model.safetensors") for run in ("child", "whole"))
    assert found.read_bytes() == whole.read_bytes()
