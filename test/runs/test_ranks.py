"""Two ranks under ``torchrun``, on loopback."""

import os
import socket
import subprocess
import sys

import pytest
import torch

import ranks
import small_runs
import tiny
from torchrl_actprm import ActPRMError
from torchrl_actprm.data import write_logs
from torchrl_actprm.trainers import Run, train_sft


@pytest.mark.slow
def test_two_ranks_give_the_gradient_of_one_process_and_resume(tmp_path, model_folder):
    write_logs(small_runs.LOGS, tmp_path / "logs.jsonl")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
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
    assert done.stdout.count("Trained 3 updates") == 4, done.stderr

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


def test_distributed_needs_torchrun(lm, tmp_path):
    with pytest.raises(ActPRMError, match="torchrun"):
        train_sft(lm, small_runs.LOGS, tmp_path, distributed=True)
