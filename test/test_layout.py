"""The package's layers and exports, and the docs that describe them."""

import ast
import importlib
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

import small_runs
import tiny
from torchrl_actprm.envs import make_env
from torchrl_actprm.lm import LanguageModel
from torchrl_actprm.modules import Agent
from torchrl_actprm.trainers import Run, evaluate

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "torchrl_actprm"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def table(page, heading):
    """The names in code type in each row, by the first of them."""
    text = (ROOT / "docs" / page).read_text().partition(f"## {heading}\n")[2].partition("\n## ")[0]
    rows = (re.findall(r"`(\w+)`", line) for line in text.splitlines() if line.startswith("| `"))
    return {first: rest for first, *rest in rows}


def imports(layer):
    found = set()
    for path in [*PACKAGE.glob(f"{layer}.py"), *(PACKAGE / layer).rglob("*.py")]:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                lead = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                names = (
                    f"{lead}{each.name}".removeprefix("torchrl_actprm.") for each in node.names
                )
                found.update(name.partition(".")[0] for name in names)
    return found


def test_imports_point_one_way():
    layers = list(table("architecture.md", "Layers"))
    assert set(layers) == {path.stem for path in PACKAGE.glob("[a-z]*")} - {"py"}
    for place, layer in enumerate(layers):
        barred = set(layers[place + 1 :]) | ({"transformers", "peft"} if layer != "lm" else set())
        barred |= {"torch", "torchrl", "tensordict"} if place < layers.index("lm") else set()
        barred |= {"lm"} if layer == "envs" else set()
        assert not imports(layer) & barred, layer


def test_the_api_page_lists_what_is_exported():
    listed = table("api.md", "Exports")
    exporting = (path for path in PACKAGE.rglob("__init__.py") if "\n__all__" in path.read_text())
    assert set(listed) == {path.parent.name for path in exporting} - {"settings"}
    for name, names in listed.items():
        module = importlib.import_module(".".join(dict.fromkeys(["torchrl_actprm", name])))
        assert sorted(names) == sorted(module.__all__)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]


def test_the_readmes_example(tmp_path, monkeypatch, capsys):
    code, *_ = re.findall(r"```python\n(.*?)```", PAGES[0].read_text(), re.DOTALL)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(LanguageModel, "from_pretrained", lambda *_, **__: tiny.language_model())
    exec(re.sub(r"(max_episodes|max_turns)=\d+", r"\1=2", code), names := {})
    again = make_env("babyai:GoToObj", split="test", max_episodes=2, max_turns=2)
    played = evaluate(again, Agent(names["lm"], temperature=0.7))
    assert (names["test"].exhausted, played.episodes) == (True, 2)
    assert capsys.readouterr().out == f"{played.success_rate}\n"
    assert not torch.equal(
        small_runs.weights(names["lm"]), small_runs.weights(tiny.language_model())
    )
    assert Run("runs/first").record["finished"]


def test_the_comparing_example(model_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["example", model_folder, "1"])
    runpy.run_path(str(ROOT / "examples/05_did_thinking_help.py"))
    verdict, report = capsys.readouterr().out.splitlines()
    assert verdict.startswith("Thoughts add")
    assert "within noise" in Path(report).read_text()


def test_the_settings_for_a_gpu_are_accepted(actprm, model_folder):
    actprm("collect babyai:GoToObj --episodes 2 --out logs.jsonl")
    here = f"--model {model_folder} --device cpu --max-tokens 4096 --thought-tokens 2 --max-turns 1"
    config = ROOT / "examples/qwen3-4b.toml"
    actprm(f"train logs.jsonl --config {config} --out run {here} --steps-per-update 1")
    model = Run("run").record["model"]
    assert (model["dtype"], model["context"]["keep_thoughts"]) == ("torch.bfloat16", False)
