"""A trained model as a folder that needs nothing of ours, and that servers can serve."""

import shutil
import subprocess
import sys
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Literal

import torch
from peft import PeftConfig
from transformers.utils import cached_file

from torchrl_actprm._errors import ActPRMError, ActPRMWarning, check_choice
from torchrl_actprm._files import PathLike, check_unused, locked, write_folder
from torchrl_actprm.data.conversation import Conversation, Episode, Message, ToolCall
from torchrl_actprm.data.formats.canonical import episode_record
from torchrl_actprm.data.values import dumps
from torchrl_actprm.lm import adapters, bases, folders, integrity
from torchrl_actprm.lm.chat.encoding import Chat
from torchrl_actprm.lm.chat.forms import TOOL
from torchrl_actprm.lm.model_card import GGUF_FILE, context_differences, model_card

Precision = Literal["fp32", "bf16"]
TemplateChoice = Literal["trained", "stock"]
_ADAPTER_WEIGHTS = "adapter_model.safetensors"
_CONVERTER = "convert_hf_to_gguf.py"
_PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
)
_TRIAL = Episode(
    (
        Message("system", "Be brief."),
        Message("user", "Look."),
        Message("assistant", thought="I will.", tool_calls=(ToolCall("look", '{"at": 1}'),)),
        Message("tool", "A door."),
    ),
    tools=(dumps(TOOL),),
)


def _checked_template(chat: Chat, think: bool) -> str:
    template, record = chat.portable_template(think=think), episode_record(_TRIAL)
    record["messages"][2]["tool_calls"][0]["function"]["arguments"] = {"at": 1}  # As servers do.
    found = chat.tokenizer.apply_chat_template(
        record["messages"],
        tools=record["tools"],
        chat_template=template,
        add_generation_prompt=True,
        tokenize=False,
    )
    if found != chat.whole_text(Conversation(_TRIAL.messages, tools=_TRIAL.tools)):
        raise ActPRMError(
            "the model's chat template renders differently once it is wrapped; export it with "
            "--template stock"
        )
    return template


def export_model(
    source: PathLike,
    out: PathLike,
    *,
    precision: Precision = "fp32",
    template: TemplateChoice = "trained",
    adapter_only: bool = False,
    think: bool = True,
    gguf: bool = False,
) -> None:
    """Write a model that servers load, with what they need to prompt it and parse its replies.

    It warns of each way in which a server may show the model another context than training did.

    Args:
        source: a model's folder, such as a run's ``best``.
        out: a new or empty folder.
        precision: of the weights written. An adapter is merged in fp32, on the CPU.
        template: the chat template to ship: one that gives the prompts of training, or the
            ``"stock"`` one that the model came with.
        adapter_only: write the adapter, and no merged weights.
        think: whether the model was trained to think, so that a server should let it.
        gguf: also write ``model.gguf``, with llama.cpp's ``convert_hf_to_gguf.py`` from ``PATH``.

    Examples:
        >>> from torchrl_actprm.lm import export_model
        >>> export_model("runs/shop/best", "shop-agent", precision="bf16")  # doctest: +SKIP
    """
    check_choice("precision", precision, Precision)
    check_choice("template", template, TemplateChoice)
    if adapter_only and not integrity.is_adapter(source):
        raise ActPRMError(f"{source} has no adapter, as all its weights were trained")
    if gguf and adapter_only:
        raise ActPRMError("a GGUF file needs merged weights; leave out --adapter-only")
    converter = _find_converter() if gguf else None
    check_unused(out)
    source, name = str(source), Path(out).resolve().name
    saved = folders.read_settings(source)
    if saved.base_fingerprint:
        bases.checked_base(source, saved.base_fingerprint)
    # An export is passed on, so it names no path on this machine.
    origin = saved.base or bases.base_of(source)
    hub_name = "" if Path(origin).is_absolute() else origin
    with locked(out):
        check_unused(out)  # Another job may just have filled it.
        with write_folder(out, private=False) as new:
            if adapter_only:
                chat, base = folders.load_chat(source), _write_adapter(source, new, name)
            else:
                chat, base = _write_merged(source, saved, new, precision), None
                saved = replace(saved, quantize="none", base_fingerprint="")
            folders.write_settings(new, replace(saved, base=hub_name))
            _write_tokenizer(chat, new, template, think)
            differences = context_differences(chat, think=think, stock=template == "stock")
            card = model_card(
                name,
                hub_name=hub_name,
                adapter_base=base,
                think=think,
                differences=differences,
                gguf=gguf,
            )
            (new / "README.md").write_text(card, encoding="utf-8")
            if converter is not None:
                _write_gguf(converter, new, name, precision)
    for difference in differences:
        warnings.warn(difference, ActPRMWarning, stacklevel=2)


def _find_converter() -> str:
    """llama.cpp's own script, which knows every architecture and tokenizer that it can serve."""
    if (found := shutil.which(_CONVERTER)) is None:
        raise ActPRMError(
            f"--gguf needs llama.cpp's {_CONVERTER}; clone https://github.com/ggml-org/llama.cpp, "
            "put that folder on PATH, and run: pip install sentencepiece"
        )
    return found


def _write_gguf(converter: str, folder: Path, name: str, precision: Precision) -> None:
    kind = "bf16" if precision == "bf16" else "f32"
    flags = ["--outfile", str(folder / GGUF_FILE), "--outtype", kind, f"--model-name={name}"]
    command = [sys.executable, converter, str(folder), *flags]
    ran = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if ran.returncode != 0:
        cause = ran.stderr.strip().rpartition("\n")[2]
        raise ActPRMError(f"{converter} failed, so nothing was exported: {cause}")


def _write_adapter(source: str, folder: Path, name: str) -> str:
    """Returns the name under which the adapter, once it is in ``name``, looks for its base."""
    shutil.copyfile(Path(source, _ADAPTER_WEIGHTS), folder / _ADAPTER_WEIGHTS)
    config, base = PeftConfig.from_pretrained(source), bases.base_of(source)
    if Path(base).name == bases.KEPT_BASE:
        bases.link_model(base, folder / bases.KEPT_BASE)
        (folder / bases.KEPT_BASE / folders.SETTINGS_FILE).unlink(missing_ok=True)
        base = f"{name}/{bases.KEPT_BASE}"
    config.base_model_name_or_path = base = Path(base).name if Path(base).is_absolute() else base
    config.save_pretrained(str(folder))
    return base


def _write_merged(
    source: str, saved: folders.ModelMetadata, folder: Path, precision: Precision
) -> Chat:
    model, tokenizer = folders.load(source, torch.float32, torch.device("cpu"), saved.quantize)
    if saved.quantize != "none":  # The adapter was trained on these rounded weights.
        model = model.dequantize()
    if integrity.is_adapter(source):
        model = adapters.merge(model, source)
    chat = folders.chat_of(model, tokenizer, saved.context, forms_version=saved.forms_version)
    chat.quoting = saved.quoting
    model.generation_config.eos_token_id = chat.end_tokens
    model.to(torch.bfloat16 if precision == "bf16" else torch.float32).save_pretrained(folder)
    if model.config.get_text_config() is not model.config:  # It can read images or sound too.
        origin = saved.base or bases.base_of(source)
        for name in _PROCESSOR_FILES:
            if found := cached_file(origin, name, _raise_exceptions_for_missing_entries=False):
                shutil.copyfile(found, folder / name)
    return chat


def _write_tokenizer(chat: Chat, folder: Path, template: TemplateChoice, think: bool) -> None:
    tokenizer, stock = chat.tokenizer, chat.stock_template
    tokenizer.chat_template = stock if template == "stock" else _checked_template(chat, think)
    tokenizer.response_template = chat.response_template()
    tokenizer.save_pretrained(folder)
