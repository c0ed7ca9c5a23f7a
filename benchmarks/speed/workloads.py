"""What is run: the episodes, and a model of Qwen3-4B's shape that needs no download."""

import itertools
import random
import string
from argparse import Namespace
from dataclasses import replace
from typing import Any

from torchrl_actprm.data import Episode, Message, read_logs

RANDOM_MODEL = "qwen3-4b-shape"
SHAPES = {  # As the models' published configs give them.
    RANDOM_MODEL: {"hidden_size": 2560, "intermediate_size": 9728, "tie_word_embeddings": True},
    "qwen3-8b-shape": {"hidden_size": 4096, "intermediate_size": 12288},
}
THOUGHT_TOKENS = 24
OBSERVATION_TOKENS = 50
ACTION_TOKENS = 16
TURNS = {"short": 3, "long": 8, "real": 3, "agent": 20}
# Each is one token for the usual tokenizers.
_TEXT = "the a red blue box door key left right open take put on in near and then go see table"
_CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def real_episode(options: Namespace) -> Episode:
    """The first turns of a logged episode."""
    episode = read_logs(options.logs)[options.episode]
    last = episode.step_indices[: options.turns][-1]
    return replace(episode, messages=episode.messages[: last + 1])


def made_up_episode(options: Namespace) -> Episode:
    """The template's own tokens come on top of the sizes, but for the action's end token."""
    rng = random.Random(0)

    def words(count: int) -> str:
        return " ".join(["the", *rng.choices(_TEXT.split(), k=count - 1)])

    messages = [Message("system", words(options.prompt_tokens))]
    for _ in range(options.turns):
        messages.append(Message("user", words(OBSERVATION_TOKENS)))
        messages.append(Message("assistant", words(ACTION_TOKENS - 1)))
    return Episode(tuple(messages))


def word_tokenizer(text: str, size: int) -> Any:
    """One token for each word of ``text``, and made-up words for the rest of the vocabulary."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False)
    known = [piece for piece, _ in splitter.pre_tokenize_str(text)]
    fillers = ("Ġ" + "".join(word) for word in itertools.product(string.ascii_lowercase, repeat=4))
    special = ["<|im_end|>", "<|im_start|>"]
    words = list(dict.fromkeys(["?", *special, *sorted(splitter.alphabet()), *known, *fillers]))
    backend = Tokenizer(models.WordLevel({w: i for i, w in enumerate(words[:size])}, "?"))
    backend.pre_tokenizer, backend.decoder = splitter, decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=special[0], pad_token=special[0], chat_template=_CHATML
    )
    tokenizer.add_tokens(special[1:], special_tokens=True)
    return tokenizer


def shape_config(name: str, layers: int | None = None) -> Any:
    from transformers import Qwen3Config

    return Qwen3Config(
        vocab_size=151_936,
        num_hidden_layers=36 if layers is None else layers,
        num_attention_heads=32,
        num_key_value_heads=8,
        head_dim=128,
        max_position_embeddings=40_960,
        **SHAPES[name],
    )


def save_random_model(options: Namespace) -> None:
    """Write a model of Qwen3-4B's shape, with random weights, to the folder ``model``."""
    import torch
    from transformers import AutoModelForCausalLM

    config = shape_config(RANDOM_MODEL)
    torch.manual_seed(0)
    folder = options.model
    with torch.device(options.device):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    text = f"system\nuser\nassistant\nThought: Action: {_TEXT}"
    if options.workload == "real":
        text += " ".join(message.content or "" for message in real_episode(options).messages)
    word_tokenizer(text, config.vocab_size).save_pretrained(folder)
