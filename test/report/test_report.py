"""What runs keep for the report, and the page as a browser shows it."""

import html
import math
import os
import re
import shutil
import subprocess

import numpy as np
import pygame
import pytest
from hypothesis import given
from hypothesis import strategies as st

import small_runs
import toy
from torchrl_actprm.collectors import make_collector
from torchrl_actprm.data import Episode, Message
from torchrl_actprm.envs import make_env
from torchrl_actprm.modules import Agent, UniformPolicy
from torchrl_actprm.objectives import TurnGAE
from torchrl_actprm.report import write_report
from torchrl_actprm.report.charts import axis, chart
from torchrl_actprm.report.grids import grids
from torchrl_actprm.runs.samples import episode_samples, is_kept, turn_samples
from torchrl_actprm.trainers import Run, collect_logs, evaluate

pytestmark = pytest.mark.xdist_group("report")
MARKUP = """"></p></title><script>document.title='ran'</script><img id=planted src=x>{{ 7*7 }}"""
BROWSER = shutil.which("chromium") or shutil.which("chromium-browser")


def section(page, name):
    return page.partition(f'<section id="{name}">')[2].partition("</section>")[0]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    logs = [
        Episode((Message("user", f"{n}{MARKUP}"), Message("assistant", f"{n}{MARKUP}")))
        for n in range(6)
    ]
    live = {"env": "babyai:GoToLocal", "env_episodes": 2, "env_max_turns": 2}
    out = tmp_path_factory.mktemp("run")
    return small_runs.train("actprm", out, data=logs, updates=3, num_thoughts=3, **live)


@pytest.mark.slow
def test_candidates_are_ranked_with_the_chosen_one_first(run):
    shown = section(write_report(run.folder).read_text(), "steps").split("<article")[1:]
    kept = [step for update in (3, 2, 1) for step in run.samples("train")[update]["steps"]]
    assert len(shown) == len(kept) == 12
    for article, step in zip(shown, kept, strict=True):
        rows = re.findall(r'class="candidate( chosen)?".*?value="(.*?)"', article, re.DOTALL)
        assert [float(x) for _, x in rows] == sorted(step["likelihoods"], reverse=True)
        assert [bool(chosen) for chosen, _ in rows] == [True, False, False]
        assert all(text in html.unescape(article) for text in (step["action"], *step["thoughts"]))
        assert step["weights"] == pytest.approx(
            np.array(step["likelihoods"]) / sum(step["likelihoods"])
        )
    reward = np.mean([step["likelihoods"] for step in kept[:4]])
    assert run.metrics()["train/reward"][-1] == (3, pytest.approx(reward))


def test_fixed_steps_are_followed_through_the_validations(run):
    (timeline,) = section(write_report(run.folder).read_text(), "fixed").split("<article")[1:]
    rows = re.findall(r'<td>(\d+)</td>.*?value="(.*?)"', timeline, re.DOTALL)
    expected = run.metrics()["validation/likelihood_state"]
    assert [(int(u), pytest.approx(float(x))) for u, x in rows] == expected


@pytest.mark.slow
def test_each_turns_estimates_and_end_are_kept(lm):
    critic = toy.critic(lm)
    (batch,) = toy.take(make_collector(toy.env(max_turns=3), Agent(lm), frames_per_batch=14), 1)
    rows = toy.fragments(batch, critic)
    kept = turn_samples(TurnGAE(critic, gamma=0.9, lmbda=0.8)(batch).reshape(-1))
    steps = [step | {"last": step is row[-1]} for row in rows for step in row]
    for turn, step, (advantage, _) in zip(kept, steps, toy.gae(rows, 0.9, 0.8), strict=True):
        truncation = "time limit" if step["ended"] else "cut" if step["last"] else None
        assert turn["end"] == ("terminated" if step["terminated"] else truncation)
        assert turn["value"] == pytest.approx(step["value"], abs=2e-3)
        assert turn["advantage"] == pytest.approx(float(advantage), abs=2e-3)
    assert {turn["end"] for turn in kept} == {"terminated", "time limit", "cut", None}


@pytest.mark.slow
@pytest.mark.parametrize("estimator", ["gae", "group"])
def test_an_rl_report_marks_every_end(tmp_path, estimator):
    run = small_runs.train(
        "rl", tmp_path, estimator=estimator, updates=2, max_turns=3, turns_per_update=16
    )
    page = write_report(tmp_path).read_text()
    ends = [turn["end"] for update in (2, 1) for turn in run.samples("train")[update]["turns"]]
    marks = re.findall(r'<g class="end (.*?)">', section(page, "values"))
    assert marks == [end.replace(" ", "-") for end in ends if end]
    rings = ends.count("cut") + ends.count("time limit") if estimator == "gae" else 0
    assert section(page, "values").count('class="ring"') == rings
    assert section(page, "fixed").count("<article") == 2


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "changes"), [("sft", {}), ("actprm", {"mode": "rollouts"})])
def test_a_run_is_reported_unfinished_resumed_and_without_samples(tmp_path, kind, changes):
    with small_runs.stopped_after(3):
        small_runs.train(kind, tmp_path, **changes)
    assert "unfinished, at update 3 of 5" in write_report(tmp_path).read_text()
    Run(tmp_path).keep_samples("validation", {"episodes": []}, 3)  # As of a lost attempt.
    Run(tmp_path).rewind(3, 2)
    assert 3 not in Run(tmp_path).samples("validation")
    small_runs.train(kind, tmp_path, resume=True, **changes)
    page = write_report(tmp_path).read_text()
    assert "5 updates in" in page
    assert bool(section(page, "steps")) == (kind == "actprm")
    shutil.rmtree(tmp_path / "samples")
    assert "<polyline" in section(write_report(tmp_path).read_text(), "curves")
    shutil.rmtree(tmp_path / "metrics")
    assert "No metric has been logged yet" in write_report(tmp_path).read_text()


def test_a_long_run_and_long_texts_keep_little():
    assert [sum(map(is_kept, range(1, end + 1))) for end in (16, 1024, 2**16)] == [16, 64, 112]
    messages = (Message("user", "a" * 9000 + "z"), *[Message("assistant", "go")] * 200)
    (kept,) = episode_samples([Episode(messages)])
    assert (len(kept["turns"]), kept["length"]) == (128, 200)
    assert kept["last"]["task"] == f"{'a' * 1000}\n[... 7001 characters ...]\n{'a' * 999}z"


@pytest.mark.parametrize("actions", ["commands", "tools"])
def test_the_grid_shows_what_the_text_says(actions):
    name = f"babyai:PickupLoc,actions={actions}"
    played = evaluate(make_env(name, max_episodes=3, max_turns=8), UniformPolicy()).transcripts
    for episode in episode_samples(played):
        for turn, grid in zip(
            [*episode["turns"], episode["last"]], grids(name, episode), strict=True
        ):
            (x, y, quarters), seen = grid["agent"], []
            for across, down, kind, colour in grid["things"]:
                offset = complex(across - x, down - y) / 1j**quarters
                if (across, down) in grid["visible"]:
                    seen.append((colour, kind, round(offset.imag), round(offset.real)))
            told = []
            for colour, kind, rest in re.findall(r"You see a (\w+) (\w+) (.*)", turn["seen"]):
                steps = {way: int(n) for n, way in re.findall(r"(\d) steps? (\w+)", rest)}
                sideways = steps.get("right", 0) - steps.get("left", 0)
                told.append((colour, kind, sideways, steps.get("forward", 0)))
            assert sorted(seen) == sorted(told)


@pytest.mark.slow
def test_crafters_view_shows_what_the_text_says():
    pytest.importorskip("crafter")
    env = make_env(name := "crafter:collect_wood", max_episodes=1, parallel="none")
    (episode,) = episode_samples(collect_logs(env))
    for turn, view in zip([*episode["turns"], episode["last"]], grids(name, episode), strict=True):
        drawn = {(x, y): what for x, y, what in view["ground"] + view["things"]}
        assert f"You face {drawn[tuple(view['facing'])]} " in turn["seen"]
        assert f"left {drawn[-1, 0]}, right {drawn[1, 0]}, up {drawn[0, -1]}" in turn["seen"]


def test_no_grid_is_drawn_of_an_episode_that_replays_otherwise():
    (episode,) = episode_samples(collect_logs(make_env(name := "babyai:GoToLocal", max_episodes=1)))
    assert len(grids(name, episode)) == episode["length"] + 1
    assert grids(name, episode | {"task_id": 999}) == grids("babyai:Mine", episode) == []


@pytest.mark.slow
@given(st.lists(st.floats(-1e30, 1e30) | st.sampled_from([math.nan, math.inf]), max_size=5))
def test_an_axis_holds_its_values(values):
    found = axis(values, 0, 100)
    assert all(0 <= found(value) <= 100 for value in values if math.isfinite(value))
    assert 2 <= len(found.ticks) <= 7


def test_a_long_curve_is_averaged_and_its_gaps_are_counted():
    found = chart("", {"": [[(u, u % 2) for u in range(600)] + [(600, math.nan)]]})
    assert ({y for _, y in found.lines[0].points}, found.dropped) == ({0.5}, 1)


def browse(page, *flags):
    """With every host name unknown to it."""
    quiet = ["gpu", "quic", "background-networking", "component-update", "sync"]
    command = [BROWSER, "--headless", "--no-first-run", *(f"--disable-{each}" for each in quiet)]
    command += [
        f"--user-data-dir={page.parent / 'profile'}",
        "--host-resolver-rules=MAP * ~NOTFOUND",
    ]
    command += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    done = subprocess.run([*command, *flags, page.as_uri()], capture_output=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout.decode()


@pytest.mark.slow
@pytest.mark.skipif(BROWSER is None, reason="Chromium is not installed")
def test_a_browser_draws_the_page_and_takes_markup_as_text(run, tmp_path):
    page = write_report(run.folder).read_text()
    assert not re.search(r'(src|href)="(?!#)|url\(|@import', page)
    unguarded, count = re.subn("<meta http-equiv.*", "", page)  # Escaping alone must be enough.
    (path := tmp_path / "page.html").write_text(unguarded)
    picture = tmp_path / "page.png"
    shown = browse(path, "--dump-dom", f"--screenshot={picture}", "--window-size=1200,2000")
    assert count == 1
    assert html.escape(MARKUP, quote=False) in shown
    assert not re.search("<script|<img|<title>ran", shown)
    pixels = pygame.surfarray.array3d(pygame.image.load(picture))
    wall, curve = ((pixels == colour).all(-1).sum() for colour in [(89, 98, 112), (31, 99, 198)])
    assert wall == pytest.approx(6 * 170**2 * 28 / 64, rel=0.1)  # Six grids, 8 by 8 cells.
    assert curve > 100
