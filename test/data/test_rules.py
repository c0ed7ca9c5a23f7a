"""The rules that hold for every format: what is a step, what is an outcome, and what is kept."""

import contextlib
import io
import json
import shlex
import sqlite3
from pathlib import Path

import pytest

from samples import CHAT, SEEN, TEXT, TOOL, WANTED, call, lines, plain, said, saved, table
from torchrl_actprm import ActPRMError
from torchrl_actprm.cli import main
from torchrl_actprm.data import Columns, LogReader, read_logs, successful

pytestmark = pytest.mark.filterwarnings("ignore::torchrl_actprm.ActPRMWarning")
CASES = Path(__file__).parents[3] / "shared/data"
ASK, YES = said("user", "?"), said("assistant", "Yes.")
SHORT = [ASK, YES]


def trained(source, **options):
    """What each episode trains on, and the remarks."""
    reader = LogReader(source, **options)
    steps = [[e.messages[index] for index in e.step_indices] for e in reader]
    names = [[m.tool_calls[0].name if m.tool_calls else m.content for m in each] for each in steps]
    return names, "\n".join(reader.remarks())


def logged(history, response, **more):
    return {"request": {"messages": history}, "response": response} | more


def completion(message, reason="stop"):
    return {"choices": [{"message": message, "finish_reason": reason}]}


def events(*chunks):
    return "".join(f"event: x\ndata: {json.dumps(chunk)}\n\n" for chunk in chunks)


def delta(reason=None, **fields):
    return {"choices": [{"index": 0, "delta": fields, "finish_reason": reason}]}


CUT = said("assistant", "<think>And so")
GEMINI = {"role": "model", "parts": [{"text": "Ye"}]}


@pytest.mark.parametrize(
    "record",
    [
        logged([ASK], completion(CUT, "length")),
        logged([ASK], CUT | {"stop_reason": "max_tokens", "usage": {}}),
        logged([ASK], {"candidates": [{"content": GEMINI, "finishReason": "MAX_TOKENS"}]}),
        logged([ASK], {"output": [CUT], "incomplete_details": {"reason": "max_output_tokens"}}),
        logged([ASK], events(delta(content="Ye"))),
        {"messages": [ASK]} | completion(CUT, "content_filter"),
        {"prompt": [ASK], "completion": [CUT], "is_truncated": True},
        [ASK, {"type": "ai", "content": "Ye", "response_metadata": {"finish_reason": "length"}}],
    ],
)
def test_a_reply_that_was_cut_short_is_no_step(record):
    steps, remarks = trained([record])
    assert (steps, remarks[:24]) == ([[]], "1 replies were cut short")


def test_a_cut_reply_stays_context_when_a_later_request_repeats_it():
    cut = said("assistant", "Ye")
    records = [logged([ASK], completion(cut, "length")), logged([ASK, cut, ASK], completion(YES))]
    assert trained(records)[0] == trained(records[::-1])[0] == [["Yes."]]


@pytest.mark.parametrize(
    "failed",
    [
        logged([ASK], "It broke.", status_code=502),
        logged([ASK], {"status_code": 429, "body": "Slow down."}),
        logged([ASK], "<html>Bad gateway</html>"),
        logged([ASK], {"detail": "Not found"}),
        logged([ASK], {"promptFeedback": {"blockReason": "OTHER"}}),
        logged([ASK], "data: [DONE]\n\n"),
        {"request": {"messages": [ASK]}, "error": "timeout"},
    ],
)
def test_a_failed_request_is_no_step(failed):
    steps, remarks = trained([failed, logged([ASK], completion(YES))])
    assert (steps, remarks[:17]) == ([["Yes."]], "1 requests failed")


def block(kind, index, **fields):
    return {"type": f"content_block_{kind}", "index": index} | fields


@pytest.mark.parametrize("as_text", [True, False])
@pytest.mark.parametrize(
    "chunks",
    [
        [
            delta(reasoning_content="I "),
            delta(reasoning_content="look.", tool_calls=[call("find", TEXT[:5]) | {"index": 0}]),
            delta("tool_calls", tool_calls=[{"index": 0, "function": {"arguments": TEXT[5:]}}]),
        ],
        [
            {"type": "message_start", "message": {}},
            block("start", 0, content_block={"type": "thinking", "thinking": ""}),
            block("delta", 0, delta={"type": "thinking_delta", "thinking": "I look."}),
            block("start", 1, content_block={"type": "tool_use", "name": "find", "input": {}}),
            *(block("delta", 1, delta={"partial_json": text}) for text in (TEXT[:5], TEXT[5:])),
            {"type": "message_delta", "delta": {"stop_reason": "tool_use"}},
        ],
        [
            {"type": "response.created", "response": {}},
            {"type": "response.completed", "response": {"output": [CHAT[2]]}},
        ],
    ],
)
def test_a_whole_stream_is_a_reply(chunks, as_text):
    (episode,) = read_logs([logged(CHAT[:2], events(*chunks) if as_text else chunks)])
    assert (plain(episode), episode.step_indices) == (WANTED[:3], [2])


def test_only_the_first_choice_is_a_step():
    response = {"choices": [{"message": YES}, {"message": said("assistant", "No.")}]}
    steps, remarks = trained([logged([ASK], response)])
    assert (steps, remarks[:30]) == ([["Yes."]], "1 replies were further choices")


@pytest.mark.parametrize("order", [1, -1])
def test_a_rewritten_history_is_context(order):
    rewritten = [ASK, said("assistant", "Summary."), ASK]
    records = [logged([ASK], completion(YES)), logged(rewritten, completion(YES))]
    assert trained(records[::order])[0] == [["Yes."], ["Yes."]]
    assert trained(records[1:])[0] == [["Summary.", "Yes."]]  # Only the last request was logged.


@pytest.mark.parametrize("order", [1, -1])
def test_a_span_around_a_call_is_no_call(order):
    def span(name, parent, history, reply):
        names = {"type": "GENERATION", "traceId": "t", "id": name, "parentObservationId": parent}
        return names | {"startTime": name, "input": history, "output": reply}

    spans = [span("1", None, CHAT[1:2], "Here.")]
    spans += [span(str(n), "1", CHAT[:n], CHAT[n]) for n in (2, 4)]
    assert list(map(plain, read_logs(spans[::order]))) == [WANTED]


def test_requests_in_several_files_are_one_episode(tmp_path):
    for n in (2, 4):
        saved(tmp_path, json.dumps(logged(CHAT[:n], completion(CHAT[n]))), f"{n}.json")
    assert trained(tmp_path)[0] == [["find", "Here."]]


@pytest.mark.parametrize(
    ("column", "public", "private"),
    [
        ("isInternal", "false", "true"),
        ("Message Type", "reply", "note"),
        ("visibility", "", "private"),
    ],
)
def test_internal_notes_are_no_steps(tmp_path, column, public, private):
    rows = [["customer", "?", public], ["agent", "Rude.", private], ["agent", "Yes.", public]]
    assert trained(saved(tmp_path, table(rows, ["sender", "body", column])))[0] == [["Yes."]]


@pytest.mark.parametrize(
    ("fields", "won"),
    [
        ({"status": "failed"}, False),
        ({"Result": "FAIL"}, False),
        ({"error": "TimeoutError"}, False),
        ({"reward": 0.5}, False),
        ({"reward": 0, "status": "success"}, False),
        ({"reward": 0.5, "resolved": True}, True),
        ({"result": "pass", "error": "A retry was needed."}, True),
        ({"status": "completed", "error": None}, None),
    ],
)
def test_an_outcome_is_what_the_log_says(fields, won):
    (episode,) = reader = LogReader([{"messages": SHORT} | fields])
    assert (reader.succeeded(episode), bool(successful([episode]))) == (won, won is not False)


@pytest.mark.parametrize(
    "results",
    [
        '{"s1": true, "s2": "fail"}',
        "session_id;Passed\ns1;yes\ns2;no\n",
        '{"id": "s1", "score": 1}\n{"id": "s2", "score": 0.5}',
    ],
)
def test_a_checkers_outcomes_are_joined_by_id(actprm, tmp_path, results):
    requests = [logged([ASK], completion(YES), id=f"r{n}", session_id=f"s{n}") for n in (1, 2)]
    saved(tmp_path, lines(requests))
    saved(tmp_path, results, "results")
    actprm("convert logs --outcomes results --successful-only --out out")
    assert [(episode.id, episode.reward) for episode in read_logs("out")] == [("r1", 1)]
    saved(tmp_path, '{"other": 1}', "results")
    assert "no episode has an id" in actprm("inspect logs --outcomes results", status=2)


@pytest.mark.parametrize("flag", ["reward-column", "task-column", "system-column", "action-tag"])
def test_a_misspelt_name_is_refused(actprm, tmp_path, flag):
    saved(tmp_path, lines([{"messages": SHORT, "reward": 1}]))
    assert f"'rewrad', which --{flag} names" in actprm(f"inspect logs --{flag} rewrad", status=2)


def test_pictures_become_placeholders():
    picture = {"type": "image", "source": {"data": "AAAA"}}
    result = {"type": "tool_result", "tool_use_id": "c", "content": [picture]}
    inline = {"parts": [{"inline_data": {"mimeType": "audio/wav", "data": "AAAA"}}]}
    messages = [said("user", "See", images=["AAAA"]), CHAT[2], said("user", [result]), inline]
    (episode,) = reader = LogReader([messages])
    texts = ["See\n[image not shown]", None, "[image not shown]", "[audio not shown]"]
    assert [message.content for message in episode.messages] == texts
    assert "AAAA" not in repr([message.extra for message in episode.messages])
    assert "3 images and other attachments" in "\n".join(reader.remarks())


def test_a_system_prompt_and_tools_under_other_keys():
    record = {
        "messages": CHAT[1:],
        "run": {"systemPrompt": "Be brief.", "options": {"tools": [TOOL]}},
    }
    (episode,) = read_logs([record])
    assert (plain(episode), json.loads(episode.tools[0])["function"]) == (WANTED, TOOL)


def test_an_openhands_folder_has_all_that_the_model_saw(tmp_path):
    seen = {"content": SEEN, "metadata": {"exit_code": 2, "working_dir": "/w"}}
    logged = [
        {"kind": "SystemPromptEvent", "system_prompt": "Be brief.", "dynamic_context": "Today."},
        {"kind": "MessageEvent", "llm_message": ASK, "extended_content": [{"text": "A tip."}]},
        {"kind": "ActionEvent", "tool_call": call("find")},
        {"kind": "ObservationEvent", "tool_call_id": "c", "observation": seen},
    ]
    (folder := tmp_path / "one/events").mkdir(parents=True)
    saved(folder.parent, "{}", "base_state.json")
    for number, event in enumerate(logged, 8):
        saved(folder, json.dumps(event | {"source": "agent"}), f"event-{number}-a.json")
    shown = f"{SEEN}\n[Current working directory: /w]\n[Command finished with exit code 2]"
    texts = [message.content for message in read_logs(tmp_path)[0].messages]
    assert texts == ["Be brief.\nToday.", "?\nA tip.", None, shown]
    stream = saved(tmp_path, lines(event | {"source": "agent"} for event in logged))
    assert [message.content for message in read_logs(stream)[0].messages] == texts


def test_codexs_messages_between_agents_and_its_compaction_items():
    told = {"type": "agent_message", "content": [{"type": "input_text", "text": "?"}]}
    items = [told, {"type": "context_compaction"}, YES]
    (episode,) = read_logs([{"type": "response_item", "payload": item} for item in items])
    assert [(m.role, m.content) for m in episode.messages] == [("user", "?"), ("assistant", "Yes.")]


def turns(role, text, names=("ann", "bot")):
    return [{role: name, text: each} for name, each in zip(names * 2, "abcd", strict=True)]


STEPS = [{"act": "b", "result": "c"}, {"act": "d", "result": ""}]


@pytest.mark.parametrize(
    "data",
    [
        lines(
            [
                {
                    "log": [
                        said(role, text)
                        for role, text in zip(["user", "assistant"] * 2, "abcd", strict=True)
                    ]
                }
            ]
        ),
        lines([{"run": {"events": [{"data": m} for m in turns("who", "said")]}}]),
        json.dumps({"version": 1, "dialogues": [{"lines": turns("id", "msg", ("p1", "p2"))}]}),
        json.dumps({name: {"talk": turns("speaker", "text")} for name in "xy"}),
        lines([{"pairs": [{"user": "a", "bot": "b"}, {"user": "c", "bot": "d"}]}]),
        lines([{"goal": "a ", "steps": STEPS}]),
        lines([{"goal": "a ", "run": {"actions": ["b", "d"], "observations": ["c"]}}]),
        lines({"chat": {"id": 1}, "m": message} for message in turns("by", "body")),
        table([[7, *m.values()] for m in turns("", " ")], ["call_no", "party", "msg"]),
    ],
)
def test_a_refusal_suggests_the_flags_that_read_the_log(actprm, tmp_path, data):
    saved(tmp_path, data)
    flags = shlex.split(actprm("convert logs --out out", status=2).partition("; try ")[2])
    actprm(f"convert logs --out out {' '.join(flags)}")
    episode = read_logs("out")[0]
    assert ([m.content for m in episode.messages][:4], episode.step_indices) == (
        list("abcd"),
        [1, 3],
    )


def test_columns_are_joined_and_may_be_nested():
    acted = {"who": "assistant", "uses": [call("find", TEXT)], "why": "I look."}
    record = {"q": "Where?", "log": [acted, {"who": "tool", "said": {"text": SEEN}}], "a": "Here."}
    columns = Columns(
        messages="q,log,a",
        role="who",
        text="said.text",
        calls="uses",
        thought="why",
        system="meta.rules",
        task="meta.n",
    )
    (episode,) = read_logs([record | {"meta": {"rules": "Be brief.", "n": 0}}], columns=columns)
    assert (plain(episode), episode.task_id) == (WANTED, "0")


def test_an_action_tag_and_a_reply_that_is_json():
    record = {"query": "?", "response": "So <go>a</go>, or <go>b</go> it is."}
    turn = read_logs([record], columns=Columns(action_tag="go"))[0].messages[1]
    assert (turn.thought, turn.content) == ("So <go>a</go>, or\nit is.", "<go>b</go>")
    assert trained([{"query": "?", "response": '["a", "b"]'}])[0] == [['["a", "b"]']]


def test_no_list_of_episodes_is_dropped_for_another():
    assert len(read_logs({"runs": [{"messages": SHORT}] * 2})) == 2
    with pytest.raises(ActPRMError, match="under each of"):
        read_logs({"train": [{"messages": SHORT}], "test": [{"messages": SHORT}]})


def test_a_database_and_an_empty_column_are_named(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "db")) as database:
        database.execute("create table messages (text)")
    with pytest.raises(ActPRMError, match="an SQLite database; export"):
        read_logs(tmp_path / "db")
    with pytest.raises(ActPRMError, match="observations are all empty"):
        read_logs(saved(tmp_path, table([["a", 0, "", "go", 1]])))


def test_no_copy_holds_credentials_or_addresses(actprm, tmp_path):
    secrets = {
        "headers": {"Authorization": "Bearer SECRET"},
        "clientIp": "::SECRET",
        "peer": "10.1.2.3",
    }
    secrets["metadata"] = json.dumps({"api_key": "SECRET", "team": "blue"})
    saved(tmp_path, lines([logged([ASK | {"ip": "SECRET"}], completion(YES), **secrets)]))
    actprm("convert logs --out out")
    text = Path("out").read_text()
    assert ("SECRET" in text, "10.1.2.3" in text, "blue" in text) == (False, False, True)


def test_a_terminal_obeys_nothing_in_a_log(actprm, tmp_path):
    saved(
        tmp_path,
        table([["a", "\x1b[2J", "\x9b1mgo", ""]], ["episode", "obs", "action", "\x1b]0;x\x07"]),
    )
    shown = actprm("inspect logs")
    actprm("convert logs --out out")
    shown += actprm.err
    saved(tmp_path, lines([{"\x1b[2J": 1}]))
    shown += actprm("inspect logs", status=2)
    assert (set(shown) & set("\x1b\x9b\x07"), "user: \\x1b[2J" in shown) == (set(), True)
    assert "no system prompt" in shown


def test_inspect_prints_to_any_stream(tmp_path):
    with contextlib.redirect_stdout(out := io.StringIO()), pytest.raises(SystemExit):
        main(["inspect", str(saved(tmp_path, lines([SHORT])))])
    assert "Episodes: 1" in out.getvalue()


def public_cases():
    for path in sorted(CASES.glob("log-cases*/expected.json")):
        for name, wanted in json.loads(path.read_text()).items():
            yield pytest.param(path.with_name(name), wanted, id=name)


@pytest.mark.skipif(not CASES.exists(), reason="the log cases are not beside the checkout")
@pytest.mark.parametrize(("path", "wanted"), list(public_cases()))
def test_the_shared_cases(actprm, path, wanted):
    source = f"{path} {' '.join(wanted.get('flags', []))}"
    found = json.loads(actprm(f"inspect {source} --json"))
    counts = wanted.keys() & found.keys()
    assert {key: found[key] for key in counts} == {key: wanted[key] for key in counts}
    actprm(f"convert {source} --out out")
    episodes = successful(read_logs("out"))
    actions = [e.messages[index].action() for e in episodes for index in e.step_indices]
    context = [
        (e.tools, [m.content for m in e.messages if m.role != "assistant"]) for e in episodes
    ]
    for name, text in (("trained", repr(actions).lower()), ("context", repr(context).lower())):
        assert [each for each in wanted.get(f"{name}_has", []) if each.lower() not in text] == []
        assert [each for each in wanted.get(f"{name}_lacks", []) if each.lower() in text] == []
    if "first_arguments" in wanted:
        first = next(c for message in episodes[0].messages for c in message.tool_calls)
        assert json.loads(first.arguments) == wanted["first_arguments"]
