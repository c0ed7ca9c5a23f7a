"""Small runs of the three trainers, and ways to stop and compare them."""

import os
import signal
from contextlib import contextmanager

import pytest
import torch

import tiny
import toy
from torchrl_actprm.lm import LanguageModel
from torchrl_actprm.trainers import ActPRMSettings, Recipe, RLSettings, Run, SFTSettings, run_recipe

LOGS = [
    tiny.episode(name, turns, calls=True)
    for name, turns in zip("abcdef", [3, 5, 2, 4, 3, 5], strict=True)
]
COSTS = ("train/seconds", "train/tokens_computed", "train/tokens_unshared")
_COMMON = {"updates": 5, "learning_rate": 0.02, "eval_every": 2, "save_every": 1, "num_envs": 2}
_ON_LOGS = {"steps_per_update": 4, "eval_steps": 2}


class Corridor(toy.Corridor):
    replayable = True


def model(lora=2):
    return tiny.nudge(
        LanguageModel(tiny.model("llama"), tiny.tokenizer(), lora=lora, context=tiny.CONTEXT),
        size=0.05 * bool(lora),
    )


def recipe(kind, **changes):
    """One stage of this kind, the preset ``taught``, or ``curriculum``: hindsight, then state."""
    if kind == "rl":
        sizes = {"turns_per_update": 4, "minibatch_size": 2, "eval_episodes": 2, "max_turns": 5}
        return Recipe([RLSettings(**_COMMON | sizes | changes)])
    if kind == "sft":
        return Recipe([SFTSettings(**_COMMON | _ON_LOGS | changes)])
    options = _COMMON | _ON_LOGS | {"num_thoughts": 2} | changes
    if kind == "taught":
        return Recipe.from_preset("taught", **options)
    if kind == "curriculum":
        stages = [ActPRMSettings(updates=2), ActPRMSettings(proposal="state", keep_optimizer=True)]
        return Recipe(stages, **options)
    return Recipe([ActPRMSettings(**options)])


def train(kind, out, *, lm=None, data=None, resume=False, parts=None, **changes):
    logs, env = ((), toy.maker(data or Corridor)) if kind == "rl" else (data or LOGS, None)
    stages = kind if isinstance(kind, Recipe) else recipe(kind, **changes)
    return run_recipe(
        lm or model(), logs, out, recipe=stages, env=env, resume=resume, **parts or {}
    )


@contextmanager
def after_update(number, action):
    """Do something just as an update has been logged."""
    log = Run.log

    def logging(run, group, metrics, update):
        log(run, group, metrics, update)
        if (group, update) == ("train", number):
            action()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Run, "log", logging)
        yield


@contextmanager
def stopped_after(number, sent=signal.SIGINT):
    ending = KeyboardInterrupt if sent == signal.SIGINT else SystemExit
    with after_update(number, lambda: os.kill(os.getpid(), sent)), pytest.raises(ending):
        yield


def checkpoints(folder):
    return sorted(int(p.name.split("-")[1]) for p in (folder / "checkpoints").glob("checkpoint-*"))


def assert_same_runs(found, expected):
    """To the last bit."""
    for name in ("final", "best"):
        files = sorted((expected.folder / name).glob("*.safetensors"))
        assert files
        for path in files:
            assert (found.folder / name / path.name).read_bytes() == path.read_bytes(), path
    found_curves, curves = (
        {name: curve for name, curve in run.metrics().items() if name not in COSTS}
        for run in (found, expected)
    )
    assert found_curves == curves
    for key in ("best", "updates", "finished"):
        assert found.record[key] == expected.record[key]


def weights(lm):
    return torch.cat([parameter.detach().flatten() for parameter in lm.trainable_parameters()])
