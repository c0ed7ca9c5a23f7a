"""Runs every stage on the pretend device, and compares it with the CPU. See test_gpu_paths.py."""

import sys
from pathlib import Path

import pytest
import torch

import small_runs
import tiny
from pretend_device import DEVICE, Pretending
from torchrl_actprm.lm import LanguageModel, Span
from torchrl_actprm.lm.engine import tree_engine
from torchrl_actprm.lm.engine.kernel import Mask
from torchrl_actprm.lm.engine.shared import Selection

SPANS = [Span(tuple(range(20)), (5, 6, 7)), Span(tuple(range(9)), (8, 9), allowed=((8, 4), ()))]


def model(device, kind="qwen3", tree_tokens=12, **sizes):
    made = tiny.model(kind, **sizes).to(device)
    lm = LanguageModel(
        made, tiny.tokenizer(), lora=2, context=tiny.CONTEXT, tree_tokens=tree_tokens
    )
    generator = torch.Generator().manual_seed(0)
    for weight in lm.trainable_parameters():
        weight.data.copy_(0.05 * torch.randn(weight.shape, generator=generator))
    assert lm.shares_prefixes
    return lm


def numbers(lm):
    (drawn,) = lm.generate([(1, 2, 3)], seeds=[0], max_tokens=3, stop=lambda _: False)
    lm.backward([SPANS], lambda _, scores: sum((s.log_probs + s.kl).sum() for s in scores), kl=True)
    whole = sum(score.log_probs.sum() for score in lm(SPANS))
    return drawn.tokens, torch.cat(lm.score(SPANS)).cpu(), tiny.gradient(lm, whole).cpu()


def same_numbers(kind):
    with Pretending():
        found = numbers(model(DEVICE, kind))
    torch.testing.assert_close(found, numbers(model("cpu", kind)), atol=1e-3, rtol=1e-3)


def same_run(kind, folder, **changes):
    """The device's run is stopped after its first update, and resumed."""

    def train(name, device, **how):
        torch.manual_seed(0)
        lm = model(device, tree_tokens=512, num_hidden_layers=1)
        return small_runs.train(kind, folder / name, lm=lm, updates=2, **changes, **how)

    with Pretending():
        with small_runs.stopped_after(1):
            train("device", DEVICE)
        found = train("device", DEVICE, resume=True)
    assert found.record["model"]["device"] == str(DEVICE)
    curves, wanted = found.metrics(), train("cpu", "cpu").metrics()
    losses = [name for name in wanted if name.startswith("train/loss")]
    assert losses
    for name in losses:
        torch.testing.assert_close(curves[name], wanted[name], atol=1e-2, rtol=1e-2, msg=name)


def planted_faults_are_caught():
    scatter = Selection.scatter
    forward = Mask, "of", lambda visible, like: Mask(torch.zeros(visible.shape))
    backward = Selection, "scatter", lambda *given: scatter(*given[:2], given[2].cpu(), given[3])
    for fault in (forward, backward):
        with Pretending(), pytest.MonkeyPatch.context() as patch:
            lm = model(DEVICE)
            patch.setattr(*fault)
            with pytest.raises(RuntimeError, match="mixes tensors"):
                numbers(lm)


def main(folder):
    tree_engine.STATIC_DEVICES = (DEVICE.type,)
    planted_faults_are_caught()
    for kind in ("qwen3", "gemma2", "qwen3_5"):
        same_numbers(kind)
    small = {"eval_steps": 1, "steps_per_update": 2}
    same_run("sft", folder / "sft", **small, learning_rate=None)
    same_run("taught", folder / "taught", **small, teacher_steps=2, keep=1.0)
    rollouts = {"mode": "rollouts", "estimator": "vtrace", "proposal": "state", "kl_coeff": 0.1}
    same_run("train", folder / "actprm", **small, **rollouts)
    same_run("rl", folder / "rl", eval_episodes=1, max_turns=2)
    print("All agreed.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
