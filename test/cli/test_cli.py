"""The commands and the example, as a user runs them."""

import io
import json
import re
import runpy
import subprocess
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM

import tiny
from torchrl_actprm.cli import demo, main
from torchrl_actprm.data import read_logs
from torchrl_actprm.lm import LanguageModel, Span
from torchrl_actprm.modules import Critic
from torchrl_actprm.trainers import Run

ENV = "babyai:GoToObj"
SMALL = "--thought-tokens 4 --action-tokens 4 --num-thoughts 2 --steps-per-update 4 --eval-steps 4"


@pytest.mark.slow
@pytest.mark.parametrize("actions", ["commands", "tools"])
def test_collect_train_relabel_and_eval(actprm, model_folder, actions):
    assert "6 succeeded" in actprm(
        f"collect {ENV} --episodes 6 --actions {actions} --out logs.jsonl"
    )
    live = f"--history 0 --learning-rate 0.01 --env {ENV} --env-episodes 2 --env-max-turns 2"
    out = actprm(
        f"train logs.jsonl --out run --mode bandit --model {model_folder} --updates 2 "
        f"{SMALL} {live}"
    )
    assert "computed" in out
    assert Run("run").record["best"]["picked_by"] == "success_rate"

    lm, stock = (
        LanguageModel.from_pretrained("run/best"),
        AutoPeftModelForCausalLM.from_pretrained("run/final"),
    )
    (found,) = lm.score([Span((1, 2), (3, 4))])
    assert lm.chat.context.history == 0
    torch.testing.assert_close(found, tiny.oracle(stock, (1, 2), (3, 4)))
    assert not torch.allclose(found, tiny.oracle(tiny.model("llama"), (1, 2), (3, 4)), atol=1e-3)

    actprm("relabel logs.jsonl --from run --out thoughts.jsonl --max-episodes 2")
    for old, new in zip(read_logs("logs.jsonl")[:2], read_logs("thoughts.jsonl"), strict=True):
        assert [replace(m.action(), extra="{}") for m in new.messages] == list(old.messages)
        assert all(new.messages[index].thought is not None for index in new.action_indices)

    for flags, decoding, invalid in [
        ("", "admissible", 0),
        ("--decoding free --no-think", "free", 1),
    ]:
        result = json.loads(
            actprm(f"eval {ENV} --from run --episodes 3 --max-turns 2 --json {flags}")
        )
        wanted = {
            "episodes": 3,
            "decoding": decoding,
            "invalid_action_rate": invalid,
            "actions": actions,
        }
        assert result.items() >= wanted.items()


@pytest.mark.slow
def test_flags_go_on_top_of_a_preset_and_zero_is_a_value(actprm, model_folder):
    actprm(f"collect {ENV} --episodes 3 --out logs.jsonl")
    common = f"train logs.jsonl --updates 1 --max-turns 2 --held-out 0 {SMALL}"
    actprm(
        f"{common} --model {model_folder} --out a --preset nobandit --gamma 0 --no-keep-thoughts"
    )
    wanted = {"mode": "rollouts", "weighting": "raw", "gamma": 0, "view": "hindsight"}
    assert Run("a").settings().options().items() >= wanted.items()
    actprm(f"{common} --from a --out b --preset bandit --learning-rate 0")
    assert (
        Run("b").settings().options().items()
        >= {"mode": "bandit", "frozen_hindsight": False}.items()
    )
    assert Run("b").record["model"]["context"]["keep_thoughts"] is False
    first, second = (
        LanguageModel.from_pretrained(f"{run}/final").trainable_parameters() for run in "ab"
    )
    torch.testing.assert_close(first, second)


@pytest.mark.slow
def test_rl_goes_on_from_a_run_as_that_run_acted(actprm, model_folder):
    small = "--turns-per-update 4 --num-envs 2 --max-turns 2 --eval-episodes 2 --updates 2"
    acting = "--no-think --decoding free --action-tokens 3 --actions tools"
    out = actprm(f"rl {ENV} --model {model_folder} --out a {small} {acting}")
    assert re.search(r"0 of 2 validation episodes were won: 0% .* Before training: 0%", out)
    result = json.loads(actprm(f"eval {ENV} --from a --episodes 1 --max-turns 1 --json"))
    assert (result["think"], result["decoding"], result["actions"]) == (False, "free", "tools")

    critic = Critic(LanguageModel.from_pretrained("a/best"))
    torch.nn.init.constant_(critic.head.bias, 3)
    critic.save("a/best")
    actprm(f"rl {ENV} --from a --out b {small} --estimator vtrace --gamma 0")
    assert (Run("b").settings().acting.think, Run("b").settings().gamma) == (False, 0)
    assert Run("b").metrics()["train/value"][0] == (1, 3)
    actprm(
        f"rl babyai:GoToLocal --from a --out c {small} --think"
    )  # Other rewards, so a new critic.
    assert Run("c").metrics()["train/value"][0] == (1, 0)

    actprm(f"collect {ENV} --episodes 1 --max-turns 1 --all-episodes --out logs.jsonl")
    assert "Wrote 1" in actprm("relabel logs.jsonl --from c --out new.jsonl --thought-tokens 2")


@pytest.mark.slow
def test_the_expert_and_random_moves(actprm):
    expert, random = (
        json.loads(actprm(f"eval {ENV} --{who} --episodes 20 --max-turns 20 --json"))
        for who in ("expert", "random")
    )
    assert (expert["successes"], expert["success_rate"], expert["ci95"][1]) == (20, 1, 1)
    assert random["successes"] < 10


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("train absent.jsonl --out run", "absent.jsonl: cannot read it"),
        ("train logs.jsonl --out used", "exists already"),
        ("train logs.jsonl --out run --mode rollouts --gamma 2", "gamma must be at most 1"),
        ("train logs.jsonl --out run --temperature nan", "temperature must be a finite number"),
        ("train logs.jsonl --out run --examples absent", "absent: cannot read it"),
        ("train logs.jsonl --out run --model used", "cannot load"),
        ("train logs.jsonl --out run --model m --from used", "not both"),
        ("train logs.jsonl --out run --model MODEL --calls-only", "no tool call"),
        ("train logs.jsonl --out run --model MODEL --env chess", "no env 'chess'"),
        ("train logs.jsonl --out run --model MODEL --device gpu", "no device"),
        ("train logs.jsonl --out run --model MODEL --max-tokens 50", "raise max_tokens"),
        ("train logs.jsonl --out run --model MODEL --max-tokens 5000", "between 1 and 4096"),
        ("train failed.jsonl --out run", "--all-episodes"),
        (
            "train logs.jsonl --out run --mode bandit --keep 0.9",
            "no effect without a relabel stage",
        ),
        ("train logs.jsonl --out run --gama 2", "--gamma"),
        (f"rl {ENV} --out used", "exists already"),
        (f"rl {ENV} --out run --max-turns 0", "max_turns must be at least 1, not 0"),
        (f"rl {ENV} --out run --asynchronous", "workers"),
        (f"rl {ENV} --out run --model MODEL --max-tokens 50", "raise max_tokens"),
        ("compare logs.jsonl --out run --arms base,best", "arms must be 'base'"),
        ("compare logs.jsonl --out run --learning-rates 1e-3;2", "like 1e-4,3e-4"),
        ("compare logs.jsonl --out run --model MODEL --max-episodes 2", "need 3 tasks"),
        ("compare logs.jsonl --out run --test-share 0", "nothing to test on"),
        ("compare logs.jsonl --out run --test-episodes 5", "needs an env"),
        ("compare logs.jsonl --out run --model MODEL --arms logged", "no thoughts of their own"),
        ("compare logs.jsonl chess --out run --model MODEL", "no env 'chess'"),
        ("compare logs.jsonl --out used", "exists already"),
        ("report used", "not a run folder"),
        ("rl chess --out run", "no env 'chess'"),
        ("relabel logs.jsonl --from used --out logs.jsonl --overwrite", "is the input"),
        ("relabel logs.jsonl --from used --out new.jsonl", "not a run folder"),
        ("relabel logs.jsonl --out new.jsonl", "--from RUN, or --model"),
        ("convert logs.jsonl --out logs.jsonl --overwrite", "is the input"),
        ("convert logs.jsonl --out new.jsonl.gz", "plain JSONL"),
        ("convert . --out new.jsonl", "inside the input folder"),
        ("convert logs.jsonl --out failed.jsonl", "exists"),
        ("convert logs.jsonl --out new.jsonl --view hindsight", "no thought"),
        ("convert failed.jsonl --out new.jsonl --successful-only", "is a success"),
        ("inspect used/file", "it is not JSON, a table or ReAct text"),
        ("sft logs.jsonl --out run --model MODEL --think", "no thought to train on"),
        ("export used --out new", "not a run folder"),
        (f"eval {ENV} --logs logs.jsonl --model MODEL", "not both"),
        ("eval --logs logs.jsonl --expert", "need an env"),
        (f"collect {ENV} --out logs.jsonl", "exists"),
        (f"collect {ENV} --out new.jsonl --episodes 0", "--episodes"),
        (f"eval {ENV}", "exactly one of"),
        ("eval babyai:Nowhere --random", "no level 'Nowhere'"),
    ],
)
def test_a_mistake_gets_one_line_and_status_2_and_leaves_nothing(actprm, model_folder, line, cause):
    actprm(f"collect {ENV} --episodes 3 --out logs.jsonl")
    Path("failed.jsonl").write_text('{"messages": [], "reward": 0}')
    Path("used").mkdir()
    Path("used/file").write_text("mine")

    def files():
        return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}

    before = files()
    *progress, error = actprm(line.replace("MODEL", model_folder), status=2).splitlines()
    assert error.startswith("Error: ")
    assert cause in error
    assert all(
        said.startswith(("Using ", "Training ", "Sized ", "At contexts ")) for said in progress
    )
    assert files() == before


@pytest.mark.slow
def test_the_babyai_demo(actprm, model_folder):
    out = actprm(f"demo babyai --model {model_folder} --updates 2 --episodes 1")
    assert all(part in out for part in ("The agent thinks", "The thinking agent won"))
    assert Run("runs/demo").record["finished"]
    assert 'class="grid"' in Path("runs/demo/report.html").read_text()
    assert "every worked example" not in actprm.err


@pytest.mark.slow
def test_the_lookup_demo(actprm, model_folder, monkeypatch):
    monkeypatch.setitem(demo._WORLDS, "lookup", replace(demo._WORLDS["lookup"], logs=30))
    shown = actprm(f"demo --model {model_folder} --updates 2 --episodes 2")
    assert re.search(r"Cloning the actions won \d\.\n  The thinking agent won \d", shown)
    assert not any(m.thought for e in read_logs("runs/demo/logs.jsonl") for m in e.messages)
    assert "<mark>" in Path("runs/demo/report.html").read_text()


def test_main_prints_to_any_stream():
    for words, text in [
        (["--version"], "0.3.0"),
        (["--help"], "Commands"),
        (["sft", "--help"], "--out"),
    ]:
        with redirect_stdout(printed := io.StringIO()), pytest.raises(SystemExit) as ended:
            main(words)
        assert (ended.value.code, text in printed.getvalue()) == (0, True)


def test_help_shows_a_few_flags_first_and_the_rest_in_groups(actprm):
    sections = dict(
        re.findall(r"^(\w[\w ]*):\n((?:  .*\n)+)", actprm("train --help"), re.MULTILINE)
    )
    flags = {
        title: re.findall(r"^  (--[\w-]+)", text, re.MULTILINE) for title, text in sections.items()
    }
    assert list(flags)[:2] == ["Arguments", "Main options"]
    assert flags["Main options"][:2] == ["--out", "--model"]
    assert len(flags["Main options"]) <= 12
    assert "--keep" in flags["Labelling"]


@pytest.mark.slow
def test_help_does_not_wait_for_torch():
    command = [sys.executable, "-X", "importtime", "-m", "torchrl_actprm", "train", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--kl-coeff" in done.stdout
    assert " torch\n" not in done.stderr


@pytest.mark.slow
def test_the_example_lowers_its_loss(model_folder, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["example", model_folder, "4"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/01_actprm_from_parts.py"))
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("update")]
    losses = [float(line.split()[3].rstrip(",")) for line in lines]
    assert len(losses) == 4
    assert losses[-1] < losses[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("02_online_rl_with_gae", "won 0 of 0 episodes, 4 truncations", "8 truncations"),
        ("03_async_rl_with_vtrace", "lag 0, rho 1.00 to 1.00", "won 0 of 4 episodes"),
    ],
)
def test_the_rl_examples(model_folder, name, first, second):
    script = Path(__file__).parents[2] / f"examples/{name}.py"
    done = subprocess.run(
        [sys.executable, script, model_folder, "2"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    lines = done.stdout.splitlines()
    assert first in lines[0]
    assert second in lines[1]
