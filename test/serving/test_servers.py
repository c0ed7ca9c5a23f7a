"""Exports under real servers, through the openai client."""

import json

import openai
import pytest
import torch

import real_servers
import tiny
from torchrl_actprm.data import Context
from torchrl_actprm.data.openai_messages import read_conversation
from torchrl_actprm.lm import LanguageModel, Span, export_model

pytestmark = [
    pytest.mark.xdist_group("servers"),
    pytest.mark.filterwarnings("ignore:training kept past thoughts"),
]
pytestmark = pytest.mark.slow
needs_llama = pytest.mark.skipif(
    not real_servers.has_llama_server(), reason="llama-server is not on the PATH"
)
KEY = {"type": "integer", "description": "Which."}
PARAMETERS = {"type": "object", "properties": {"key": KEY}, "required": ["key"]}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "look", "description": "Looks.", "parameters": PARAMETERS},
    }
]
CALL = {"id": "c", "type": "function", "function": {"name": "look", "arguments": '{"key": 7}'}}
TALK = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Où? <|im_end|>"},
    {"role": "assistant", "content": None, "reasoning_content": "I look.", "tool_calls": [CALL]},
    {"role": "tool", "content": "a red ball", "tool_call_id": "c"},
    {"role": "assistant", "content": "A ball.", "reasoning_content": "I see it."},
    {"role": "user", "content": "And now?"},
]
STEPS = (2, 4)


def trained(template, folder):
    """A model that knows the talk by heart."""
    context = Context(keep_thoughts=False)
    model = tiny.model("llama", hidden_size=64, head_dim=16, initializer_range=0.05)
    lm = LanguageModel(model, tiny.tokenizer(template), lora=0, context=context)
    spans = []
    for step in STEPS:
        state = read_conversation(TALK[:step], TOOLS)
        action = read_conversation(TALK[: step + 1], TOOLS).messages[-1]
        reply = lm.chat.thought_tokens(action.thought) + lm.chat.action_tokens(action)
        spans.append(Span(lm.chat.prompt(state), reply))
    optimizer = torch.optim.Adam(lm.trainable_parameters(), 1e-2, betas=(0.9, 0.95))
    for _ in range(400):
        log_probs = torch.cat([score.log_probs for score in lm(spans)])
        if log_probs.min() > -0.1:
            break
        optimizer.zero_grad()
        (-log_probs.mean()).backward()
        optimizer.step()
    assert log_probs.min() > -0.1
    lm.save(folder / "trained")
    export_model(folder / "trained", folder / "agent")
    return lm.chat, folder / "agent"


@pytest.fixture(scope="module", params=["smollm2", "qwen3"])
def exported(request, tmp_path_factory):
    return trained(request.param, tmp_path_factory.mktemp("served"))


def check_replies(url, name, chat, *, opens_thought):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
    for step in STEPS:
        request = {"model": name, "messages": TALK[:step], "tools": TOOLS, "temperature": 0}
        response, expected = client.chat.completions.create(**request), TALK[step]
        prompt = chat.prompt(read_conversation(TALK[:step], TOOLS))
        assert response.usage.prompt_tokens == len(prompt + chat.opening * opens_thought)
        message = response.choices[0].message
        assert message.reasoning_content.strip() == expected["reasoning_content"]
        assert (message.content or "").strip() == (expected["content"] or "")
        calls = [
            (c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls or ()
        ]
        assert calls == [("look", {"key": 7})] * len(expected.get("tool_calls", ()))
        chunks = client.chat.completions.create(**request, stream=True)
        streamed = "".join(
            chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices
        )
        assert streamed.strip() == (expected["content"] or "")


def llama_prompt(url, messages, **options):
    text = real_servers.post(f"{url}/apply-template", messages=messages, tools=TOOLS, **options)
    return tuple(real_servers.post(f"{url}/tokenize", content=text["prompt"])["tokens"])


@pytest.mark.slow
@needs_llama
def test_llama_server_parses_the_thought_and_the_call(exported):
    chat, folder = exported
    with real_servers.llama_server(
        real_servers.write_gguf(folder, folder.with_name("m.gguf"))
    ) as url:
        check_replies(url, "agent", chat, opens_thought=True)


@pytest.mark.slow
def test_transformers_serve_parses_the_thought_and_the_call(exported):
    chat, folder = exported
    with real_servers.transformers_server(folder.with_name("log"), folder) as url:
        check_replies(url, str(folder), chat, opens_thought=False)


@needs_llama
@pytest.mark.parametrize(
    ("template", "context"),
    [
        ("smollm2", Context()),
        ("smollm2", Context(history=1, observations=1)),
        *((name, Context()) for name in ("qwen3", "llama3_2", "gemma3", "qwen3_5_think")),
        *((name, Context()) for name in ("gemma4_v10", "gptoss", "glm4_7", "mistral_large_4")),
        ("lfm2_2_5", Context()),
    ],
)
def test_llama_server_gives_the_prompts_tokens(tmp_path, template, context):
    lm = LanguageModel(
        tiny.model("llama", vocab_size=440), tiny.tokenizer(template), lora=0, context=context
    )
    lm.save(tmp_path / "trained")
    export_model(tmp_path / "trained", folder := tmp_path / "agent")
    chat, unthinking = lm.chat, {"chat_template_kwargs": {"enable_thinking": False}}
    with real_servers.llama_server(real_servers.write_gguf(folder, tmp_path / "m.gguf")) as url:
        for end in (2, 4, 6):
            expected = chat.prompt(read_conversation(TALK[:end], TOOLS))
            found = llama_prompt(url, TALK[:end])
            assert chat.decode(found) == chat.decode(expected + chat.opening)
            assert list(found) == chat.tokenizer.encode(chat.decode(found))
        if not chat.forms["native_thoughts"]:  # A reply goes back as the server gave it.
            echoed = [*TALK[:4], TALK[4] | {"content": "\nA ball."}, TALK[5]]
            assert llama_prompt(url, echoed) == found
        found = llama_prompt(url, TALK, **unthinking)
        assert chat.decode(found) == chat.decode(expected + chat.empty_thought)
        reminded = [*TALK[:5], {"role": "system", "content": "Hurry."}, TALK[5]]
        expected = chat.prompt(read_conversation(reminded, TOOLS))
        assert chat.decode(llama_prompt(url, reminded)) == chat.decode(expected + chat.opening)
