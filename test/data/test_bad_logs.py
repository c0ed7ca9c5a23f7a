"""Logs that are unsupported, ambiguous, too large or damaged."""

import copy
import gzip
import json
import warnings

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from samples import (
    CHAT,
    FORMATS,
    HEADER,
    ROWS,
    TAGGED,
    WANTED,
    call,
    lines,
    plain,
    said,
    saved,
    table,
)
from torchrl_actprm import ActPRMError, ActPRMWarning
from torchrl_actprm.data import LogReader, read_logs, values, write_logs


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (said("user", [{"type": "hologram"}]), "of type 'hologram' with the keys"),
        ({"type": "dance_call"}, "'dance_call' is not supported"),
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


@pytest.mark.slow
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


@pytest.mark.slow
@settings(max_examples=1500)
@given(st.sampled_from(SAMPLES), st.data())
def test_a_log_with_a_changed_value_is_read_or_refused(tmp_path_factory, records, data):
    assert_read_or_refused(
        saved(tmp_path_factory.getbasetemp(), json.dumps(mutated(records, data)))
    )


@pytest.mark.slow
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
