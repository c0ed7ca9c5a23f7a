"""An exported model's ``README.md``: how to serve it, and how serving differs from training."""

import shlex
from collections.abc import Sequence

import yaml

from torchrl_actprm.lm.chat.encoding import Chat

GGUF_FILE = "model.gguf"
_CARD = """---
{header}---

# An agent trained with torchrl_actprm

This is {what}. {acting}

## Serving

Run the commands in the directory that holds this folder.

{commands}

Send OpenAI-style chat requests to `http://localhost:8000/v1`, with `tools` if the agent has any.
Give a `temperature`, since each server has its own default.
{differences}"""
_WHOLE = """With transformers (`pip install "transformers[serving]"`):

```sh
transformers serve {folder} --port 8000
```

With llama.cpp:

```sh
{convert}llama-server -m {folder}/{file} --port 8000
```"""
_CONVERT = (
    "python convert_hf_to_gguf.py {folder} --outfile {folder}/{file}  # From its repository.\n"
)
_THINKS = """It thinks before each action. `transformers serve`, llama.cpp and SGLang return the
thought as `reasoning_content`, and vLLM and Ollama as `reasoning`."""
_ADAPTER = """With vLLM. This follows its documentation, and has not been run:

```sh
vllm serve {base} --enable-lora --lora-modules agent={folder} \\
    --chat-template {folder}/chat_template.jinja --port 8000
```

Add the tool and reasoning parsers of the base model's family. In Python,
`peft.AutoPeftModelForCausalLM.from_pretrained` loads this folder. If the base model has another
name or path on your machine, set `base_model_name_or_path` in `adapter_config.json`."""


def context_differences(chat: Chat, *, think: bool, stock: bool) -> list[str]:
    """The ways in which a server may show the model another context than training did."""
    context, forms, found = chat.context, chat.forms, []
    remembers = think and context.keep_thoughts and context.history != 0
    if context.max_tokens is not None:
        found.append(
            f"training dropped old turns to stay within {context.max_tokens} tokens, and a server "
            "will not"
        )
    if think and chat.quoting:
        found.append(
            "its thoughts could only be quotes of the context, and on a server it can misquote; "
            "actprm eval --no-quoting measures what that costs"
        )
    if remembers and stock and not (forms["native_thoughts"] and forms["keeps_thoughts"]):
        found.append(
            "training kept past thoughts in the context, and the stock template drops some"
        )
    elif remembers:
        found.append(
            "training kept past thoughts in the context, so a client must send each reply's "
            "thought back, which transformers serve removes"
        )
    if stock and (context.history is not None or context.observations is not None):
        found.append("training hid old turns or observations, and the stock template shows them")
    if stock and not forms["native_tools"]:
        found.append("the stock template does not show tools and calls as training did")
    if stock and think and not forms["native_thoughts"]:
        found.append("the stock template knows no thoughts, so llama-server shows them as content")
    if stock and "strftime_now" in chat.stock_template:
        found.append("the stock template may print the day's date, which was fixed in training")
    return found


def model_card(
    folder: str,
    *,
    hub_name: str,
    adapter_base: str | None,
    think: bool,
    differences: Sequence[str],
    gguf: bool,
) -> str:
    """The card's Markdown.

    Args:
        folder: the name of the export's folder.
        hub_name: of the model from which training began, or empty if that was a local one.
        adapter_base: what an adapter is to be put on, or ``None`` for merged weights.
        think: whether the agent thinks.
        differences: how serving differs from training.
        gguf: whether the folder has a GGUF file.
    """
    header = {"library_name": "transformers", "tags": ["act-prm"]}
    if hub_name:
        header["base_model"] = hub_name
    what = f"`{hub_name}`, fine-tuned" if hub_name else "a fine-tuned model"
    places = {"folder": shlex.quote(folder), "file": GGUF_FILE}
    commands = _WHOLE.format(convert="" if gguf else _CONVERT.format(**places), **places)
    if adapter_base is not None:
        header["library_name"], what = "peft", f"a LoRA adapter for `{adapter_base}`"
        commands = _ADAPTER.format(folder=shlex.quote(folder), base=shlex.quote(adapter_base))
    listed = "".join(f"- {each[0].upper()}{each[1:]}.\n" for each in differences)
    return _CARD.format(
        header=yaml.safe_dump(header),
        what=what,
        acting=_THINKS if think else "It acts without thinking.",
        commands=commands,
        differences=f"\n## How serving differs from training\n\n{listed}" if listed else "",
    )
