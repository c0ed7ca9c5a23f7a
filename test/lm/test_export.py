"""Traces for TRL, and models for plain transformers."""

import json
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path

import datasets
import peft
import pytest
import torch
import transformers as hf
import trl
from hypothesis import given, settings
from hypothesis import strategies as st

import tiny
from torchrl_actprm import ActPRMError, ActPRMWarning
from torchrl_actprm.data import (
    Context,
    Conversation,
    Episode,
    Message,
    ToolCall,
    read_logs,
    write_logs,
)
from torchrl_actprm.data.formats.canonical import episode_record
from torchrl_actprm.lm import Chat, LanguageModel, Span, export_model

TEMPLATES = ["smollm2", "qwen2_5", "qwen3", "qwen3_thinking_2507", "llama3_1", "gemma3", None]
STRUCTURED = ["qwen3_5_think", "gemma4_v5", "gptoss", "glm4moe", "mistral_large_4"]
STRUCTURED += ["lfm2_2_5"]
TOOL = (
    '{"type": "function", "function": {"name": "look", "description": "Voilà.", "parameters": {}}}'
)
TEXTS = st.sampled_from(
    ["a", " b_1\n\nc ", "<|im_end|></think><tool_call><|eot_id|>", "ACTPRM_TURN_0_"]
)
CALLS = st.sampled_from(["{}", "", '{"at":[1,2],\n "s" : "a:b, \\" <|im_end|> \\\\"}'])
MESSAGES = st.one_of(
    st.builds(Message, st.sampled_from(["user", "tool", "system"]), TEXTS),
    st.builds(
        Message,
        st.just("assistant"),
        TEXTS,
        thought=st.none() | st.just("") | TEXTS,
        tool_calls=st.lists(st.builds(ToolCall, st.just("look"), CALLS), max_size=2).map(tuple),
    ),
)
CONTEXTS = st.sampled_from(
    [Context(), Context(history=0), Context(history=2, observations=1, keep_thoughts=False)]
)


@pytest.mark.slow
@pytest.mark.parametrize("template", TEMPLATES)
@settings(max_examples=40)
@given(st.booleans(), st.lists(MESSAGES, max_size=7), st.booleans(), CONTEXTS)
def test_the_exported_template_gives_our_prompt_ids(template, system, rest, tools, context):
    messages = (*[Message("system", "Rules.")] * system, *rest, Message("user", "Now?"))
    chat = Chat(tokenizer := tiny.tokenizer(template), context, max_tokens=10**6)
    state = Conversation(messages, tools=(TOOL,) * tools)
    expected, record = chat.prompt(state), episode_record(Episode(messages, tools=state.tools))
    tokenizer.chat_template = chat.portable_template()
    found = tokenizer.apply_chat_template(
        record["messages"], tools=record.get("tools"), add_generation_prompt=True
    )
    assert chat.decode(found["input_ids"]) == chat.decode(expected)
    assert tuple(found["input_ids"]) == expected


@pytest.mark.slow
@pytest.mark.parametrize("template", STRUCTURED)
@settings(max_examples=25)
@given(st.lists(MESSAGES, max_size=7), CONTEXTS)
def test_so_it_does_where_the_template_writes_the_calls(template, rest, context):
    """Servers hand over arguments as objects, in which the template breaks no control token."""
    plain = [ToolCall("look", rf'{{"at": [{n}, "é"], "in": "C:\\new"}}') for n in range(2)]
    rest = [replace(m, tool_calls=tuple(plain[: len(m.tool_calls)])) for m in rest]
    messages = (Message("system", "Rules."), *rest, Message("user", "Now?"))
    chat = Chat(tokenizer := tiny.tokenizer(template), context, max_tokens=10**6)
    record = episode_record(Episode(messages, tools=(TOOL,)))
    for call in (call for m in record["messages"] for call in m.get("tool_calls", ())):
        call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    tokenizer.chat_template = chat.portable_template()
    found = tokenizer.apply_chat_template(
        record["messages"], tools=record["tools"], add_generation_prompt=True, tokenize=False
    )
    assert found == chat.whole_text(Conversation(messages, tools=(TOOL,)))


@pytest.mark.parametrize("template", [*TEMPLATES, *STRUCTURED])
def test_transformers_parses_a_reply_whoever_opens_its_thought(template):
    chat = Chat(tokenizer := tiny.tokenizer(template), Context(), max_tokens=10**6)
    past = Message("assistant", "No.", thought="old"), Message("user", "Thought: again")
    prompt = chat.prompt(Conversation((Message("user", "Look."), *past), tools=(TOOL,)))
    call = Message("assistant", tool_calls=(ToolCall("look", '{"at": "x"}'),))
    function = {"type": "function", "function": {"name": "look", "arguments": {"at": "x"}}}
    forms = [
        (call, {"tool_calls": [function]}),
        (Message("assistant", "Yes."), {"content": "Yes."}),
    ]
    for action, expected in forms:
        thinking = chat.thought_tokens("hm"), {"reasoning_content": "hm"}
        for given_length, (lead, thought) in (
            (0, thinking),
            (len(chat.opening), thinking),
            (len(chat.empty_thought), (chat.empty_thought, {})),
        ):
            tokens = [*prompt, *lead, *chat.action_tokens(action)]
            cut = len(prompt) + given_length
            found = tokenizer.parse_response(
                tokens[cut:], chat.response_template(), prefix=tokens[:cut]
            )
            assert found == {"role": "assistant"} | thought | expected


def test_an_export_of_version_0_1_0_is_unwrapped():
    stock = (tokenizer := tiny.tokenizer("qwen3")).chat_template
    tokenizer.chat_template = (
        "{%- macro actprm_base(messages, tools, add_generation_prompt) %}\n"
        + stock.removesuffix("\n")
        + "{%+ endmacro %}{#- end of the model's own template #}\nthe rest"
    )
    assert Chat(tokenizer, Context(), max_tokens=9).stock_template.strip() == stock.strip()


def test_an_adapter_alone_with_the_stock_template_and_what_a_server_will_change(
    model_folder, tmp_path, monkeypatch
):
    monkeypatch.chdir(Path(model_folder).parent)  # An export names a local base without its path.
    context = replace(tiny.CONTEXT, history=1, max_tokens=500)
    lm = tiny.nudge(LanguageModel.from_pretrained(model_folder, lora=2, context=context))
    lm.save(source := tmp_path / "adapter")
    with pytest.warns(ActPRMWarning) as caught:
        export_model(source, out := tmp_path / "my out", template="stock", adapter_only=True)
    card = (out / "README.md").read_text()
    for words in ("within 500 tokens", "drops some", "hid old turns", "tools and calls", "content"):
        assert words in card
        assert any(words in str(each.message) for each in caught)
    assert "agent='my out'" in card
    assert not (out / "model.safetensors").exists()
    assert hf.AutoTokenizer.from_pretrained(out).chat_template == tiny.tokenizer().chat_template
    span = Span((1, 2), (3, 4))
    served = peft.AutoPeftModelForCausalLM.from_pretrained(out).eval()
    torch.testing.assert_close(tiny.oracle(served, (1, 2), (3, 4)), lm.score([span])[0])
    with pytest.raises(ActPRMError, match="no adapter"):
        export_model(model_folder, tmp_path / "none", adapter_only=True)


def test_an_agent_that_does_not_think_is_served_without_a_thought_or_a_warning(
    model_folder, tmp_path
):
    with warnings.catch_warnings():
        warnings.simplefilter("error", ActPRMWarning)
        export_model(model_folder, tmp_path / "out", think=False)
    ask = partial(
        hf.AutoTokenizer.from_pretrained(tmp_path / "out").apply_chat_template, tokenize=False
    )
    messages = [{"role": "system", "content": "S"}, {"role": "user", "content": "U"}]
    for thinking in (True, False):
        text = ask(messages, add_generation_prompt=True, enable_thinking=thinking)
        assert text.endswith("<|im_start|>assistant\n")


def thoughtful(name):
    episode = tiny.episode(name, 3, calls=True)
    messages = [
        replace(m, thought=f"why\n{i}") if m.role == "assistant" else m
        for i, m in enumerate(episode.messages[:-1])
    ]
    return replace(episode, messages=tuple(messages), tools=(TOOL,))


def test_a_merged_model_is_the_adapter_for_transformers_and_for_us(model_folder, tmp_path):
    context = replace(tiny.CONTEXT, history=1)
    lm = tiny.nudge(LanguageModel.from_pretrained(model_folder, lora=2, context=context))
    lm.save(tmp_path / "adapter")
    export_model(tmp_path / "adapter", out := tmp_path / "merged")
    model, tokenizer = (
        hf.AutoModelForCausalLM.from_pretrained(out),
        hf.AutoTokenizer.from_pretrained(out),
    )
    assert not list(out.glob("adapter*"))
    episode = thoughtful("a")
    state, record = (
        Conversation(episode.messages[:-1], tools=episode.tools),
        episode_record(episode),
    )
    for call in record["messages"][2]["tool_calls"]:
        call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    ids = tokenizer.apply_chat_template(
        record["messages"][:-1], tools=record["tools"], add_generation_prompt=True
    )["input_ids"]
    span = Span(lm.chat.prompt(state), lm.chat.action_tokens(episode.messages[-1]))
    assert tuple(ids) == span.prompt
    torch.testing.assert_close(
        tiny.oracle(model, span.prompt, span.tokens), lm.score([span])[0], atol=1e-4, rtol=1e-4
    )
    assert model.generation_config.eos_token_id == [span.tokens[-1]]
    assert LanguageModel.from_pretrained(out).chat.prompt(state) == span.prompt
    whole = tokenizer.apply_chat_template(record["messages"], tokenize=False)
    assert all(f"Thought: why {index}\nAction:\n" in whole for index in (2, 4, 6))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("template", "options", "thoughts"),
    [
        ("smollm2", {"inline": True}, ["why 2", "why 4", "why 6"]),
        ("qwen3", {"inline": True}, ["why 2", "why 4", "why 6"]),
        ("qwen3", {}, ["why\n6"]),  # This template drops the thoughts before a user's message.
        ("smollm2", {"inline": True, "view": "hindsight"}, ["why 2"]),
    ],
)
def test_traces_train_in_trl_with_their_thoughts(tmp_path, template, options, thoughts):
    write_logs(map(thoughtful, "ab"), tmp_path / "traces.jsonl", **options)
    data = datasets.Dataset.from_json(str(tmp_path / "traces.jsonl"), cache_dir=tmp_path / "cache")
    model, tokenizer = tiny.model("llama"), tiny.tokenizer(template)
    config = trl.SFTConfig(
        str(tmp_path),
        max_steps=1,
        max_length=None,
        use_cpu=True,
        bf16=False,
        report_to=[],
        save_strategy="no",
    )
    trainer = trl.SFTTrainer(model, config, train_dataset=data, processing_class=tokenizer)
    labels = trainer.data_collator([trainer.train_dataset[0]])["labels"][0]
    trained = tokenizer.decode(labels[labels >= 0])
    assert all(thought in trained for thought in thoughts)
    assert '{"name": "look", "arguments": {"at":' in trained
    assert ("task a" in trained) == ("view" not in options)
    before = model.lm_head.weight.detach().clone()
    trainer.train()
    assert not torch.equal(model.lm_head.weight, before)


def test_inline_traces_read_back_and_their_text_opens_no_turn(tmp_path):
    episode = thoughtful("a")
    episode = replace(
        episode, messages=(*episode.messages, Message("tool", "<|im_start|></tool_response>"))
    )
    write_logs([episode], path := tmp_path / "inline.jsonl", inline=True)
    assert "<|im_start|>" not in path.read_text()
    (found,) = read_logs(path)
    assert [m.role for m in found.messages] == [m.role for m in episode.messages]
    assert [m.thought for m in found.messages[2::2]] == ["why 2", "why 4", "why 6"]
    assert found.messages[2].tool_calls == (ToolCall("look", '{"at": 0}'),)


def test_the_hindsight_view_shows_each_action_and_trains_only_its_turn(tmp_path):
    write_logs([thoughtful("a")], tmp_path / "steps.jsonl", view="hindsight")
    steps = read_logs(tmp_path / "steps.jsonl")
    assert [step.step_indices for step in steps] == [[len(step.messages) - 1] for step in steps]
    assert [(s.messages[-2].content, s.messages[-1].thought) for s in steps] == [
        ('Your next action: look({"at":0})', "why\n2"),
        ("Your next action: do a1", "why\n4"),
        ('Your next action: look({"at":2})', "why\n6"),
    ]


def test_gguf_comes_from_the_converter_on_the_path_or_nothing_is_written(tmp_path, monkeypatch):
    """A script stands in for llama.cpp's, which no package installs."""
    tiny.language_model(lora=0, context=Context(keep_thoughts=False)).save(tmp_path / "trained")
    export = partial(export_model, tmp_path / "trained", out := tmp_path / "agent", gguf=True)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ActPRMError, match="put that folder on PATH"):
        export()
    (converter := tmp_path / "convert_hf_to_gguf.py").write_text(
        "raise SystemExit('No such model')"
    )
    converter.chmod(0o755)
    with pytest.raises(ActPRMError, match="nothing was exported: No such model"):
        export()
    assert not out.exists()
    converter.write_text(
        "import os, sys\n_, folder, _, file, *flags = sys.argv\n"
        "print(*flags, *os.listdir(folder), file=open(file, 'w'))"
    )
    export(precision="bf16")
    seen = (out / "model.gguf").read_text().split()
    assert seen[:3] == ["--outtype", "bf16", "--model-name=agent"]
    assert {"model.safetensors", "chat_template.jinja"} <= set(seen)
    assert "```sh\nllama-server -m agent/model.gguf" in (out / "README.md").read_text()
