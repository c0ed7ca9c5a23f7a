"""Process logs."""

import csv
import io
from dataclasses import replace

import pyarrow.parquet
import pytest

from samples import HEADER, ROWS, lines, saved, table
from torchrl_actprm import ActPRMError, ActPRMWarning
from torchrl_actprm.data import Columns, LogReader, read_logs
from torchrl_actprm.data.formats.base import Group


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
        (["a", 1, "o", "x", "high"], "'reward' should be a number or a verdict, not 'high'"),
        (["a", 1, "o", "stray", "x", 0], "it has 6 cells"),
        (["a", 1], "it has 2 cells"),
    ],
)
def test_a_bad_row_costs_its_whole_episode(tmp_path, row, cause):
    path = saved(tmp_path, table([*ROWS, row, ["a", 11, "o", "x", 0]]))
    with pytest.raises(ActPRMError, match=f"logs, line (6:|2,) episode 'a': .*{cause}"):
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
    added, add = [], Group.add
    monkeypatch.setattr(Group, "add", lambda self, row: added.append(row) or add(self, row))
    path = saved(tmp_path, table([[n // 2, n, "o", "a", 0] for n in range(50)]))
    assert [len(added) for _ in LogReader(path)] == list(range(2, 51, 2))
