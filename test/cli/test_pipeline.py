"""From logs to a model: inspect, relabel, sft and offline evaluation."""

import json
import math
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import tiny
from torchrl_actprm import ActPRMError
from torchrl_actprm.data import (
    Conversation,
    Episode,
    Message,
    Reply,
    ToolCall,
    read_logs,
    write_logs,
)
from torchrl_actprm.data.resumable import ResumableFile
from torchrl_actprm.envs import LogReplayEnv, stack_objects
from torchrl_actprm.lm import LanguageModel
from torchrl_actprm.modules import LoggedPolicy
from torchrl_actprm.objectives import SFTLoss
from torchrl_actprm.trainers import Run, SFTSettings, evaluate_logs, relabel, train_sft

LOGS = [tiny.episode(name, 1 + index % 3, calls=True) for index, name in enumerate("abcdef")]
SMALL = "--thought-tokens 4 --action-tokens 4"


def with_thought(episode, index, thought, **changes):
    messages = list(episode.messages)
    messages[index] = replace(messages[index], thought=thought, **changes)
    return replace(episode, messages=tuple(messages))


def test_inspect_measures_as_the_model_would_and_reports_problems(actprm, model_folder):
    write_logs([with_thought(LOGS[1], 4, "why"), tiny.episode("long", 400)], "logs.jsonl")
    found = json.loads(actprm(f"inspect logs.jsonl --model {model_folder} --json"))
    assert (found["turns_with_thoughts"], found["turns_with_narration"]) == (1, 1)
    assert (found["tokens"]["context"], found["tokens"]["over_context"]) == (4096, 1)
    assert found["sample"]["prompt"].endswith("</tool_response><|im_end|>\n<|im_start|>assistant\n")
    assert found["sample"]["action"] == "do b1<|im_end|>"
    with Path("logs.jsonl").open("a") as file:
        file.write("{\n")
    assert "line 3: not valid JSON" in actprm("inspect logs.jsonl", status=2)
    assert "Problems: 1\n  logs.jsonl, line 3" in actprm("inspect logs.jsonl --skip-bad")
    assert "2 episodes to new.jsonl; skipped 1" in actprm(
        "convert logs.jsonl --out new.jsonl --skip-bad"
    )


def test_top_k_thoughts_carry_the_likelihood_of_the_action(lm):
    (found,) = relabel([LOGS[0]], *tiny.policy(lm), top_k=2)
    kept = json.loads(found.messages[2].extra)["thoughts"]
    assert [each["text"] for each in kept[:1]] == [found.messages[2].thought]
    (every,) = relabel([LOGS[0]], *tiny.policy(lm), top_k=3)
    ranked = json.loads(every.messages[2].extra)["thoughts"]
    assert kept == ranked[:2]
    assert ranked[0]["likelihood"] > ranked[1]["likelihood"] > ranked[2]["likelihood"] > 0
    assert ranked[0]["likelihood"] == pytest.approx(math.exp(ranked[0]["log_likelihood"]))
    with pytest.raises(ActPRMError, match="top_k must be between 1 and 3"):
        relabel([LOGS[0]], *tiny.policy(lm), top_k=4)


def test_only_missing_keeps_the_logs_thoughts_and_shows_them(lm):
    def filled(thought):
        episode = with_thought(
            with_thought(tiny.episode("a", 3), 2, thought), 6, None, trained=False
        )
        (found,) = relabel([episode], *tiny.policy(lm), only_missing=True, top_k=1)
        assert [found.messages[i] == episode.messages[i] for i in (2, 4, 6)] == [True, False, True]
        return found.messages[4].extra

    assert filled("mine") != filled("another")


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["add", "_save"])
def test_relabel_resumes_to_the_same_file(actprm, model_folder, monkeypatch, moment):
    write_logs(LOGS, "logs.jsonl")
    line = f"relabel logs.jsonl --model {model_folder} {SMALL} --num-thoughts 2 --num-envs 2 --out"
    actprm(f"{line} whole.jsonl")
    real = getattr(ResumableFile, moment)

    def failing(self, *given, **named):
        if self.progress["episodes"] >= 2:  # For _save, more may be written and not yet counted.
            raise OSError("the disk is full")
        real(self, *given, **named)

    with monkeypatch.context() as patch:
        patch.setattr(ResumableFile, moment, failing)
        actprm(f"{line} out.jsonl", status=2)
    assert not Path("out.jsonl").exists()
    assert "pass --resume" in actprm(f"{line} out.jsonl", status=2)
    assert "other seed" in actprm(f"{line} out.jsonl --resume --seed 1", status=2)
    assert "other logs" in actprm(f"{line} out.jsonl --resume --max-episodes 5", status=2)
    assert "Wrote 6" in actprm(f"{line} out.jsonl --resume")
    assert "Going on after 2 of 6" in actprm.err
    assert Path("out.jsonl").read_bytes() == Path("whole.jsonl").read_bytes()
    assert sorted(path.name for path in Path().iterdir()) == [
        "logs.jsonl",
        "out.jsonl",
        "whole.jsonl",
    ]


@pytest.mark.parametrize("think", [True, False])
def test_the_cloning_loss_is_that_of_one_pass_a_turn(think):
    lm = tiny.language_model(tree_tokens=40)
    episode = with_thought(tiny.episode("a", 3, calls=True), 6, "because\nso", content=None)
    leads = [
        "Thought: narration\nAction:\n",
        "Thought:\nAction:\n",
        "Thought: because so\nAction:\n",
    ]
    expected, past = 0, list(episode.messages)
    for index, thought, lead in zip(
        (2, 4, 6), ("narration", None, "because\nso"), leads, strict=True
    ):
        prompt = lm.chat.prompt(Conversation(tuple(past[:index])))
        tokens = tuple(lm.chat.tokenizer.encode(lead * think, add_special_tokens=False))
        scores = tiny.oracle(lm.model, prompt, tokens + lm.chat.action_tokens(past[index]))
        expected -= scores[0 if thought else len(tokens) :].sum() / 3
        past[index] = past[index].action(thought=thought if think else None)
    batch = LogReplayEnv([episode], thoughts=think).rollout(3, LoggedPolicy())
    loss, wanted = SFTLoss(lm, think=think), tiny.gradient(lm, expected)
    tiny.assert_same_gradient(tiny.gradient(lm, loss(batch)["loss_sft"]), wanted)
    assert loss.backward(batch)["loss_sft"].item() == pytest.approx(expected.item(), rel=1e-4)
    tiny.assert_same_gradient(tiny.gradient(lm), wanted)


@pytest.mark.slow
def test_sft_keeps_the_checkpoint_that_plays_best(model_folder, tmp_path):
    """The logs teach the losing lever, so fit rises while success falls."""
    logs = [
        Episode((Message("user", "pull" + " " * n), Message("assistant", "right")), task_id=n)
        for n in range(9)
    ]
    torch.manual_seed(0)
    lm = LanguageModel.from_pretrained(model_folder, lora=2, context=tiny.CONTEXT)
    sizes = {"updates": 6, "eval_every": 1, "steps_per_update": 2, "learning_rate": 0.01}
    run = train_sft(
        lm, logs, tmp_path, settings=SFTSettings(env="toy:Lever,winner=left,parallel=none", **sizes)
    )
    curves = run.metrics()
    fit, won = (
        dict(curves[f"validation/{name}"]) for name in ("likelihood_logged", "success_rate")
    )
    assert max(fit, key=fit.get) == 6
    assert won[run.record["best"]["update"]] == max(won.values()) > won[6]
    assert run.settings().think is False


@pytest.mark.parametrize(
    ("changes", "cause"),
    [({"think": True}, "no thought to train on"), ({"calls_only": True}, "no tool call")],
)
def test_sft_with_nothing_to_train_on(lm, tmp_path, changes, cause):
    with pytest.raises(ActPRMError, match=cause):
        train_sft(lm, [tiny.episode(n, 1) for n in "ab"], tmp_path, settings=SFTSettings(**changes))
    assert not list(tmp_path.iterdir())


def test_offline_rates():
    def calls(*arguments, name="f"):
        return Message("assistant", tool_calls=tuple(ToolCall(name, each) for each in arguments))

    def reply(text):
        return Message("assistant", text)

    pairs = [
        (calls('{"a":1,"b":2}', "{}"), calls("{}", '{"b": 2.0, "a": 1}')),
        (calls('{"a": 1}'), calls('{"a": true}')),
        (calls("{}", "{}"), calls("{}")),
        (calls("{}"), calls("{}", name="g")),
        (calls("{}"), reply("f()")),
        (reply("Turn left."), reply("turn  left")),
        (reply("yes"), reply("no")),
        (reply("yes"), calls("{}")),
    ]

    class Scripted(LoggedPolicy):
        def forward(self, step):
            made = [Reply(pairs[number][1]) for number in step["episode"].flatten()]
            return step.set("action", stack_objects(made, step.shape))

    logs = [Episode((Message("user", "?"), logged)) for logged, _ in pairs]
    assert {
        name: (r.hits, r.steps) for name, r in evaluate_logs(logs, Scripted(), num_envs=3).items()
    } == {
        "parse_rate": (4, 5),
        "name_accuracy": (2, 5),
        "argument_match": (1, 5),
        "reply_rate": (2, 3),
        "reply_match": (1, 3),
    }


@pytest.mark.slow
def test_sft_then_eval_on_held_out_logs_and_export(actprm, model_folder):
    logs = [Episode((Message("user", f"task {n}"), Message("assistant", "go"))) for n in range(10)]
    write_logs(logs, "logs.jsonl")
    rate = "--lora-rank 0 --learning-rate 0.02 --updates 15 --steps-per-update 4 --held-out 0.2"
    actprm(f"sft logs.jsonl --out run --model {model_folder} {SMALL} {rate}")
    assert len(Run("run").unseen(read_logs("logs.jsonl"))) == 2
    found = json.loads(actprm("eval --logs logs.jsonl --from run --temperature 0 --json"))
    assert (found["episodes"], found["think"]) == (2, False)
    assert [found[name]["reply_match"]["hits"] for name in ("model", "base")] == [2, 0]
    assert "of   10 steps" in actprm("eval --logs logs.jsonl --from run --split all")
    write_logs([log for log in logs if not Run("run").unseen([log])], "seen.jsonl")
    assert "trained on every task" in actprm("eval --logs seen.jsonl --from run", status=2)
    write_logs([tiny.episode(name, 1) for name in "ab"], "others.jsonl")
    actprm("sft others.jsonl --from run --out next --updates 1")
    assert len(Run("next").unseen(logs)) == 2
    actprm("export run --out merged --precision bf16")
    assert json.loads(Path("merged/config.json").read_text())["dtype"] == "bfloat16"
