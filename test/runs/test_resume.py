"""A run that is stopped and resumed is the run that never stopped."""

import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import small_runs
import tiny
import toy
from torchrl_actprm import ActPRMError, ActPRMWarning
from torchrl_actprm.collectors import make_collector
from torchrl_actprm.envs import get_objects, make_env
from torchrl_actprm.envs.position import snapshots
from torchrl_actprm.envs.serialization import unpack
from torchrl_actprm.modules import UniformPolicy
from torchrl_actprm.runs import checkpoints
from torchrl_actprm.trainers import Run

pytestmark = pytest.mark.filterwarnings("ignore:by update")


def in_flight(folder):
    parts = unpack(checkpoints.load(folder)["ranks"][0]["parts"])
    return [place.turn for place in parts["source"].values() if place.observation], parts


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "lora", "changes"),
    [
        ("sft", 2, {}),
        ("curriculum", 2, {"scorer": "base", "kl_coeff": 0.1}),
        ("train", 0, {"proposal": "state", "calls_only": True, "steps_per_update": 2}),
        ("train", 2, {"proposal": "state", "mode": "rollouts", "steps_per_update": 2}),
        ("train", 2, {"proposal": "state", "mode": "rollouts", "estimator": "vtrace"}),
        ("rl", 2, {"critic_warmup": 2, "epochs": 2}),
        ("rl", 0, {"estimator": "group", "group_size": 2}),
    ],
)
def test_a_resumed_run_ends_as_one_that_never_stopped(tmp_path, kind, lora, changes):
    whole = small_runs.train(kind, tmp_path / "whole", lm=small_runs.model(lora), **changes)
    out, turns, waiting = tmp_path / "parts", [], []
    for update, sent in [(1, signal.SIGINT), (2, signal.SIGTERM), (3, signal.SIGINT)]:
        with small_runs.stopped_after(update, sent):
            small_runs.train(
                kind, out, lm=small_runs.model(lora), resume=True, save_every=99, **changes
            )
        assert small_runs.checkpoints(out)[-1] == Run(out).record["updates"] == update
        found, parts = in_flight(out)
        turns, waiting = turns + found, [*waiting, any(parts.get("waiting", {}).values())]
    assert turns, "no stop fell in mid-episode"
    assert any(waiting) == (whole.settings().options().get("estimator") == "group")
    small_runs.assert_same_runs(
        small_runs.train(kind, out, lm=small_runs.model(lora), resume=True, **changes), whole
    )
    assert small_runs.checkpoints(out) == [4, 5]


@pytest.mark.slow
def test_a_signal_in_mid_update_saves_at_once_and_the_same_model_object_resumes(tmp_path):
    whole, lm = small_runs.train("rl", tmp_path / "whole"), small_runs.model()

    class Interrupting(small_runs.Corridor):
        def step(self, action):
            if armed:
                os.kill(os.getpid(), signal.SIGTERM)
            return super().step(action)

    Interrupting.__name__, armed, handler = "Corridor", [], signal.getsignal(signal.SIGTERM)
    with pytest.raises(SystemExit) as ended, small_runs.after_update(3, lambda: armed.append(True)):
        small_runs.train("rl", tmp_path / "parts", lm=lm, data=Interrupting, save_every=99)
    assert (ended.value.code, small_runs.checkpoints(tmp_path / "parts")) == (143, [2, 3])
    assert signal.getsignal(signal.SIGTERM) == handler
    small_runs.assert_same_runs(
        small_runs.train("rl", tmp_path / "parts", lm=lm, resume=True), whole
    )


@pytest.mark.slow
def test_a_run_without_a_checkpoint_starts_over_and_a_finished_one_stays(tmp_path):
    whole, out = small_runs.train("sft", tmp_path / "whole"), tmp_path / "parts"
    with small_runs.stopped_after(3):
        small_runs.train("sft", out)
    shutil.rmtree(out / "checkpoints")
    with pytest.warns(ActPRMWarning, match="starts over"):
        small_runs.assert_same_runs(small_runs.train("sft", out, resume=True), whole)
    assert (out / "before-resume-1/final").is_dir()
    small_runs.assert_same_runs(
        small_runs.train("sft", out, lm=(lm := small_runs.model()), resume=True), whole
    )
    assert lm.tokens["training"].computed == 0
    shutil.rmtree(out / "checkpoints")
    with pytest.raises(ActPRMError, match="has finished"):
        small_runs.train("sft", out, resume=True)


@pytest.mark.slow
def test_a_time_limit_counts_for_one_call(tmp_path):
    lm, again = small_runs.model(), small_runs.model()
    small_runs.train("sft", tmp_path / "whole", lm=lm)
    assert small_runs.train("sft", tmp_path / "parts", time_limit=0).record["updates"] == 1
    assert small_runs.train("sft", tmp_path / "parts", lm=again, resume=True).record["updates"] == 5
    assert torch.equal(small_runs.weights(again), small_runs.weights(lm))


@pytest.mark.slow
@pytest.mark.parametrize("estimator", ["gae", "group"])
def test_a_world_that_is_not_replayable_never_gets_an_action_twice(tmp_path, estimator):
    calls = []

    class Real(toy.Corridor):
        def step(self, action):
            if self.training:
                calls.append((self.task, self.turn))
            return super().step(action)

        def reset(self, seed):
            self.training = seed % 3 == 0
            return super().reset(seed)

    with small_runs.stopped_after(1):
        small_runs.train("rl", tmp_path, data=Real, estimator=estimator)
    before = {task for task, _ in calls}
    calls.clear()
    assert small_runs.train("rl", tmp_path, data=Real, estimator=estimator, resume=True).record[
        "finished"
    ]
    assert calls
    assert not before & {task for task, _ in calls}


@pytest.mark.slow
def test_a_world_that_only_claims_to_be_replayable_is_found_out(tmp_path):
    class Moody(small_runs.Corridor):
        mood = "calm"

        def step(self, action):
            return replace(super().step(action), observation=self.mood)

    with small_runs.stopped_after(2):
        small_runs.train("rl", tmp_path, data=Moody)
    Moody.mood = "cross"
    with pytest.raises(ActPRMError, match="set the world's replayable to False"):
        small_runs.train("rl", tmp_path, data=Moody, resume=True)
    Moody.replayable = False
    assert small_runs.train("rl", tmp_path, data=Moody, resume=True).record["finished"]


@pytest.mark.parametrize("actions", ["commands", "tools"])
def test_babyai_goes_on_in_mid_episode(actions):
    def batches(env, count):
        return toy.take(make_collector(env, UniformPolicy(), frames_per_batch=9), count)

    def env():
        return make_env("babyai:GoToLocal", num_envs=3, actions=actions, max_turns=5)

    first, second = batches(env(), 2)
    (resumed := env()).resume(snapshots(first))
    resumed.reset()
    (found,) = batches(resumed, 1)
    assert get_objects(found, ("next", "observation")) == get_objects(
        second, ("next", "observation")
    )
    assert torch.equal(found["next", "episode_id"], second["next", "episode_id"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "changes", "cause"),
    [
        ("sft", {"learning_rate": 0.5}, "learning_rate was 0.02 and is 0.5"),
        ("sft", {"updates": 3}, "updates was 5 and is 3"),
        ("sft", {"data": [*small_runs.LOGS[:5], tiny.episode("f", 5)]}, "the data differ"),
        ("sft", {"lm": 4}, "lora_rank was 2 and is 4"),
        ("train", {}, "its stages were sft, and are actprm"),
    ],
)
def test_resuming_another_job_is_refused_and_changes_nothing(tmp_path, kind, changes, cause):
    def files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    small_runs.train("sft", tmp_path, time_limit=0)
    before = files()
    with pytest.raises(ActPRMError, match=cause):
        small_runs.train(
            kind, tmp_path, resume=True, **changes | {"lm": small_runs.model(changes.get("lm", 2))}
        )
    with pytest.raises(ActPRMError, match="or --resume it"):
        small_runs.train("sft", tmp_path)
    assert files() == before


def test_another_base_under_the_same_name_is_refused(tmp_path):
    small_runs.train("sft", tmp_path, time_limit=0)
    (lm := small_runs.model()).model.get_input_embeddings().weight.data.mul_(1.1)
    with pytest.raises(ActPRMError, match="weights differ"):
        small_runs.train("sft", tmp_path, lm=lm, resume=True)


@pytest.mark.slow
def test_numpy_scalars_do_not_spoil_a_checkpoint(tmp_path):
    class Numpy(small_runs.Corridor):
        def step(self, action):
            return replace(super().step(action), observation=np.str_("seen"))

    options = {"data": Numpy, "learning_rate": np.float64(0.02)}
    with small_runs.stopped_after(2):
        small_runs.train("rl", tmp_path, **options)
    assert small_runs.train("rl", tmp_path, resume=True, **options).record["finished"]


@pytest.mark.slow
def test_two_writers_cannot_share_a_folder(tmp_path):
    def intrude():
        with pytest.raises(ActPRMError, match="another process is training"):
            small_runs.train("sft", tmp_path, resume=True)
        tried.append(True)

    tried = []
    with small_runs.after_update(1, intrude):
        assert small_runs.train("sft", tmp_path).record["finished"]
    assert tried


@pytest.mark.slow
def test_a_run_that_is_killed_again_and_again_ends_with_the_same_weights():
    script = Path(__file__).parents[2] / "benchmarks/survival.py"
    command = [
        sys.executable,
        script,
        "kills",
        "--kills",
        "6",
        "--commands",
        "rl",
        "--updates",
        "12",
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "rl: 6 kills" in done.stdout
