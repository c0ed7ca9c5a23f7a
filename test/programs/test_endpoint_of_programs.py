"""What a program's requests become, and what it is sent back."""

import asyncio
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from threading import Event

import openai
import pytest
import torch
from tensordict.nn import TensorDictModuleBase
from torchrl.collectors import Collector

import server
import tiny
from torchrl_actprm import ActPRMError
from torchrl_actprm.data import Conversation, Message, Reply, ReplyLimits, ToolCall
from torchrl_actprm.envs import ProgramEnv, get_objects
from torchrl_actprm.modules import Agent, Critic, common
from torchrl_actprm.objectives import PolicyLoss, TurnGAE
from torchrl_actprm.trainers import collect_logs, evaluate
from torchrl_actprm.worlds.program import server as endpoint

HELLO = [{"role": "user", "content": "Hello."}]
LOOK = {"name": "look", "description": "Look.", "parameters": {"type": "object"}}
CALLS = (ToolCall("look", '{"at": 1}'), ToolCall("look", '{"at": 2}'))
CALLING = Message("assistant", "Wait.", thought="I must look.", tool_calls=CALLS)
SECRET = "sk-the-users-real-key-0123456789"


class Scripted(TensorDictModuleBase):
    """Replies with ``answer(observation)``, and keeps the observations."""

    def __init__(self, answer=lambda state: Message("assistant", "Hi.")):
        super().__init__()
        self.in_keys, self.out_keys = ["observation"], ["action", "action_log_prob"]
        self.answer, self.seen = answer, []

    def forward(self, tensordict):
        states = common.states_in_play(tensordict)
        self.seen += states.values()
        common.set_replies(tensordict, {row: Reply(self.answer(s)) for row, s in states.items()})
        return tensordict


def play(function, policy=None, **options):
    """The observations of one episode. A failed assertion in the program loses it, and raises."""
    policy = policy or Scripted()

    def program(client, task):
        function(client)
        return 1

    evaluate(ProgramEnv(program, max_episodes=1, **options), policy)
    return policy.seen


def chat(client, messages=HELLO, *, stream=False, model="m", **options):
    if not stream:
        return client.chat.completions.create(model=model, messages=messages, **options)
    options["stream_options"] = {"include_usage": True}
    with client.chat.completions.stream(model=model, messages=messages, **options) as chunks:
        try:
            return chunks.get_final_completion()
        except openai.LengthFinishReasonError as error:
            return error.completion


def respond(client, items="Hello.", *, stream=False, **options):
    if not stream:
        return client.responses.create(model="m", input=items, **options)
    with client.responses.stream(model="m", input=items, **options) as events:
        *earlier, last = events
    text = "".join(each.delta for each in earlier if each.type == "response.output_text.delta")
    assert text == last.response.output_text
    return last.response


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", ["chat", "responses"])
def test_the_tokens_trained_on_are_those_that_the_program_got(lm, api, stream):
    got = []

    def program(client, task):
        if api == "chat":
            reply = chat(client, stream=stream)
            (choice,), usage = reply.choices, reply.usage
            texts = choice.message.reasoning_content, choice.message.content
            got.append((*texts, usage.prompt_tokens, usage.completion_tokens))
        else:
            reply = respond(client, stream=stream)
            texts = reply.output[0].content[0].text, reply.output_text
            got.append((*texts, reply.usage.input_tokens, reply.usage.output_tokens))
        return 1

    with closing(ProgramEnv(program)) as env:
        batch = env.rollout(2, Agent(lm))
    (reply,) = get_objects(batch, "action")
    prompt = lm.chat.prompt(Conversation((Message("user", "Hello."),)))
    thought, action = reply.thought, reply.action_tokens
    texts = (lm.chat.decode(tokens).strip() for tokens in (thought.sampled, action))
    assert got == [(*texts, len(prompt), len(thought.sampled) + len(action))]

    banned = [s.banned for s in (lm.chat.thought_sampling(1), lm.chat.action_sampling(1))]
    expected = torch.cat(
        [
            tiny.oracle(lm.model, prompt + thought.opening, thought.sampled, banned=banned[0]),
            tiny.oracle(lm.model, prompt + thought.tokens, action, banned=banned[1]),
        ]
    )
    assert reply.log_probs == pytest.approx(expected.tolist(), abs=1e-4)
    batch["advantage"] = torch.ones(1, 1, 1)
    trained = tiny.gradient(lm, PolicyLoss(lm)(batch)["loss_objective"])
    tiny.assert_same_gradient(trained, tiny.gradient(lm, -expected.sum()))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("limit", "is_own"), [(3, True), (1000, False), (None, False)])
def test_only_a_programs_own_limit_makes_a_reply_incomplete(lm, limit, is_own, stream):
    def program(client, task):
        (choice,) = chat(client, stream=stream, max_tokens=limit).choices
        status = respond(client, stream=stream, max_output_tokens=limit).status
        expected = ("length", "incomplete") if is_own else ("stop", "completed")
        return (choice.finish_reason, status) == expected

    with closing(ProgramEnv(program)) as env:
        batch = env.rollout(2, Agent(lm))
    assert all(reply.capped for reply in get_objects(batch, "action"))
    assert batch["next", "success"].flatten().tolist() == [False, True]
    assert batch["next", "invalid"].flatten().tolist() == [not is_own] * 2


@pytest.mark.parametrize("by", ["collector", "turn limit"])
def test_a_cut_episode_bootstraps_from_the_next_real_request(lm, by):
    def program(client, task):
        for agent in ("first", "second", "third"):
            respond(client, instructions=f"You are the {agent}.")
        return 1

    critic = Critic(lm)
    torch.nn.init.normal_(critic.head.weight, generator=torch.Generator().manual_seed(0))

    def value(agent):
        messages = Message("system", f"You are the {agent}."), Message("user", "Hello.")
        tokens = torch.tensor([lm.chat.prompt(Conversation(messages))])
        hidden = lm.model(tokens, output_hidden_states=True).hidden_states[-1][0, -1]
        return critic.value(hidden).item()

    env = ProgramEnv(program, max_turns=2 if by == "turn limit" else None)
    options = {"set_truncated": by == "collector", "use_buffers": False}
    collector = Collector(env, Agent(lm), frames_per_batch=2, **options)
    batches, estimate = iter(collector), TurnGAE(critic, gamma=0.9, lmbda=0.5)
    batch = estimate(next(batches))
    second, third = value("second"), value("third")
    expected = [0.9 * (0.5 * second + 0.5 * 0.9 * third), 0.9 * third]
    assert abs(third - second) > 1e-3
    assert batch["value_target"].flatten().tolist() == pytest.approx(expected, abs=1e-4)
    assert batch["next", "truncated"].flatten().tolist() == [False, True]
    assert batch["next", "episode_end"].flatten().tolist() == [False, by == "turn limit"]
    if by == "collector":  # The program has waited, and goes on to its reward.
        assert estimate(next(batches))["value_target"][0, 0].item() == pytest.approx(1)
    collector.shutdown()


@pytest.mark.parametrize("stream", [False, True])
def test_both_apis_carry_calls_and_thoughts_there_and_back(stream):
    def on_chat(client):
        tools = [{"type": "function", "function": LOOK}]
        (choice,) = chat(client, tools=tools, stream=stream).choices
        assert choice.finish_reason == "tool_calls"
        results = [
            {"role": "tool", "tool_call_id": call.id, "content": "A door."}
            for call in choice.message.tool_calls
        ]
        chat(client, [*HELLO, choice.message, *results], tools=tools)

    def on_responses(client):
        tools = [{"type": "function", "strict": False} | LOOK]
        first = respond(client, tools=tools, stream=stream)
        results = [
            {"type": "function_call_output", "call_id": call.call_id, "output": "A door."}
            for call in first.output[2:]
        ]
        respond(client, [*HELLO, *first.output, *results], tools=tools)
        respond(client, results, tools=tools, previous_response_id=first.id)

    ids = ["call_0_0", "call_0_1"]
    calls = tuple(ToolCall(c.name, c.arguments, id=i) for c, i in zip(CALLS, ids, strict=True))
    messages = (
        Message("user", "Hello."),
        Message("assistant", "Wait.", thought="I must look.", tool_calls=calls),
        *(Message("tool", "A door.", tool_call_id=each) for each in ids),
    )
    expected = Conversation(messages, tools=[{"type": "function", "function": LOOK}])
    assert play(on_chat, Scripted(lambda _: CALLING))[1:] == [expected]
    assert play(on_responses, Scripted(lambda _: CALLING))[1:] == [expected] * 2


def test_every_body_is_valid_for_the_openai_packages_types():
    def program(client):
        tool = {"type": "function"} | LOOK
        asks = [
            partial(client.chat.completions.create, messages=HELLO),
            partial(client.responses.create, input="Hello.", tools=[tool]),
        ]
        for ask in asks:
            for body in (ask(model="m"), *ask(model="m", stream=True)):
                type(body).model_validate(body.to_dict())

    assert len(play(program, Scripted(lambda _: CALLING))) == 4


def test_a_request_limits_its_reply():
    def program(client):
        tool = {"type": "function", "function": LOOK}
        chat(client, stop="!", max_tokens=7, temperature=0, tools=[tool], tool_choice=tool)
        respond(client, max_output_tokens=9, tool_choice="none")
        reply = chat(client, tools=[tool], tool_choice="required", parallel_tool_calls=False)
        assert len(reply.choices[0].message.tool_calls) == 1

    assert [state.limits for state in play(program, Scripted(lambda _: CALLING))] == [
        ReplyLimits(stop=("!",), max_tokens=7, tool_choice="required", tool="look"),
        ReplyLimits(max_tokens=9, tool_choice="none"),
        ReplyLimits(tool_choice="required"),
    ]


def test_what_cannot_be_honoured_is_refused_by_name_and_is_no_turn():
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    refused = [
        (chat, "n", 2),
        (chat, "logprobs", True),
        (chat, "logit_bias", {"1": 5}),
        (chat, "frequency_penalty", 0.5),
        (chat, "response_format", {"type": "json_object"}),
        (chat, "max_tokens", 0),
        (chat, "stop", [""]),
        (chat, "tool_choice", "required"),
        (chat, "messages", []),
        (chat, "messages", [{"role": "user", "content": [image]}]),
        (chat, "top_k", 5),
        (respond, "tools", [{"type": "web_search"}]),
        (respond, "text", {"format": {"type": "json_object"}}),
        (respond, "previous_response_id", "resp_1"),
        (respond, "input", [{"type": "item_reference", "id": "1"}]),
    ]

    def program(client):
        for ask, name, value in refused:
            with pytest.raises(openai.BadRequestError, match=name) as caught:
                ask(client, extra_body={name: value})
            assert caught.value.param == name
        chat(client, n=1, frequency_penalty=0.0, logit_bias={}, stop=None, user="me")

    assert len(play(program)) == 1


def test_each_episode_has_its_own_key_on_loopback():
    clients = []

    def program(client, task):
        for key in ["wrong", *(earlier.api_key for earlier in clients)]:
            with pytest.raises(openai.AuthenticationError):
                chat(client.with_options(api_key=key))
        clients.append(client)
        return bool(chat(client))

    result = evaluate(ProgramEnv(program, max_episodes=2), Scripted())
    assert (result.successes, result.mean_turns) == (2, 1)
    assert {client.base_url.host for client in clients} == {"127.0.0.1"}


def test_simultaneous_requests_are_successive_turns_even_if_equal():
    async def program(client, task):
        asked = ([{"role": "user", "content": word}] for word in "aab")
        replies = await asyncio.gather(*(chat(client, messages) for messages in asked))
        return [reply.choices[0].message.content for reply in replies] == ["A", "A", "B"]

    shout = Scripted(lambda state: Message("assistant", state.messages[0].content.upper()))
    result = evaluate(ProgramEnv(program, num_envs=2, max_episodes=2), shout)
    assert (result.successes, result.mean_turns) == (2, 3)


def test_a_retry_is_not_a_second_turn():
    hung_up = Event()

    def program(client):
        body = json.dumps({"model": "m", "messages": HELLO})
        with socket.create_connection(("127.0.0.1", client.base_url.port)) as impatient:
            head = (
                f"Host: x\r\nAuthorization: Bearer {client.api_key}\r\nContent-Length: {len(body)}"
            )
            impatient.sendall(
                f"POST /v1/chat/completions HTTP/1.1\r\n{head}\r\n\r\n{body}".encode()
            )
            impatient.recv(1)
            impatient.shutdown(socket.SHUT_WR)
            while impatient.recv(1024):  # Until the server has noticed.
                pass
        hung_up.set()
        first = client.post("/chat/completions", body=json.loads(body), cast_to=object)
        marked = {"headers": {"x-stainless-retry-count": "1"}}
        again = client.post(
            "/chat/completions", body=json.loads(body), cast_to=object, options=marked
        )
        assert again == first

    assert len(play(program, Scripted(lambda _: hung_up.wait() and CALLING))) == 1


def test_a_waiting_client_hears_from_the_server(monkeypatch):
    monkeypatch.setattr(endpoint, "HEARTBEAT_SECONDS", 0.01)
    heard = Event()

    def program(client):
        create = client.chat.completions.with_streaming_response.create
        with create(model="m", messages=HELLO) as response:
            assert next(chunks := response.iter_bytes()).isspace()
            heard.set()
            assert json.loads(b"".join(chunks))["choices"]

    assert play(program, Scripted(lambda _: heard.wait() and CALLING))


def test_other_models_go_to_their_real_server_with_the_real_key(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", SECRET)

    def program(client):
        assert client.api_key != SECRET
        assert chat(client, model="judge", n=2).choices[1].message.content == "Good."
        chat(client, [{"role": "user", "content": f"A tool printed {SECRET}."}], model="agent")
        real.answer = lambda *_: server.refusal(401, f"{SECRET} has expired")
        with pytest.raises(openai.AuthenticationError, match=r"\[the key\] has expired"):
            chat(client, model="judge")

    with server.serving(lambda *_: server.completion("Bad.", "Good.")) as real:
        (seen,) = play(program, model="agent", upstream=real.url)
    assert seen.messages[0].content == "A tool printed [the key]."
    assert real.keys == [f"Bearer {SECRET}"] * 2
    assert real.bodies[0] == {"model": "judge", "messages": HELLO, "n": 2}


def test_a_second_model_is_never_taken_for_the_policy():
    with pytest.raises(ActPRMError, match="'agent' and 'judge'; name the one to train"):
        play(lambda client: [chat(client, model=name) for name in ("agent", "judge")])


def test_logs_hold_each_reply_once_after_the_request_that_it_answered():
    def program(client, task):
        def said(*texts):
            roles = ("user", "assistant") * 2
            return [{"role": role, "content": t} for role, t in zip(roles, texts, strict=False)]

        chat(client, said("a"))
        with ThreadPoolExecutor() as pool:  # A sub-agent.
            pool.submit(chat, client, said("x")).result()
        chat(client, said("a", "A", "b"))  # Without the thought.
        chat(client, said("trimmed", "B", "c"))
        return 0.5

    def answer(state):
        text = state.messages[-1].content
        return Message("assistant", text.upper(), thought=f"{text}?")

    logs = collect_logs(ProgramEnv(program, max_episodes=1), policy=Scripted(answer))
    steps = [
        [(log.messages[i].thought, log.messages[i].content) for i in log.step_indices]
        for log in logs
    ]
    assert steps == [[("x?", "X")], [("a?", "A"), ("b?", "B")], [("c?", "C")]]
    assert [message.content for message in logs[2].messages] == ["trimmed", "B", "c", "C"]
    assert [(log.id, log.reward) for log in logs] == [("0#1", 0.5), ("0#2", 0.5), ("0#3", 0.5)]
