"""The package's layers and exports, and the docs that describe them."""

import ast
import importlib
import json
import re
import runpy
import sys
import tomllib
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

from torchrl_actprm.data import Context
from torchrl_actprm.trainers import Recipe, Run

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "torchrl_actprm"
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


def table(page, heading):
    """The names in code type in each row, by the first of them."""
    text = (ROOT / page).read_text().partition(f"## {heading}\n")[2].partition("\n## ")[0]
    rows = (re.findall(r"`(\w+)`", line) for line in text.splitlines() if line.startswith("| `"))
    return {first: rest for first, *rest in rows}


def code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def imported_by(module):
    """Every module that it imports, even inside a function or only for type checking."""
    for node in ast.walk(ast.parse(SOURCES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            names = (f"{node.module}.{each.name}" for each in node.names)
            yield from (name if name in SOURCES else node.module for name in names)


def layer_of(module):
    return module.removeprefix("torchrl_actprm.").partition(".")[0]


def imports(layer):
    modules = (module for module in SOURCES if layer_of(module) == layer)
    return {layer_of(other) for module in modules for other in imported_by(module)}


def test_no_modules_import_each_other():
    graph = {module: SOURCES.keys() & imported_by(module) for module in SOURCES}
    order = list(TopologicalSorter(graph).static_order())  # Its CycleError names the circle.
    assert order.index("torchrl_actprm._errors") < order.index("torchrl_actprm")


def test_imports_point_one_way():
    layers = list(table("CONTRIBUTING.md", "Layers"))
    assert set(layers) == {path.stem for path in PACKAGE.glob("[a-z]*")} - {"py"}
    for place, layer in enumerate(layers):
        barred = set(layers[place + 1 :]) | ({"transformers", "peft"} if layer != "lm" else set())
        barred |= {"torch", "torchrl", "tensordict"} if place < layers.index("evidence") else set()
        barred |= {"lm"} if layer == "envs" else set()
        assert not imports(layer) & barred, layer


def test_the_api_page_lists_what_is_exported():
    listed = table("docs/api.md", "Exports")
    exporting = (path for path in PACKAGE.rglob("__init__.py") if "\n__all__" in path.read_text())
    assert set(listed) == {path.parent.name for path in exporting}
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


def test_the_manuals_recipes():
    (in_file,) = map(tomllib.loads, code_blocks("docs/recipes.md", "toml"))
    del in_file["model"]  # The command line loads it.
    assert [s.kind for s in Recipe.from_table(in_file).stages] == ["sft", "relabel", "sft", "rl"]
    (code,) = code_blocks("docs/recipes.md", "python")
    exec(code, names := {})
    assert names["recipe"].limit.updates == 200


@pytest.fixture
def run_small(model_folder, tmp_path, monkeypatch):
    """Runs a program that trains the demo's agent. Only its models and its counts are changed."""
    monkeypatch.chdir(tmp_path)

    def run(code):
        code = re.sub(r"HuggingFaceTB/[\w-]+", lambda _: model_folder, code)
        code = re.sub(r"\b(max_episodes)=\d+", r"\1=4", code)
        code = code.replace('("auto")', '("auto", updates=3)')
        code = re.sub(r"from_pretrained\((['\"].*)\)", r"from_pretrained(\1, context=short)", code)
        exec(code, names := {"short": Context(thought_tokens=8, action_tokens=8)})
        record, tested = Run(names["run"].folder).record, names["agent"].lm
        assert record["finished"]
        assert [each["stage"] for each in record["stages"]] == ["sft", "relabel", "sft", "actprm"]
        assert tested.folder.resolve() == names["run"].best.resolve()
        assert tested.chat.context == names["short"]
        assert names["test"].exhausted

    return run


@pytest.mark.slow
def test_the_readmes_example(run_small, capsys):
    code, *_ = code_blocks("README.md", "python")
    assert len(re.findall(r"^(?:import|from) ", code, re.MULTILINE)) == 1
    run_small(code)
    assert float(capsys.readouterr().out) in (0, 0.25, 0.5, 0.75, 1)


@pytest.mark.slow
def test_the_notebook(run_small, capsys):
    cells = json.loads((ROOT / "examples/quickstart.ipynb").read_text())["cells"]
    run_small("\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"))
    out = capsys.readouterr().out
    assert re.search(r"^Won \d of 4\.\nThought: ", out, re.MULTILINE)
    assert "<svg" in Path(out.splitlines()[-1]).read_text()


@pytest.mark.slow
def test_the_comparing_example(model_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["example", model_folder, "1"])
    runpy.run_path(str(ROOT / "examples/05_did_thinking_help.py"))
    verdict, report = capsys.readouterr().out.splitlines()
    assert verdict.startswith("Thoughts add")
    assert "within noise" in Path(report).read_text()


@pytest.mark.slow
def test_the_settings_for_a_gpu_are_accepted(actprm, model_folder):
    actprm("collect babyai:GoToObj --episodes 2 --out logs.jsonl")
    here = f"--model {model_folder} --device cpu --max-tokens 4096 --thought-tokens 2 --max-turns 1"
    config = ROOT / "examples/qwen3-4b.toml"
    actprm(f"train logs.jsonl --config {config} --out run {here} --steps-per-update 1")
    model = Run("run").record["model"]
    assert (model["dtype"], model["context"]["keep_thoughts"]) == ("torch.bfloat16", False)
