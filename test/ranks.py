"""What each rank runs for test_ranks.py: ``torchrun ranks.py FOLDER MODEL``."""

import os
import signal
import sys
from contextlib import suppress
from itertools import count

import torch

import tiny
from torchrl_actprm._process_group import join_process_group
from torchrl_actprm.cli import main
from torchrl_actprm.envs import LogReplayEnv
from torchrl_actprm.lm import LanguageModel
from torchrl_actprm.objectives import ActPRMLoss, BanditWeights, SFTLoss

SPLIT = 2  # The first rank's steps. The second has the rest, which are more, and longer.
KILLED = ("vtrace", "thoughts.jsonl")


def batch_and_losses():
    lm = tiny.language_model()
    batch = BanditWeights()(
        LogReplayEnv([tiny.episode("a", 7, calls=True)]).rollout(7, tiny.policy(lm))[0]
    )
    return batch, lm, [ActPRMLoss(lm, kl_coeff=0.1), SFTLoss(lm)]


def lines(model):
    common = f"logs.jsonl --model {model} --updates 3 --thought-tokens 3 --learning-rate 0.01"
    sizes = "--steps-per-update 4 --eval-steps 2 --save-every 1"
    return {
        "sft": f"sft {common} {sizes} --num-envs 2",
        "train": f"train {common} {sizes} --proposal state --mode rollouts --num-thoughts 2",
    }


def matching(model):
    """Commands whose result does not depend on the number of ranks."""
    rl = (
        f"rl small_runs:Corridor --model {model} --updates 3 --thought-tokens 3 --save-every 1 "
        "--learning-rate 0.001 --turns-per-update 8 --eval-episodes 3 --eval-every 2"
    )
    return {
        "vtrace": f"{rl} --estimator vtrace --num-envs 4 --minibatch-size 3",
        "group": f"{rl} --estimator group --group-size 2 --num-envs 2",
        "taught": f"train logs.jsonl --model {model} --preset taught --updates 1 --num-thoughts 2 "
        "--thought-tokens 3 --held-out 0.34 --steps-per-update 2",
        "thoughts.jsonl": f"relabel logs.jsonl --model {model} --thought-tokens 3 --num-envs 1",
    }


def command(line):
    with suppress(SystemExit):
        main(line.split())


def compare_with_one_process(model):
    with join_process_group(torch.device("cpu"), distributed=True) as process_group:
        batch, lm, losses = batch_and_losses()
        own, gradients = batch[SPLIT:] if process_group.rank else batch[:SPLIT], []
        for loss in losses:
            loss.backward(own)
            process_group.combine_gradients(lm.trainable_parameters(), len(own))
            gradients.append(tiny.gradient(lm))
        torch.save(gradients, f"gradients-{process_group.rank}.pt")
        for name, line in lines(model).items():
            command(f"{line} --out {name}")
            command(f"{line} --out {name}-parts --time-limit 0")
            command(f"{line} --out {name}-parts --resume")
        for name, line in matching(model).items():
            command(f"{line} --out {name}")
        for victim in (0, 1):
            for name in KILLED:
                command(f"{matching(model)[name]} --out killed-{victim}-{name} --resume")


def run_until_killed(rank, victim, line, port):
    """As torchrun would start it. The victim dies part-way, and the other rank must then end."""
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", TORCHELASTIC_RUN_ID="test")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    generate, calls = LanguageModel.generate, count()

    def dying(*arguments, **options):
        if rank == victim and next(calls) == (8 if line.startswith("rl") else 4):
            os.kill(os.getpid(), signal.SIGKILL)
        return generate(*arguments, **options)

    LanguageModel.generate = dying
    main(line.split())


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    compare_with_one_process(sys.argv[2])
