"""Talking to an agent, and playing a served one."""

import io
import json
import pickle
from itertools import combinations
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st

import server
import small_runs
import tiny
import toy
from torchrl_actprm import ActPRMError, ActPRMWarning
from torchrl_actprm.data import Conversation, Episode, Message, ToolCall, read_logs, write_logs
from torchrl_actprm.envs import WorldEnv
from torchrl_actprm.evaluation.intervals import pass_all, wilson_interval
from torchrl_actprm.modules import Agent, EndpointPolicy, ExpertPolicy
from torchrl_actprm.trainers import Run, evaluate, evaluate_logs

SHOP = "04_your_own_world:shop"
TOOL = {"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}
CALL = {"id": "x", "type": "function", "function": {"name": "look", "arguments": '{"at": 1}'}}


def test_a_conversation_takes_lists_and_schemas_as_dicts():
    asked = Message("user", "Hi.")
    found = Conversation([asked], tools=[TOOL])
    assert {found} == {Conversation((asked,), tools=(json.dumps(TOOL),))}
    for messages, tools in (([{"role": "user"}], ()), ([asked], TOOL), ([asked], [print])):
        with pytest.raises(ActPRMError):
            Conversation(messages, tools=tools)


def test_reply_is_the_greedy_continuation_of_the_same_conversation(lm):
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "Look."}]},
        {"role": "assistant", "content": None, "reasoning_content": "so", "tool_calls": [CALL]},
        {"role": "tool", "content": "A door.", "tool_call_id": "x"},
    ]
    called = Message("assistant", thought="so", tool_calls=(ToolCall("look", '{"at": 1}'),))
    state = Conversation(
        (Message("user", "Look."), called, Message("tool", "A door.")), tools=[TOOL]
    )
    tokens = prompt = lm.chat.prompt(state)
    while len(tokens) < len(prompt) + tiny.CONTEXT.action_tokens:
        logits = tiny.oracle_logits(lm.model, tokens, (0,))[0, : len(lm.chat.tokenizer)]
        tokens += (int(logits.argmax()),)
    expected = {"role": "assistant", "content": lm.chat.decode(tokens[len(prompt) :]).strip()}
    assert Agent(lm, think=False, temperature=0).reply(messages, tools=[TOOL]) == expected
    assert "reasoning_content" in Agent(lm).reply(messages)
    for wrong in ([], "Hi.", [{"role": "robot", "content": "Hi."}]):
        with pytest.raises(ActPRMError):
            Agent(lm).reply(wrong)


def test_chat_answers_calls_by_hand_and_can_hide_thoughts(actprm, model_folder, monkeypatch):
    write_logs([Episode(tiny.episode("a", 1).messages, tools=(json.dumps(TOOL),))], "log.jsonl")
    asked, reply = [], Agent.reply

    def scripted(agent, messages, *, tools):
        asked.append((list(messages), tools))
        own = reply(agent, messages, tools=tools) | {"reasoning_content": "hm"}
        is_result = messages[-1]["role"] == "tool"
        return own | (
            {"content": "Red.\x1b"} if is_result else {"content": None, "tool_calls": [CALL]}
        )

    monkeypatch.setattr(Agent, "reply", scripted)
    line = f"chat --model {model_folder} --logs log.jsonl --thought-tokens 2 --action-tokens 2"
    shown = ["You: Hi.", "Thought: hm", 'Call: look({"at": 1})', "Result: red", "Thought: hm"]
    for flag in ("", "--hide-thoughts"):
        monkeypatch.setattr("sys.stdin", io.StringIO("Hi.\nred\n"))
        lines = [each for each in shown if not (flag and "Thought" in each)]
        assert actprm(f"{line} {flag}").split("\n") == [*lines, "Agent: Red.\\x1b", "", ""]
    messages, tools = asked[-1]
    assert [m["role"] for m in messages] == ["system", "user", "assistant", "tool"]
    assert (messages[0]["content"], messages[-1]["tool_call_id"], tools) == (
        "Be brief.",
        "x",
        [TOOL],
    )
    assert "a run or --model" in actprm("chat", 2)


def shopper(body, number):
    """Wins the shop's tasks, but for those about figs."""
    _, count, fruit, *_ = body["messages"][1]["content"].split()
    if body["messages"][-1]["role"] == "tool" or fruit == "figs":
        return server.completion("Done.")
    arguments = json.dumps({"item": fruit[:-1], "quantity": int(count)})
    call = {"id": "own", "type": "function", "function": {"name": "add", "arguments": arguments}}
    return server.completion(None, tool_calls=[call], reasoning="Add them.")


@pytest.mark.slow
def test_a_served_model_is_recorded_once_and_tested_on_the_same_tasks(actprm):
    with server.serving(shopper) as mock:
        served = f"--endpoint {mock.url} --endpoint-model big"
        actprm(f"collect {SHOP} {served} --episodes 12 --all-episodes --out big.jsonl")
        logs, requests = read_logs("big.jsonl"), len(mock.bodies)
        assert [e.reward for e in logs] == [
            float("figs" not in e.messages[1].content) for e in logs
        ]
        assert 0 < sum(e.reward for e in logs) < 12
        assert {e.messages[2].thought for e in logs if e.reward} == {"Add them."}
        *_, call, result = (body := mock.bodies[-1])["messages"]
        assert (body["model"], body["tools"][0]["function"]["name"]) == ("big", "add")
        assert (call["reasoning"], result["tool_call_id"]) == (
            "Add them.",
            call["tool_calls"][0]["id"],
        )
        actprm(f"collect {SHOP} {served} --episodes 12 --all-episodes --out again.jsonl")
        assert (len(mock.bodies), read_logs("again.jsonl")) == (requests, logs)

        rates = json.loads(actprm(f"eval --logs big.jsonl {served} --json"))["model"]
        assert rates["argument_match"]["rate"] == rates["reply_match"]["rate"] == 1
        line = f"eval {SHOP} {served} --episodes 10 --trials 3 --transcripts t.jsonl --json"
        found = json.loads(actprm(line))
        assert "exists" in actprm(line, 2)
    played = read_logs("t.jsonl")
    assert len(played) == found["episodes"] == 30
    assert len({e.task_id for e in played}) == 10
    assert found["pass_k"] == pytest.approx([fmean(e.reward for e in played)] * 3)
    # The tries of a task agree, so thirty of them say no more than ten tasks do.
    low, high = wilson_interval(found["successes"], 30)
    assert found["ci95"][1] - found["ci95"][0] > 1.3 * (high - low)


@given(st.lists(st.lists(st.booleans(), min_size=3, max_size=5), min_size=1), st.integers(1, 3))
def test_pass_k_is_the_share_of_all_choices_of_k_tries_that_all_win(results, tries):
    expected = fmean(fmean(map(all, combinations(each, tries))) for each in results)
    assert pass_all([*results, []], tries) == pytest.approx(expected)


def test_a_failed_request_loses_its_episode_and_a_dead_server_stops_the_job():
    def flaky(body, number):
        if "seed" in body:
            return server.refusal(400, "no seed here")
        if body["messages"][0]["content"] == "task 1":
            return server.refusal(400, "too long")
        return server.completion("<think>why</think> right")

    with server.serving(flaky) as mock:
        policy = pickle.loads(pickle.dumps(EndpointPolicy(mock.url, "m")))
        with pytest.warns(ActPRMWarning, match="lost episode 1.*too long"):
            first, second = evaluate(toy.env(max_episodes=2), policy).transcripts
        assert first.messages[1] == Message("assistant", "right", thought="why")
        assert (len(second.messages), second.reward) == (1, None)
        mock.answer = lambda *_: server.refusal(404, "no such model")
        with pytest.raises(ActPRMError, match="model's name"):
            evaluate_logs([first], policy)


def test_an_error_that_quotes_a_reply_does_not_turn_an_option_off():
    def answer(body, number):
        failed = server.refusal(500, 'cannot parse {"temperature": ')
        return failed if 0 < number <= 7 else server.completion("left")

    with server.serving(answer) as mock, pytest.warns(ActPRMWarning, match="cannot parse"):
        evaluate(toy.env(toy.Lever, num_envs=1, max_episodes=3), EndpointPolicy(mock.url, "m"))
    assert {body.get("temperature") for body in mock.bodies} == {1.0}


def test_collect_plays_a_local_model_and_flags_that_clash_are_refused(actprm, model_folder):
    model = f"--model {model_folder} --thought-tokens 2"
    actprm(f"collect toy:Lever {model} --episodes 6 --all-episodes --out m.jsonl")
    logs = read_logs("m.jsonl")
    assert [e.reward for e in logs] == [float(e.messages[1].content == "right") for e in logs]
    assert all(e.messages[1].thought is not None for e in logs)
    url = "--endpoint http://127.0.0.1:9/v1"
    assert "--endpoint-model" in actprm(f"eval toy:Lever {url}", 2)
    assert "--history is for" in actprm(f"eval toy:Lever {url} --endpoint-model m --history 1", 2)
    assert "need --from" in actprm("collect toy:Lever --history 1 --out n.jsonl", 2)
    assert "need an env" in actprm(f"eval --logs m.jsonl {model} --trials 2", 2)


def likes_left(conversation):
    return 3.0 * (conversation.messages[1].content == "left")


@pytest.mark.slow
def test_rl_follows_a_reward_of_the_users_own(actprm, model_folder, monkeypatch):
    monkeypatch.syspath_prepend(tiny.ROOT / "test/serving")
    sizes = "--turns-per-update 16 --eval-episodes 8 --updates 12 --eval-every 6 --no-think"
    line = f"rl toy:Lever --model {model_folder} {sizes} --learning-rate 0.01 --out run"
    assert "no module is nowhere" in actprm(f"{line} --reward nowhere:f", 2)
    actprm(f"{line} --reward test_agent:likes_left")
    best = Run("run").record["best"]
    assert (best["picked_by"], best["mean_return"], best["success_rate"]) == (
        "return_with_reward",
        3,
        0,
    )


class Benchmark(toy.Lever):
    ids_match_logs = True

    def tasks(self, split):
        return {"validation": ["a", "v"], "test": ["a", "b", "z"], "train": ["c"]}.get(split, ["a"])

    def reset(self, task):
        return Conversation((Message("user", f"live {task}"),), admissible=toy.ACTIONS)


def test_a_listed_task_that_is_repeated_counts_as_one_task():
    class Mixed(Benchmark):
        def reset(self, task):
            self.winner = "left" if task == "a" else "right"
            return super().reset(task)

        def expert(self):
            return toy.ACTIONS[1]

    env = WorldEnv(Mixed, split="test", max_episodes=60, parallel="none")
    low, high = evaluate(env, ExpertPolicy(env)).ci95
    assert (low, high) == (pytest.approx(0.1, abs=0.1), 1)


@pytest.mark.slow
def test_tasks_that_were_trained_on_stay_out_of_validation_and_test(
    actprm, tmp_path, model_folder, monkeypatch
):
    monkeypatch.syspath_prepend(tiny.ROOT / "test/serving")
    write_logs(small_runs.LOGS, "logs.jsonl")
    sizes = "--updates 1 --held-out 0 --env-episodes 1 --no-think --action-tokens 4"
    actprm(f"sft logs.jsonl --model {model_folder} {sizes} --env test_agent:Benchmark --out run")
    assert "live v" in json.dumps(Run("run").samples("validation"))
    actprm("eval test_agent:Benchmark --from run --transcripts t.jsonl")
    assert "Leaving out 2 tasks" in actprm.err
    assert [episode.task_id for episode in read_logs("t.jsonl")] == ["z"]
    sizes = "--updates 1 --turns-per-update 2 --num-envs 2 --eval-episodes 2"
    actprm(f"rl test_agent:Benchmark --from run {sizes} --out online")
    assert "live a" not in json.dumps(Run("online").samples("validation"))
    with pytest.raises(ActPRMError, match="every test task"):
        WorldEnv(Benchmark, split="test").leave_out(lambda _: True)
