"""A trained model as a folder that needs nothing of ours, and that servers can serve."""

import shutil
import tempfile
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Literal

import torch
from peft import PeftModel
from transformers.utils import cached_file

from torchrl_actprm._errors import ActPRMError, ActPRMWarning, check_choice
from torchrl_actprm._files import (
    PathLike,
    check_unused,
    keep_stricter_mode,
    locked,
    naming_failures,
)
from torchrl_actprm.data.conversation import Conversation, Episode, Message, ToolCall
from torchrl_actprm.data.formats.canonical import episode_record
from torchrl_actprm.data.values import dumps
from torchrl_actprm.lm import folders, integrity
from torchrl_actprm.lm.chat.encoding import Chat
from torchrl_actprm.lm.chat.forms import TOOL
from torchrl_actprm.lm.model_card import context_differences, model_card

Precision = Literal["fp32", "bf16"]
TemplateChoice = Literal["trained", "stock"]
_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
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
    """
    check_choice("precision", precision, Precision)
    check_choice("template", template, TemplateChoice)
    if adapter_only and not folders.is_adapter(str(source)):
        raise ActPRMError(f"{source} has no adapter, as all its weights were trained")
    check_unused(out)
    target, saved = Path(out).resolve(), folders.read_settings(str(source))
    with locked(out), naming_failures(out):
        check_unused(out)  # Another job may just have filled it.
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=f".{target.name}.") as scratch:
            (new := Path(scratch, "model")).mkdir()
            if adapter_only:
                chat = _write_adapter(Path(source), new)
            else:
                chat = _write_merged(source, new, precision)
            _write_tokenizer(chat, new, template, think)
            base = saved.base or folders.base_of(str(source))
            quantize = saved.quantize if adapter_only else "none"
            folders.write_settings(new, replace(saved, base=base, quantize=quantize))
            differences = context_differences(chat, think=think, stock=template == "stock")
            under = folders.base_of(str(source)) if adapter_only else base
            card = model_card(
                str(out), under, think=think, adapter=adapter_only, differences=differences
            )
            (new / "README.md").write_text(card, encoding="utf-8")
            keep_stricter_mode(target, new)
            new.replace(target)
    for difference in differences:
        warnings.warn(difference, ActPRMWarning, stacklevel=2)


def _write_adapter(source: Path, folder: Path) -> Chat:
    chat = folders.load_chat(str(source))
    for name in _ADAPTER_FILES:
        shutil.copyfile(source / name, folder / name)
    return chat


def _write_merged(source: PathLike, folder: Path, precision: Precision) -> Chat:
    saved, source = folders.read_settings(str(source)), str(source)
    model, tokenizer = folders.load(source, torch.float32, torch.device("cpu"), saved.quantize)
    if saved.quantize != "none":  # The adapter was trained on these rounded weights.
        model = model.dequantize()
    if folders.is_adapter(source):
        with integrity.loading_adapter(source):
            model = PeftModel.from_pretrained(model, source).merge_and_unload()
    ends = model.generation_config.eos_token_id
    chat = Chat(
        tokenizer,
        saved.context,
        max_tokens=folders.context_limit(model.config),
        end_tokens=[ends] if isinstance(ends, int) else ends or (),
        forms_version=saved.forms_version,
    )
    model.generation_config.eos_token_id = chat.end_tokens
    model.to(torch.bfloat16 if precision == "bf16" else torch.float32).save_pretrained(folder)
    if model.config.get_text_config() is not model.config:  # It can read images or sound too.
        for name in _PROCESSOR_FILES:
            origin = saved.base or folders.base_of(source)
            if found := cached_file(origin, name, _raise_exceptions_for_missing_entries=False):
                shutil.copyfile(found, folder / name)
    return chat


def _write_tokenizer(chat: Chat, folder: Path, template: TemplateChoice, think: bool) -> None:
    tokenizer, stock = chat.tokenizer, chat.stock_template
    tokenizer.chat_template = stock if template == "stock" else _checked_template(chat, think)
    tokenizer.response_template = chat.response_template()
    tokenizer.save_pretrained(folder)
