"""Settings from files, resuming from the command line, and the loggers."""

import os
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import small_runs
from torchrl_actprm.trainers import RLSettings, Run

pytestmark = pytest.mark.filterwarnings("ignore:by update")
TOML = """
model = "MODEL"
preset = "nobandit"
gamma = 0.5
learning-rate = 1e-2
updates = 3
steps_per_update = 2
max_turns = 2
num_thoughts = 2
thought_tokens = 3
history = 1
held_out = 0
lora_rank = 2
max_episodes = 2
"""
YAML = TOML.replace(" = ", ": ")


@pytest.fixture
def logs(actprm):
    actprm("collect babyai:GoToObj --episodes 3 --out logs.jsonl")


@pytest.mark.slow
@pytest.mark.usefixtures("logs")
@pytest.mark.parametrize(("name", "text"), [("a.toml", TOML), ("a.yaml", "\ufeff" + YAML)])
def test_flags_go_on_top_of_a_file_and_a_run_is_its_own_file(actprm, model_folder, name, text):
    Path(name).write_text(text.replace("MODEL", model_folder))
    actprm(f"train logs.jsonl --config {name} --out a --gamma 0 --seed 3")
    first = Run("a")
    wanted = {"mode": "rollouts", "gamma": 0, "learning_rate": 0.01}
    assert first.settings().options().items() >= wanted.items()
    assert (first.record["model"]["lora_rank"], first.record["data"]["train_episodes"]) == (2, 2)
    actprm("train logs.jsonl --config a --out b")
    small_runs.assert_same_runs(Run("b"), first)


@pytest.mark.slow
@pytest.mark.usefixtures("logs")
@pytest.mark.parametrize(
    "line",
    [
        "sft logs.jsonl --steps-per-update 2 --eval-steps 2",
        "train logs.jsonl --preset bandit --steps-per-update 2 --num-thoughts 2 --held-out 0",
        "rl babyai:GoToObj --turns-per-update 2 --max-turns 3 --eval-episodes 1 --actions tools",
    ],
)
def test_the_commands_resume_with_their_flags_or_without(actprm, model_folder, line):
    flags = f"--model {model_folder} --updates 3 --num-envs 1 --thought-tokens 2 --history 1"
    actprm(f"{line} {flags} --out whole")
    with small_runs.after_update(1, lambda: os.kill(os.getpid(), signal.SIGINT)):
        assert "go on from it with --resume" in actprm(
            f"{line} {flags} --out a --resume", status=130
        )
    with small_runs.after_update(2, lambda: os.kill(os.getpid(), signal.SIGTERM)):
        actprm(f"{line} {flags} --out a --resume", status=143)
    bare = " ".join(line.split()[:2])
    assert "history was 1 and is 2" in actprm(f"{bare} --out a --resume --history 2", status=2)
    actprm(f"{bare} --out a --resume")
    small_runs.assert_same_runs(Run("a"), Run("whole"))


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.toml", "learning_rat = 1", "no setting 'learning_rat'; did you mean learning_rate?"),
        ("a.toml", "[train]\nupdates = 1", "no setting 'train'"),
        ("a.toml", "out = 'elsewhere'", "no setting 'out'"),
        ("a.toml", "updates = 0", "updates must be at least 1"),
        ("a.toml", "updates = 1.5", "updates cannot be 1.5"),
        ("a.toml", "updates = true", "updates cannot be True"),
        ("a.toml", "calls_only = 'no'", "calls_only cannot be 'no'"),
        ("a.toml", "lora_rank = -1", "lora_rank must be at least 0"),
        ("a.toml", "thought_tokens = 0", "thought_tokens must be at least 1"),
        ("a.toml", "mode = 'bandits'", "mode must be one of"),
        ("a.toml", "temperature = nan", "temperature must be a finite"),
        ("a.toml", "mode = 'bandit'\nray = 'local'", "ray has no effect unless workers"),
        ("a.toml", "max_turns = 1\nmax-turns = 2", "max_turns is set twice"),
        ("a.toml", "updates: 1", "a.toml: cannot read it"),
        ("a.yaml", "updates: 1\nupdates: 2", "updates is set twice"),
        ("a.yaml", "- updates", "keys with values"),
        ("a.yaml", "model: !!python/object/apply:os.getcwd []", "a.yaml: cannot read it"),
        ("a.toml", "", "keys with values"),
        ("a.ini", "", "must end in .toml"),
        ("a.toml", "[[stages]]\nstage = 'sfft'", "stage 1: stage must be one of"),
        ("a.toml", "[[stages]]\nstage = 'sft'\nkeep = 1", "stage 1: there is no setting 'keep'"),
        ("a.toml", "gamma = 1\n[[stages]]\nstage = 'actprm'", "gamma has no effect unless"),
    ],
)
def test_a_bad_file_is_refused_before_any_model_loads(actprm, monkeypatch, name, text, cause):
    monkeypatch.setattr("torchrl_actprm.lm.folders.load", lambda *_: pytest.fail("it loaded"))
    Path("logs.jsonl").write_text(
        '{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}'
    )
    Path(name).write_text(text)
    assert cause in actprm(f"train logs.jsonl --out run --config {name}", status=2).splitlines()[-1]
    assert not Path("run").exists()


@pytest.mark.slow
@pytest.mark.usefixtures("logs")
def test_a_file_can_hold_a_recipe_and_the_model(actprm, model_folder):
    stages = (
        "[[stages]]\nstage = 'sft'\nupdates = 1\n[[stages]]\nstage = 'actprm'\nnum-thoughts = 2"
    )
    top = f"model = '{model_folder}'\nhistory = 0\nthought_tokens = 2\nsteps_per_update = 2\n"
    Path("mine.toml").write_text(f"{top}updates = 2\n{stages}")
    assert "Stage sft ended at update 1" in actprm(
        "train logs.jsonl --config mine.toml --out a --seed 3"
    )
    run = Run("a")
    assert [(stage.seed, stage.steps_per_update) for stage in run.recipe().stages] == [(3, 2)] * 2
    assert (run.record["updates"], run.record["model"]["context"]["history"]) == (2, 0)
    assert "leave out the preset" in actprm("train x --config mine.toml --preset taught --out b", 2)
    assert "use train" in actprm("sft logs.jsonl --config mine.toml --out b", status=2)


def test_tensorboard_gets_what_the_files_get(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    run = small_runs.train("sft", tmp_path, logger="tensorboard")
    logged = (
        events.EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("train/loss_sft")
    )
    assert {e.step: e.value for e in logged} == pytest.approx(dict(run.metrics()["train/loss_sft"]))


@pytest.mark.slow
def test_wandb_goes_on_with_one_run_after_a_resume(tmp_path, monkeypatch):
    ids, updates, finished = [], [], []

    def logger(name, *, id, **options):
        ids.append(id)
        return SimpleNamespace(
            log_metrics=lambda metrics, step: updates.extend([step] * ("train/steps" in metrics)),
            experiment=SimpleNamespace(finish=lambda: finished.append(id)),
        )

    monkeypatch.setattr("torchrl_actprm.settings.recipe.require", lambda extra: None)
    monkeypatch.setattr("torchrl.record.loggers.WandbLogger", logger)
    with small_runs.stopped_after(2):
        small_runs.train("sft", tmp_path, logger="wandb")
    run = small_runs.train("sft", tmp_path, logger="wandb", resume=True)
    assert (ids, finished, updates) == ([run.record["id"]] * 2, ids, [1, 2, 3, 4, 5])


def test_a_missing_extra_is_named_before_the_logs_are_read(actprm, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert "torchrl_actprm[wandb]" in actprm("sft absent --out run --logger wandb", status=2)


@pytest.mark.slow
def test_rl_is_sized_for_a_cpu_unless_told_otherwise(actprm, model_folder):
    line = f"rl lookup --model {model_folder} --device cpu --no-think --action-tokens 4 --out run"
    actprm(f"{line} --updates 1 --eval-episodes 1 --turns-per-update 8")
    assert "Sized for a CPU: --minibatch-size 16 --eval-every 20\n" in actprm.err
    settings = Run("run").settings()
    assert (settings.update.minibatch_size, settings.eval_episodes, settings.eval_every) == (
        16,
        1,
        20,
    )
    actprm(f"{line} --updates 2 --resume")
    assert "Sized" not in actprm.err
    assert RLSettings.for_device("cuda") == RLSettings()
