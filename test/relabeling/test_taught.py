"""Runs that learn from a teacher: labelling, keeping steps, self-training, and their budgets."""

import gc
import json
import math
import os
import shutil
import signal
import weakref
from collections import Counter
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict

import small_runs
import tiny
from server import numbered, refusal, serving
from torchrl_actprm import ActPRMError, ActPRMWarning
from torchrl_actprm._tensordicts import get_objects, stack_objects
from torchrl_actprm.data import (
    Candidates,
    Conversation,
    Thought,
    read_logs,
    write_logs,
)
from torchrl_actprm.data.scores import ScoredStep, best_explained
from torchrl_actprm.lm import LanguageModel
from torchrl_actprm.modules import Proposer
from torchrl_actprm.objectives import SFTLoss
from torchrl_actprm.relabeling import parts
from torchrl_actprm.relabeling.relabeller import Relabeller
from torchrl_actprm.runs.samples import MetricsAndSamples
from torchrl_actprm.trainers import Run, driver, optimizer
from torchrl_actprm.trainers.stages.self_training import posterior_weights

SMALL = "--thought-tokens 5 --action-tokens 4 --num-thoughts 2"


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    folder = tmp_path_factory.mktemp("teacher")
    tiny.model("qwen3", num_hidden_layers=3).save_pretrained(folder)
    tiny.tokenizer("qwen3").save_pretrained(folder)
    return str(folder)


def taught(out, teacher, **changes):
    return small_runs.train("taught", out, **{"teacher": teacher, "num_thoughts": 3} | changes)


@pytest.fixture
def cloned(monkeypatch):
    """The replies that cloning has trained on."""
    found, backward = [], SFTLoss.backward

    def noting(loss, batch):
        found.extend(reply.message for reply in get_objects(batch, "action"))
        return backward(loss, batch)

    monkeypatch.setattr(SFTLoss, "backward", noting)
    return found


def steps_in(path):
    return [m for e in read_logs(path) for m in e.messages if "thought_score" in m.extra]


def score(message):
    return json.loads(message.extra)["thought_score"]


@given(
    st.lists(st.tuples(st.sampled_from(["a", "b", "c", ("f",)]), st.floats(-9, 0)), min_size=1),
    st.floats(0.05, 1),
)
def test_keeping_steps_keeps_the_mix_of_actions(drawn, share):
    steps = [ScoredStep(kind, value, 0.0) for kind, value in drawn]
    kept = best_explained(steps, share)
    assert len(kept) == max(1, round(share * len(steps)))
    for kind, count in Counter(step.kind for step in steps).items():
        inside, outside = (
            [s.score for i, s in enumerate(steps) if s.kind == kind and (i in kept) == side]
            for side in (True, False)
        )
        assert count * share < 1 or abs(len(inside) - count * share) <= 1
        assert min(inside, default=0) >= max(outside, default=-9)


def test_replies_that_never_repeat_compete_with_each_other_and_not_with_calls():
    steps = [ScoredStep(f"reply {i}", -9 + i, 0) for i in range(4)]
    steps += [ScoredStep(("call",), -i, 0) for i in range(3)] + [
        ScoredStep(("call",), -math.inf, 0)
    ]
    assert best_explained(steps, 0.5) == {2, 3, 4, 5}
    assert best_explained(steps, 1) == set(range(7))


def test_commands_that_never_repeat_keep_the_mix_of_their_verbs():
    steps = [ScoredStep(f"take mug {i}", -i, 0) for i in range(4)]
    steps += [ScoredStep(f"put mug {i}", -10 - i, 0) for i in range(4)]
    steps += [ScoredStep("heat mug", -21, 0), ScoredStep("cool mug", -20, 0)]
    assert best_explained(steps, 0.5) == {0, 1, 4, 5, 9}


@pytest.mark.slow
def test_the_teachers_best_thoughts_come_first_and_then_the_models_own(tmp_path, teacher, cloned):
    loaded, load = [], parts.load_frozen

    def watching(*given):
        loaded.append(weakref.ref((lm := load(*given)).model))
        return lm

    def check_freed():
        assert [model() for model in loaded] == [None]

    gc.disable()
    with pytest.MonkeyPatch.context() as patch, small_runs.after_update(1, check_freed):
        patch.setattr(parts, "load_frozen", watching)
        try:
            run = taught(tmp_path, teacher, updates=6, keep=0.5)
        finally:
            gc.enable()
    labelled = steps_in(tmp_path / "labels/episodes.jsonl")
    figures, distilled, own = run.record["stages"]
    assert figures["steps"] == len(labelled) == run.record["data"]["train_steps"]
    assert figures["kept"] == round(len(labelled) / 2)
    assert (0 < distilled["updates"] <= 3, own["updates"]) == (True, 6)
    updates = {
        name: [u for u, _ in run.metrics()[f"train/loss_{name}"]] for name in ("sft", "actprm")
    }
    assert updates["sft"] + updates["actprm"] == [1, 2, 3, 4, 5, 6]
    assert updates["sft"][-1] == distilled["updates"]
    calls = sorted((m for m in labelled if m.tool_calls), key=score, reverse=True)
    best = {message.thought for message in calls[: math.ceil(len(calls) / 2)]}
    learned = {message.thought for message in cloned if message.tool_calls}
    assert learned
    assert learned <= best


@pytest.mark.slow
def test_a_teachers_tokens_are_weighted_by_its_size(tmp_path, teacher, monkeypatch):
    loaded, load = [], parts.load_frozen
    monkeypatch.setattr(parts, "load_frozen", lambda *a: loaded.append(load(*a)) or loaded[-1])
    run = taught(tmp_path, teacher, updates=1)
    ratio = loaded[0].model.num_parameters() / tiny.model("llama").num_parameters()
    computed = loaded[0].tokens["inference"].computed
    assert run.record["labelling"]["tokens"] == round(ratio * computed) > computed


@pytest.mark.slow
def test_a_stopped_run_resumes_to_the_same_weights_in_either_stage(tmp_path, teacher):
    whole = taught(tmp_path / "whole", teacher, updates=6)
    for stop in (1, 3, 4):
        with small_runs.stopped_after(stop):
            taught(tmp_path / "cut", teacher, updates=6, resume=True)
    small_runs.assert_same_runs(taught(tmp_path / "cut", teacher, updates=6, resume=True), whole)


@pytest.mark.slow
@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM])
def test_labelling_that_is_interrupted_loses_no_step(tmp_path, teacher, monkeypatch, sent):
    whole, batches, label = (
        taught(tmp_path / "whole", teacher, num_envs=8),
        [],
        Relabeller.label_next,
    )

    def counting(job, works):
        if len(batches) == 1 and not stopped:  # No episode is whole yet.
            stopped.append(True)
            os.kill(os.getpid(), sent)
        found = label(job, works)
        batches.append(len(works))
        return found

    stopped = []
    monkeypatch.setattr(Relabeller, "label_next", counting)
    with pytest.raises((KeyboardInterrupt, SystemExit)):
        taught(tmp_path / "cut", teacher, num_envs=8)
    small_runs.assert_same_runs(taught(tmp_path / "cut", teacher, num_envs=8, resume=True), whole)
    assert sum(batches) == whole.record["labelling"]["steps"]


@pytest.mark.slow
@pytest.mark.parametrize(("unkept", "blank"), [("skip", {False}), ("action", {False, True})])
def test_other_steps_can_train_their_action_alone(tmp_path, teacher, cloned, unkept, blank):
    taught(tmp_path, teacher, unkept=unkept, steps_per_update=8, updates=4)
    assert {message.thought is None for message in cloned} == blank


@pytest.mark.slow
def test_the_uniform_control_labels_with_thoughts_that_no_reward_has_seen(tmp_path, teacher):
    run = small_runs.train(
        small_runs.recipe("taught", teacher=teacher, updates=2).replace(weighting="uniform"),
        tmp_path,
    )
    stored = [json.loads(m.extra)["thoughts"] for m in steps_in(tmp_path / "labels/episodes.jsonl")]
    assert {(len(each), each[0]["log_likelihood"]) for each in stored} == {(1, 0)}
    assert run.record["labelling"]["kept"] == len(stored)


def test_own_thoughts_are_centred_and_count_by_their_share_of_the_posterior():
    """The steps: a right thought among two, one thought twice, and two wrong thoughts."""
    groups = [Candidates(tuple(Thought(text=z) for z in texts)) for texts in ("ab", "aa", "ab")]
    scores = TensorDict(
        candidate_log_reward=torch.tensor([[0.75, 0.25], [0.5, 0.5], [0.015, 0.005]]).log(),
        candidate_penalty=torch.zeros(3, 2),
        no_thought_log_reward=torch.full((3, 1), 0.5).log(),
        candidates=stack_objects(groups, [3]),
        batch_size=[3],
    )
    batch = posterior_weights(scores)
    thoughts = [1 / 8, -1 / 8, 0, 0, 0.25 / 51, -0.25 / 51]
    actions = [3 / 8, 1 / 8, 3 / 8, 3 / 8, 0.75 / 51, 0.25 / 51]
    assert batch["thought_weight"].flatten().tolist() == pytest.approx(thoughts, abs=1e-6)
    assert batch["action_weight"].flatten().tolist() == pytest.approx(actions, abs=1e-6)


@pytest.mark.slow
def test_the_worked_examples_are_learned_beside_the_kept_steps(tmp_path, cloned):
    example = {"observation": "dark", "thought": "a key", "action": "lamp"}
    (path := tmp_path / "mine.jsonl").write_text(json.dumps(example))
    taught(tmp_path / "run", None, examples=str(path), keep=0.05, updates=2)
    assert {message.thought for message in cloned if message.content == "lamp"} == {"a key"}


@pytest.fixture
def clock(monkeypatch):
    """A batch of labelled steps takes a second, and so does an update."""
    now = [0.0]

    def taking_a_second(work):
        return lambda *given, **named: now.append(now[-1] + 1) or work(*given, **named)

    monkeypatch.setattr(driver.time, "monotonic", lambda: now[-1])
    monkeypatch.setattr(Relabeller, "label_next", taking_a_second(Relabeller.label_next))
    monkeypatch.setattr(optimizer.Optimizer, "step", taking_a_second(optimizer.Optimizer.step))
    return now


@pytest.mark.slow
def test_a_time_limit_leaves_room_for_every_stage(tmp_path, teacher, clock):
    run = taught(tmp_path, teacher, updates=None, time_limit=16, num_envs=1, eval_every=99)
    labelling, distilled, own = run.record["stages"]
    assert (labelling["steps"], distilled["updates"], own["updates"], clock[-1]) == (8, 4, 8, 16)


@pytest.mark.slow
@pytest.mark.parametrize("resume", [True, False])
def test_labels_that_a_time_limit_cut_short_are_finished_later(tmp_path, teacher, clock, resume):
    options = {"num_envs": 8, "updates": 6, "parts": {"labels": tmp_path / "labels"}}
    first = taught(tmp_path / "a", teacher, time_limit=2, **options).record
    assert first["labelling"]["steps"] == first["data"]["train_episodes"]  # One step of each.
    later = taught(tmp_path / ("a" if resume else "b"), teacher, resume=resume, **options)
    assert later.record["labelling"]["steps"] == first["data"]["train_steps"]
    assert [update for update, _ in later.metrics()["train/grad_norm"]] == [1, 2, 3, 4, 5, 6]
    assert later.record["stages"][1]["updates"] > first["updates"]


@pytest.mark.slow
def test_only_a_run_that_ended_with_updates_to_spare_labels_more(tmp_path, teacher, clock):
    options = {"num_envs": 1, "updates": 4, "time_limit": 12, "resume": True}
    with small_runs.stopped_after(3):
        taught(tmp_path, teacher, **options)
    for _ in range(2):
        record = taught(tmp_path, teacher, **options).record
        assert (record["labelling"]["steps"], record["updates"], record["stage"]) == (6, 4, 2)


@pytest.mark.slow
def test_labels_are_not_reused_after_the_teacher_has_changed(tmp_path, teacher):
    own = shutil.copytree(teacher, tmp_path / "teacher")
    options = {"updates": 1, "teacher_steps": 1, "parts": {"labels": tmp_path / "labels"}}
    taught(tmp_path / "a", own, **options)
    (changed := tiny.model("qwen3", num_hidden_layers=3)).lm_head.weight.data.add_(0.1)
    changed.save_pretrained(own)
    with pytest.raises(ActPRMError, match="made with other weights"):
        taught(tmp_path / "b", own, **options)


@pytest.mark.slow
def test_a_users_proposer_can_propose_as_training_goes(tmp_path):
    class Fixed(Proposer):
        def propose(self, states, actions, seeds):
            return [["one", "two", "three"]] * len(states)

    run = small_runs.train("actprm", tmp_path, updates=1, parts={"proposer": Fixed(num_thoughts=3)})
    assert run.samples("train")[1]["steps"][0]["thoughts"] == ["one", "two", "three"]


@pytest.fixture
def rates(monkeypatch):
    found, step = [], torch.optim.Adam.step
    monkeypatch.setattr(
        torch.optim.Adam,
        "step",
        lambda self: found.append(self.param_groups[0]["lr"]) or step(self),
    )
    return found


@pytest.mark.slow
def test_the_plateau_schedule_halves_the_rate_and_then_stops(tmp_path, rates, monkeypatch):
    curve = iter([0.1, 0.2, 0.2, 0.1, 0.3, 0.3, 0.3, 0.3, 0.3])
    monkeypatch.setattr(
        "torchrl_actprm.trainers.stages.sft.score_actions",
        lambda *_, **__: MetricsAndSamples({"likelihood_logged": next(curve), "steps": 100}),
    )
    record = small_runs.train(
        "sft", tmp_path, think=False, schedule="plateau", updates=None, eval_every=1
    ).record
    assert rates == pytest.approx([0.02] * 3 + [0.01] * 3 + [0.005] * 2)
    assert (record["updates"], record["stopped_early"]) == (8, True)


@pytest.mark.slow
def test_a_token_limit_ends_the_run_and_the_rate_falls_with_the_tokens(tmp_path, rates):
    run = small_runs.train("sft", tmp_path, updates=None, token_limit=1500, eval_every=99)
    tokens = [count for _, count in run.metrics()["train/tokens_computed"]]
    assert tokens[-2] < 1500 <= tokens[-1]
    expected = [0.02 * max(0.02, 1 - count / 1500) for count in tokens[:-1]]
    assert rates[1:] == pytest.approx(expected)
    again = small_runs.train(
        "sft", tmp_path, updates=None, token_limit=1500, eval_every=99, resume=True
    )
    assert again.record["updates"] == len(tokens)


def test_a_missing_teacher_leaves_the_folder_free(tmp_path):
    with pytest.raises(ActPRMError, match="teacher: cannot load"):
        taught(tmp_path / "run", str(tmp_path / "absent"))
    assert not list((tmp_path / "run").iterdir())


@pytest.mark.slow
def test_a_served_teacher_is_asked_once_for_any_number_of_runs(
    actprm, model_folder, monkeypatch, tmp_path
):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-made-up")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    write_logs(small_runs.LOGS, "logs.jsonl")
    with serving(lambda *_: refusal(401, "No sk-made-up")) as server:
        flags = f"--model {model_folder} --teacher {server.url} --teacher-model big {SMALL}"
        train = f"train logs.jsonl {flags} --preset taught --scorer base --updates 2"
        assert "sk-made-up" not in actprm(f"{train} --out a", status=2)
        server.answer, refused = numbered, len(server.bodies)
        actprm(f"{train} --out a")
        steps = Run("a").record["data"]["train_steps"]
        assert f"will get {steps} requests" in actprm.err
        actprm(f"{train} --out b --seed 1")
        assert "will get 0 requests" in actprm.err
        assert len(server.bodies) - refused == steps
        actprm(f"relabel logs.jsonl {flags} --temperature 0.8 --out thoughts.jsonl")
        assert len(server.bodies) - refused == len(steps_in("thoughts.jsonl")) == 22
    assert not any(b"sk-made-up" in p.read_bytes() for p in tmp_path.rglob("*") if p.is_file())


@pytest.mark.slow
def test_a_step_at_which_the_server_failed_is_labelled_by_the_next_run(tmp_path, monkeypatch):
    def flagging(body, *rest):
        return refusal(403, "Flagged.") if "then f1" in str(body) else numbered(body, *rest)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    with serving(flagging) as server:
        options = {"teacher_model": "m", "teacher_requests": 1, "updates": 1, "held_out": 0.01}
        options["parts"] = {"labels": tmp_path / "labels"}
        with pytest.warns(ActPRMWarning, match="a step gets no thought"):
            first = taught(tmp_path / "a", server.url, **options).record
        server.answer, asked = numbered, len(server.bodies)
        second = taught(tmp_path / "b", server.url, **options).record
    assert second["labelling"]["steps"] == second["data"]["train_steps"]
    assert (
        second["labelling"]["steps"] - first["labelling"]["steps"]
        == len(server.bodies) - asked
        == 3
    )


@pytest.mark.slow
def test_labels_are_shared_only_by_runs_that_would_make_the_same(actprm, model_folder, teacher):
    write_logs(small_runs.LOGS, "logs.jsonl")
    flags = f"--model {model_folder} --teacher {teacher} {SMALL} --labels shared --updates 1"
    flags += " --preset taught"
    actprm(f"train logs.jsonl {flags} --out a")
    made = Path("shared/episodes.jsonl").stat().st_mtime_ns
    actprm(f"train logs.jsonl {flags} --out b --seed 1 --keep 0.5")
    assert Path("shared/episodes.jsonl").stat().st_mtime_ns == made
    assert "other temperature" in actprm(f"train logs.jsonl {flags} --out c --temperature 2", 2)


@pytest.mark.slow
def test_another_local_model_scores_as_the_run_goes(tmp_path, teacher):
    run = small_runs.train("actprm", tmp_path, scorer=teacher, updates=1, steps_per_update=2)
    scorer = LanguageModel.from_pretrained(teacher, context=tiny.CONTEXT, frozen=True)
    sample = run.samples("train")[1]["steps"][0]
    log = next(e for e in small_runs.LOGS if e.messages[1].content == sample["task"])
    prompt = scorer.chat.prompt(Conversation(log.messages[:2])) + scorer.chat.empty_thought
    expected = tiny.oracle(scorer.model, prompt, scorer.chat.action_tokens(log.messages[2]))
    assert sample["no_thought"] == pytest.approx(expected.mean().exp().item(), rel=1e-4)


@pytest.mark.slow
def test_relabel_writes_scores_and_filters_on_them(actprm, model_folder, teacher):
    write_logs(small_runs.LOGS, "logs.jsonl")
    relabel = f"relabel logs.jsonl --model {model_folder} --teacher {teacher} {SMALL}"
    assert "Kept 11 of 22" in actprm(f"{relabel} --keep 0.5 --out half.jsonl")
    steps = steps_in("half.scored.jsonl")
    assert [m.trained for m in steps_in("half.jsonl")] == [
        message.thought is not None for message in steps_in("half.jsonl")
    ]
    gains = [score(m) - json.loads(m.extra)["no_thought_score"] for m in steps]
    least, lowest = sorted(gains)[4] - 1e-6, sorted(map(score, steps))[4] - 1e-6
    actprm(f"{relabel} --min-gain {least} --min-score {lowest} --unkept action --out good.jsonl")
    assert [(m.thought, m.trained) for m in steps_in("good.jsonl")] == [
        (m.thought if gain >= least and score(m) >= lowest else None, True)
        for m, gain in zip(steps, gains, strict=True)
    ]


@pytest.mark.slow
def test_examples_are_drafted_from_varied_steps(actprm, model_folder, teacher):
    actprm("collect babyai:GoToLocal --episodes 8 --out logs.jsonl")
    flags = f"--model {model_folder} --thought-tokens 4 --history 0"
    actprm(f"examples logs.jsonl {flags} --teacher {teacher} --count 3 --out drafts.jsonl")
    drafts = [json.loads(line) for line in Path("drafts.jsonl").read_text().splitlines()]
    assert {draft["action"] for draft in drafts} == {"go forward", "turn left", "turn right"}
    assert all(draft["observation"].startswith("Mission: ") for draft in drafts)
    actprm(f"train logs.jsonl {flags} --examples drafts.jsonl --updates 1 --out run")
    assert "every worked example" not in actprm.err


@pytest.mark.slow
def test_examples_with_one_action_get_a_warning(tmp_path):
    with pytest.warns(ActPRMWarning, match="every worked example has the action 'go forward'"):
        small_runs.train("actprm", tmp_path, examples="babyai-local", updates=1)


@pytest.mark.slow
def test_compare_matches_tokens_with_the_teachers_counted(actprm, model_folder, teacher):
    actprm("collect lookup --episodes 20 --out logs.jsonl")
    shown = actprm(
        f"compare logs.jsonl lookup --model {model_folder} --teacher {teacher} --preset taught "
        f"{SMALL} --teacher-steps 3 --updates 2 --steps-per-update 4 --env-episodes 2 --seeds 1 "
        "--test-episodes 4 --match tokens --arms action-only,actprm,teacher --out study"
    )
    assert "cloning the teacher's unscored thoughts" in shown
    ours = Run("study/actprm/seed-0").record
    spent = ours["labelling"]["tokens"] + sum(n["computed"] for n in ours["tokens"].values())
    for arm in ("action-only", "teacher"):
        run = Run(f"study/{arm}/seed-0")
        before = run.record.get("labelling", {"tokens": 0})["tokens"]
        curve = [0] + [count for _, count in run.metrics()["train/tokens_computed"]]
        assert spent in (run.recipe().limit.token_limit, run.settings().until.token_limit)
        cost = json.loads(Path(f"study/{arm}/test-0.json").read_text())["cost"]["tokens"]
        assert before + curve[-2] < spent <= cost
    unscored = steps_in("study/labels/teacher/episodes.jsonl")
    assert {len(json.loads(message.extra)["thoughts"]) for message in unscored} == {1}


def test_no_arm_gets_more_tokens_than_it_is_said_to(actprm):
    write_logs(small_runs.LOGS, "logs.jsonl")
    said = actprm("compare logs.jsonl --match tokens --arms actprm,relabelled --out study", 2)
    assert "takes more tokens" in said


@pytest.mark.slow
def test_compare_trains_each_arm_to_its_best(actprm, model_folder, teacher):
    write_logs(small_runs.LOGS, "logs.jsonl")
    actprm(
        f"compare logs.jsonl --model {model_folder} --teacher {teacher} --preset taught {SMALL} "
        "--learning-rate 0 --eval-every 1 --patience 1 --seeds 1 --out study "
        "--arms action-only,actprm,uniform,relabelled"
    )
    assert json.loads(Path("study/results.json").read_text())["match"] == "best"
    records = {
        arm: Run(f"study/{arm}/seed-0").record for arm in ("action-only", "actprm", "uniform")
    }
    assert [(r["updates"], r["stopped_early"]) for r in records.values()] == [
        (2, 1),
        (4, 1),
        (4, 1),
    ]
    assert records["uniform"]["labelling"]["kept"] == records["actprm"]["labelling"]["steps"]
