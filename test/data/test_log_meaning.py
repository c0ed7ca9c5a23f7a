"""Which records are one episode, what its task and outcome are, and which turns are trained."""

import json
from collections import Counter
from datetime import datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from samples import CHAT, lines, plain, said, saved, table
from torchrl_actprm import ActPRMError
from torchrl_actprm.data import (
    Columns,
    Context,
    LogReader,
    read_logs,
    split_by_task,
    successful,
    write_logs,
)
from torchrl_actprm.data.context import fit

pytestmark = pytest.mark.filterwarnings("ignore::torchrl_actprm.ActPRMWarning")
SHORT = [said("user", "?"), said("assistant", "!")]


def texts(episodes):
    return [" ".join(message.content for message in episode.messages) for episode in episodes]


def remarks(source, **options):
    list(reader := LogReader(source, **options))
    return "\n".join(reader.remarks())


@pytest.mark.parametrize(
    ("fields", "reward"),
    [
        ({"resolved": False}, 0),
        ({"Resolved": "TRUE"}, 1),
        ({"label": False}, 0),
        ({"reward": "0.5"}, 0.5),
        ({"reward": {"total": 0, "format": 1}}, 0),
        ({"test_result": {"report": {"resolved": False}}}, 0),
        ({"metadata": '{"reward": 0.25}'}, 0.25),
        ({"reward": 0, "resolved": True}, 0),
    ],
)
def test_outcomes(fields, reward):
    assert read_logs([{"messages": SHORT} | fields])[0].reward == reward


def test_fields_that_were_not_used_are_named():
    marked = [SHORT[0], SHORT[1] | {"loss_mask": 0}]
    records = [{"messages": marked, "label": 3, "eval": {"passed": False}, "thread_id": 1}] * 2
    records[0]["summary"] = {"max_reward": 0}
    for name in ("label", "summary.max_reward", "eval.passed", "loss_mask", "thread_id"):
        assert repr(name) in remarks(records)
    assert [e.reward for e in read_logs(records)] == [None, None]
    assert read_logs(records, columns=Columns(reward="eval.passed"))[0].reward == 0


@pytest.mark.parametrize("key", ["train", "training", "loss_weight"])
@pytest.mark.parametrize(("mark", "steps"), [(0.0, []), ("false", []), (True, [1]), (None, [1])])
def test_masks(key, mark, steps):
    assert read_logs([[SHORT[0], SHORT[1] | {key: mark}]])[0].step_indices == steps


def test_inspect_counts_what_training_would_use(actprm, tmp_path):
    path = saved(tmp_path, lines({"messages": SHORT, "reward": r} for r in (None, 0, 1)))
    found = json.loads(actprm("inspect logs --json"))
    assert found["successful"] == len(successful(read_logs(path))) == 2
    assert found["notes"] == ["1 episodes record no outcome, and count as successful"]


@pytest.mark.parametrize(
    ("header", "speakers", "columns"),
    [
        (["conversation_id", "role", "content"], ["user", "assistant"], Columns()),
        (["Ticket #", "Author Type", "Body"], ["End-user", "Agent"], Columns()),
        (["chatId", "inbound", "text"], ["True", "False"], Columns()),
        (["folder", "role", "content"], ["user", "assistant"], Columns(episode="folder")),
        (["case", "who", "says"], ["Ann", "Bo B"], Columns(role="who", text="says", agents="bo b")),
    ],
)
def test_message_rows_group_alike_in_every_container(tmp_path, header, speakers, columns):
    rows = [[name, who, f"{name}{n}"] for n, who in enumerate(speakers) for name in "ab"]
    records = [dict(zip(header, row, strict=True)) for row in rows]
    for data in (
        lines(records),
        json.dumps(records),
        "Export\n" + table(rows, header, delimiter=";"),
    ):
        episodes = read_logs(saved(tmp_path, data), columns=columns)
        assert [(e.id, e.step_indices) for e in episodes] == [("a", [1]), ("b", [1])]
        assert texts(episodes) == ["a0 a1", "b0 b1"]


def test_several_customers_never_become_one_in_silence(tmp_path):
    rows = [message | {"order_ref": name} for name in "ab" for message in SHORT]
    steps = table([[name, "o", "a"] for name in "ab"], ["order_ref", "observation", "action"])
    for data in (lines(rows), json.dumps(rows), steps):
        with pytest.raises(ActPRMError, match="'order_ref' may name"):
            read_logs(path := saved(tmp_path, data))
        assert len(read_logs(path, columns=Columns(episode="order_ref"))) == 2
        assert len(read_logs(path, columns=Columns(one_episode=True))) == 1
        with pytest.raises(ActPRMError, match="'absent'"):
            read_logs(path, columns=Columns(episode="absent"))


def test_a_help_desks_times_outcomes_and_internal_notes(tmp_path):
    rows = [
        [7, "3 Feb 2026 1:05 PM", "agent", "Sorry.", "true", "no"],
        [7, "3 Feb 2026 1:00 PM", "agent", "Rude man.", "false", "no"],
        [7, "3 Feb 2026 9:00 AM", "customer", "Late!", "true", "no"],
    ]
    header = ["ticket_id", "Created At", "sender", "message", "public", "resolved"]
    episodes = read_logs(saved(tmp_path, table(rows, header)))
    assert (texts(episodes), episodes[0].reward) == (["Late! Sorry."], 0)


def test_a_table_without_episodes_ends_one_at_each_done_row(tmp_path):
    rows = [
        [0, "a", "b", "so", "", False],
        [1, "c", "d", "", "", True],
        [0, "e", "f", "", "", True],
    ]
    header = ["Step", "Observation", "Action", "Reasoning", "Success", "Done"]
    episodes = read_logs(saved(tmp_path, table([*rows, ["Total", "", "", "", 0, ""]], header)))
    assert (texts(episodes), episodes[0].messages[1].thought) == (["a b c d", "e f"], "so")


def test_empty_columns_and_totals(tmp_path):
    header = ["episode", "", "step", "observation", "action", "success", "reward"]
    rows = [["total", "", "", "o", "a", "", 0], ["Grand Total", "", 1, "", "", "", 0]]
    (episode,) = read_logs(saved(tmp_path, table(rows, header)))
    assert (episode.id, episode.reward) == ("total", 0)


@pytest.mark.slow
@given(
    st.lists(st.integers(0, 500_000), min_size=1, max_size=6, unique=True),
    st.sampled_from(
        [
            "%m/%d/%Y %H:%M",
            "%d/%m/%y %H:%M",
            "%d.%m.%Y %H:%M",
            "%Y/%m/%d %H:%M",
            "%b %d, %Y %I:%M %p",
        ]
    ),
)
def test_dates_in_any_spelling_give_the_order_of_time(tmp_path_factory, minutes, spelling):
    rows = [["a", datetime(2026, 1, 1) + timedelta(minutes=m), "o", m] for m in minutes]
    rows.append(["b", datetime(2026, 3, 14), "o", 0])  # It settles the order of day and month.
    rows = [[name, time.strftime(spelling), *rest] for name, time, *rest in rows]
    data = table(rows, ["episode", "timestamp", "observation", "action"])
    first, _ = read_logs(saved(tmp_path_factory.getbasetemp(), data))
    assert [int(m.content) for m in first.messages[1::2]] == sorted(minutes)


def test_dates_are_refused_only_where_the_order_depends_on_them(tmp_path):
    def read(other, **columns):
        rows = [[1, "3/4/2026", "o", "x"], [1, other, "o", "y"]]
        data = table(rows, ["episode", "timestamp", "observation", "action"])
        return texts(read_logs(saved(tmp_path, data), columns=Columns(**columns)))

    assert read("3/2/2026") == read("4/3/2026", day_first=True) == ["o y o x"]
    with pytest.raises(ActPRMError, match="'3/4/2026' the day or the month may come first"):
        read("4/3/2026")


def request(history, reply, **more):
    return {"messages": history, "choices": [{"message": reply}]} | more


@pytest.mark.slow
@given(st.lists(st.integers(1, 4), min_size=1, max_size=4), st.booleans(), st.randoms())
def test_requests_in_any_order_fold_into_their_conversations(lengths, named, random):
    """All the conversations open with the same exchange, and differ after it."""
    chats = [
        [
            said(role, f"{role}{turn}" + f"/{number}" * (turn > 0))
            for turn in range(length)
            for role in ("user", "assistant")
        ]
        for number, length in enumerate(lengths)
    ]
    records = [
        request(chat[:n], chat[n], **({"session_id": number} if named else {}))
        for number, chat in enumerate(chats)
        for n in range(1, len(chat), 2)
    ]
    random.shuffle(records)
    episodes = read_logs(records)
    trained = Counter(e.messages[i].content for e in episodes for i in e.step_indices)
    assert trained == Counter(message["content"] for chat in chats for message in chat[1::2])
    assert sorted(texts(episodes)) == sorted(" ".join(m["content"] for m in c) for c in chats)


def test_a_reply_is_trained_once_when_the_history_branches_or_is_cut():
    a, b, c, d, e, f = (said(("user", "assistant")[n % 2], x) for n, x in enumerate("abcdef"))
    for last, named in [(request([a, b, e], f), {}), (request([c, d, e], f), {"session_id": 1})]:
        records = [request([a], b | {"reasoning_content": "so"}), request([a, b, c], d), last]
        episodes = read_logs([record | named for record in records])
        assert [[x.messages[i].content for i in x.step_indices] for x in episodes] == [
            ["b", "d"],
            ["f"],
        ]
        assert episodes[0].messages[1].thought == "so"


def test_requests_whose_history_the_provider_keeps():
    first = {"id": "resp_1", "input": [CHAT[1]], "output": [CHAT[2]]}
    second = {
        "id": "resp_2",
        "previous_response_id": "resp_1",
        "input": [CHAT[3]],
        "output": [CHAT[4]],
    }
    assert list(map(plain, read_logs([first, second]))) == [plain(read_logs([CHAT[1:]])[0])]


def test_a_bad_request_costs_only_itself_and_plain_repeats_get_a_note(tmp_path):
    path = saved(
        tmp_path, lines([request(CHAT[:2], CHAT[2])]) + "{\n" + lines([request(CHAT[:4], CHAT[4])])
    )
    assert [len(e.messages) for e in read_logs(path, skip_bad=True)] == [5]
    records = [{"messages": CHAT[:3]}, {"messages": CHAT}]
    assert "--format requests" in remarks(records)
    assert [len(e.messages) for e in read_logs(records, format="requests")] == [5]


@pytest.mark.parametrize("masked", [True, False])
@pytest.mark.parametrize("count", [4, 150])
def test_a_shared_preamble_is_not_the_task(actprm, tmp_path, masked, count):
    rules = [said("user", "Rules"), said("assistant", "OK", loss=not masked)]
    tasks = [f"Task {n // 2}" for n in range(count)]
    path = saved(tmp_path, lines([*rules, said("user", t), SHORT[1], *SHORT * 2] for t in tasks))
    assert json.loads(actprm("inspect logs --json"))["tasks"] == count // 2
    episodes = read_logs(path)
    train, held_out = ({e.messages[2] for e in side} for side in split_by_task(episodes))
    assert not train & held_out
    shown = fit(episodes[0].messages[:-1], Context(history=0), limit=999, fits=lambda _: True)
    assert [m.content for m in shown.messages] == ["Rules", "OK", "Task 0", "?"]
    write_logs(episodes, "out")
    assert read_logs("out") == episodes


def test_tries_at_one_task_and_hindsight_steps_have_no_preamble(tmp_path):
    tries = [[*SHORT, said("user", f"Seen {n}"), CHAT[2]] for n in range(3)]
    assert not any("preamble" in e.messages[0].extra for e in read_logs([*tries, CHAT[1:]]))
    thinking = [SHORT[0], SHORT[1] | {"reasoning_content": "so"}] * 4
    write_logs(read_logs([thinking]), tmp_path / "out", view="hindsight")
    assert not any("preamble" in m.extra for e in read_logs(tmp_path / "out") for m in e.messages)
