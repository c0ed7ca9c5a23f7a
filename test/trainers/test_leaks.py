"""No held-out task reaches training, and no run is easier to read than its logs."""

import json
import stat
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import small_runs
import tiny
from torchrl_actprm.data import (
    Conversation,
    Episode,
    Message,
    WorkedExample,
    read_logs,
    split_by_task,
    write_logs,
)
from torchrl_actprm.data.tasks import SeenTasks
from torchrl_actprm.relabeling.worked_examples import observation_of, sources_of
from torchrl_actprm.trainers import Run

CLOCKS = [
    "2026-03-{n:02} 10:{n:02}:00",
    "Monday, {n} May 2026, {n}:15 pm",
    "17000000{n:02}",
    "5/{n}/26",
]


def ticket(*said, system="Help.", **fields):
    roles = ("user", "assistant") * len(said)
    return Episode((Message("system", system), *map(Message, roles, said)), **fields)


@given(st.integers(0, 99), st.sampled_from(["ids", *CLOCKS]))
def test_copies_of_a_conversation_stay_on_one_side(seed, difference):
    logs = [
        ticket(f"order {n % 10}", "track", task_id=n)
        if difference == "ids"
        else ticket(f"order {n % 10}", f"try {n}", system=f"It is {difference.format(n=n)}. Help.")
        for n in range(1, 21)
    ]
    train, held_out = split_by_task(logs, held_out=0.3, seed=seed)
    requests = [{episode.messages[1].content for episode in side} for side in (train, held_out)]
    assert (len(held_out), requests[0] & requests[1]) == (6, set())
    first = {episode.messages[1].content: episode for episode in train}
    assert SeenTasks().add(list(first.values())).unseen(logs) == held_out


@pytest.mark.slow
@given(st.integers(0, 99), st.sampled_from([245, 300]))
def test_a_greeting_is_not_a_task(seed, greeted):
    logs = [ticket(*["Hi", "Hello."] * (n < greeted), f"order {n}", "track") for n in range(300)]
    train, held_out = split_by_task(logs, seed=seed)
    assert len(held_out) == 30
    assert SeenTasks().add(train).unseen(logs) == held_out


@given(st.integers(0, 99))
def test_a_task_with_many_of_the_episodes_is_not_held_out(seed):
    logs = [ticket(f"order {n}", "track", task_id=n if n < 12 else "big") for n in range(40)]
    assert len(split_by_task(logs, seed=seed)[1]) == 1


def test_the_best_model_is_not_picked_on_a_step_or_two(tmp_path):
    def record(count):
        logs = [tiny.episode(f"e{n}", 1) for n in range(count)]
        return small_runs.train(
            "sft", tmp_path / str(count), data=logs, eval_steps=32, updates=1
        ).record

    few, more = record(10), record(60)
    assert (few["data"]["held_out_episodes"], few["best"]["picked_by"]) == (3, "latest")
    assert (more["data"]["held_out_episodes"], more["best"]["picked_by"]) == (18, "accuracy")


@pytest.mark.slow
def test_no_worked_example_shows_a_task_that_is_held_out_or_tested(actprm, model_folder):
    logs = [tiny.episode(name, 2, calls=True) for name in "abcdefgh"]
    write_logs(logs, "logs.jsonl")
    model = f"--model {model_folder} --thought-tokens 2 --action-tokens 4"
    actprm(f"examples logs.jsonl {model} --count 5 --out examples.jsonl")
    drafts = [json.loads(line) for line in Path("examples.jsonl").read_text().splitlines()]
    Path("examples.jsonl").write_text("\n".join(json.dumps(d | {"thought": "so"}) for d in drafts))
    shown = {draft["observation"].splitlines()[0] for draft in drafts}
    sizes = "--updates 1 --steps-per-update 2 --num-thoughts 2 --seeds 1 --test-share 0.25"
    actprm(
        f"compare logs.jsonl {model} {sizes} --examples examples.jsonl --arms action-only,actprm "
        "--out study"
    )
    unseen = [Run(f"study/{arm}/seed-0").unseen(logs) for arm in ("action-only", "actprm")]
    assert unseen[0] == unseen[1]
    assert len(unseen[0]) >= 3
    assert not shown & {episode.messages[1].content for episode in unseen[0]}


def test_an_example_is_traced_to_its_task_unless_many_tasks_have_its_step():
    logs = [ticket("Hi", "Hello.", "      <li>\n" * 99 + f"order {n}", "track") for n in range(9)]
    greeting, request = (
        WorkedExample(
            observation=observation_of(Conversation(logs[4].messages[:index])),
            thought="so",
            action=logs[4].messages[index],
        )
        for index in (2, 4)
    )
    assert sources_of([greeting, request], logs) == [logs[4]]


@pytest.mark.slow
def test_a_runs_model_is_not_tested_on_its_tasks_when_named_as_a_model(actprm, model_folder):
    write_logs(small_runs.LOGS, "logs.jsonl")
    actprm(
        f"sft logs.jsonl --model {model_folder} --updates 1 --action-tokens 2 --no-think --out a"
    )
    assert json.loads(actprm("eval --logs logs.jsonl --model a/best --json"))["episodes"] == 1


@pytest.mark.slow
def test_a_run_is_private_and_its_labels_hold_only_what_a_model_sees(tmp_path):
    secret = json.dumps({"client": "SECRET"})
    logs = [
        replace(e, extra=secret, messages=tuple(replace(m, extra=secret) for m in e.messages))
        for e in small_runs.LOGS
    ]
    small_runs.train("taught", out := tmp_path / "run", data=logs, updates=1)
    assert read_logs(out / "labels/episodes.jsonl")
    assert not any(b"SECRET" in path.read_bytes() for path in out.rglob("*") if path.is_file())
    for path in (out, out / "labels", out / "labels/episodes.jsonl"):
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0
