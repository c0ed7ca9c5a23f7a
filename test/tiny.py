"""Tiny random models, a tokenizer for them, small logs, and the oracle for log-probs."""

import copy
import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import torch
import transformers as hf
from tensordict.nn import TensorDictSequential
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from torchrl_actprm.data import Context, Episode, Message, ToolCall, WorkedExample
from torchrl_actprm.lm import LanguageModel
from torchrl_actprm.modules import ActionScorer, ThoughtSampler

ROOT = Path(__file__).parents[1]
VOCAB = 400
CONTEXT = Context(thought_tokens=5, action_tokens=6)
EXAMPLES = (
    WorkedExample(observation="dark", thought="I need light", action=Message("assistant", "lamp")),
)
_CHATML = ["<|im_end|>", "<|im_start|>"]
_QWEN = ["<tool_call>", "</tool_call>"]
_CONTROLS = {  # The special tokens, end token first, and the other added ones.
    None: (_CHATML, []),
    "smollm2": (_CHATML, []),
    "qwen2_5": (_CHATML, _QWEN),
    "qwen3": (_CHATML, [*_QWEN, "<think>", "</think>"]),
    "qwen3_thinking_2507": (_CHATML, [*_QWEN, "<think>", "</think>"]),
    "llama3_1": (["<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>"], []),
    "gemma3": (["<end_of_turn>", "<start_of_turn>"], []),
}
_TAG = re.compile(  # What other templates' tokenizers have as tokens.
    r"<\|[\w\"]+\|?>|<\w+\|>|<\uff5c.*?\uff5c>|\[/?[A-Z_]{4,}\]|<\w+_of_\w+>"
    r"|</?(?:think|tool_call|tool_response|arg_key|arg_value|assistant)>"
)
_TEXT = (
    "You are in a grid world. Each turn, take one action: turn left, turn right, go forward, pick "
    "up, drop or toggle. Mission: go to the red ball. You see: a wall 2 steps forward and a key. "
    "Thought: Action: system user assistant question answer When you are told your next action.\n\n"
)


@cache
def _bpe():
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=380, initial_alphabet=alphabet, show_progress=False)
    bpe.train_from_iterator([_TEXT], trainer)
    return bpe


def template_folder():
    return Path(find_spec("trl").origin).parent / "chat_templates"


def tokenizer(template="smollm2"):
    """Its pad token is its end token, as SmolLM2's is."""
    source = None if template is None else (template_folder() / f"{template}.jinja").read_text()
    special, added = _CONTROLS.get(template) or (["</s>", *sorted(set(_TAG.findall(source)))], [])
    result = hf.PreTrainedTokenizerFast(
        tokenizer_object=copy.deepcopy(_bpe()),
        eos_token=special[0],
        pad_token=special[0],
        bos_token="<s>",
    )
    result.add_tokens(special[1:], special_tokens=True)
    result.add_tokens(added)
    result.chat_template = source
    return result


def model(kind, **changes):
    shared = {
        "vocab_size": VOCAB,
        "initializer_range": 0.15,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    sizes = shared | {
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "max_position_embeddings": 4096,
        "pad_token_id": None,
    }
    mixed = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
    delta = {
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "num_hidden_layers": 3,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 6,
    }
    experts = {"num_experts_per_tok": 2, "moe_intermediate_size": 16, "num_experts": 4}
    mrope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    longrope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [5.0] * 4}
    eyes = {"hidden_size": 16, "intermediate_size": 16}
    kinds = {
        "qwen3_5": (
            hf.Qwen3_5TextConfig,
            sizes | delta | {"head_dim": 32, "rope_parameters": mrope},
        ),
        "qwen3_5_moe": (
            hf.Qwen3_5MoeTextConfig,
            sizes | delta | experts | {"head_dim": 32, "rope_parameters": mrope},
        ),
        "qwen3_next": (
            hf.Qwen3NextConfig,
            sizes | delta | experts | {"shared_expert_intermediate_size": 16},
        ),
        "gpt_oss": (
            hf.GptOssConfig,
            sizes | mixed | {"num_local_experts": 4, "num_experts_per_tok": 2},
        ),
        "gemma4": (
            hf.Gemma4TextConfig,
            sizes
            | {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "global_head_dim": 16}
            | {"sliding_window": 4, "layer_types": mixed["layer_types"] * 2}
            | {"vocab_size_per_layer_input": VOCAB, "hidden_size_per_layer_input": 8},
        ),
        "phi3": (
            hf.Phi3Config,
            sizes | {"original_max_position_embeddings": 8, "rope_parameters": longrope},
        ),
        "mistral3": (
            hf.Mistral3Config,
            {
                "text_config": sizes | {"model_type": "mistral"},
                "vision_config": eyes | {"num_hidden_layers": 1, "num_attention_heads": 2},
                "image_token_index": VOCAB - 1,
            },
        ),
        "qwen3_vl": (
            hf.Qwen3VLConfig,
            {
                "text_config": sizes | {"rope_parameters": mrope},
                "vision_config": eyes | {"depth": 1, "num_heads": 2, "out_hidden_size": 32},
            },
        ),
        "llama": (hf.LlamaConfig, sizes | {"attention_dropout": 0.5}),
        "qwen3": (hf.Qwen3Config, sizes),
        "gpt2": (
            hf.GPT2Config,
            shared | {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 4096},
        ),
        "mistral": (hf.MistralConfig, sizes | {"sliding_window": 4}),
        "gemma3": (hf.Gemma3TextConfig, sizes | mixed | {"final_logit_softcapping": 2.0}),
        "gemma2": (hf.Gemma2Config, sizes | mixed | {"attn_logit_softcapping": 0.1}),
        "mamba": (hf.MambaConfig, shared | {"hidden_size": 16, "num_hidden_layers": 2}),
        "lfm2": (hf.Lfm2Config, sizes | {"layer_types": ["conv", "full_attention"]}),
        "rwkv": (hf.RwkvConfig, shared | {"hidden_size": 16, "num_hidden_layers": 2}),
        "bart": (
            hf.BartConfig,
            shared | {"d_model": 32, "decoder_layers": 1, "decoder_ffn_dim": 32},
        ),
        "bloom": (hf.BloomConfig, shared | {"hidden_size": 32, "n_layer": 2, "n_head": 4}),
    }
    config, options = kinds[kind]
    torch.manual_seed(0)
    kind = hf.AutoModelForImageTextToText if "vision_config" in options else hf.AutoModelForCausalLM
    made = kind.from_config(config(**options | changes)).eval()
    for name, parameter in made.named_parameters():
        if name.endswith("A_log"):  # As it is drawn, most heads would forget everything at once.
            parameter.data.fill_(-3)
    return made


def nudge(lm, seed=1, size=0.05):
    """Stands in for training. A new adapter changes nothing, and so would hide mistakes."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in lm.trainable_parameters():
            parameter += size * torch.randn(parameter.shape, generator=generator).to(parameter)
    return lm


def language_model(kind="llama", *, template="smollm2", context=CONTEXT, lora=2, **options):
    lm = LanguageModel(model(kind), tokenizer(template), lora=lora, context=context, **options)
    lm.keep_base()
    return nudge(lm)


def oracle_logits(module, prompt, tokens):
    """One stock forward pass over one sequence."""
    return module(torch.tensor([prompt + tokens]), use_cache=False).logits[0, len(prompt) - 1 : -1]


def oracle(module, prompt, tokens, *, temperature=1.0, banned=()):
    logits = oracle_logits(module, prompt, tokens) / temperature
    mask = torch.zeros(logits.shape[-1])
    mask[list(banned)] = -torch.inf
    return (logits + mask).log_softmax(-1)[range(len(tokens)), list(tokens)]


def gradient(lm, loss=None):
    """The flat gradient, after ``loss`` if one is given. It clears the model's own."""
    if loss is not None:
        loss.backward()
    parameters = lm.trainable_parameters()
    flat = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
    lm.zero_grad()
    return torch.cat([g.flatten() for g in flat])


def assert_same_gradient(found, expected, tolerance=1e-4):
    assert expected.norm() > 0
    assert (found - expected).norm() <= tolerance * expected.norm()


def episode(name, turns, *, calls=False):
    messages = [Message("system", "Be brief."), Message("user", f"task {name}")]
    for turn in range(turns):
        if calls and turn % 2 == 0:
            call = ToolCall("look", f'{{"at":{turn}}}', id="c")
            messages += [
                Message("assistant", "narration", tool_calls=(call,)),
                Message("tool", f"saw {name}{turn}", tool_call_id="c"),
            ]
        else:
            messages += [
                Message("assistant", f"do {name}{turn}"),
                Message("user", f"then {name}{turn}"),
            ]
    return Episode(tuple(messages), id=name, task_id=name)


def policy(lm, *, scorer=None, **sampler):
    sampler = {"num_thoughts": 3, "proposal": "state", "examples": EXAMPLES} | sampler
    return TensorDictSequential(ThoughtSampler(lm, **sampler), ActionScorer(lm, **scorer or {}))
