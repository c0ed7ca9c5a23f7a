"""The client for a served teacher, against a mock on loopback."""

import threading
import time
import traceback

import pytest

import tiny
from server import completion, numbered, refusal, serving
from torchrl_actprm import ActPRMError, ActPRMWarning
from torchrl_actprm.data import Context, Conversation, Message
from torchrl_actprm.endpoint import answers, client
from torchrl_actprm.modules import EndpointTeacher
from torchrl_actprm.trainers import RelabelSettings

KEY = "sk-made-up-for-this-test"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    return tmp_path / "cache"


def ask(server, questions="q", count=1, **options):
    endpoint = answers.Endpoint(server.url, "m", **{"temperature": 0.5, "max_tokens": 9} | options)
    prompts = [[{"role": "user", "content": text}] for text in questions]
    return [[answer.text for answer in group] for group in endpoint.complete(prompts, count)]


def test_nothing_is_asked_twice_and_the_key_is_not_stored(cache):
    with serving() as server:
        assert ask(server, "qq", 3) == [["0a.", "0b.", "0c."]] * 2
        assert ask(server, count=1) == [["0a."]]
        assert ask(server, count=4) == [["0a.", "0b.", "0c.", "1a."]]
        assert ask(server, temperature=0.0) == [["2a."]]
    assert [body.get("n") for body in server.bodies] == [3, None, None]
    assert server.bodies[2]["temperature"] == 0
    assert set(server.keys) == {f"Bearer {KEY}"}
    assert [KEY in path.read_text() for path in cache.rglob("*.json")] == [False, False]


def test_requests_are_in_flight_together():
    together = threading.Barrier(3, timeout=30)

    def answer(body, _):
        together.wait()
        return completion(body["messages"][0]["content"])

    with serving(answer) as server:
        assert ask(server, "abcdef", requests=3) == [[text] for text in "abcdef"]


def test_a_server_that_ignores_n():
    with serving(lambda _, number: completion(str(number))) as server:
        assert ask(server, count=3) == [["0", "1", "2"]]


def test_a_server_that_refuses_options_is_asked_without_them():
    def answer(body, number):
        for name in ("max_tokens", "temperature"):
            if name in body:
                return refusal(400, f"Unsupported parameter: '{name}'")
        return refusal(400, "Only one choice") if "n" in body else numbered(body, number)

    with serving(answer) as server:
        assert ask(server, count=2) == [["3a.", "4a."]]
    assert server.bodies[4].keys() == {"model", "messages", "max_completion_tokens"}


@pytest.mark.slow
def test_a_rate_limit_is_waited_out():
    times = []

    def answer(body, number):
        times.append(time.monotonic())
        wait = {"retry-after-ms": "700"}
        return [refusal(429, "slow", **wait), refusal(503, "busy"), completion("yes")][number]

    with serving(answer) as server:
        assert ask(server) == [["yes"]]
    assert times[1] - times[0] >= 0.7


def test_empty_replies_are_asked_for_again_but_not_for_ever():
    with serving(lambda _, number: completion([None, " ", "late"][number])) as server:
        assert ask(server) == [["late"]]
    with serving(lambda *_: completion("")) as server, pytest.raises(ActPRMError, match="no reply"):
        ask(server)
    assert len(server.bodies) == 3


@pytest.mark.parametrize("inline", [True, False])
def test_a_teacher_that_thinks_by_itself_gets_room(inline):
    def answer(body, _):
        if body["max_tokens"] < 1000:
            return completion("<think>Hm" * inline, finish="length", reasoning_content="Hm")
        return completion("<think>Hm.</think>\n" * inline + "So.", reasoning_content="Hm.")

    with serving(answer) as server:
        assert ask(server, "ab", requests=1) == [["So."], ["So."]]
    assert len(server.bodies) == 3


@pytest.mark.slow
def test_one_refused_step_is_lost_but_a_server_that_refuses_all_is_an_error():
    def answer(body, _):
        return refusal(400, "too long") if body["messages"][0]["content"] > "a" else completion("x")

    with serving(answer) as server:
        with pytest.warns(ActPRMWarning, match="gets no thought.*too long"):
            assert ask(server, "ab") == [["x"], []]
        for questions in ("b", map(chr, range(97, 170))):
            with pytest.raises(ActPRMError, match="too long"):
                ask(server, questions)


@pytest.mark.parametrize(
    ("status", "advice"), [(401, "OPENAI_API_KEY"), (404, "/v1"), (429, "teacher-requests")]
)
def test_a_fatal_error_gives_advice_and_never_the_key(status, advice):
    with (
        serving(lambda *_: refusal(status, f"Bad {KEY}")) as server,
        pytest.raises(ActPRMError, match=advice) as caught,
    ):
        ask(server)
    assert KEY not in "".join(traceback.format_exception(caught.value))


def test_a_server_that_is_down(monkeypatch):
    monkeypatch.setattr(client, "_RETRIES", 0)
    with serving() as server:
        pass
    with pytest.raises(ActPRMError, match="is the server up"):
        ask(server)


@pytest.mark.parametrize("url", ["http://me:secret@localhost/v1", "http://localhost/v1?key=secret"])
def test_a_url_with_a_secret_is_refused(url):
    with pytest.raises(ActPRMError, match="OPENAI_API_KEY") as caught:
        RelabelSettings(teacher=url, teacher_model="m")
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    ("reply", "finish", "thought"),
    [
        ("Thought: I see.\nAction: go", "stop", "I see."),
        ("**Thought:** I see", "stop", "I see"),
        ("I see. And th", "length", "I see."),
        ("It is 3.5 and th", "length", ""),
        ("I see. " + "x" * 200 + ".", "stop", "I see."),
    ],
)
def test_the_teachers_reply_becomes_a_thought(reply, finish, thought):
    lm = tiny.language_model(context=Context(history=1, thought_tokens=30))
    said = ["task", "first", "old", "second", "new"]
    messages = [Message(("user", "assistant")[i % 2], text) for i, text in enumerate(said)]
    messages[3] = messages[3].action(thought="private")
    with serving(lambda *_: completion(reply, finish=finish, reasoning="Hm.")) as server:
        teacher = EndpointTeacher(lm, server.url, "m", num_thoughts=1, examples=tiny.EXAMPLES)
        found = teacher.propose([Conversation(tuple(messages))], [Message("assistant", "go")], [0])
    assert found == [[thought]]
    assert [message["content"] for message in server.bodies[0]["messages"][1:]] == [
        "[user]\ndark\n\n[next action]\nlamp",
        "I need light",
        "[user]\ntask\n\n[user]\nold\n\n[agent]\nsecond\n\n[user]\nnew\n\n[next action]\ngo",
    ]


def test_a_thought_that_repeats_an_earlier_reply_is_dropped():
    said = "Could you give me your user id and your booking?"
    turns = [("user", "Cancel it."), ("assistant", said), ("user", "They are u1 and b2.")]
    state = Conversation(tuple(Message(*turn) for turn in turns))
    lm = tiny.language_model(context=Context(thought_tokens=99))
    with serving(lambda *_: completion(f"{said} Thanks.", "Could you be u1?")) as server:
        teacher = EndpointTeacher(lm, server.url, "m", num_thoughts=2)
        assert teacher.propose([state], [Message("assistant", "Done.")], [0]) == [
            ["Could you be u1?"]
        ]
