"""Records what a release stores and offers, for ``test_released.py``.

Run it with that release's code, in an empty folder:

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE python test/released/record.py test/released/COMMIT

It writes ``COMMIT.tar.xz``, with stopped runs of a tiny random model and the weights that the
release reaches from them, and ``COMMIT.json``, with its names, parameters, defaults and flags.
"""

import dataclasses
import importlib
import inspect
import json
import os
import shutil
import signal
import sys
import tarfile
from pathlib import Path

import pytest
import typer

PLACEHOLDER = "@FOLDER@"
_MODEL = "--model model --thought-tokens 4 --action-tokens 6"
_RUN = f"{_MODEL} --lora-rank 2 --updates 4 --learning-rate 0.02 --eval-every 2 --save-every 1"
_LOGS = f"{_RUN} --num-envs 2 --steps-per-update 4 --eval-steps 2"
_RL = f"{_RUN} --num-envs 2 --turns-per-update 4 --eval-episodes 1 --max-turns 3 --history 0"
_TAUGHT = f"{_LOGS} --preset taught --teacher teacher --num-thoughts 2 --examples mine.jsonl"
# 197c9c5 has no teacher. Each of these stops in another phase.
TAUGHT = dict.fromkeys(("labelling", "distilling", "self-training"), f"train logs.jsonl {_TAUGHT}")
TAUGHT["taught-compare"] = f"compare logs.jsonl {_TAUGHT} --seeds 1 --arms action-only,actprm"
COMMANDS = {
    "bandit": f"train logs.jsonl {_LOGS} --num-thoughts 2 --proposal curriculum",
    "rollouts": f"train logs.jsonl {_LOGS} --num-thoughts 2 --mode rollouts --proposal state",
    "sft": f"sft logs.jsonl {_LOGS}",
    "gae": f"rl babyai:GoToObj {_RL} --entropy-coeff 0.1",
    "group": f"rl babyai:GoToObj {_RL} --entropy-coeff 0.1 --estimator group --group-size 2",
    "compare": f"compare logs.jsonl {_LOGS} --num-thoughts 2 --seeds 1 --arms action-only,actprm",
    "relabel.jsonl": f"relabel logs.jsonl {_MODEL} --num-thoughts 2 --num-envs 1",
}
_PACKAGES = "data lm worlds envs modules objectives collectors trainers comparison report cli"
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def _parameters(function):
    """Each parameter's name, with its kind and its default."""
    return {
        p.name: [p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
        if p.name not in ("self", "cls")
    }


def _keywords(settings):
    """Those of settings that nest. The first use of a name is that of the default choices."""
    options = reversed(list(settings.all_options()))
    return {each.name: ["KEYWORD_ONLY", repr(each.field.default)] for each in options}


def _members(cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("torchrl_actprm")]
    names = {name for base in ours for name in vars(base) if not name.startswith("_")}
    names |= (
        {field.name for field in dataclasses.fields(cls)}
        if dataclasses.is_dataclass(cls)
        else set()
    )
    for name in sorted(names | {"__init__"}):
        member = getattr(cls, name, None)
        is_function = inspect.isfunction(member) or inspect.ismethod(member)
        if name == "__init__" and hasattr(cls, "all_options"):
            yield name, _keywords(cls)
        else:
            yield name, _parameters(member) if is_function else {}


def interface():
    """The parameters of every exported name and public member, and the flags of every command."""
    found = {}
    for package in _PACKAGES.split():
        module = importlib.import_module(f"torchrl_actprm.{package}")
        for name in module.__all__:
            if inspect.isclass(value := getattr(module, name)):
                found |= {f"{package}.{name}.{member}": p for member, p in _members(value)}
            else:
                found[f"{package}.{name}"] = _parameters(value)
    for name in ("train_actprm", "train_sft", "train_rl"):  # They pass their keywords on.
        passed = found.get("trainers.run_recipe", {}).items()
        found[f"trainers.{name}"] |= {k: v for k, v in passed if v[1] and k != "env"}
    app = importlib.import_module("torchrl_actprm.cli.app").app
    for name, command in typer.main.get_command(app).commands.items():
        found[f"actprm {name}"] = {
            flag: [p.param_type_name, None if p.required else repr(p.default)]
            for p in command.params
            for flag in (*p.opts, *p.secondary_opts)
        }
    return found


def move_paths(folder, old, new):
    """Runs name their base model by its whole path."""
    for path in folder.rglob("*"):
        if path.suffix in (".json", ".progress") and old in (text := path.read_text()):
            path.write_text(text.replace(old, new))


def _actprm(line):
    from torchrl_actprm.cli import main

    with pytest.raises(SystemExit) as ended:
        main(line.split())
    return ended.value.code


def _write_inputs():
    sys.path.insert(0, str(Path(__file__).parents[1]))
    import tiny
    from torchrl_actprm.data import write_logs

    tiny.model("llama", hidden_size=16, num_hidden_layers=1).save_pretrained("model")
    tokenizer = tiny.tokenizer(None)
    tokenizer.chat_template = _TEMPLATE
    tokenizer.save_pretrained("model")
    tiny.model("llama", hidden_size=16, num_hidden_layers=2).save_pretrained("teacher")
    tokenizer.save_pretrained("teacher")
    example = {"observation": "dark", "thought": "a key", "action": "lamp"}
    Path("mine.jsonl").write_text(json.dumps(example))
    lengths = dict(zip("abcdefg", [3, 5, 2, 4, 3, 5, 3], strict=True))
    write_logs([tiny.episode(name, turns) for name, turns in lengths.items()], "logs.jsonl")


def _stop_halfway(name, command):
    from torchrl_actprm.data.resumable import ResumableFile
    from torchrl_actprm.trainers import Run

    log, add = Run.log, ResumableFile.add

    def logging(run, group, metrics, update):
        log(run, group, metrics, update)
        last = 3 if name == "self-training" else 1
        if (group, update) == ("train", last) and "action-only" not in run.folder.parts:
            os.kill(os.getpid(), signal.SIGINT)

    def adding(file, lines):
        add(file, lines)
        if file.done == 3 and name in ("relabel.jsonl", "labelling"):
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Run, "log", logging)
        patch.setattr(ResumableFile, "add", adding)
        assert _actprm(f"{command} --out {name}") == 130


def main(stem):
    stem, here = Path(stem).resolve(), Path.cwd()
    lines = (f"{json.dumps(k)}: {json.dumps(v)}" for k, v in sorted(interface().items()))
    stem.with_suffix(".json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    _write_inputs()
    commands = COMMANDS | ({} if stem.name == "197c9c5" else TAUGHT)
    for name, command in commands.items():
        _stop_halfway(name, command)
    kept = shutil.copytree(
        here, here.with_name(f"{here.name}-kept"), ignore=lambda *_: ["README.md"]
    )
    for name, command in commands.items():
        assert _actprm(f"{command} --out {name} --resume") == 0
    for path in [Path("relabel.jsonl"), *Path().glob("**/final/*.safetensors")]:
        (target := kept / "reached" / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, target)
    move_paths(kept, str(here), PLACEHOLDER)
    with tarfile.open(stem.with_suffix(".tar.xz"), "w:xz") as archive:
        archive.add(kept, ".")


if __name__ == "__main__":
    main(sys.argv[1])
