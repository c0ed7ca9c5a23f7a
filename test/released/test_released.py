"""Programs that were written for a release keep working, and what it stored still opens."""

import fnmatch
import json
import re
import tarfile
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from record import COMMANDS, PLACEHOLDER, TAUGHT, interface, move_paths
from torchrl_actprm.data import read_logs
from torchrl_actprm.report import write_report
from torchrl_actprm.runs.migrations import split_of_version_1
from torchrl_actprm.trainers import Run

HERE = Path(__file__).parent
RELEASES = ("197c9c5", "cffc609")
RUNS = [(release, name) for release in RELEASES for name in COMMANDS if name != "relabel.jsonl"]
RUNS += [("cffc609", name) for name in TAUGHT]
# A curriculum's second stage now starts at the beginning of the logs. The other two clone a thought
# that was cut inside a character, which the release cut again when it encoded the text.
GO_OTHERWISE = ("bandit", "labelling", "taught-compare")


def unpack(release, folder):
    with tarfile.open(HERE / f"{release}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    move_paths(folder, PLACEHOLDER, str(folder))


def positional(parameters):
    kinds = ("POSITIONAL_OR_KEYWORD", "argument")
    return [name for name, (kind, _) in parameters.items() if kind in kinds]


def changes(released, today):
    """Each way in which a call or a command line of the release may no longer mean the same."""
    for name, was in released.items():
        if (now := today.get(name)) is None:
            yield name
            continue
        yield from (f"{name}: {key}" for key in was if now.get(key) != was[key])
        needed = (
            key for key, (kind, default) in now.items() if default is None and "VAR" not in kind
        )
        yield from (f"{name}: {key}" for key in needed if key not in was)
        if positional(now)[: len(positional(was))] != positional(was):
            yield f"{name}: the order"


def test_whatever_has_changed_since_the_last_release_is_listed():
    """``changes.txt`` has a pattern for each, under the words by which the changelog names it."""
    found = set(changes(json.loads((HERE / "cffc609.json").read_text()), interface()))
    changelog = (HERE.parents[1] / "CHANGELOG.md").read_text()
    for block in (HERE / "changes.txt").read_text().split("\n\n"):
        words, *patterns = block.strip().splitlines()
        assert words.removeprefix("# ") in changelog
        for pattern in patterns:
            listed = set(fnmatch.filter(found, pattern))
            assert listed, pattern
            found -= listed
    assert not found


@pytest.mark.slow
@pytest.mark.parametrize(("release", "name"), RUNS)
def test_a_stopped_run_resumes_to_the_weights_that_the_release_reached(
    actprm, tmp_path, release, name
):
    unpack(release, tmp_path)
    found = Path("reached", name).rglob("*.safetensors")
    reached = {path.relative_to("reached"): load_file(path) for path in found}
    if (last := max(path for path in reached if "adapter" in path.name)).exists():
        with pytest.raises(AssertionError, match="not close"):
            torch.testing.assert_close(load_file(last), reached[last], atol=5e-3, rtol=0)
    write_report(name)
    # The flags of a curriculum are gone, and a resumed run needs none.
    command = re.sub(" --proposal curriculum", "", (COMMANDS | TAUGHT)[name])
    actprm(f"{command} --out {name} --resume")
    if name in GO_OTHERWISE:
        run = Run(last.parents[1])
        assert (run.record["finished"], run.record["resumes"]) == (True, 1)
        assert [stage["updates"] for stage in run.record["stages"][-2:]] == [2, 4]
        assert [update for update, _ in run.metrics()["train/grad_norm"]] == [1, 2, 3, 4]
        return
    for path, weights in reached.items():
        torch.testing.assert_close(load_file(path), weights, atol=5e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("release", RELEASES)
def test_a_half_done_relabelling_ends_with_the_same_thoughts(actprm, tmp_path, release):
    unpack(release, tmp_path)
    line = f"{COMMANDS['relabel.jsonl']} --out relabel.jsonl --resume"
    assert "other seed" in actprm(f"{line} --seed 1", status=2)
    actprm(line)
    assert "Going on after 3 of 7" in actprm.err
    found, reached = (
        [[message.thought for message in episode.messages] for episode in read_logs(path)]
        for path in ("relabel.jsonl", "reached/relabel.jsonl")
    )
    assert found == reached


@pytest.mark.slow
def test_labels_that_were_cut_short_and_stored_as_finished_are_completed(actprm, tmp_path):
    unpack("cffc609", tmp_path)
    whole = (labels := Path("distilling/labels/episodes.jsonl")).read_text().splitlines(True)
    labels.write_text("".join(whole[:2]))
    kept = [message.thought for episode in read_logs(labels) for message in episode.messages]
    actprm(f"{TAUGHT['distilling']} --out new --labels distilling/labels")
    assert [m.thought for e in read_logs(labels)[:2] for m in e.messages] == kept
    assert len(read_logs(labels)) == len(whole) > 2


@pytest.mark.parametrize("release", RELEASES)
def test_a_stored_run_knows_its_tasks_and_keeps_its_split(tmp_path, release):
    unpack(release, tmp_path)
    logs, run = read_logs(tmp_path / "logs.jsonl"), Run(tmp_path / "sft")
    assert len(run.unseen(logs)) == run.record["data"]["held_out_episodes"] == 1
    assert run.unseen(logs) == split_of_version_1(logs, 0.1, 0)[1]
    copies = [replace(logs[0], task_id=number) for number in range(10)]
    assert len(split_of_version_1(copies, 0.1, 0)[1]) == 1  # Today they are all one task.
