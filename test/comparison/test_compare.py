"""Comparisons: that they are fair, that their figures are right, and that they go on."""

import json
import math
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
from filelock import FileLock
from peft import AutoPeftModelForCausalLM

import small_runs
import tiny
from torchrl_actprm import ActPRMError, ActPRMWarning
from torchrl_actprm.comparison import CompareSettings, compare, summary
from torchrl_actprm.comparison.arms import Arms, arm_recipe
from torchrl_actprm.comparison.results import summarise
from torchrl_actprm.data import Conversation, read_logs, split_by_task, write_logs
from torchrl_actprm.data.traces import lines_of
from torchrl_actprm.envs import make_env
from torchrl_actprm.lm import LanguageModel
from torchrl_actprm.modules import Agent
from torchrl_actprm.report import write_report
from torchrl_actprm.trainers import (
    ActPRMSettings,
    Recipe,
    Run,
    SFTSettings,
    collect_logs,
    evaluate,
    evaluate_logs,
)

pytestmark = pytest.mark.xdist_group("compare")
LOGS = [tiny.episode(name, 2, calls=True) for name in "abcdefgh"]
TESTED = split_by_task(LOGS, held_out=0.25, seed=1)[1]
SETTINGS = ActPRMSettings(updates=2, steps_per_update=2, num_thoughts=2, eval_steps=1, save_every=1)
LIVE = SETTINGS.replace(env="toy:Corridor", env_episodes=4, learning_rate=9.0)
PAIR = ("action-only", "actprm")
load = partial(LanguageModel.from_pretrained, lora=2, context=tiny.CONTEXT)


def study(model, out, settings=SETTINGS, *, logs=LOGS, resume=False, **plan):
    plan = CompareSettings(**{"seeds": 1, "test_share": 0.25} | plan)
    return compare(model, logs, out, settings=settings, plan=plan, load=load, resume=resume)


def figures(results):
    return {arm: own | {"seconds": 0, "tokens": 0} for arm, own in results["arms"].items()}


@pytest.fixture(scope="module")
def whole(model_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    plan = {"seeds": 2, "test_episodes": 6, "learning_rates": (0.0, 0.05)}
    return folder, study(model_folder, folder, LIVE, **plan)


@pytest.mark.slow
def test_every_arm_gets_the_same_logs_budget_and_tuning(whole):
    folder, results = whole
    assert list(results["arms"]) == ["base", *PAIR, "relabelled", "logged", "uniform"]
    assert (results["tested"], results["planned"]) == (11, 11)
    assert json.loads((folder / "results.json").read_text()) == {"format_version": 1} | results
    budgets, tasks = set(), set()
    for arm in list(results["arms"])[1:]:
        tried = [Run(folder / arm / f"seed-0-lr-{rate}") for rate in (0.0, 0.05)]
        first, second = (Run(folder / arm / name) for name in results["arms"][arm]["runs"])
        assert first.record["best"]["success_rate"] == max(
            run.record["best"]["success_rate"] for run in tried
        )
        assert second.settings() == first.settings().replace(seed=1)
        assert first.unseen(LOGS) == [e for e in LOGS if e in TESTED or e in held_out()]
        shared = SFTSettings().options().keys() - {"learning_rate", "think"}
        budgets.add(tuple(first.settings().options()[name] for name in sorted(shared)))
        shown = json.loads((folder / arm / "test-1.json").read_text())["episodes"]
        tasks.add(tuple(episode["task_id"] for episode in shown))
    assert len(budgets) == 1
    assert tasks == {(2, 5, 8, 11, 14, 17)}


def held_out():
    return split_by_task([e for e in LOGS if e not in TESTED])[1]


@pytest.mark.slow
@pytest.mark.parametrize("arm", PAIR)
def test_success_and_accuracy_are_those_of_eval(whole, arm):
    folder, results = whole
    lm, own = load(Run(folder / arm / "seed-1").best), results["arms"][arm]
    agent = partial(Agent, lm, think=arm == "actprm", temperature=0.7, seed=1)
    played = evaluate(make_env("toy:Corridor", split="test", max_episodes=6), agent())
    assert own["success"]["by_seed"][1] == played.success_rate
    rates = evaluate_logs(TESTED, agent(decoding="free"))
    hits = rates["argument_match"].hits + rates["reply_match"].hits
    assert (own["accuracy"]["by_seed"][1], own["accuracy"]["units"]) == (hits / 4, 4)


@pytest.mark.slow
def test_perplexity_is_that_of_the_stock_model(whole):
    folder, results = whole
    best = Run(folder / "action-only/seed-1").best
    stock, chat, log_probs = AutoPeftModelForCausalLM.from_pretrained(best), load(best).chat, []
    for episode in TESTED:
        shown = tuple(message.shown(thoughts=False) for message in episode.messages)
        for i in episode.step_indices:
            prompt = chat.prompt(Conversation(shown[:i]))
            log_probs += tiny.oracle(stock, prompt, chat.action_tokens(shown[i])).tolist()
    found = results["arms"]["action-only"]["perplexity"]
    assert found["by_seed"][1] == pytest.approx(
        math.exp(-sum(log_probs) / len(log_probs)), rel=1e-3
    )
    other = results["arms"]["actprm"]["perplexity"]
    assert other["difference"]["value"] == pytest.approx(other["value"] / found["value"])


@pytest.mark.slow
def test_an_arm_is_charged_for_its_tuning_and_its_teacher(whole):
    folder, results = whole

    def tokens(arm):
        found = (Run(path).record["tokens"] for path in (folder / arm).glob("seed-*"))
        return sum(phase["computed"] for each in found for phase in each.values())

    assert results["arms"]["actprm"]["tokens"] == tokens("actprm") / 2
    assert results["arms"]["relabelled"]["tokens"] > (tokens("actprm") + tokens("relabelled")) / 2
    traces = read_logs(folder / "relabelled/traces-0.jsonl")
    assert [e.id for e in traces] == [e.id for e in LOGS if e not in TESTED]
    assert all(e.messages[i].thought is not None for e in traces for i in e.step_indices)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["bandit", "rollouts"])
def test_the_reward_has_no_say_in_the_uniform_arm(tmp_path, mode):
    def trained(name, **changes):
        small_runs.train(
            "actprm",
            tmp_path / name,
            lm=(lm := small_runs.model()),
            mode=mode,
            updates=2,
            **changes,
        )
        return small_runs.weights(lm)

    control = trained("a", weighting="uniform")
    rewarded_otherwise = trained("b", weighting="uniform", reward="exact", scorer="base")
    assert (rewarded_otherwise - control).abs().max() < 1e-4
    assert (trained("c") - control).abs().max() > 1e-2
    critical = ActPRMSettings(mode="rollouts", estimator="gae", lmbda=0.5)
    assert arm_recipe("uniform", Recipe([critical])) == Recipe(
        [ActPRMSettings(mode="rollouts", weighting="uniform")]
    )


@pytest.mark.slow
def test_it_goes_on_after_interruptions_to_the_same_results(model_folder, tmp_path, monkeypatch):
    go = partial(study, model_folder, arms=("action-only", "relabelled"), resume=True)
    expected = go(tmp_path / "unbroken")
    with small_runs.stopped_after(1):
        go(out := tmp_path / "broken")
    assert "unfinished, at update 1 of 2" in write_report(out).read_text()
    with monkeypatch.context() as patch:
        lines = ["{}\n"]

        patch.setattr(
            "torchrl_actprm.relabeling.files.lines_of",
            lambda *a, **k: lines.pop() and lines_of(*a, **k),
        )
        with pytest.raises(IndexError):
            go(out)
    assert "Unfinished: 1 of 2" in write_report(out).read_text()
    assert figures(go(out)) == figures(expected)
    assert Run(out / "action-only/seed-0").record["resumes"] == 1
    assert "resumes" not in Run(out / "actprm/seed-0").record

    for changed, cause in [
        ({"settings": SETTINGS.replace(eval_every=1)}, "eval_every was None"),
        ({"logs": LOGS[1:]}, "the data differ"),
        ({"learning_rates": (0.1,)}, "learning_rates"),
        ({"resume": False}, "exists already"),
    ]:
        with pytest.raises(ActPRMError, match=cause):
            go(out, **changed)
    grown = go(out, arms=("action-only",), seeds=2)["arms"]
    assert [grown[arm]["seeds"] for arm in ("action-only", "relabelled")] == [[0, 1], [0]]


@pytest.mark.slow
def test_work_that_another_process_holds_is_left_for_last(model_folder, tmp_path, monkeypatch):
    study(model_folder, tmp_path, arms=("base",))
    (tmp_path / "action-only").mkdir()
    (held := FileLock(tmp_path / "action-only/.seed-0.lock")).acquire()
    said = []

    def say(arms, text):
        said.append(text.split()[0] + " action-only" * ("action-only" in text))
        if text.startswith("Waiting"):
            held.release()

    monkeypatch.setattr(Arms, "say", say)
    assert study(model_folder, tmp_path, arms=PAIR, resume=True)["tested"] == 3
    assert said == [
        "Training",
        "Testing",
        "Waiting",
        *(f"{s} action-only" for s in ("Training", "Testing")),
    ]


@pytest.mark.slow
def test_test_tasks_in_the_logs_are_left_out(model_folder, tmp_path):
    logs = collect_logs(make_env(env := "babyai:GoToObj", split="test", max_episodes=3))
    logs[0], logs[1] = replace(logs[0], task_id=None), replace(logs[1], task_id="another")
    settings, plan = (
        SETTINGS.replace(env=env, env_episodes=4, env_max_turns=1),
        {"test_episodes": 4, "test_share": 0},
    )
    results = study(model_folder, tmp_path, settings, logs=logs, arms=("base",), **plan)
    assert "2 test tasks seem to be in the logs" in summary.verdicts(results)[-1]
    assert results["arms"]["base"]["success"]["units"] == 2


@pytest.mark.slow
def test_no_log_that_the_model_was_trained_on_is_tested(model_folder, tmp_path):
    def start(name, logs):
        return small_runs.train(
            "sft",
            tmp_path / name,
            lm=load(model_folder),
            data=logs,
            updates=1,
            held_out=0,
            think=False,
        ).best

    with pytest.raises(ActPRMError, match="trained on every test task"):
        study(start("a", LOGS), tmp_path / "refused")
    with pytest.warns(ActPRMWarning, match="left out 1 test logs"):
        results = study(start("b", TESTED[:1]), tmp_path / "study", arms=("base",))
    assert results["arms"]["base"]["accuracy"]["units"] == 2


@pytest.mark.slow
def test_relabelling_does_no_work_that_has_no_effect(model_folder, tmp_path):
    settings = SETTINGS.replace(scorer="base", max_turns=1, updates=None)
    study(model_folder, tmp_path, settings, arms=("relabelled",))
    assert not (tmp_path / "actprm").exists()
    (trace, *_) = read_logs(tmp_path / "relabelled/traces-0.jsonl")
    assert [trace.messages[i].thought is None for i in trace.step_indices] == [False, True]
    assert Run(tmp_path / "relabelled/seed-0").recipe().updates == 3


def made_up(folder, arms, env="game"):
    """The results of arms with these scores, a record a seed."""
    for arm, seeds in arms.items():
        (folder / arm).mkdir()
        for seed, scores in enumerate(seeds):
            rest = {"format_version": 1, "run": None, "cost": {"seconds": 0, "tokens": 0}}
            (folder / arm / f"test-{seed}.json").write_text(json.dumps(rest | scores))
    record = {
        "settings": {"stages": [{"seed": 0, "env": env}]},
        "data": {},
        "arms": list(arms),
        "seeds": 2,
    }
    return summarise(folder, record)


def test_differences_are_paired_and_put_in_plain_words(tmp_path):
    def wins(first, last):
        return {"won": [int(first <= task < last) for task in range(100)]}

    arms = {
        "base": [wins(0, 10)],
        "action-only": [wins(0, 50)] * 2,
        "actprm": [wins(0, 60)] * 2,
        "uniform": [wins(40, 100)] * 2,
        "logged": [wins(0, 55), wins(0, 95)],
    }
    base, actprm, reward, uniform, logged = summary.verdicts(made_up(tmp_path, arms))
    assert "is worse than action-only cloning: live success, -40.0 points" in base
    assert "is better than action-only cloning: live success, +10.0 points" in actprm
    assert "within noise: live success, +10.0 points" in uniform  # It wins other tasks.
    assert "difference from the uniform control is within noise: live success, +0.0" in reward
    assert "within noise: live success, +25.0 points" in logged  # Its seeds disagree.


def test_a_task_that_a_fault_lost_counts_for_no_arm(tmp_path):
    arms = {"action-only": [{"won": [1, 1, 0]}], "actprm": [{"won": [None, 1, 0], "faults": 1}]}
    figures = [own["success"] for own in made_up(tmp_path, arms)["arms"].values()]
    assert [(each["value"], each["units"]) for each in figures] == [(0.5, 2)] * 2


def test_a_win_that_took_more_compute_says_so(tmp_path):
    def arm(wins, tokens):
        won = [int(task < wins) for task in range(100)]
        return [{"won": won, "cost": {"seconds": 1, "tokens": tokens}}] * 2

    arms = {
        "action-only": arm(50, 100),
        "actprm": arm(70, 370),
        "logged": arm(70, 120),
        "relabelled": arm(51, 500),
        "uniform": arm(30, 370),
    }
    (caveat,) = (text for text in summary.verdicts(made_up(tmp_path, arms)) if "tokens" in text)
    assert caveat.startswith("Act-PRM computed 3.7 times the tokens of action-only cloning")


def test_without_an_env_fit_is_judged_and_lower_perplexity_is_better(tmp_path):
    def fit(nats):
        return {"steps": [2] * 9, "hits": [1] * 9, "tokens": [4] * 9, "nats": [nats] * 9}

    results = made_up(tmp_path, {"action-only": [fit(8)] * 2, "actprm": [fit(4)]}, env=None)
    accuracy, perplexity, *caveats = summary.verdicts(results)
    assert "within noise: action accuracy, +0.0 points" in accuracy
    assert "is better than action-only cloning: action perplexity, 0.37 times" in perplexity
    assert [text.split()[:2] for text in caveats] == [
        ["Unfinished:", "3"],
        ["With", "one"],
        ["With", "no"],
    ]


@pytest.mark.slow
def test_the_command(actprm, model_folder):
    write_logs(LOGS, "logs.jsonl")
    small = "--updates 1 --steps-per-update 2 --eval-steps 1 --thought-tokens 3 --action-tokens 3"
    live = "toy:Corridor --env-episodes 2 --test-episodes 4 --time-limit 1000"
    line = f"compare logs.jsonl {live} --model {model_folder} {small} --preset babyai --seeds 1"
    out = actprm(f"{line} --arms action-only,actprm --out study")
    assert "One test task gives no interval" in out
    assert "Act-PRM: its difference from action-only cloning is within noise" in out
    assert "4 test tasks of toy:Corridor and 2 logged steps" in out
    assert Run("study/actprm/seed-0").record["model"]["context"]["history"] == 0
    assert Path("study/report.html").is_file()
    shutil.move("study", "moved")
    assert actprm("compare logs.jsonl --out moved --resume") == out.replace("study", "moved")
    assert "Training" not in actprm.err
    assert "is a comparison" in actprm("eval toy:Corridor --from moved", status=2)
