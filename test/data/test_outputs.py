"""Outputs that two jobs name, writes that fail, damaged files, and steps that cannot fit."""

import gzip
import json
import os
import resource
import shutil
import signal
import stat
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tiny
from torchrl_actprm import ActPRMError
from torchrl_actprm.cli import logs as log_commands
from torchrl_actprm.data import (
    Context,
    Conversation,
    Episode,
    Message,
    read_examples,
    read_logs,
    write_logs,
)
from torchrl_actprm.data.resumable import ResumableFile
from torchrl_actprm.lm import Chat
from torchrl_actprm.lm.chat.fitting import FitCheck

LOGS = [replace(tiny.episode(name, 2), id=name) for name in "abc"]
SMALL = "--thought-tokens 2 --action-tokens 4"
SHORT = f"{SMALL} --steps-per-update 2 --eval-steps 2"
HOLDER = """
import sys
from torchrl_actprm._files import locked
with locked("out"):
    print(flush=True)
    sys.stdin.read()
"""


def names():
    return sorted(path.name for path in Path().iterdir())


@pytest.fixture
def logs(actprm):
    write_logs(LOGS, "logs")


def test_an_output_has_one_writer_until_it_dies(actprm, logs, model_folder):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDER], **pipes) as holder:
        holder.stdout.readline()
        for line in (
            "convert logs",
            f"relabel logs --model {model_folder} --resume",
            "collect babyai:GoToObj",
        ):
            assert "another job is writing out" in actprm(f"{line} --out out", status=2)
        holder.kill()
    Path(".out.123.partial").write_text("left by a killed job")
    actprm("convert logs --out out")
    assert names() == ["logs", "out"]


def test_overwriting_keeps_the_mode_and_the_link(actprm, logs):
    def resumably():
        (file := ResumableFile("link", resume=False, overwrite=True)).begin({})
        file.add([Path("logs").read_text()], [])
        file.finish()

    Path("link").symlink_to("private")
    for write in (lambda: actprm("convert logs --out link --overwrite"), resumably):
        Path("private").write_text("old")
        Path("private").chmod(0o600)
        write()
        assert (Path("link").is_symlink(), read_logs("private")) == (True, LOGS)
        assert stat.S_IMODE(Path("private").stat().st_mode) == 0o600
    assert names() == ["link", "logs", "private"]


def test_sigterm_leaves_no_partial_file(actprm, logs, monkeypatch):
    def killed(reader, **_):
        yield from reader
        os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.setattr(log_commands.reading, "wanted", killed)
    usual = signal.signal(signal.SIGTERM, signal.SIG_DFL)
    try:
        actprm("convert logs --out out", status=143)
    finally:
        signal.signal(signal.SIGTERM, usual)
    assert names() == ["logs"]


def test_a_cut_file_is_not_one_skipped_record(actprm, logs):
    Path("cut").write_bytes(
        gzip.compress(Path("logs").read_bytes() * 900, compresslevel=0)[:90_000]
    )
    said = actprm("convert cut --out out --skip-bad")
    assert "an unknown number is lost" in said
    assert "skipped" not in said + actprm.err


@pytest.mark.slow
def test_relabel_resumes_only_its_own_work(actprm, logs, model_folder, monkeypatch):
    shutil.copytree(model_folder, "model")
    line = (
        f"relabel logs --model model {SMALL} --num-thoughts 1 --max-episodes 1 --resume --out out"
    )
    Path("out.progress").write_text("my notes")
    assert "out.progress" in actprm(f"{line} --overwrite", status=2)
    assert Path("out.progress").read_text() == "my notes"
    Path("out.progress").unlink()
    with monkeypatch.context() as patch:
        patch.setattr(ResumableFile, "finish", lambda file: None)
        actprm(line)
    with torch.no_grad():
        (changed := tiny.model("llama")).lm_head.weight[-1, -1] += 1
    changed.save_pretrained("model")
    assert "other weights" in actprm(line, status=2)
    shutil.copytree(model_folder, "model", dirs_exist_ok=True)
    assert "Wrote 1" in actprm(line)


def test_relabel_resumes_only_with_the_same_quantization(actprm, logs, model_folder, monkeypatch):
    pytest.importorskip("bitsandbytes")
    line = f"relabel logs --model {model_folder} {SMALL} --num-thoughts 1 --resume --out out"
    monkeypatch.setattr(ResumableFile, "finish", lambda file: None)
    actprm(line)
    assert "other quantize" in actprm(f"{line} --quantize int8", status=2)


@contextmanager
def files_of_at_most(size):
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


@pytest.mark.slow
def test_damaged_files_and_failed_writes_are_named(actprm, logs, model_folder):
    actprm(f"sft logs --model {model_folder} {SHORT} --updates 1 --out run")
    config = json.loads(Path("run/best/adapter_config.json").read_text())
    record = json.loads(Path("run/run.json").read_text())
    metrics = next(Path("run/metrics").rglob("*.csv"))
    export, relabel = "export run --out model", "relabel logs --from run --out out"
    for path, content, line in [
        ("run/best/adapter_model.safetensors", "cut", export),
        ("run/best/adapter_config.json", "{", export),
        ("run/best/adapter_config.json", "{}", "inspect logs --from run"),
        ("run/best/adapter_config.json", json.dumps(config | {"r": 3}), export),
        ("run/best/actprm.json", '{"format_version": 1}', export),
        (metrics, "1,x\n", "report run"),
        ("run/run.json", '{"format_version": 1}', "report run"),
        ("run/run.json", json.dumps(record | {"model": None}), "sft logs --out run --resume"),
        ("run/run.json", json.dumps(record | {"settings": {"no": 1}}), relabel),
    ]:
        whole = Path(path).read_bytes()
        Path(path).write_text(content)
        assert str(path) in actprm(line, status=2).splitlines()[-1]
        Path(path).write_bytes(whole)
    write_logs([replace(LOGS[0], extra=json.dumps({"long": "x" * 30_000}))], "long")
    with files_of_at_most(20_000):
        assert "cannot write model" in actprm(export, status=2)
        assert "cannot write out" in actprm("convert long --out out", status=2)
        assert "cannot write out.partial" in actprm(relabel.replace("logs", "long"), status=2)
    assert names() == ["logs", "long", "out.partial", "out.progress", "run"]


@pytest.mark.parametrize("seed", [2**64, 10**400], ids=["64 bits", "no float"])
def test_a_huge_seed(actprm, logs, seed):
    assert "seed must be less than" in actprm(f"sft logs --out run --seed {seed}", status=2)


@pytest.mark.parametrize("command", ["train --num-thoughts 2 --updates 6", "sft --updates 2"])
def test_a_run_that_diverged_says_so(actprm, logs, model_folder, command):
    line = f"{command} logs --model {model_folder} {SHORT} --learning-rate 1e30 --out run"
    said = actprm(line, status=2)
    assert "diverged by update" in said
    assert "--resume" not in said


@pytest.mark.slow
@pytest.mark.parametrize("role", ["system", "assistant"])
def test_a_step_that_cannot_fit_is_named_first_and_can_be_skipped(actprm, model_folder, role):
    """The long action fits a state prompt, and not one that shows the worked examples too."""
    limit = tiny.language_model().chat.max_tokens
    long = Message(role, "x" * (limit if role == "system" else limit - 500))
    last = (long, Message("assistant", "go"))[: 1 + (role == "system")]
    episode = replace(LOGS[0], id="z", messages=(*LOGS[0].messages[:-1], *last))
    write_logs([*LOGS, episode], "logs")
    model = f"logs --model {model_folder}"
    lines = [
        f"relabel {model} {SMALL} --num-thoughts 1 --out out",
        f"train {model} {SHORT} --mode bandit --num-thoughts 2 --updates 1 --out run",
    ]
    for line in (f"inspect {model}", *lines):
        assert f"episode 'z', whose message {len(episode.messages)} " in actprm(line, status=2)
    for line in lines:
        actprm(f"{line} --skip-bad")
        assert "skipped 1 steps that cannot fit" in actprm.err
    assert read_logs("out")[-1].step_indices == episode.step_indices[:-1]


@pytest.mark.slow
@settings(max_examples=40)
@given(
    st.lists(
        st.tuples(st.sampled_from(["system", "user", "assistant"]), st.sampled_from([1, 200, 900])),
        max_size=6,
    ),
    st.integers(500, 2500),
)
def test_the_unfit_steps_are_those_whose_prompts_fail(shape, limit):
    chat = Chat(tiny.tokenizer(), Context(thought_tokens=8, action_tokens=8), max_tokens=limit)
    shape = [("user", 200), *shape, ("assistant", 1)]
    episode, examples = Episode(tuple(Message(r, "x" * n) for r, n in shape)), read_examples()[:1]

    def fails(index):
        state, action = Conversation(episode.messages[:index]), episode.messages[index]
        try:
            chat.prompt(state, action_length=len(chat.action_tokens(action)))
            chat.hindsight_prompt(state, action, examples)
        except ActPRMError:
            return True
        return False

    found = FitCheck(chat, examples=examples).unfit(episode, episode.step_indices, 1)
    assert [step.index for step in found] == list(filter(fails, episode.step_indices))


@pytest.mark.parametrize(
    ("tools", "thought", "cause"),
    [(200, 8, "200 tools.*fewer tools"), (0, 999, "--thought-tokens")],
)
def test_a_prompt_that_cannot_fit_names_its_cause(tools, thought, cause):
    chat = Chat(tiny.tokenizer(), Context(thought_tokens=thought), max_tokens=1000)
    schemas = ('{"type": "function", "function": {"name": "look"}}',) * tools
    with pytest.raises(ActPRMError, match=cause):
        chat.prompt(Conversation((Message("user", "Hi"),), tools=schemas))


def test_a_learning_rate_that_would_overflow_is_refused(actprm, logs):
    assert "learning_rate must be at most" in actprm(
        "sft logs --out run --learning-rate 1e39", status=2
    )
