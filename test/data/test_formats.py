"""Every chat format and container, and the mess that logs come with."""

import copy
import gzip
import json
import re
from pathlib import Path

import datasets
import pyarrow.parquet
import pytest

from samples import (
    ARGUMENTS,
    CHAT,
    FORMATS,
    SEEN,
    TAGGED,
    TEXT,
    TOOL,
    WANTED,
    call,
    lines,
    plain,
    said,
    saved,
)
from torchrl_actprm import ActPRMError, ActPRMWarning
from torchrl_actprm.data import LogReader, read_logs, write_logs

PUBLIC = Path(__file__).parents[3] / "shared/data/logs"


def one(*messages, **record):
    (episode,) = read_logs([{"messages": messages} | record])
    return episode


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_same_conversation_and_converts_for_good(name, tmp_path):
    (episode,) = reader = LogReader(FORMATS[name])
    assert (plain(episode), dict(reader.formats), reader.remarks()) == (WANTED, {name: 1}, [])
    assert list(map(json.loads, episode.tools)) == [{"type": "function", "function": TOOL}]
    text = lines(FORMATS[name])
    for data in (
        text.replace("\n", "\r\n\r\n").encode("utf-16"),
        gzip.compress(json.dumps(FORMATS[name]).encode("utf-8-sig")),
        json.dumps({"data": FORMATS[name]}, indent=1),
        "\n".join(json.dumps(record, indent=1) for record in FORMATS[name]),
    ):
        assert read_logs(saved(tmp_path, data)) == [episode]
    write_logs([episode], tmp_path / "out")
    assert read_logs(tmp_path / "out") == [episode]


def test_the_authors_rows_give_ids_and_the_episodes_reward():
    first, second = FORMATS["Act-PRM steps"][::-1]
    other = [row | {"generation_id": 0, "return_": 0} for row in (first, second)]
    found = read_logs([first | {"next_obs": CHAT[3]}, other[0], second, other[1]])
    assert [(e.id, e.task_id, e.reward, plain(e)) for e in found] == [
        ("3/1", 3, 1, WANTED),
        ("3/0", 3, 0, WANTED),
    ]
    for rows, cause in [
        ([first, first], "item 2: episode '3/1': timestep 0 comes twice"),
        ([first, second | {"timestep": 2}], "episode '3/1': timestep 1 is missing"),
        ([first, second, second], "a step after the one that was done"),
    ]:
        with pytest.raises(ActPRMError, match=cause):
            read_logs(rows)


def test_tau2_hides_the_users_own_calls():
    own = {"name": "reboot", "arguments": {}, "id": "u", "requestor": "user"}
    messages = [
        said("assistant", "Hi!"),
        said("user", tool_calls=[own]),
        said("tool", "done", id="u", requestor="user"),
        CHAT[1],
        said(
            "assistant", reasoning="I look.", tool_calls=[own | {"name": "find", "arguments": TEXT}]
        ),
        said("tool", SEEN, id="u", requestor="assistant"),
        CHAT[4],
    ]
    simulation = {"task_id": "5", "reward_info": {"reward": 0.0}, "messages": messages}
    document = {"info": {"environment_info": {"policy": "Be brief."}}, "simulations": [simulation]}
    with pytest.warns(ActPRMWarning, match="2 calls and results of tau2's user"):
        (episode,) = read_logs(document)
    assert plain(episode) == [WANTED[0], ("assistant", "Hi!", None, []), *WANTED[1:]]
    assert (episode.reward, episode.step_indices) == (0, [3, 5])


def test_data_sets_parquet_folders_and_the_hub(tmp_path, monkeypatch):
    other = [said("user", "?"), said("assistant", tool_calls=[call("f", {"n": 0})])]
    mine = copy.deepcopy(CHAT)
    mine[2]["tool_calls"][0]["function"]["arguments"] = ARGUMENTS
    table = pyarrow.Table.from_pylist(records := [{"messages": mine}, {"messages": other}])
    wanted, data = read_logs(records), datasets.Dataset(table)
    (folder := tmp_path / "folder").mkdir()
    pyarrow.parquet.write_table(table[:1], folder / "a.parquet")
    saved(folder, lines(records[1:]), "b.jsonl")
    saved(folder, "mine", "README.md")
    with pytest.warns(ActPRMWarning, match="1 files in the folder"):
        assert read_logs(folder) == wanted
    data.save_to_disk(tmp_path / "saved")
    monkeypatch.setattr(
        datasets, "load_dataset", lambda name, split: {"a/b:test": data}[f"{name}:{split}"]
    )
    for source in (data, data.to_iterable_dataset(), tmp_path / "saved", "a/b:test", wanted):
        assert read_logs(source) == wanted
    with pytest.raises(ActPRMError, match="splits train, test; choose one"):
        read_logs(datasets.DatasetDict(train=data, test=data))


def test_messages_may_be_the_records():
    assert [plain(e) for e in read_logs(CHAT) + read_logs([CHAT])] == [WANTED] * 2
    mixed = [message | {"session_id": name} for message in CHAT for name in "ab"]
    assert [(e.id, plain(e)) for e in read_logs(mixed)] == [("a", WANTED), ("b", WANTED)]


def test_results_follow_their_calls_even_if_ids_repeat():
    calls = [call("f", identity=name) for name in "aab"]
    results = [said("tool", text, tool_call_id=text[0]) for text in ("b1", "a1", "a2")]
    split = [said("assistant", tool_calls=[each]) for each in calls]
    episode = one(CHAT[1], said("assistant", tool_calls=calls), *results, *split, *results)
    assert [m.content for m in episode.messages[1:]] == [None, "a1", "a2", "b1"] * 2
    assert episode.messages[1] == episode.messages[5]


def test_greetings_marked_turns_and_empty_turns_are_context(tmp_path):
    with pytest.warns(ActPRMWarning, match="1 assistant turns have no text"):
        episode = one(
            *(said("Developer", "s"), said("assistant", "Hello!"), {"role": "user"}, CHAT[1]),
            *(said("assistant", "a", loss=False), said("assistant", "b", weight=0), CHAT[1]),
            *({"role": "assistant"}, CHAT[1], said("assistant", "c", weight=1), said("AI", "d")),
        )
    assert (len(episode.action_indices), episode.step_indices) == (6, [9, 10])
    write_logs([episode], tmp_path / "out")
    assert read_logs(tmp_path / "out") == [episode]


@pytest.mark.parametrize(
    ("text", "content", "thought", "calls"),
    [
        ("Thought 1: a\nb\nAction 1: go to desk", "go to desk", "a\nb", []),
        ("thought: a. Action: search[x]", "search[x]", "a.", []),
        (
            "I wonder.\n**Action:** f\n**Action Input:** x y",
            None,
            "I wonder.",
            [("f", {"input": "x y"})],
        ),
        (
            'Action:\n```json\n{"action": "f", "action_input": {"n": 0}}\n```',
            None,
            None,
            [("f", {"n": 0})],
        ),
        ("Thought: so\nFinal Answer: a\nAction: b", "a\nAction: b", "so", []),
        ("why\n</think>\nyes", "yes", "why", []),
        (f"Both.\n{TAGGED}\n{TAGGED}", "Both.", None, [("find", ARGUMENTS)] * 2),
        ("Write <tool_call> or </think>.\nAction: none", ..., None, []),
        ('{"name": "Ann"}', ..., None, []),
    ],
)
def test_an_assistants_text(text, content, thought, calls):
    found = plain(one(said("user", text), said("assistant", text)))
    assert found[0] == ("user", text, None, [])
    assert found[1:] == [("assistant", text if content is ... else content, thought, calls)]
    literal = one(CHAT[1], said("assistant", text), format_version=1)
    assert literal.messages[1].content == text


def test_jsonl_is_not_read_ahead(tmp_path):
    episodes = iter(
        LogReader(saved(tmp_path, lines([{"messages": CHAT}] * 999).encode() + b"\xff"))
    )
    assert plain(next(episodes)) == WANTED
    with pytest.raises(ActPRMError, match="not UTF-8"):
        list(episodes)


def test_react_is_recognised_for_the_whole_episode():
    turns = ["I look.\nAction: open", "<think>deep</think>\nThought: so\nAction: go\nObservation:"]
    episode = one(CHAT[1], said("assistant", turns[0]), CHAT[1], said("assistant", turns[1]))
    assert [(m.thought, m.content) for m in episode.messages[1::2]] == [
        ("I look.", "open"),
        ("deep\nso", "go"),
    ]


def test_results_without_ids_follow_their_names_or_get_a_note():
    calls = said("assistant", toolCalls=[call("f"), call("g")])
    episode = one(CHAT[1], calls, said("tool", "2", name="g"), said("tool", "1", name="f"))
    assert [m.content for m in episode.messages[2:]] == ["1", "2"]
    with pytest.warns(ActPRMWarning, match="do not match the calls"):
        one(CHAT[1], calls, said("tool", "2", name="g"))


def test_the_manuals_examples(tmp_path):
    manual = (Path(__file__).parents[2] / "docs/logs.md").read_text()
    formats = []
    for example in re.findall(r"```\w+\n(.*?)```", manual, re.S):
        (episode,) = reader = LogReader(saved(tmp_path, example))
        assert episode.step_indices
        formats += reader.formats
    assert formats == ["table", "canonical", "ReAct"]


@pytest.mark.slow
@pytest.mark.skipif(not PUBLIC.exists(), reason="the public logs are not beside the checkout")
@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("tau_bench_airline", [100, 31, 1381, 621]),
        ("tau2_retail", [12, 12, 141, 74]),
        ("sharegpt_tools", [40, None, 133, 29]),
    ],
)
def test_public_logs(actprm, name, counts):
    actprm(f"convert {PUBLIC / name}.json --out once.jsonl")
    actprm("convert once.jsonl --out twice.jsonl")
    assert Path("once.jsonl").read_bytes() == Path("twice.jsonl").read_bytes()
    for path in (f"{PUBLIC / name}.json", "once.jsonl"):
        found = json.loads(actprm(f"inspect {path} --json"))
        assert [
            found[k] for k in ("episodes", "successful", "assistant_turns", "tool_calls")
        ] == counts
