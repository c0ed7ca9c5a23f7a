"""One episode in every log format, and a small table."""

import csv
import io
import json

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


HEADER = ["Episode", "Step", "Observation", "Action", "Reward"]
ROWS = [
    ["a", 10, "ten;\nlines", "c", 0.5],
    ["b", 0, "zero", "0", 0],
    ["a", 9, 'a "9", café', "b", 0.25],
]


def table(rows=ROWS, header=HEADER, **options):
    csv.writer(text := io.StringIO(), **options).writerows([header, *rows])
    return text.getvalue()
