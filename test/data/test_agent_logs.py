"""The logs of agent frameworks, vendors' APIs and coding agents. All hold the same episode."""

import json
import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from test_bad_logs import assert_read_or_refused, mutated

from samples import (
    ARGUMENTS,
    CHAT,
    SCHEMA,
    SEEN,
    TEXT,
    TOOL,
    WANTED,
    call,
    lines,
    plain,
    said,
    saved,
)
from torchrl_actprm import ActPRMError
from torchrl_actprm.data import LogFormat, LogReader, read_logs, register_format, write_logs
from torchrl_actprm.data.conversation import task_length
from torchrl_actprm.data.formats import registry

pytestmark = pytest.mark.filterwarnings("ignore::torchrl_actprm.ActPRMWarning")
SYSTEM, USER, _, _, LAST = CHAT
STATED = json.dumps({"name": "find", "arguments": ARGUMENTS})
USE = {"type": "tool_use", "id": "c", "name": "find", "input": ARGUMENTS}
RESULT = {"type": "tool_result", "tool_use_id": "c", "content": SEEN}


def text(value, key="text"):
    return {"type": "text", key: value}


def claude(uuid, parent, role, content, reply=None, **more):
    row = {"type": role, "sessionId": "s", "uuid": uuid, "parentUuid": parent}
    return row | {"message": {"role": role, "content": content, "id": reply}} | more


def codex(payload, kind="response_item"):
    return {"timestamp": "t", "type": kind, "payload": payload}


def span(start, **attributes):
    pairs = [{"key": k, "value": {"stringValue": v}} for k, v in attributes.items()]
    return {"traceId": "t", "startTimeUnixNano": str(start), "attributes": pairs}


def otel_call(start, history, reply):
    names = {"gen_ai.input.messages": history, "gen_ai.output.messages": [reply]}
    names["gen_ai.system_instructions"] = [text("Be brief.", "content")]
    return span(start, **{name: json.dumps(value) for name, value in names.items()})


def generation(start, history, reply):
    times = {"type": "GENERATION", "traceId": "t", "startTime": f"2026-01-0{start}"}
    return times | {"input": json.dumps(history), "output": reply}


OTEL = [
    {"role": "user", "parts": [text("Where?", "content")]},
    {
        "role": "assistant",
        "parts": [
            {"type": "reasoning", "content": "I look."},
            {"type": "tool_call", "id": "c", "name": "find", "arguments": ARGUMENTS},
        ],
    },
    {"role": "tool", "parts": [{"type": "tool_call_response", "id": "c", "response": SEEN}]},
    {"role": "assistant", "parts": [text("Here.", "content")]},
]
BY_MODEL = {"tool_call_id": "c", "model_response": {"choices": [{"message": CHAT[2]}]}}
SAMPLE = {
    **{"id": 1, "epoch": 2, "input": "Where?", "target": "", "scores": {"match": {"value": "I"}}},
    "attachments": {"h": SEEN},
    "events": [{"event": "model", "tools": [TOOL]}, {"event": "model", "tools": []}],
    "messages": [
        *(SYSTEM, USER),
        said(
            "assistant",
            [{"type": "reasoning", "reasoning": "I look."}],
            tool_calls=[{"id": "c", "function": "find", "arguments": ARGUMENTS}],
        ),
        said("tool", "attachment://h", tool_call_id="c", function="find"),
        LAST,
    ],
}
LOGS = {
    ("langchain", "LangChain"): [
        {
            "values": {
                "messages": [
                    {"type": "system", "data": {"content": "Be brief."}},
                    {
                        "type": "constructor",
                        "id": ["HumanMessage"],
                        "kwargs": {"content": "Where?"},
                    },
                    {
                        "type": "ai",
                        "content": "",
                        "tool_calls": [{"name": "find", "args": ARGUMENTS, "id": "c"}],
                        "additional_kwargs": {"reasoning_content": "I look."},
                    },
                    {"type": "tool", "content": SEEN, "tool_call_id": "c"},
                    {"type": "AIMessageChunk", "content": "Here."},
                ]
            }
        }
    ],
    ("bedrock", "Bedrock Converse"): [
        {
            "system": [{"text": "Be brief."}, {"cachePoint": {"type": "default"}}],
            "toolConfig": {
                "tools": [{"toolSpec": {"name": "find", "inputSchema": {"json": SCHEMA}}}]
            },
            "messages": [
                said("user", [{"text": "Where?"}]),
                said(
                    "assistant",
                    [
                        {"reasoningContent": {"reasoningText": {"text": "I look."}}},
                        {"toolUse": {"toolUseId": "c", "name": "find", "input": ARGUMENTS}},
                    ],
                ),
                said("user", [{"toolResult": {"toolUseId": "c", "content": [{"text": SEEN}]}}]),
                said("assistant", [{"text": "Here."}]),
            ],
        }
    ],
    ("vercel", "Vercel AI SDK"): [
        [
            SYSTEM,
            {"role": "user", "parts": [text("Where?")]},
            {
                "role": "assistant",
                "parts": [
                    {"type": "reasoning", "text": "I look."},
                    {"type": "tool-find", "toolCallId": "c", "input": ARGUMENTS, "output": SEEN},
                    {"type": "step-start"},
                    text("Here."),
                ],
            },
        ]
    ],
    ("swift", "ms-swift"): [
        [
            SYSTEM,
            USER,
            said("assistant", "<think>I look.</think>"),
            said("tool_call", STATED),
            said("tool_response", SEEN),
            LAST,
        ]
    ],
    ("llamafactory", "LlamaFactory"): [
        [
            SYSTEM,
            said("user", [text("Where?", "value")]),
            said(
                "assistant",
                [{"type": "reasoning", "value": "I look."}, {"type": "tool_call", "value": STATED}],
            ),
            said("tool", [text(SEEN, "value")]),
            LAST,
        ]
    ],
    ("swe-agent", "SWE-agent"): [
        {"history": [m | {"agent": "main", "thought": ""} for m in CHAT], "trajectory": []}
    ],
    ("mini-swe-agent", "mini-swe-agent"): [[*CHAT, said("exit", "", extra={})]],
    ("openhands", "OpenHands"): [
        {
            "history": [
                {"source": "agent", "action": "system", "args": {"content": "Be brief."}},
                {"source": "user", "action": "message", "args": {"content": "Where?"}},
                {"source": "environment", "observation": "agent_state_changed", "extras": {}},
                *[{"source": "agent", "action": "run", "args": {}, "tool_call_metadata": BY_MODEL}]
                * 2,
                {
                    "source": "agent",
                    "observation": "run",
                    "content": SEEN,
                    "tool_call_metadata": BY_MODEL,
                },
                {"source": "agent", "action": "message", "args": {"content": "Here."}},
            ]
        }
    ],
    ("OpenHands", "OpenHands"): [
        [
            {"kind": "SystemPromptEvent", "source": "agent", "system_prompt": text("Be brief.")},
            {"kind": "MessageEvent", "llm_message": said("user", [text("Where?")])},
            {
                "kind": "ActionEvent",
                "thought": [],
                "reasoning_content": "I look.",
                "tool_call": {"id": "c", "name": "find", "arguments": TEXT},
            },
            {
                "kind": "ObservationEvent",
                "tool_call_id": "c",
                "observation": {"content": [text(SEEN)]},
            },
            {"kind": "MessageEvent", "llm_message": LAST},
        ]
    ],
    ("atif", "ATIF"): [
        {
            "schema_version": "ATIF-v1.6",
            "steps": [
                {"source": "system", "message": "Be brief."},
                {"source": "user", "message": [text("Where?")]},
                {
                    "source": "agent",
                    "reasoning_content": "I look.",
                    "tool_calls": [
                        {"tool_call_id": "c", "function_name": "find", "arguments": ARGUMENTS}
                    ],
                    "observation": {"results": [{"source_call_id": "c", "content": SEEN}]},
                },
                {"source": "agent", "message": "Here."},
            ],
        }
    ],
    ("inspect", "Inspect"): [{"version": 2, "status": "success", "eval": {}, "samples": [SAMPLE]}],
    ("claude-code", "Claude Code"): [
        {"type": "file-history-snapshot", "snapshot": {}},
        claude("1", None, "user", "Where?"),
        claude("2", "1", "assistant", [{"type": "thinking", "thinking": "I look."}], "m"),
        claude("3", "2", "assistant", [USE], "m"),
        claude("4", "3", "user", [RESULT]),
        claude("5", "4", "assistant", [text("API Error")], isApiErrorMessage=True),
        claude("6", "5", "assistant", [text("Here.")], "n"),
    ],
    ("codex", "Codex"): [
        codex({"id": "s", "base_instructions": {"text": "Be brief."}}, "session_meta"),
        codex(said("user", [{"type": "input_text", "text": "Where?"}], type="message")),
        codex({"type": "user_message", "message": "Where?"}, "event_msg"),
        codex({"type": "reasoning", "summary": [{"type": "summary_text", "text": "I look."}]}),
        codex({"type": "function_call", "call_id": "c", "name": "find", "arguments": TEXT}),
        codex({"type": "function_call_output", "call_id": "c", "output": SEEN}),
        codex(LAST),
        *(codex(said("user", "Oops")), codex(said("assistant", "Undone"))),
        codex({"type": "thread_rolled_back", "num_turns": 1}, "event_msg"),
    ],
    ("otel", "OpenTelemetry"): [
        {
            "resourceSpans": [
                {
                    "scopeSpans": [
                        {
                            "spans": [
                                otel_call(10, OTEL[:3], OTEL[3]),
                                span(8, url="u"),
                                otel_call(9, OTEL[:1], OTEL[1]),
                            ]
                        }
                    ]
                }
            ]
        }
    ],
    ("langfuse", "Langfuse"): [
        {"observations": [generation(2, CHAT[:4], "Here."), generation(1, CHAT[:2], CHAT[2])]}
    ],
    ("requests", "OpenAI chat"): [
        {"request": {"messages": CHAT[:n]}, "response": {"choices": [{"message": CHAT[n]}]}}
        for n in (2, 4)
    ],
}


@pytest.mark.parametrize(("name", "label"), LOGS)
def test_every_format_gives_the_same_episode_whether_guessed_or_named(name, label, tmp_path):
    path = saved(tmp_path, lines(LOGS[name, label]))
    (episode,) = reader = LogReader(path, system="Be brief.")
    assert plain(episode) == WANTED
    assert [found.partition(" with ")[0] for found in reader.formats] == [label]
    assert read_logs(path, format=name, system="Be brief.") == [episode]
    write_logs([episode], tmp_path / "out")
    assert read_logs(tmp_path / "out") == [episode]


@pytest.mark.slow
@settings(max_examples=600)
@given(st.sampled_from(list(LOGS.values())), st.data())
def test_a_log_with_a_changed_value_is_read_or_refused(tmp_path_factory, records, data):
    changed = json.dumps(mutated(records, data))
    assert_read_or_refused(saved(tmp_path_factory.getbasetemp(), changed))


@pytest.mark.parametrize(
    "fields",
    [{"type": "chat", "sessionId": 1}, {"schema_version": "ATIF-v1"}, {"traceId": 1, "spans": []}],
)
def test_a_chat_with_another_formats_keys_is_still_a_chat(fields):
    assert list(map(plain, read_logs([{"messages": CHAT} | fields]))) == [WANTED]


def test_gemini():
    parts = [
        {"text": "I look.", "thought": True},
        {"function_call": {"name": "f", "args": {"n": 0}}},
    ]
    declared = {"name": "f", "parameters": {"type": "OBJECT"}}
    record = {
        "systemInstruction": {"parts": [{"text": "Be brief."}]},
        "tools": [{"functionDeclarations": [declared]}],
        "contents": [
            {"parts": [{"text": "Where?"}]},
            {"role": "model", "parts": parts},
            {"role": "user", "parts": [{"functionResponse": {"name": "f", "response": {"n": 1}}}]},
        ],
    }
    (episode,) = read_logs([record])
    turns = [("assistant", None, "I look.", [("f", {"n": 0})]), ("tool", '{"n": 1}', None, [])]
    assert plain(episode) == WANTED[:2] + turns
    assert json.loads(episode.tools[0])["function"]["parameters"] == {"type": "object"}


def test_spans_with_numbered_attributes():
    asked = {
        "llm.input_messages.0.message.role": "user",
        "llm.input_messages.0.message.content": "?",
    }
    called = "llm.output_messages.0.message.tool_calls.0.tool_call.function"
    inference = span(1, **asked, **{f"{called}.name": "f", f"{called}.arguments": '{"n": 0}'})
    llmetry = {"gen_ai.prompt.0.role": "user", "gen_ai.prompt.0.content": "!"}
    llmetry |= {"gen_ai.completion.0.content": "Yes."}
    jaeger = {
        "traceID": "u",
        "spans": [{"tags": [{"key": k, "value": v} for k, v in llmetry.items()]}],
    }
    assert list(map(plain, read_logs([inference, {"data": [jaeger]}]))) == [
        [("user", "?", None, []), ("assistant", None, None, [("f", {"n": 0})])],
        [("user", "!", None, []), ("assistant", "Yes.", None, [])],
    ]


def test_an_inspect_archive_has_its_scores_and_tools(tmp_path):
    with zipfile.ZipFile(tmp_path / "log.eval", "w") as archive:
        archive.writestr("header.json", "{}")
        archive.writestr("samples/1_epoch_2.json", json.dumps(SAMPLE))
    (episode,) = read_logs(tmp_path)
    assert (plain(episode), episode.id, episode.reward, len(episode.tools)) == (WANTED, "1/2", 0, 1)


def test_claude_codes_subagents_rewinds_and_compactions():
    side = {"isSidechain": True}
    rows = [
        claude("0", None, "user", "Caveat", isMeta=True),
        claude("1", "0", "user", "Task"),
        claude("2", "1", "assistant", "Ready", "m"),
        *(claude(name, None, "user", name, **side) for name in "ab"),
        *(claude(name * 2, name, "assistant", name * 2, name, **side) for name in "ab"),
        *(claude("3", "2", "user", "Wrong"), claude("4", "3", "assistant", "Undone", "n")),
        *(claude("5", "2", "user", "Right"), claude("6", "5", "assistant", "Done", "o")),
        {"type": "system", "subtype": "compact_boundary", "sessionId": "s", "uuid": "7"},
        *(claude("8", "7", "user", "Summary"), claude("9", "8", "assistant", "More", "p")),
    ]
    episodes = read_logs(rows)
    assert [" ".join(m.content for m in e.messages) for e in episodes] == [
        *("Caveat Task Ready Right Done", "a aa", "b bb", "Summary More")
    ]
    assert task_length(episodes[0].messages) == 2


def test_demonstrations_and_copied_steps_are_only_context():
    block = "```\nls\n```"
    turn = said("assistant", f"See.\n{block}", thought="See.\n", action="ls", agent="a")
    history = [said("user", "Demo", is_demo=True, agent="a"), turn | {"is_demo": True}, USER, turn]
    steps = [{"source": "user", "message": "?"}, {"source": "agent", "message": "!"}]
    steps += [steps[1] | {"is_copied_context": True}]
    swe, atif = read_logs([{"history": history}, {"schema_version": "ATIF-v1.6", "steps": steps}])
    assert (swe.step_indices, task_length(swe.messages), atif.step_indices) == ([3], 3, [1])
    assert (swe.messages[3].thought, swe.messages[3].content) == ("See.", block)


def test_vendors_newer_shapes():
    cited = [text("It is "), text("nine") | {"citations": [{}]}, text(" miles.")]
    search = {"type": "server_tool_use", "id": "s", "name": "web", "input": {"q": "x"}}
    found = {"type": "web_search_tool_result", "tool_use_id": "s", "content": "page"}
    tools = [TOOL | {"cache_control": {"type": "ephemeral"}}]
    custom = {
        "type": "custom_tool_call",
        "call_id": "c",
        "name": "sh",
        "input": "ls",
        "namespace": "os",
    }
    first, second = read_logs(
        [
            {"messages": [USER, said("assistant", [search, found, *cited])], "tools": tools},
            [USER, custom],
        ]
    )
    assert plain(first)[1:] == [
        ("assistant", None, None, [("web", {"q": "x"})]),
        ("tool", "page", None, []),
        ("assistant", "It is nine miles.", None, []),
    ]
    assert json.loads(first.tools[0])["function"] == TOOL
    assert plain(second)[1][3] == [("os.sh", {"input": "ls"})]


@pytest.mark.parametrize(
    ("written", "content", "thought", "arguments"),
    [
        ("So.\n<function=f>\n<parameter=s>1</parameter>\n</function>", "So.", None, {"s": "1"}),
        (
            "<tool_call>\n<function=f>\n<parameter=n>\n1\n</parameter>\n</function>\n</tool_call>",
            None,
            None,
            {"n": 1},
        ),
        ("""<functioncall> {"name": "f", "arguments": '{"n": 1}'}""", None, None, {"n": 1}),
        ("<tool_call>{'name': 'f', 'arguments': {'n': True}}</tool_call>", None, None, {"n": True}),
        ("THOUGHT: So.\n\n```bash\nls\n```", "```bash\nls\n```", "So.", None),
        ("Think: So.\n\nAct: finish", "finish", "So.", None),
        ("Use <function=f> here.\n```bash\nls\n```", ..., None, None),
    ],
)
def test_calls_and_thoughts_in_text(written, content, thought, arguments):
    schema = {"properties": {"n": {"type": "integer"}, "s": {"type": "string"}}}
    record = {
        "messages": [USER, said("assistant", written)],
        "tools": [{"name": "f", "parameters": schema}],
    }
    calls = [] if arguments is None else [("f", arguments)]
    wanted = ("assistant", written if content is ... else content, thought, calls)
    assert plain(read_logs([record])[0])[1] == wanted
    assert read_logs([record], format="openai")[0].messages[1].content == written


def test_prose_that_looks_like_react_gets_a_note_and_can_stay_prose():
    records = [[USER, said("assistant", "<think>Hm.</think>Action: refund issued")]]
    list(reader := LogReader(records))
    assert "--format openai" in reader.remarks()[0]
    turn = read_logs(records, format="openai+tags")[0].messages[1]
    assert (turn.thought, turn.content) == ("Hm.", "Action: refund issued")


@pytest.mark.parametrize(
    ("logged", "meant"),
    [
        (json.dumps('{"q": "x"}'), {"q": "x"}),
        ("{'q': 'x'}", {"q": "x"}),
        ({"q": "x", "of_another_tool": None}, {"q": "x"}),
        ({"q": None}, {"q": None}),
    ],
)
def test_damaged_arguments_become_what_they_meant(logged, meant):
    record = {"messages": [USER, said("assistant", tool_calls=[call("find", logged)])]}
    assert plain(read_logs([record | {"tools": [TOOL]}])[0])[1][3] == [("find", meant)]


class Quiz(LogFormat):
    name = "quiz"

    def matches(self, record):
        return isinstance(record, dict) and "asked" in record

    def episodes(self, record):
        yield {"messages": [said("user", record["asked"]), LAST]}


def test_a_format_of_ones_own(actprm, tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_FORMATS", list(registry._FORMATS))
    path = saved(tmp_path, lines([{"asked": "Where?"}]))
    assert "needs 'messages'" in actprm(f"inspect {path}", status=2)
    assert "Format: quiz" in actprm(f"inspect {path} --format {__name__}:Quiz")
    assert "not in the format 'atif'" in actprm(f"inspect {path} --format atif", status=2)
    assert "must be one of" in actprm(f"inspect {path} --format quiz", status=2)
    assert register_format(Quiz) is Quiz
    assert [plain(e) for e in read_logs(path)] == [[WANTED[1], WANTED[4]]]
    with pytest.raises(ActPRMError, match="called 'quiz' already"):
        register_format(type("Other", (Quiz,), {}))


def test_tools_and_a_system_prompt_from_files(actprm, tmp_path):
    saved(tmp_path, lines([CHAT[1:]]))
    assert "never sees in service" in actprm("inspect logs")
    saved(tmp_path, json.dumps({"tools": [{"name": "find", "inputSchema": SCHEMA}]}), "tools")
    saved(tmp_path, "Be brief.\n", "system")
    actprm("convert logs --tools tools --system system --out out")
    (episode,) = read_logs("out")
    assert (plain(episode), actprm.err) == (WANTED, "")
    assert json.loads(episode.tools[0])["function"] == {"name": "find", "parameters": SCHEMA}
    assert "system: it is not JSON" in actprm("inspect logs --tools system", status=2)
    assert "--system names a text file" in actprm("inspect logs --system absent", status=2)
