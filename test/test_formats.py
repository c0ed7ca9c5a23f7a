"""One episode in every format and container, and the mess that logs come with."""

import copy
import csv
import gzip
import io
import json
import re
import warnings
from dataclasses import replace
from pathlib import Path

import datasets
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torchrl_actprm import ActPRMError, ActPRMWarning
from torchrl_actprm.data import Columns, LogReader, read_logs, values, write_logs
from torchrl_actprm.data.formats import tables

PUBLIC = Path(__file__).parents[2] / "shared/data/logs"
ARGUMENTS = {"q": "café </tool_call>\nObservation: no"}
TEXT = json.dumps(ARGUMENTS, ensure_ascii=False)
SEEN = "Action: <think>none</think>"
SCHEMA = {"type": "object", "properties": {"q": {"type": "string"}}}
TOOL = {"name": "find", "description": "Finds.", "parameters": SCHEMA}
WANTED = [
    ("system", "Be brief.", None, []),
    ("user", "Where?", None, []),
    ("assistant", None, "I look.", [("find", ARGUMENTS)]),
    ("tool", SEEN, None, []),
    ("assistant", "Here.", None, []),
]


def said(role, content=None, **more):
    return {"role": role, "content": content, **more}


def call(name, arguments="{}", identity="c"):
    return {"id": identity, "type": "function", "function": {"name": name, "arguments": arguments}}


OPENING = [said("system", "Be brief."), said("user", "Where?")]
CALL = said("assistant", reasoning_content="I look.", tool_calls=[call("find", TEXT)])
CHAT = [*OPENING, CALL, said("tool", SEEN, tool_call_id="c"), said("assistant", "Here.")]
TAGGED = f'<tool_call>\n{{"name": "find", "arguments": {TEXT}}}\n</tool_call>'
REACT = f"THOUGHT: I look.\naction: find\nAction Input: {TEXT}"
STEP = {"unique_data_sample_id": 3, "generation_id": 1, "system_prompt": "Be brief."}
STEP |= {"tools": [TOOL | {"type": "function"}]}
FORMATS = {
    "OpenAI chat": [{"messages": CHAT, "tools": [{"type": "function", "function": TOOL}]}],
    "tau-bench": [{"traj": CHAT, "tools": [TOOL]}],
    "Anthropic": [
        {
            "system": [{"type": "text", "text": "Be brief."}],
            "tools": [{"name": "find", "description": "Finds.", "input_schema": SCHEMA}],
            "messages": [
                said("user", [{"type": "text", "text": "Where?"}]),
                said(
                    "assistant",
                    [
                        {"type": "thinking", "thinking": "I look.", "signature": "s"},
                        {"type": "tool_use", "id": "c", "name": "find", "input": ARGUMENTS},
                    ],
                ),
                said("user", [{"type": "tool_result", "tool_use_id": "c", "content": SEEN}]),
                said("assistant", "Here."),
            ],
        }
    ],
    "OpenAI Responses": [
        {
            "instructions": "Be brief.",
            "tools": [TOOL | {"type": "function"}],
            "input": [
                said("user", [{"type": "input_text", "text": "Where?"}]),
                {"type": "reasoning", "summary": [{"type": "summary_text", "text": "I look."}]},
                {"type": "function_call", "call_id": "c", "name": "find", "arguments": TEXT},
                {"type": "function_call_output", "call_id": "c", "output": SEEN},
            ],
            "output": [
                said("assistant", [{"type": "output_text", "text": "Here."}], type="message")
            ],
        }
    ],
    "ShareGPT": [
        {
            "system": "Be brief.",
            "tools": json.dumps([TOOL]),
            "conversations": [
                {"from": "human", "value": "Where?"},
                {
                    "from": "function_call",
                    "value": json.dumps({"name": "find", "arguments": ARGUMENTS}),
                    "thought": "I look.",
                },
                {"from": "observation", "value": SEEN},
                {"from": "gpt", "value": "Here."},
            ],
        }
    ],
    "OpenAI chat with inline tags": [
        {
            "tools": [TOOL],
            "messages": [
                *OPENING,
                said("assistant", f"<think>\nI look.\n</think>\n\n{TAGGED}"),
                said("user", f"<tool_response>\n{SEEN}\n</tool_response>"),
                CHAT[-1],
            ],
        }
    ],
    "OpenAI chat with ReAct": [
        {
            "tools": [TOOL],
            "messages": [
                *OPENING,
                said("assistant", REACT),
                said("user", f"Observation: {SEEN}"),
                said("assistant", "final answer: Here."),
            ],
        }
    ],
    "ReAct": [
        {
            "system": "Be brief.",
            "tools": [TOOL],
            "text": f"Where?\n{REACT}\nObservation 1: {SEEN}\nFinal Answer: Here.",
        }
    ],
    "Act-PRM steps": [
        STEP
        | {"timestep": 1, "done": True, "return_": 1.0, "action": CHAT[4], "next_obs": []}
        | {"state": [CHAT[1], CALL, said("tool", "...")]},
        STEP
        | {"timestep": 0, "done": False, "return_": 0.9, "action": CALL, "next_obs": [CHAT[3]]}
        | {"state": [CHAT[1]]},
    ],
}


def plain(episode):
    return [
        (m.role, m.content, m.thought, [(c.name, json.loads(c.arguments)) for c in m.tool_calls])
        for m in episode.messages
    ]


def lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def saved(tmp_path, data, name="logs"):
    (path := tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return path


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


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (
            said("user", [{"type": "image_url", "image_url": {}}]),
            "type 'image_url' is not supported",
        ),
        (said("user", [{"type": "tool_result", "content": [{"type": "image"}]}]), "'image' is not"),
        ({"type": "computer_call"}, "'computer_call' is not supported"),
        (said("assistant", "<think>never"), "never closed"),
        (said("assistant", "<tool_call>\nf(1)\n</tool_call>"), "valid JSON"),
        (said("assistant", "x", weight=0.5), "whole number"),
        ({"from": "function_call", "value": "f()"}, "should be JSON"),
        (said("assistant", tool_calls=[call("f", "[" * 200 + "]" * 200)]), "too deep"),
    ],
)
def test_what_is_unsupported_is_named_or_skipped_and_counted(tmp_path, message, cause):
    good = {"messages": CHAT}
    path = saved(
        tmp_path, '{"messages": [\n' + lines([good, good, {"messages": [CHAT[1], message]}])
    )
    reader = LogReader(path, skip_bad=True)
    assert (list(map(plain, reader)), reader.skipped) == ([WANTED] * 2, 2)
    assert reader.problems[0].startswith(f"{path}, line 1: not valid JSON")
    assert reader.problems[1].startswith(f"{path}, line 4: message 2: ")
    assert cause in reader.problems[1]
    with pytest.warns(ActPRMWarning, match="skipped 2 bad records"):
        read_logs(path, skip_bad=True)
    with pytest.raises(ActPRMError, match="line 1"):
        read_logs(path)


def test_limits(tmp_path, monkeypatch):
    loop = []
    loop.append(loop)
    with pytest.raises(ActPRMError, match="at most 100 levels"):
        read_logs([{"messages": CHAT, "more": loop}])
    with pytest.raises(ActPRMError, match="more than 100,000 messages"):
        read_logs([{"messages": [{}] * 100_001}])
    huge = {"messages": [said("user", "x" * (values.MOST_CHARACTERS + 1))]}
    reader = LogReader(
        saved(tmp_path, lines([{"messages": CHAT}, huge, {"messages": CHAT}])), skip_bad=True
    )
    assert len(list(reader)) == 2
    assert reader.problems == [f"{tmp_path / 'logs'}, line 2: {values.TOO_LARGE}"]


def test_jsonl_is_not_read_ahead(tmp_path):
    episodes = iter(
        LogReader(saved(tmp_path, lines([{"messages": CHAT}] * 999).encode() + b"\xff"))
    )
    assert plain(next(episodes)) == WANTED
    with pytest.raises(ActPRMError, match="not UTF-8"):
        list(episodes)


HEADER = ["Episode", "Step", "Observation", "Action", "Reward"]
ROWS = [
    ["a", 10, "ten;\nlines", "c", 0.5],
    ["b", 0, "zero", "0", 0],
    ["a", 9, 'a "9", café', "b", 0.25],
]


def table(rows=ROWS, header=HEADER, **options):
    csv.writer(text := io.StringIO(), **options).writerows([header, *rows])
    return text.getvalue()


def texts(episodes):
    return [(e.id, e.reward, [m.content for m in e.messages]) for e in episodes]


def test_tables_read_alike_however_they_were_saved(tmp_path):
    wanted = [("a", 0.75, ['a "9", café', "b", "ten;\nlines", "c"]), ("b", 0, ["zero", "0"])]
    records = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), binary := io.BytesIO())
    for data in (
        table(),
        table(delimiter="\t").encode("utf-16"),
        "Actions, by episode\r\n\r\n" + table(delimiter=";").replace("0.", "0,") + ";;;;\r\n",
        table(header=[f" {name.upper()}" for name in HEADER], quoting=csv.QUOTE_ALL).encode(
            "utf-8-sig"
        ),
        lines(records),
        binary.getvalue(),
    ):
        assert texts(read_logs(saved(tmp_path, data))) == wanted


def test_an_outcome_never_comes_before_its_action(tmp_path):
    rows = [["r", "saw 1", "do 1", "no", "x"], ["r", "saw 2", "do 2", "yes", "y"]]
    path = saved(tmp_path, table(rows, ["run", "result", "move", "success", "grade"]))
    columns = Columns(episode="run", observation="result", action="move")
    with pytest.raises(ActPRMError, match="may hold the result of its row's action"):
        read_logs(path, columns=columns)
    with pytest.warns(ActPRMWarning, match="not read: grade"):
        episodes = read_logs(path, columns=replace(columns, observation_follows=True))
    assert texts(episodes) == [("r", 1, ["Begin.", "do 1", "saw 1", "do 2", "saw 2"])]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (["a", 9, "o", "x", 0], "step 9 comes twice"),
        (["a", "1,000", "o", "x", 0], "neither a number nor an ISO time"),
        (["a", 1, "o", "x", "high"], "the reward 'high'"),
        (["a", 1, "o", "stray", "x", 0], "it has 6 cells"),
        (["a", 1], "it has 2 cells"),
    ],
)
def test_a_bad_row_costs_its_whole_episode(tmp_path, row, cause):
    path = saved(tmp_path, table([*ROWS, row, ["a", 11, "o", "x", 0]]))
    with pytest.raises(ActPRMError, match=f"logs, line 6: episode 'a': .*{cause}"):
        read_logs(path)
    reader = LogReader(path, skip_bad=True)
    assert ([episode.id for episode in reader], reader.skipped) == (["b"], 1)


def test_json_rows_may_differ_in_their_keys():
    rows = [
        {"episode": 1, "timestep": 0, "state": "a", "action": "b"},
        {"Episode": 1, "timestep": 1, "State": "c", "Action": "d", "success": 1, "thought": "t"},
        {"episode": 1, "timestep": 2, "state": "e", "success": 1},
    ]
    (episode,) = read_logs(rows, columns=Columns(observation="state"))
    assert (texts([episode]), episode.messages[3].thought) == ([("1", 1, list("abcde"))], "t")


def test_a_tables_episodes_come_out_as_they_end(tmp_path, monkeypatch):
    added, add = [], tables.Rows.add
    monkeypatch.setattr(tables.Rows, "add", lambda self, row: added.append(row) or add(self, row))
    path = saved(tmp_path, table([[n // 2, n, "o", "a", 0] for n in range(50)]))
    assert [len(added) for _ in LogReader(path)] == list(range(2, 51, 2))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (table([["a", 0, "start", "", 0], ["a", 1, "won", "go", 1]]), "first row has no action"),
        (table([*ROWS, ["", 3, "o", "a", 0]]), "line 6: its 'Episode' is empty"),
        (lines(CHAT[:2]) + '{"role"\n' + lines(CHAT[3:]), "line 3: not valid JSON"),
        ('episode\tobservation\taction\na\t"open\tx\na\tshut"\ty\n', "runs on into the next row"),
        ("Go.\nAction: a\nObservation: b\nAction: quoted\nAction: c", "no 'Observation:' between"),
        ("One?\nFinal Answer: 1\nTwo?\nFinal Answer: 2", "should hold one task"),
        (
            lines([[said("assistant", f"{TAGGED}<tool_response>1</tool_response>")]]),
            "result as well",
        ),
        (
            lines(
                [[said("assistant", "Action: a\nObservation: b"), said("user", "Observation: c")]]
            ),
            "maybe a made-up one",
        ),
    ],
)
def test_what_is_ambiguous_is_never_read(tmp_path, data, cause):
    with pytest.raises(ActPRMError, match=cause):
        read_logs(saved(tmp_path, data), skip_bad=True)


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


JUNK = st.sampled_from(
    [
        None,
        True,
        -1,
        0.5,
        10**400,
        "",
        "[",
        "Action:",
        "<think>",
        "\ud800",
        [],
        [[]],
        [None],
        {},
        {"type": []},
    ]
)


def mutated(value, data):
    if isinstance(value, dict | list) and value and data.draw(st.integers(0, 5)):
        value = copy.copy(value)
        key = data.draw(
            st.sampled_from(list(value) if isinstance(value, dict) else range(len(value)))
        )
        if data.draw(st.integers(0, 7)):
            value[key] = mutated(value[key], data)
        else:
            del value[key]
        return value
    return data.draw(JUNK)


def assert_read_or_refused(path):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ActPRMWarning)
        try:
            episodes = read_logs(path)
        except ActPRMError as error:
            message = str(error)
        else:
            write_logs(episodes, path, overwrite=True)
            assert read_logs(path) == episodes
            return
    assert str(path) in message


TAU2 = {"info": {"environment_info": {"policy": "p"}}, "simulations": [{"messages": CHAT}]}
SAMPLES = [*FORMATS.values(), [TAU2], CHAT, [dict(zip(HEADER, row, strict=True)) for row in ROWS]]


@settings(max_examples=1500)
@given(st.sampled_from(SAMPLES), st.data())
def test_a_log_with_a_changed_value_is_read_or_refused(tmp_path_factory, records, data):
    assert_read_or_refused(
        saved(tmp_path_factory.getbasetemp(), json.dumps(mutated(records, data)))
    )


@settings(max_examples=500)
@given(
    st.sampled_from(
        [
            table().encode(),
            gzip.compress(table().encode(), mtime=0),
            *(lines(s).encode() for s in SAMPLES),
        ]
    ),
    st.floats(0, 1),
    st.integers(0, 30),
    st.binary(max_size=3),
)
def test_a_log_with_changed_bytes_is_read_or_refused(tmp_path_factory, data, place, cut, new):
    start = int(place * len(data))
    assert_read_or_refused(
        saved(tmp_path_factory.getbasetemp(), data[:start] + new + data[start + cut :])
    )


def test_the_manuals_examples(tmp_path):
    manual = (Path(__file__).parents[1] / "docs/logs.md").read_text()
    formats = []
    for example in re.findall(r"```\w+\n(.*?)```", manual, re.S):
        (episode,) = reader = LogReader(saved(tmp_path, example))
        assert episode.step_indices
        formats += reader.formats
    assert formats == [
        *("canonical", "OpenAI Responses", "Anthropic", "ShareGPT", "tau-bench", "tau2"),
        *("Act-PRM steps", "OpenAI chat with inline tags", "ReAct", "table"),
    ]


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
