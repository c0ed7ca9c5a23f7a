"""A server's failure is never cached, scored or logged, and vendors' rules are kept."""

import json
import re

import pytest

import tiny
import toy
from server import completion, refusal, serving
from torchrl_actprm import ActPRMError, ActPRMWarning
from torchrl_actprm.data import Context, Conversation, Episode, Message, ToolCall, read_logs
from torchrl_actprm.endpoint import answers, client
from torchrl_actprm.modules import EndpointPolicy, EndpointTeacher
from torchrl_actprm.trainers import collect_logs, evaluate, evaluate_logs

SHOP = "04_your_own_world:shop"
ERROR_BODY = 200, {"error": {"code": 502, "message": "upstream"}}, {"retry-after-ms": "1"}
FAILURES = {
    "outage": refusal(503, "busy"),
    "error body": ERROR_BODY,
    "null": completion(None),
    "flagged": refusal(403, "flagged"),
    "filtered": completion("ri", finish="content_filter"),
    "broken off": completion("ri", finish="error"),
    "cut off": completion("Let me see. The", finish="length"),
    "limit reached": refusal(400, "max_tokens or model output limit was reached"),
}
each_failure = pytest.mark.parametrize("failure", FAILURES.values(), ids=FAILURES)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(client, "_RETRIES", 1)
    return tmp_path / "cache"


def ask(server, questions="q", **options):
    endpoint = answers.Endpoint(server.url, "m", temperature=1, max_tokens=9, **options)
    prompts = [[{"role": "user", "content": text}] for text in questions]
    return [[answer.text for answer in group] for group in endpoint.complete(prompts, 1)]


@each_failure
def test_a_teachers_failure_is_an_error_and_is_asked_again_once_mended(failure, cache):
    with serving(lambda *_: failure) as server:
        with pytest.raises(ActPRMError):
            ask(server)
        assert not list(cache.rglob("*.json"))
        server.answer = lambda *_: completion("Mended.")
        assert ask(server) == [["Mended."]]


def test_an_error_that_comes_as_http_200_is_tried_again():
    with serving(lambda _, number: completion("Yes.") if number else ERROR_BODY) as server:
        first = evaluate(toy.env(toy.Lever, max_episodes=1), EndpointPolicy(server.url, "m"))
    assert first.transcripts[0].messages[1].content == "Yes."


@pytest.mark.slow
def test_flagged_prompts_do_not_stop_the_job():
    def answer(body, _):
        return completion("x") if body["messages"][0]["content"] == "a" else FAILURES["flagged"]

    with serving(answer) as server, pytest.warns(ActPRMWarning, match="no thought.*flagged"):
        assert ask(server, "abcdefghijkl") == [["x"]] + [[]] * 11


def test_an_old_cache_is_read_but_for_its_empty_entries(cache):
    with serving(lambda *_: completion("New.")) as server:
        ask(server)
        (path,) = cache.rglob("*.json")
        assert path.stat().st_mode & 0o077 == 0
        for texts, expected in ((["", "Old."], "Old."), (["", "", ""], "New.")):
            stored = [{"text": text, "cut": False, "tokens": 1} for text in texts]
            path.write_text(json.dumps({"format_version": 1, "answers": stored}))
            assert ask(server) == [[expected]]


def test_another_model_under_the_same_name_is_asked_anew():
    with serving() as server:
        server.models = [{"id": "m", "root": "first", "created": 1}]
        assert ask(server) == [["0a."]]
        server.models = [{"id": "m", "root": "first", "created": 2}]
        assert ask(server) == [["0a."]]
        server.models = [{"id": "m", "root": "second"}]
        assert ask(server) == ask(server) == [["1a."]]
        assert ask(server, cache=False) == [["2a."]]
    assert ask(server) == [["1a."]]  # With the server down.


def test_reasoning_that_the_prompt_opened_is_not_taken_for_the_answer():
    def answer(body, _):
        if body["max_tokens"] < 1000:
            return completion("Okay, let me think. The", finish="length")
        return completion("Okay, let me think. The end.</think>So.")

    with serving(answer) as server:
        assert ask(server, "ab", requests=1) == [["So."], ["So."]]
    assert len(server.bodies) == 3


def test_a_wordy_teacher_that_does_not_think_keeps_its_limit():
    def answer(body, _):
        return completion("So. And", finish="length" if body["max_tokens"] == 9 else "stop")

    with serving(answer) as server:
        assert ask(server, "abc", requests=1) == [["So. And"]] * 3
    assert [body["max_tokens"] for body in server.bodies] == [9, 2057, 9, 9]


@pytest.mark.parametrize("small", [FAILURES["limit reached"], completion(None, finish="length")])
def test_a_thinking_teacher_gets_as_much_room_as_its_server_allows(small):
    def answer(body, _):
        if (limit := body.get("max_tokens", body.get("max_completion_tokens"))) is None:
            return completion("So.")
        return small if limit < 4096 else refusal(400, "max_tokens is too large: at most 4096")

    with serving(answer) as server:
        assert ask(server) == [["So."]]


@pytest.mark.parametrize(
    ("reply", "thought"),
    [
        ("我看到红球。" + "它在左边" * 24 + "。", "我看到红球。"),
        ("लाल है। " * 9, "लाल है।"),
        ('It says "go." ' + "x" * 99, 'It says "go."'),
        ("红" * 96, "红" * 10),
    ],
)
def test_a_long_thought_is_shortened_in_any_script(reply, thought):
    lm = tiny.language_model(context=Context(thought_tokens=31))
    state, action = Conversation((Message("user", "Go."),)), Message("assistant", "go")
    with serving(lambda *_: completion(reply)) as server:
        teacher = EndpointTeacher(lm, server.url, "m", num_thoughts=1)
        assert teacher.propose([state], [action], [0]) == [[thought]]


class Numbered(toy.Lever):
    def reset(self, seed):
        return Conversation((Message("user", str(seed // 3)),))


@each_failure
def test_a_served_policys_failure_is_a_fault_and_is_neither_scored_nor_logged(failure):
    def answer(body, _):
        return failure if int(body["messages"][0]["content"]) % 4 == 1 else completion("right")

    def env():
        return toy.env(Numbered, max_episodes=8)

    log = [Episode((Message("user", n), Message("assistant", "right"))) for n in "012"]
    with serving(answer) as server, pytest.warns(ActPRMWarning):  # noqa: PT031
        policy = EndpointPolicy(server.url, "m", cache=True)
        result, rate = evaluate(env(), policy), evaluate_logs(log, policy)["reply_match"]
        logs = collect_logs(env(), policy=policy, all_episodes=True)
        server.answer = lambda *_: completion("right")
        mended = collect_logs(env(), policy=policy)
    assert (result.episodes, result.faults, result.success_rate, result.mean_return) == (8, 2, 1, 1)
    assert (rate.hits, rate.steps) == (2, 2)
    assert [each.messages[1].content for each in logs] == ["right"] * 6
    assert len(mended) == 8


def test_lost_episodes_are_not_written_and_losing_all_is_an_error(actprm):
    with serving(lambda _, number: completion("right" if number else None)) as server:
        line = f"eval toy:Lever --endpoint {server.url} --endpoint-model m --episodes 3"
        assert "won 2 of 2" in actprm(f"{line} --transcripts t.jsonl")
        server.answer = lambda *_: FAILURES["outage"]
        assert "every episode was lost" in actprm(line, 2)
    assert len(read_logs("t.jsonl")) == 2


def strict_vendor(body, number):
    """Wants its own calls back as it sent them, and any call signed and named as Mistral does."""
    for message, result in zip(body["messages"], body["messages"][1:], strict=False):
        for call in message.get("tool_calls", ()):
            signature = call.get("extra_content", {}).get("google", {}).get("thought_signature")
            if signature not in (f"of {call['id']}", "skip_thought_signature_validator"):
                return refusal(400, "missing a thought_signature")
            if (
                not re.fullmatch("[a-zA-Z0-9]{9}", call["id"])
                or result["tool_call_id"] != call["id"]
            ):
                return refusal(400, "wrong tool call id")
    if body["messages"][-1]["role"] == "tool":
        return completion("Done.")
    _, count, fruit, *_ = body["messages"][1]["content"].split()
    arguments = json.dumps({"item": fruit[:-1], "quantity": int(count)})
    call = {"id": f"own{number:06}", "function": {"name": "add", "arguments": arguments}}
    call["extra_content"] = {"google": {"thought_signature": f"of {call['id']}"}}
    return completion(None, tool_calls=[call])


def test_calls_go_back_with_their_ids_and_signatures(actprm):
    with serving(strict_vendor) as server:
        actprm(
            f"collect {SHOP} --endpoint {server.url} --endpoint-model m --episodes 3 --out l.jsonl"
        )
        assert len(read_logs("l.jsonl")) == 3
        assert server.bodies[-1]["messages"][-1]["tool_call_id"].startswith("own")
        call = Message("assistant", tool_calls=(ToolCall("add", id="call_1"),))
        said = Message("user", "Hi."), Message("user", "Put 2 figs"), call, Message("tool", "ok")
        foreign = Episode((*said, Message("assistant", "Done.")))
        assert evaluate_logs([foreign], EndpointPolicy(server.url, "gemini-3"))["reply_match"].hits
