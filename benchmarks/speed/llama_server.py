"""llama.cpp's server, with a slot a thought and its prompt cache. It has no adapter."""

import sys
import tempfile
from argparse import Namespace
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from speed.common import Result, timed
from speed.workloads import THOUGHT_TOKENS

sys.path.append(str(Path(__file__).parents[2] / "test"))  # For its way to write GGUF.

import real_servers


def sample(options: Namespace, ours: Result) -> Result:
    """Only the thoughts, as the server cannot score. The model must be a SmolLM2."""
    result, count = dict[str, float](), options.thoughts
    with tempfile.TemporaryDirectory() as name:
        AutoModelForCausalLM.from_pretrained(options.model).save_pretrained(folder := Path(name))
        AutoTokenizer.from_pretrained(options.model).save_pretrained(folder)
        model = real_servers.write_gguf(
            folder, folder / "m.gguf", pre_tokenizer="smollm", half=options.llama_bits == 16
        )
        context = count * (ours["longest_prompt"] + 256)
        flags = "--threads", torch.get_num_threads(), "--parallel", count, "--ctx-size", context
        with real_servers.llama_server(model, *flags) as url:
            for step in ours["steps"]:
                with timed(result, "drawing"):
                    replies = real_servers.post(
                        f"{url}/completion",
                        prompt=step["proposal"] + step["opening"],
                        n_cmpl=count,
                        n_predict=THOUGHT_TOKENS,
                        ignore_eos=True,
                        cache_prompt=True,
                    )
                if [reply["tokens_predicted"] for reply in replies] != [THOUGHT_TOKENS] * count:
                    raise SystemExit("llama-server drew another number of tokens")
    return result
