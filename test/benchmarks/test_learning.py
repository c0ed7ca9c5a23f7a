"""Each recipe of benchmarks/learning.py at tiny size, and the other learning benchmark."""

import importlib
import json
import tarfile
from pathlib import Path
from xml.etree import ElementTree

import pytest

import games
from torchrl_actprm.data import read_logs
from torchrl_actprm.modules import Critic
from torchrl_actprm.trainers import Recipe, Run

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
GAME = ["cloning", "train", "distilled", "rl"]
pytestmark = pytest.mark.slow


@pytest.fixture
def benchmark(monkeypatch, tmp_path, capfd):
    monkeypatch.syspath_prepend(BENCHMARKS)
    monkeypatch.chdir(tmp_path)
    Path("benchmarks").symlink_to(BENCHMARKS)

    def run(script, line):
        importlib.import_module(script).main(line.split())
        return capfd.readouterr().out

    return run


def archive_of_games():
    for split, trials in (("valid_train", 3), ("valid_seen", 1)):
        for trial in range(trials):
            games.alfworld_game("data", split, trial, two=True)
        games.alfworld_game("data", split, 9)
    with tarfile.open("games.tar.xz", "w:xz") as archive:
        archive.add("data/json_2.1.1", "json_2.1.1")


@pytest.mark.parametrize(
    ("name", "needs", "stages"),
    [
        ("memory", "torch", ["cloning", "start", "bandit", "rollouts"]),
        ("rl", "torch", ["cloning", "start", "gae", "vtrace", "group"]),
        ("babyai", "torch", GAME),
        ("coin_collector", "textworld", ["cloning", "train", "rl"]),
        ("crafter", "crafter", GAME),
        ("alfworld", "alfworld", ["cloning", "start", "distilled", "rl"]),
    ],
)
def test_a_recipe_runs_through_and_does_no_work_twice(name, needs, stages, benchmark, model_folder):
    pytest.importorskip(needs)
    if name == "alfworld":
        archive_of_games()
    line = f"{name} --tiny --model {model_folder} --teacher {model_folder} --games games.tar.xz"
    figures = json.loads(benchmark("learning", f"{line} --json"))["stages"]
    assert list(figures) == ["untrained", *stages]
    out = Path("runs/learning", name)
    for stage, row in figures.items():
        played = read_logs(out / f"{stage}.test.jsonl")
        assert row["success_rate"] == sum(bool(e.success) for e in played) / len(played)
        assert row["ci95"][0] <= row["success_rate"] <= row["ci95"][1]
    assert Run(out / "run").record["updates"] == len(stages)
    assert figures["cloning"]["thought_words"] is None
    assert json.loads(benchmark("learning", f"{line} --json"))["stages"] == figures  # Seconds too.
    assert len(benchmark("learning", line).splitlines()) == len(stages) + 2


def test_the_chart_has_a_bar_and_an_interval_for_each_stage(benchmark):
    stages = {
        "cloning": {"success_rate": 0.25, "ci95": [0, 0.5]},
        "a<b": {"success_rate": 1, "ci95": [0.75, 1]},
    }
    Path("one.json").write_text(json.dumps({"name": "maze", "split": "test", "stages": stages}))
    benchmark("learning_chart", "one.json --out chart.svg")
    svg = ElementTree.parse("chart.svg")
    texts = {text.text: text for text in svg.iterfind("{*}text")}
    assert {"maze", "cloning", "a<b"} <= texts.keys()
    ticks = [float(line.get("x1")) for line in svg.iterfind("{*}line[@stroke='#ddd']")]
    ends = [float(bar.get("x")) + float(bar.get("width")) for bar in svg.iterfind("{*}rect[@x]")]
    assert ends == [ticks[1], ticks[4]]
    intervals = svg.iterfind("{*}line[@stroke='#222']")
    assert [(float(line.get("x1")), float(line.get("x2"))) for line in intervals] == [
        (ticks[0], ticks[2]),
        (ticks[3], ticks[4]),
    ]


@pytest.mark.parametrize("max_turns", [1, 2], ids=["turn limit", "cut"])
def test_only_the_bootstrapped_run_counts_what_follows_a_truncation(
    max_turns, benchmark, model_folder, monkeypatch
):
    monkeypatch.setattr(Critic, "value", lambda self, h: self.head(h).squeeze(-1) + 0.5)
    sizes = f"--max-turns {max_turns} --num-envs 2 --fragment 1 --updates 1 --episodes 1"
    line = f"{model_folder} --env babyai:PutNextLocal {sizes}"  # One turn cannot win it.
    figures = json.loads(benchmark("bootstrapping", line))
    assert figures["bootstrapped"]["late_value_target"] == pytest.approx(0.9 * 0.5)
    assert figures["terminated"]["late_value_target"] == 0


def test_the_suite_stores_each_row_once_and_makes_its_table(benchmark, model_folder, monkeypatch):
    preset = Recipe.from_preset
    monkeypatch.setattr(Recipe, "from_preset", lambda name, seed: preset(name, updates=1))
    line = f"support_bot --logs 4 --tests 2 --model {model_folder} --records rows.jsonl"
    assert benchmark("suite", line) == (table := benchmark("suite", line))
    (row,) = map(json.loads, Path("rows.jsonl").read_text().splitlines())
    assert row["sft"] == row["train"] == 0  # A random model gets nothing right.
    assert table.splitlines()[2].startswith("| `support_bot` | 4 | 1 | 0 | 0 |")
