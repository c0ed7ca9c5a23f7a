"""A request's stop texts, token limit and choice of tool."""

import pytest
from tensordict import TensorDict

import server
import tiny
from torchrl_actprm.data import Context, Conversation, Message, ReplyLimits
from torchrl_actprm.envs import get_objects, stack_objects
from torchrl_actprm.modules import Agent, EndpointPolicy
from torchrl_actprm.modules.limits import read_action

TOOLS = [{"type": "function", "function": {"name": name}} for name in ("look", "take")]


def asking(**limits):
    return Conversation((Message("user", "Go."),), tools=TOOLS, limits=ReplyLimits(**limits))


def act(policy, *states):
    """Every row has the same seed."""
    seeds = {key: [[0]] * len(states) for key in ("episode_id", "turn", "rollout")}
    batch = TensorDict(seeds, batch_size=[len(states)])
    policy(batch.set("observation", stack_objects(states, batch.shape)))
    return batch, get_objects(batch, "action")


@pytest.fixture
def lm():
    return tiny.language_model(context=Context(thought_tokens=5, action_tokens=40))


def test_a_stop_text_ends_its_own_rows_action_and_is_left_out(lm):
    _, (free,) = act(Agent(lm, think=False), asking())
    text = free.message.content
    stop = next(text[i : i + 3] for i in range(4, len(text)) if text[i : i + 3].isascii())
    _, (stopped, other) = act(Agent(lm, think=False), asking(stop=("never", stop)), asking())
    assert stopped.message.content == text.partition(stop)[0].strip()
    assert stop in lm.chat.decode(stopped.action_tokens)
    assert stop not in lm.chat.decode(stopped.action_tokens[:-1])
    assert not stopped.capped
    assert other.action_tokens == free.action_tokens


def test_a_token_limit_counts_the_thought_and_the_action(lm):
    _, replies = act(Agent(lm), *(asking(max_tokens=limit) for limit in (3, 9, 1000)))
    lengths = [(len(reply.thought.sampled), len(reply.action_tokens)) for reply in replies]
    assert lengths == [(2, 1), (5, 4), (5, 40)]
    assert all(reply.capped for reply in replies)


@pytest.mark.parametrize(
    ("tool", "start"),
    [(None, '<tool_call>\n{"name": "'), ("take", '<tool_call>\n{"name": "take", "arguments": {')],
)
def test_a_required_call_is_begun_for_the_model_and_only_the_rest_is_scored(lm, tool, start):
    agent, state = Agent(lm, think=False), asking(tool_choice="required", tool=tool)
    batch, (reply,) = act(agent, state)
    assert reply.message.content == (start + lm.chat.decode(reply.action_tokens)).strip()
    before = lm.chat.prompt(state) + tuple(lm.chat.tokenizer.encode(start))
    banned = lm.chat.action_sampling(1.0).banned
    expected = tiny.oracle(lm.model, before, reply.action_tokens, banned=banned)
    assert reply.action_log_probs == pytest.approx(expected.tolist(), abs=1e-4)
    assert agent.log_prob(batch).item() == pytest.approx(expected.sum().item(), abs=1e-3)


def test_no_call_is_made_where_none_is_allowed(lm):
    call = '<tool_call>\n{"name": "look", "arguments": {}}\n</tool_call>'
    tokens = tuple(lm.chat.tokenizer.encode(call))
    assert read_action(lm.chat, asking(), tokens).tool_calls
    assert read_action(lm.chat, asking(tool_choice="none"), tokens) == Message("assistant", call)


def test_a_server_is_sent_the_limits_and_only_they_may_cut_its_reply():
    with server.serving(lambda *_: server.completion("Well", finish="length")) as seen:
        policy = EndpointPolicy(seen.url, "big", max_tokens=20, requests=1)
        own = asking(stop=("!",), max_tokens=5, tool_choice="required", tool="take")
        _, (cut, lost) = act(policy, own, asking(max_tokens=50, tool_choice="none"))
    sent = [
        [body.get(key) for key in ("stop", "max_tokens", "tool_choice")] for body in seen.bodies
    ]
    named = {"type": "function", "function": {"name": "take"}}
    assert sent == [[["!"], 5, named], [None, 20, "none"]]
    assert (cut.message.content, cut.capped, cut.fault) == ("Well", True, None)
    assert "cut off" in lost.fault
