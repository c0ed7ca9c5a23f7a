"""TorchRL's ``TransformersWrapper`` in our envs."""

import pytest
import torch
from torchrl.modules.llm import TransformersWrapper

import tiny
import toy
from torchrl_actprm import ActPRMError
from torchrl_actprm.data import Message, ToolCall, read_logs, write_logs
from torchrl_actprm.envs import WorldEnv, get_objects
from torchrl_actprm.modules import HistoryPolicy
from torchrl_actprm.trainers import evaluate
from torchrl_actprm.worlds import ToolTask, ToolWorld

CALL = '<tool_call>\n{"name": "secret", "arguments": {"name": "x"}}\n</tool_call>'


def wrapper(model, **options):
    tokenizer = tiny.tokenizer()
    tokenizer.pad_token = "<s>"
    settings = {
        "chat_template_name": "chatml_format",
        "return_log_probs": False,
        "generate_kwargs": {"max_new_tokens": 4, "do_sample": False},
    }
    return TransformersWrapper(model, tokenizer=tokenizer, **settings | options)


@pytest.mark.slow
def test_a_mixed_batch_plays_as_each_episode_does_alone(tmp_path):
    policy = HistoryPolicy(wrapper(tiny.model("llama")))
    together, alone = (
        evaluate(toy.env(num_envs=rows, max_episodes=5), policy).transcripts for rows in (3, 1)
    )
    assert together == alone
    assert [len(episode.action_indices) for episode in together] == [1, 2, 3, 4, 4]
    assert all(episode.messages[1].content for episode in together)
    write_logs(together, tmp_path / "logs.jsonl")
    assert len(read_logs(tmp_path / "logs.jsonl")) == 5


def task(seed):
    def secret(name: str) -> str:
        """Look a secret up."""
        return f"{name} is 7"

    return ToolTask("What is x?", tools=[secret], check=lambda reply: reply == "7")


def test_thoughts_calls_and_results_go_both_ways(monkeypatch):
    def generate(input_ids, **_):
        prompts.append(tokenizer.decode(input_ids[0]))
        reply = tokenizer(next(replies) + "<|im_end|>", return_tensors="pt")["input_ids"]
        return {"sequences": torch.cat([input_ids, reply], 1)}

    replies, prompts = iter([f"Thought: Ask.\nAction:\n{CALL}", "<think>Say it.</think>7"]), []
    model, tokenizer = tiny.model("llama"), tiny.tokenizer()
    monkeypatch.setattr(model, "generate", generate)
    result = evaluate(
        WorldEnv(lambda: ToolWorld(task), max_episodes=1), HistoryPolicy(wrapper(model))
    )
    asked, _, said = result.transcripts[0].messages[2:5]
    assert (asked.thought, asked.tool_calls) == (
        "Ask.",
        (ToolCall("secret", '{"name": "x"}', id="call_1_0"),),
    )
    assert (said, result.successes) == (Message("assistant", "7", thought="Say it."), 1)
    assert all(
        text in prompts[1] for text in ("Look a secret up.", "Thought: Ask.", CALL, "x is 7")
    )


def test_one_row_may_call_while_another_replies(monkeypatch):
    def generate(input_ids, **_):
        texts = [next(replies) + "<|im_end|>" for _ in input_ids]
        written = policy.wrapper.tokenizer(texts, padding=True, return_tensors="pt")["input_ids"]
        return {"sequences": torch.cat([input_ids, written], 1)}

    policy, replies = HistoryPolicy(wrapper(model := tiny.model("llama"))), iter([CALL, "7"])
    monkeypatch.setattr(model, "generate", generate)
    first, second = get_objects(
        policy(WorldEnv(lambda: ToolWorld(task), num_envs=2).reset()), "action"
    )
    assert (first.message.tool_calls[0].name, second.message.content) == ("secret", "7")


@pytest.mark.parametrize(
    "options",
    [{"input_mode": "text"}, {"generate": False, "return_log_probs": True}, {"num_samples": 2}],
)
def test_a_wrapper_that_cannot_play_is_refused(options):
    with pytest.raises(ActPRMError, match="wrapper"):
        HistoryPolicy(wrapper(tiny.model("llama"), generate_kwargs={"do_sample": True}, **options))
