"""What mkdocs adds to the manual: the files outside docs/, and the API reference."""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

from torchrl_actprm.settings.base import Settings
from torchrl_actprm.settings.compare import CompareSettings
from torchrl_actprm.settings.recipe import STAGES

ROOT = Path(__file__).parents[1]
OUTSIDE = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md", "LICENSE"]
OUTSIDE += [f"examples/{path.name}" for path in ROOT.glob("examples/*.*")]
SUBPACKAGES = [
    path.parent.name
    for path in sorted(ROOT.glob("torchrl_actprm/*/__init__.py"))
    if "\n__all__" in path.read_text(encoding="utf-8")
]


def options_table(settings: type[Settings]) -> str:
    """The keywords of a settings class, with the same help as their flags."""
    rows = dict.fromkeys(
        f"| `{each.name}` | `{each.field.default!r}` | {each.field.description} "
        f"| {each.condition or ''} |"
        for each in settings.all_options()
    )
    head = [f"## {settings.__name__}", "", "| Keyword | Default | Meaning | Only if |"]
    return "\n".join([*head, "| --- | --- | --- | --- |", *rows])


def reference_pages() -> dict[str, str]:
    tables = map(options_table, [*STAGES.values(), CompareSettings])
    pages = {name: f"# {name}\n\n::: torchrl_actprm.{name}" for name in SUBPACKAGES}
    pages["options"] = "\n\n".join(["# Every option", *tables])
    return {f"reference/{name}.md": text for name, text in pages.items()}


def on_config(config: MkDocsConfig) -> None:
    config["nav"].append({"API reference": list(reference_pages())})


def on_files(files: Files, config: MkDocsConfig) -> None:
    for name in OUTSIDE:
        files.append(File.generated(config, name, abs_src_path=str(ROOT / name)))
    for name, text in reference_pages().items():
        files.append(File.generated(config, name, content=text))


def on_page_markdown(markdown: str, **_: object) -> str:
    """Links are written for the repository. On the site, docs/ and the root are one folder."""
    return re.sub(r"\]\((?:docs|\.\.)/", "](", markdown)


def on_page_content(html: str, **_: object) -> str:
    """Docstrings mark names as TorchRL's do, with Sphinx's roles, which Markdown would print."""
    return re.sub(r":(?:class|func|meth|attr|mod):(?=<code>)", "", html)
