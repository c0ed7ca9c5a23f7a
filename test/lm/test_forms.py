"""Each family's own forms of thought and call, against its stock template."""

import json
import warnings
from dataclasses import replace
from datetime import datetime

import pytest
import transformers.utils.chat_template_utils as templating

import small_runs
import tiny
from torchrl_actprm import ActPRMError, ActPRMWarning
from torchrl_actprm.data import Context, Conversation, Episode, Message, ToolCall
from torchrl_actprm.lm import Chat, LanguageModel
from torchrl_actprm.lm.spans import Sample
from torchrl_actprm.runs.preflight import check_actions
from torchrl_actprm.trainers import SFTSettings, train_sft

PROPERTIES = {
    name: {"type": kind, "description": "A part."}
    for name, kind in (("n", "integer"), ("tags", "array"), ("what", "string"))
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["what"]}
SCHEMA = {
    "type": "function",
    "function": {"name": "find", "description": "Finds things.", "parameters": PARAMETERS},
}
TOOLS = (json.dumps(SCHEMA),)
ARGUMENTS = {"n": 3, "tags": ["a"], "what": "12"}
CALL = Message("assistant", tool_calls=(ToolCall("find", json.dumps(ARGUMENTS)),))
CUT_OFF = Message("assistant", tool_calls=(ToolCall("find", '{"what": "a ke'),))
OPENING = (Message("system", "Be brief."), Message("user", "Find it."))
FAMILIES = {  # A thought's delimiters, a call's start, and the ends of a reply and a call.
    "qwen3_5_nothink": ("", "\n</think>\n\n", "<tool_call>\n<function=find>", "<|im_end|>", None),
    "gemma4_v10": (
        "<|channel>thought\n",
        "\n<channel|>",
        "<|tool_call>call:find{n:3",
        "<turn|>",
        "<|tool_response>",
    ),
    "gptoss": (
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant",
        " to=functions.find",
        "<|return|>",
        "<|call|>",
    ),
    "mistral_large_4": ("[THINK]", "[/THINK]", "[TOOL_CALLS]find[ARGS]", "</s>", None),
    "glm4moe": ("\n<think>", "</think>\n", "<tool_call>find\n", "<|user|>", "<|observation|>"),
    "glm4_7": ("", "</think>", "<tool_call>find<arg_key>", "<|user|>", "<|observation|>"),
    "nemotron_3_nano": ("", "\n</think>\n", "<tool_call>\n<function=find>", "<|im_end|>", None),
}
every_family = pytest.mark.parametrize("template", FAMILIES)


def make_chat(template, **options):
    return Chat(tiny.tokenizer(template), Context(), max_tokens=10**5, **options)


@every_family
def test_replies_have_the_familys_form_and_read_back(template):
    chat, (opens, closes, call, end, call_end) = make_chat(template), FAMILIES[template]
    assert chat.decode(chat.thought_tokens("hm")) == f"{opens}hm{closes}"
    written = chat.decode(tokens := chat.action_tokens(CALL))
    assert written.startswith(call)
    assert written.endswith(call_end or end)
    assert chat.ends_action(tokens)
    reply = chat.action_tokens(done := Message("assistant", "Done."))
    assert chat.decode(reply).endswith("Done." + end)
    assert chat.read_action(reply) == done
    twice = chat.action_tokens(Message("assistant", tool_calls=CALL.tool_calls * 2))
    read = chat.read_action(twice, tools=TOOLS)
    assert [(c.name, json.loads(c.arguments)) for c in read.tool_calls] == [("find", ARGUMENTS)] * 2
    assert read.content is None
    assert not chat.read_action(tokens[:3], tools=TOOLS).tool_calls


@every_family
def test_a_sampled_thought_is_closed_as_a_logged_one(template):
    chat = make_chat(template)
    whole = chat.thought_tokens("hm")[len(chat.opening) :]
    length = next(n for n in range(1, len(whole) + 1) if chat.ends_thought(whole[:n]))
    assert not set(whole[:length]) & set(chat.thought_sampling(1).banned)
    thought = chat.read_thought(Sample(whole[:length], (), stopped=True), temperature=1.0)
    assert (thought.text, thought.tokens) == ("hm", chat.thought_tokens("hm"))


@every_family
def test_a_prompt_is_the_stock_templates_own(template):
    chat = make_chat(template)
    call = {"id": "call00000", "function": {"name": "find", "arguments": ARGUMENTS}}
    thought = {"reasoning_content": "an idea", "thinking": "an idea"}
    records = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Find it."},
        {"role": "assistant", "content": "", "tool_calls": [call], **thought},
        {"role": "tool", "content": "found", "tool_call_id": "call00000"},
    ]
    stock = chat.tokenizer.apply_chat_template(
        records, tools=[SCHEMA], add_generation_prompt=True, enable_thinking=True, tokenize=False
    )
    messages = (*OPENING, CALL.action(thought="an idea"), Message("tool", "found"))
    found = chat.decode(chat.prompt(Conversation(messages, tools=TOOLS)))
    today = datetime.now().strftime("%Y-%m-%d")
    assert found == stock.replace(today, "2026-01-01").removesuffix(FAMILIES[template][0])
    assert chat.preserves_prefixes(think=True, tools=True)


@every_family
def test_awkward_logs_still_render(template):
    chat, broken = make_chat(template), Message("assistant", tool_calls=(ToolCall("find", "{oh"),))
    later = (Message("tool", "1st"), Message("user", "2nd"), CALL, Message("user", "3rd"))
    messages = (*OPENING, broken, Message("tool", "refused"), CALL, *later)
    text = chat.decode(chat.prompt(Conversation(messages, tools=TOOLS)))
    places = [text.index(word) for word in ("{oh", "refused", "1st", "2nd", "3rd")]
    assert places == sorted(places)


@pytest.mark.parametrize("template", ["qwen3_coder_v2", "gptoss"])
def test_a_tool_may_lack_a_description_and_parameters(template):
    chat, bare = make_chat(template), {"type": "function", "function": {"name": "wait"}}
    text = chat.whole_text(Conversation(OPENING, tools=[bare]))
    records = [{"role": m.role, "content": m.content} for m in OPENING]
    options = {"chat_template": chat.portable_template(), "add_generation_prompt": True}
    assert "wait" in text
    assert text == chat.tokenizer.apply_chat_template(records, [bare], tokenize=False, **options)


def test_an_argument_whose_type_is_defined_elsewhere_reads_back_as_an_object():
    place = {"$ref": "#/$defs/Place"}
    properties = {"to": place, "via": {"anyOf": [place, {"type": "null"}]}}
    parameters = {"$defs": {"Place": {"type": "object"}}, "properties": properties}
    tool = json.dumps({"function": {"name": "ship", "parameters": parameters}})
    call = ToolCall("ship", '{"to": {"city": "Oslo"}, "via": {"city": "Lima"}}')
    chat, action = make_chat("glm4_7"), Message("assistant", tool_calls=(call,))
    assert chat.read_action(chat.action_tokens(action), tools=[tool]) == action


def test_logged_calls_that_cannot_be_read_back_are_counted():
    null = Message("assistant", tool_calls=(ToolCall("find", '{"what": null}'),))
    log = Episode((*OPENING, CALL, Message("tool", "no"), null))
    with pytest.warns(ActPRMWarning, match="^1 actions have arguments"):
        check_actions(tiny.language_model(template="gemma4"), [log], calls_only=False)


@pytest.mark.parametrize(
    "template", ["gptoss", "deepseek_r1_distill", "qwen3_5_think", "gemma3", "mistral", "smollm2"]
)
def test_a_later_system_message_stays_in_its_place(template):
    chat, later = make_chat(template), Message("system", "LATER")
    asked, done = Message("user", "Again."), Message("assistant", "Done.")
    for rest in ([later], [done, later, asked], [CALL, Message("tool", "found"), later]):
        text = chat.whole_text(Conversation((*OPENING, *rest), tools=TOOLS))
        places = [text.index(m.content) for m in (*OPENING, *rest) if m.content]
        assert places == sorted(places)
    assert ("system\nLATER" in text) == (template == "smollm2")


@pytest.mark.parametrize("template", ["lfm2_2_5", "lfm2_2_5_vl_v2", "lfm2_2_5_v3"])
@pytest.mark.parametrize("text", ["C:\\new", 'it\'s "so"', "a\r\nb"])
def test_a_quoted_argument_reads_back_as_it_was(template, text):
    action = Message("assistant", tool_calls=(ToolCall("find", json.dumps({"what": text})),))
    chat = make_chat(template)
    assert chat.read_action(chat.action_tokens(action)) == action
    assert chat.reads_back(action)
    assert make_chat(template, forms_version=2).reads_back(action) == template.endswith("v3")


def test_a_model_of_forms_version_2_is_prompted_as_it_was():
    state = Conversation((*OPENING, Message("system", "LATER")))
    assert "LATER" not in make_chat("gptoss", forms_version=2).whole_text(state)


@pytest.mark.parametrize("template", ["smollm2", "qwen3", "llama3_1", "gptoss"])
def test_a_cut_off_call_does_not_read_back(template):
    chat = make_chat(template)
    assert not chat.reads_back(CUT_OFF)
    assert chat.reads_back(CALL)
    assert chat.reads_back(Message("assistant", "Done."))


def test_a_cut_off_call_is_not_trained_on(tmp_path):
    logs = [
        replace(log, messages=(*log.messages, CUT_OFF, Message("tool", "refused")))
        for log in small_runs.LOGS
    ]
    settings = SFTSettings(updates=1, steps_per_update=1, held_out=0)
    with pytest.warns(ActPRMWarning, match=f"skipped {len(logs)} steps whose calls"):
        run = train_sft(tiny.language_model(), logs, tmp_path, settings=settings)
    whole = sum(len(log.step_indices) for log in small_runs.LOGS)
    assert run.record["data"]["train_steps"] == whole


def test_calls_in_one_list_and_calls_that_a_template_only_describes():
    turns = "{% for m in messages %}[INST]{{ m.content }}CALLS</s>{% endfor %}"
    listed = (
        "{% if m.tool_calls %}[TOOL_CALLS]{{ m.tool_calls | map(attribute='function') | list | "
        "tojson }}{% endif %}"
    )
    tokenizer = tiny.tokenizer("mistral_large_4")
    asks = "{% if add_generation_prompt %}[INST]{% endif %}"
    tokenizer.chat_template = "{{ tools }}" + turns.replace("CALLS", listed) + asks
    chat = Chat(tokenizer, Context(), max_tokens=999)
    twice = Message("assistant", tool_calls=CALL.tool_calls * 2)
    assert chat.read_action(chat.action_tokens(twice)) == twice

    described = '{{ tools }}<tool_call>\n{"name": ...}' + turns.replace("CALLS", "") + asks
    off = "{% if not enable_thinking %}{{ '<think>\n\n</think>\n' }}{% endif %}"
    tokenizer.chat_template = described + off
    chat = Chat(tokenizer, Context(), max_tokens=999)
    assert chat.forms["native_tools"]
    assert chat.decode(chat.thought_tokens("hm")) == "<think>\nhm\n</think>\n"
    assert chat.read_action(chat.action_tokens(twice)) == twice


def test_the_day_does_not_change_a_prompt(monkeypatch):
    class Tomorrow(datetime):
        @classmethod
        def now(cls):
            return cls(2031, 5, 6)

    state = Conversation((*OPENING, CALL, Message("tool", "found")), tools=TOOLS)
    before = (chat := make_chat("llama3_2")).whole_text(state)
    monkeypatch.setattr(templating, "datetime", Tomorrow)
    assert "2031" in chat.tokenizer.apply_chat_template(
        [{"role": "user", "content": "?"}], tokenize=False
    )
    assert chat.whole_text(state) == before
    assert chat.action_tokens(Message("assistant", tool_calls=(ToolCall("new"),)))


def qwen3_5():
    tokenizer = tiny.tokenizer("qwen3_5_think")
    return LanguageModel(tiny.model("llama"), tokenizer, lora=0, context=tiny.CONTEXT)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:the model's chat template drops")
def test_saved_models_and_resumed_runs_keep_their_forms(tmp_path):
    (old := qwen3_5()).chat.use_forms(1)
    tagged = old.chat.action_tokens(CALL)
    assert old.chat.decode(tagged).startswith('<tool_call>\n{"name": "find"')
    with small_runs.stopped_after(1):
        small_runs.train("sft", tmp_path, lm=old, updates=2)
    for path, keys in ((tmp_path / "run.json", ["model"]), (tmp_path / "final/actprm.json", [])):
        record = json.loads(path.read_text())
        del (record[keys[0]] if keys else record)["forms_version"]  # As version 0.1.0 wrote them.
        path.write_text(json.dumps(record))
    assert LanguageModel.from_pretrained(tmp_path / "final").chat.action_tokens(CALL) == tagged
    lm = qwen3_5()
    assert lm.chat.action_tokens(CALL) != tagged
    run = small_runs.train("sft", tmp_path, lm=lm, updates=2, resume=True)
    assert lm.chat.action_tokens(CALL) == tagged
    assert LanguageModel.from_pretrained(run.best).chat.action_tokens(CALL) == tagged
    path.write_text(json.dumps(record | {"forms_version": 99}))
    with pytest.raises(ActPRMError, match="upgrade"):
        LanguageModel.from_pretrained(tmp_path / "final")


@pytest.mark.parametrize(
    ("template", "kind", "think", "expected"),
    [
        ("smollm2", "sft", True, []),
        ("qwen3", "sft", True, ["drops past"]),
        ("qwen3", "rl", False, ["share less"]),
    ],
)
def test_a_run_says_what_its_template_costs(tmp_path, template, kind, think, expected):
    lm = tiny.language_model(template=template)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        small_runs.train(kind, tmp_path, lm=lm, updates=1, think=think)
    said = " ".join(str(each.message) for each in caught if each.category is ActPRMWarning)
    assert [words for words in ("share less", "drops past") if words in said] == expected


def test_a_huge_observation_is_tokenized_only_as_far_as_the_window_needs(monkeypatch):
    chat = Chat(tiny.tokenizer(), tiny.CONTEXT, max_tokens=200)
    lengths, encode = [], chat.tokenizer.encode
    monkeypatch.setattr(
        chat.tokenizer, "encode", lambda text, **o: lengths.append(len(text)) or encode(text, **o)
    )
    prompt = chat.prompt(Conversation((Message("user", "go forward " * 10**5),)))
    assert 170 < len(prompt) + len(chat.empty_thought) + 11 <= 200
    assert sum(lengths) < 10**5
