"""Disks, memory, numbers and workers that fail."""

import errno
import json
import multiprocessing
import os
import resource
import signal
import struct
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

import small_runs
import toy
from torchrl_actprm import ActPRMError, ActPRMWarning
from torchrl_actprm.collectors import make_collector
from torchrl_actprm.modules import UniformPolicy
from torchrl_actprm.trainers import Run

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:by update")]


def payload(folder, update):
    return next(folder.glob(f"checkpoints/checkpoint-*0{update}/**/state.pt"))


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 : len(data) // 2 + 300] = bytes(b ^ 1 for b in data[len(data) // 2 :][:300])
    path.write_bytes(data)


class Trap:
    def __init__(self, mark):
        self.mark = mark

    def __reduce__(self):
        return Path.touch, (self.mark,)


DAMAGES = {
    "flipped bits": flip,
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:1000]),
    "missing": Path.unlink,
    "no manifest": lambda path: (path.parents[2] / "manifest.json").write_bytes(b"\xff"),
    "an object": lambda path: torch.save({"standing": Trap(path.parents[4] / "sprung")}, path),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_checkpoint_is_set_aside_for_the_one_before(tmp_path, damage):
    whole, out = small_runs.train("sft", tmp_path / "whole"), tmp_path / "parts"
    with small_runs.stopped_after(3):
        small_runs.train("sft", out)
    DAMAGES[damage](payload(out, 3))
    with pytest.warns(ActPRMWarning, match="checkpoint-0*3 is damaged.* from checkpoint-0*2"):
        small_runs.assert_same_runs(small_runs.train("sft", out, resume=True), whole)
    assert len(list(out.glob("checkpoints/damaged-*"))) == 1
    assert not list(tmp_path.rglob("sprung"))


def test_with_no_whole_checkpoint_or_a_newer_one_nothing_is_overwritten(tmp_path):
    small_runs.train("sft", tmp_path, time_limit=0)
    manifest = payload(tmp_path, 1).parents[2] / "manifest.json"
    record = json.loads(text := manifest.read_text())
    manifest.write_text(json.dumps(record | {"metadata": {"format_version": 3}}))
    with pytest.raises(ActPRMError, match="upgrade"):
        small_runs.train("sft", tmp_path, resume=True)
    manifest.write_text(text)
    flip(payload(tmp_path, 1))
    with pytest.raises(ActPRMError, match="no earlier one is whole"):
        small_runs.train("sft", tmp_path, resume=True)
    assert len(Run(tmp_path).metrics()["train/loss_sft"]) == 1


@contextmanager
def disk_fills_after(update, room):
    """The system itself refuses to let a file grow, as a full disk does."""
    usual, handler = (
        resource.getrlimit(resource.RLIMIT_FSIZE),
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN),
    )
    try:
        with small_runs.after_update(
            update, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, usual[1]))
        ):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize(("update", "room"), [(3, 20_000), (4, 2000)])
def test_a_full_disk_leaves_the_last_checkpoint_and_says_so(tmp_path, recwarn, update, room):
    whole, out = small_runs.train("sft", tmp_path / "whole"), tmp_path / "parts"
    with (
        pytest.raises(Exception, match=f"checkpoint of update {update - 1} is whole") as caught,
        disk_fills_after(update, room),
    ):
        small_runs.train("sft", out)
    assert os.strerror(errno.EFBIG) in str(caught.value)
    small_runs.assert_same_runs(small_runs.train("sft", out, resume=True), whole)


def poisoned(lm, passes):
    def poison(gradient):
        seen.append(1)
        return gradient * torch.nan if len(seen) in passes else gradient

    seen = []
    lm.trainable_parameters()[-1].register_hook(poison)
    return lm


def test_a_gradient_that_is_not_finite_never_reaches_the_weights(tmp_path):
    lm = poisoned(small_runs.model(), {1})
    start = small_runs.weights(lm)
    with pytest.warns(ActPRMWarning, match="skipped"):
        small_runs.train("sft", tmp_path / "a", lm=lm, time_limit=0)
    assert torch.equal(small_runs.weights(lm), start)

    lm = poisoned(small_runs.model(), range(2, 99))
    with (
        pytest.warns(ActPRMWarning, match="skipped"),
        pytest.raises(RuntimeError, match="3 times in a row"),
    ):
        small_runs.train("sft", tmp_path / "b", lm=lm)
    assert small_runs.weights(lm).isfinite().all()
    assert small_runs.train("sft", tmp_path / "b", resume=True).record["finished"]


@pytest.mark.parametrize(("graph", "flag"), [(True, "--tree-tokens"), (False, "--num-envs")])
def test_running_out_of_memory_names_what_to_lower(actprm, model_folder, monkeypatch, graph, flag):
    def greedy(*arguments, **options):
        if torch.is_grad_enabled() == graph and Path("run/checkpoints").exists():
            torch.empty(2**60, dtype=torch.uint8)
        return silu(*arguments, **options)

    silu = torch.nn.functional.silu
    monkeypatch.setattr("torchrl_actprm.lm.engine.pointwise.silu", greedy)
    small = "--updates 3 --save-every 1 --turns-per-update 2 --num-envs 2 --eval-episodes 1"
    small += " --max-turns 2"
    said = actprm(
        f"rl babyai:GoToObj --out run --model {model_folder} --no-think {small}", status=1
    )
    assert f"Memory ran out: lower {flag}" in said.splitlines()[-1]
    assert "The checkpoint of update 1 is whole" in said.splitlines()[-1]


@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_dead_worker_ends_the_run_with_a_checkpoint_that_resumes(tmp_path, asynchronous):
    changes = {"workers": 1, "estimator": "vtrace", "think": False}
    changes |= {"asynchronous": True} if asynchronous else {}
    changes |= {"save_every": 99, "eval_every": 99}
    with (
        small_runs.after_update(2, lambda: multiprocessing.active_children()[0].kill()),
        pytest.raises(Exception, match=r"(?s)worker failed or died.*update [2-4] is whole"),
    ):
        small_runs.train("rl", tmp_path / "parts", **changes)
    assert not multiprocessing.active_children()
    run = small_runs.train("rl", tmp_path / "parts", resume=True, **changes)
    assert [update for update, _ in run.metrics()["train/turns"]] == [1, 2, 3, 4, 5]
    if not asynchronous:
        small_runs.assert_same_runs(
            run, small_runs.train("rl", tmp_path / "whole", **changes | {"workers": 0})
        )


def test_a_worker_that_dies_in_mid_message_does_not_hang_the_learner(monkeypatch):
    monkeypatch.setattr("torchrl_actprm.collectors.workers._GRACE_SECONDS", 1)
    collector = make_collector(toy.env(), UniformPolicy(), frames_per_batch=2, workers=1)
    os.kill((worker := collector.procs[0]).pid, signal.SIGSTOP)
    os.write(collector.queue_out._writer.fileno(), struct.pack("!i", 1000) + b"half")
    threading.Timer(1, worker.kill).start()
    with pytest.raises((OSError, EOFError, RuntimeError)):
        next(iter(collector))
    assert not multiprocessing.active_children()
