"""Reading, writing and splitting logs."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tiny
from torchrl_actprm import ActPRMError
from torchrl_actprm.data import (
    Episode,
    Message,
    ToolCall,
    read_examples,
    read_logs,
    split_by_task,
    successful,
    write_logs,
)

TAU = Path(__file__).parents[3] / "shared/data/logs/tau_bench_airline.json"
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"a":  0}'}}
RECORD = {
    "format_version": 1,
    "id": 0,
    "task_id": "",
    "reward": 0.0,
    "source": {"mine": True},
    "tools": [{"type": "function", "function": {"name": "f"}}],
    "messages": [
        {"role": "user", "content": "caf\u00e9 \u2028"},
        {"role": "assistant", "content": None, "tool_calls": [CALL, CALL]},
        {"role": "tool", "content": "", "tool_call_id": "c", "name": "f"},
        {"role": "assistant", "content": "Looking.", "tool_calls": [CALL], "reasoning_content": ""},
    ],
}


def saved(tmp_path, text, encoding="utf-8"):
    path = tmp_path / "logs.jsonl"
    path.write_bytes(text.encode(encoding))
    return path


def test_a_record_comes_back_as_it_was(tmp_path):
    episodes = read_logs(saved(tmp_path, json.dumps(RECORD)))
    assert episodes[0].action_indices == [1, 3]
    write_logs(episodes, tmp_path / "out.jsonl")
    assert json.loads((tmp_path / "out.jsonl").read_text()) == RECORD


@pytest.mark.slow
@given(st.text(st.characters(codec="utf-8")) | st.just("\ud800"), st.none() | st.text())
def test_any_text_survives(tmp_path_factory, text, thought):
    path = tmp_path_factory.mktemp("logs") / "out.jsonl"
    call = Message("assistant", tool_calls=(ToolCall("f", text),), thought=thought)
    episodes = [Episode((Message("user", text), call))]
    write_logs(episodes, path)
    assert read_logs(path) == episodes


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("layout", ["lines", "list", "indented"])
def test_layouts_and_encodings_read_alike(tmp_path, encoding, layout):
    wanted = read_logs(saved(tmp_path, json.dumps(RECORD))) * 2
    line = json.dumps(RECORD, ensure_ascii=False)
    text = {
        "lines": f"\r\n{line}\r\n \r\n{line}",
        "list": f"[{line},{line}]",
        "indented": json.dumps([RECORD] * 2, indent=2),
    }[layout]
    assert read_logs(saved(tmp_path, text, encoding)) == wanted


def with_message(message):
    return json.dumps({"messages": [message]})


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"messages": [', "not valid JSON"),
        ("7", "an episode should be an object"),
        ('{"turns": []}', "needs 'messages'"),
        ('{"messages": [], "reward": "high"}', "'reward' should be a number"),
        ('{"messages": [], "reward": NaN}', "'reward' should be finite"),
        ('{"messages": [], "format_version": 2}', "upgrade"),
        (with_message({"role": "robot", "content": ""}), "message 1: 'role' must be one of"),
        (with_message({"role": "user", "content": [1]}), "a part of 'content' should be"),
        (with_message({"role": "user", "text": "hi"}), "'text' is not supported"),
        (with_message({"role": "user", "tool_calls": [CALL]}), "only an assistant"),
        (with_message({"role": "assistant", "tool_calls": [{}]}), "'name' should be a string"),
        (with_message({"role": "assistant", "tool_calls": [{"name": "f", "args": {}}]}), "args"),
        (with_message({"role": "assistant", "content": "", "function_call": {}}), "'name' should"),
        ("[" * 100_000, "too deep"),
    ],
    ids=lambda value: value[:30],
)
def test_errors_name_the_file_the_line_and_the_cause(tmp_path, line, cause):
    with pytest.raises(ActPRMError, match=f"logs.jsonl, line 3.*{cause}"):
        read_logs(saved(tmp_path, f"{json.dumps(RECORD)}\n\n{line}\n"))


def test_missing_empty_and_undecodable_files(tmp_path):
    with pytest.raises(ActPRMError, match="cannot read"):
        read_logs(tmp_path / "absent.jsonl")
    with pytest.raises(ActPRMError, match="no records"):
        read_logs(saved(tmp_path, "\n"))
    with pytest.raises(ActPRMError, match="not UTF-8"):
        read_logs(saved(tmp_path, '{"id": "caf\u00e9"}', "latin-1"))


def test_a_file_is_replaced_only_when_asked_and_only_whole(tmp_path):
    def failing():
        yield tiny.episode("a", 1)
        raise KeyboardInterrupt

    path = saved(tmp_path, "precious")
    with pytest.raises(ActPRMError, match="exists"):
        write_logs([], path)
    with pytest.raises(KeyboardInterrupt):
        write_logs(failing(), path, overwrite=True)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["precious"]


def test_a_success_flag_stands_in_for_a_reward(tmp_path):
    lines = [json.dumps({"messages": [], "success": flag}) for flag in (False, True)]
    assert [episode.reward for episode in read_logs(saved(tmp_path, "\n".join(lines)))] == [0, 1]


def test_success_is_a_full_or_unrecorded_reward():
    episodes = [Episode((), reward=reward) for reward in (None, 0.0, 0.5, -1.0, 1.0)]
    assert [episode.reward for episode in successful(episodes)] == [None, 1]
    assert [episode.reward for episode in successful(episodes, above=0)] == [None, 0.5, 1]


@given(
    st.lists(st.integers(0, 9), min_size=2).filter(lambda t: len(set(t)) > 1),
    st.floats(0.01, 1),
    st.booleans(),
)
def test_no_task_is_on_both_sides(tasks, share, named):
    episodes = [
        Episode(
            (Message("user", f"task {task}"), Message("assistant", str(n))),
            task_id=task if named else None,
        )
        for n, task in enumerate(tasks)
    ]
    sides = split_by_task(episodes, held_out=share)
    train, held_out = ({episode.messages[0] for episode in side} for side in sides)
    assert train
    assert held_out
    assert not train & held_out
    assert sum(map(len, sides)) == len(episodes)
    assert split_by_task(episodes[::-1], held_out=share)[1] == sides[1][::-1]


def test_one_task_cannot_be_split_unless_nothing_is_held_out():
    episodes = [tiny.episode("a", 1)] * 2
    assert split_by_task(episodes, held_out=0) == (episodes, [])
    with pytest.raises(ActPRMError, match="one task"):
        split_by_task(episodes)


def test_worked_examples(tmp_path):
    assert {bool(example.action.tool_calls) for example in read_examples("generic")} == {
        True,
        False,
    }
    record = {"observation": "o", "thought": "t", "action": {"name": "f", "arguments": {"a": 1}}}
    (example,) = read_examples(saved(tmp_path, json.dumps(record)))
    assert example.action.tool_calls == (ToolCall("f", '{"a": 1}'),)
    with pytest.raises(ActPRMError, match="line 1: 'thought' should be a string, but is missing"):
        read_examples(saved(tmp_path, json.dumps({"observation": "o", "action": "a"})))


@pytest.mark.skipif(
    not TAU.exists(), reason="the public tau-bench logs are not beside the checkout"
)
def test_tau_bench(tmp_path):
    episodes = read_logs(TAU)
    actions = [e.messages[index] for e in episodes for index in e.action_indices]
    assert (len(episodes), len(successful(episodes)), len(actions)) == (100, 31, 1381)
    assert sum(len(action.tool_calls) for action in actions) == 621
    assert sum(action.content != action.action().content for action in actions) == 45
    write_logs(episodes, tmp_path / "out.jsonl")
    written = [json.loads(line)["messages"] for line in (tmp_path / "out.jsonl").open()]
    assert written == [record["traj"] for record in json.loads(TAU.read_text())]


def test_a_whole_number_may_have_a_point(tmp_path):
    path = tmp_path / "logs.jsonl"
    path.write_text('{"format_version": 1.0, "id": 3.0, "task_id": 7.0, "messages": []}')
    (episode,) = read_logs(path)
    assert repr((episode.id, episode.task_id)) == "(3, 7)"
    path.write_text('{"task_id": 7.5, "messages": []}')
    with pytest.raises(ActPRMError, match=r"'task_id' should be a whole number, but is 7\.5"):
        read_logs(path)
