"""Tool worlds that have a user in them, or whose tools come from an MCP server."""

import pickle
import sys
from contextlib import closing

import pytest

import server
import tiny
from torchrl_actprm import ActPRMError, ActPRMWarning
from torchrl_actprm.data import Message, ToolCall
from torchrl_actprm.envs import WorldEnv
from torchrl_actprm.modules import ExpertPolicy, SimulatedUser
from torchrl_actprm.trainers import evaluate
from torchrl_actprm.worlds import MCPWorld, ToolTask, ToolWorld
from torchrl_actprm.worlds.base import WorldError


def refund_task(seed):
    refunded = []

    def refund(order: int) -> str:
        refunded.append(order)
        return "ok"

    return ToolTask(
        "I want a refund.",
        goal=f"Get order {seed} refunded.",
        tools=[refund],
        check=lambda said: refunded == [seed] and said == "Which order?\nRefunded.",
        solution=["Which order?", (refund, {"order": seed}), "Refunded."],
    )


def play(user, episodes=2):
    env = WorldEnv(lambda: ToolWorld(refund_task, user=user), num_envs=2, max_episodes=episodes)
    return evaluate(env, ExpertPolicy(env))


def test_a_served_user_sees_its_goal_and_the_talk_but_no_calls():
    def answer(body, number):
        return server.completion("Thanks! [END]" if len(body["messages"]) > 4 else "That one.")

    with server.serving(answer) as mock:
        result = play(pickle.loads(pickle.dumps(SimulatedUser(mock.url, model="user"))), episodes=1)
    (episode,) = result.transcripts
    assert episode.reward == 1
    assert [m.role[0] for m in episode.messages] == list("suauatau")
    assert not any("order 0" in (m.content or "") for m in episode.messages)
    system, *talk = mock.bodies[-1]["messages"]
    assert "Get order 0 refunded." in system["content"]
    assert [(m["role"], m["content"]) for m in talk[1:]] == [
        ("assistant", "I want a refund."),
        ("user", "Which order?"),
        ("assistant", "That one."),
        ("user", "Refunded."),
    ]


@pytest.mark.parametrize(
    "failure",
    [server.refusal(404, "gone"), server.completion(""), server.completion("I", finish="length")],
)
def test_a_user_that_fails_is_a_fault_and_not_a_loss(failure):
    def answer(body, number):
        if "order 3" in body["messages"][0]["content"]:
            return failure
        return server.completion("[END]" if len(body["messages"]) > 4 else "That one.")

    with server.serving(answer) as mock, pytest.warns(ActPRMWarning, match="the user"):
        result = play(SimulatedUser(mock.url, model="user"))
    assert [episode.reward for episode in result.transcripts] == [1, None]
    assert (result.faults, result.pass_k) == (1, (1.0,))


@pytest.mark.parametrize("last", ["[end]", "Thanks. [ End ]", "Goodbye!"])
def test_a_user_may_end_the_talk_in_other_words(last):
    with server.serving(lambda *_: server.completion(last)) as mock:
        assert SimulatedUser(mock.url, model="user")("A goal.", []) is None


@pytest.mark.parametrize(("turns", "won"), [(2, False), (3, True)])
def test_the_check_runs_at_the_turn_limit(turns, won):
    env = WorldEnv(lambda: ToolWorld(refund_task, user=lambda *_: "See you."), max_turns=turns)
    last = env.rollout(9, ExpertPolicy(env))["next"][0, -1]
    flags = [last[key].item() for key in ("turn", "reward", "success", "terminated", "truncated")]
    assert flags == [turns, won, won, won, not won]


def test_a_local_user_answers_alike_from_a_folder_and_from_a_loaded_model(tmp_path):
    (lm := tiny.language_model(lora=0)).save(tmp_path)
    talk = [Message("user", "Hello."), Message("assistant", "Yes?")]
    said = SimulatedUser(lm)("A goal.", talk)
    assert said
    assert (
        SimulatedUser(str(tmp_path))("A goal.", talk)
        == said
        != SimulatedUser(lm)("Else.", talk[:1])
    )
    with pytest.raises(ActPRMError, match="model's name"):
        SimulatedUser("http://127.0.0.1:9/v1")
    with pytest.raises(ActPRMError, match="needs a user"):
        ToolWorld(refund_task).reset(0)


COUNTER = """
import os
from mcp.server import MCPServer

server, total = MCPServer("counter", log_level="CRITICAL"), [0]

@server.tool(name="count-up")
def count_up(by: int) -> int:
    "Add to the total."
    total[0] += by
    return total[0]

@server.tool()
def crash() -> str:
    os._exit(1)

server.run()
"""


def counting_task(seed, tools):
    up = tools["count-up"]
    up(by=seed)
    call = (tools["crash"], {}) if seed == 6 else (up, {"by": 2})
    check = lambda _: up(by=0) == str(seed + 2)  # noqa: E731
    return ToolTask("Add 2.", tools=[up, tools["crash"]], check=check, solution=[call, "Done."])


@pytest.fixture
def counter():
    mcp = pytest.importorskip("mcp")
    command = mcp.StdioServerParameters(command=sys.executable, args=["-c", COUNTER])
    return lambda: MCPWorld(counting_task, server=command)


@pytest.mark.slow
def test_each_episode_has_a_fresh_mcp_server_and_a_dead_one_is_a_fault(counter):
    env = WorldEnv(counter, max_episodes=4)
    with pytest.warns(ActPRMWarning, match="MCP server failed in crash"):
        played = evaluate(env, ExpertPolicy(env)).transcripts
    assert [episode.reward for episode in played] == [1, 1, None, 1]
    assert played[1].messages[3].content == "5"
    assert '"name": "count-up", "description": "Add to the total."' in played[0].tools[0]


def test_an_mcp_tools_error_is_shown_to_the_agent(counter):
    (world := counter()).reset(0)
    outcome = world.step(Message("assistant", tool_calls=(ToolCall("count-up", '{"by": "x"}'),)))
    world.close()
    assert outcome.invalid
    assert "by" in outcome.observation[0]


def called_over_http(answer):
    """The outcome of a call to a server whose ``answer`` is an HTTP status or a reply's fields."""
    pytest.importorskip("mcp")
    info = {"name": "mock", "version": "1"}
    replies = {
        "initialize": {
            "result": {
                "protocolVersion": "2025-06-18",
                "capabilities": {"tools": {}},
                "serverInfo": info,
            }
        },
        "tools/list": {"result": {"tools": [{"name": "get", "inputSchema": {"type": "object"}}]}},
        "tools/call": answer,
    }

    def respond(body, _):
        reply = replies.get(body["method"], {"error": {"code": -32601, "message": "unknown"}})
        if "id" not in body or isinstance(reply, int):
            return reply if "id" in body else 202, {}, {}
        return 200, {"jsonrpc": "2.0", "id": body["id"], **reply}, {}

    with server.serving(respond) as mock:
        world = MCPWorld(
            lambda _, tools: ToolTask("Go.", tools=[tools["get"]], check=bool), server=mock.url
        )
        with closing(world):
            world.reset(0)
            return world.step(Message("assistant", tool_calls=(ToolCall("get"),)))


@pytest.mark.parametrize("status", [401, 404, 429, 502])
def test_an_mcp_servers_http_error_is_a_fault(status):
    with pytest.raises(WorldError, match="MCP server failed"):
        called_over_http(status)


@pytest.mark.parametrize(
    ("answer", "shown"),
    [
        ({"result": {"content": [], "structuredContent": {"n": 1}}}, '{"n": 1}'),
        (
            {"result": {"content": [{"type": "resource_link", "name": "a", "uri": "file:///a"}]}},
            "[resource_link: a, file:///a]",
        ),
        ({"error": {"code": -32602, "message": "no n"}}, "Error: ToolError: no n"),
    ],
)
def test_an_mcp_result_is_shown_whole(answer, shown):
    outcome = called_over_http(answer)
    assert (outcome.observation, outcome.invalid) == ((shown,), "error" in answer)
