"""Two ranks under ``torchrun``, on loopback."""

import json
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
from itertools import product

import pytest
import torch
from safetensors.torch import load_file

import ranks
import small_runs
import tiny
from torchrl_actprm import ActPRMError
from torchrl_actprm.data import read_logs, write_logs
from torchrl_actprm.trainers import Run, train_sft


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def kill_a_rank(victim, line):
    port = free_port()
    processes = [
        multiprocessing.Process(target=ranks.run_until_killed, args=(rank, victim, line, port))
        for rank in (0, 1)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join(120)
        process.kill()
    assert processes[victim].exitcode == -signal.SIGKILL
    assert processes[1 - victim].exitcode in (1, 2)


def assert_close_runs(found, expected):
    weights = [load_file(run / "final/adapter_model.safetensors") for run in (found, expected)]
    torch.testing.assert_close(*weights, atol=2e-5, rtol=0)
    curves, wanted = Run(found).metrics(), Run(expected).metrics()
    assert curves.keys() == wanted.keys()
    for name in wanted.keys() - set(small_runs.COSTS):
        assert dict(curves[name]) == pytest.approx(dict(wanted[name]), abs=1e-3), name


def assert_close_thoughts(found, expected):
    steps = [
        [episode.messages[i] for episode in read_logs(path) for i in episode.step_indices]
        for path in (found, expected)
    ]
    assert len(steps[0]) >= 12
    for one, other in zip(*steps, strict=True):
        assert one.thought == other.thought
        scores = [json.loads(message.extra)["thought_score"] for message in (one, other)]
        assert scores[0] == pytest.approx(scores[1], abs=1e-4)


@pytest.mark.slow
def test_two_ranks_give_the_result_of_one_process_and_resume(tmp_path, model_folder, actprm):
    write_logs(small_runs.LOGS, tmp_path / "logs.jsonl")
    matching, port = ranks.matching(model_folder), free_port()
    for victim, name in product((0, 1), ranks.KILLED):
        kill_a_rank(victim, f"{matching[name]} --out killed-{victim}-{name}")
    launch = (
        f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    )
    done = subprocess.run(
        [sys.executable, *launch.split(), ranks.__file__, tmp_path, model_folder],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("Going on from update") == 4, done.stderr
    assert done.stderr.count("Going on after") == 2, done.stderr

    batch, lm, losses = ranks.batch_and_losses()
    first, second = (torch.load(tmp_path / f"gradients-{rank}.pt") for rank in (0, 1))
    for loss, one, other in zip(losses, first, second, strict=True):
        assert torch.equal(one, other)
        tiny.assert_same_gradient(one, tiny.gradient(lm, sum(loss(batch).values())))

    for name in ranks.lines(model_folder):
        whole, parts = (
            tmp_path / f / "final/adapter_model.safetensors" for f in (name, f"{name}-parts")
        )
        assert whole.read_bytes() == parts.read_bytes()
        assert Run(tmp_path / name).record["ranks"] == 2
    assert Run(tmp_path / "sft").metrics()["train/steps"] == [(1, 4), (2, 4), (3, 4)]

    for name, line in matching.items():
        actprm(f"{line} --out one-{name}")
    for name in ("vtrace", "group"):
        assert_close_runs(tmp_path / name, tmp_path / f"one-{name}")
    for name in ("thoughts.jsonl", "taught/labels/episodes.jsonl"):
        assert_close_thoughts(tmp_path / name, tmp_path / f"one-{name}")
    first = [
        Run(name).metrics()["validation/likelihood_state"][0] for name in ("taught", "one-taught")
    ]
    assert first[0] == pytest.approx(first[1], rel=1e-4)
    for victim in (0, 1):
        small_runs.assert_same_runs(Run(f"killed-{victim}-vtrace"), Run("vtrace"))
        assert_close_thoughts(f"killed-{victim}-thoughts.jsonl", "thoughts.jsonl")


def test_distributed_needs_torchrun(lm, tmp_path):
    with pytest.raises(ActPRMError, match="torchrun"):
        train_sft(lm, small_runs.LOGS, tmp_path, distributed=True)
