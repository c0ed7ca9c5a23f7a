"""Filling the template. Autoescaping is on, and nothing is marked as safe."""

from pathlib import Path

from jinja2 import Environment, PackageLoader

from torchrl_actprm._files import PathLike, write_whole
from torchrl_actprm.report.comparisons import comparison_view
from torchrl_actprm.report.runs import run_view
from torchrl_actprm.runs.folder import Run
from torchrl_actprm.runs.record import REPORT, read_record


def _number(value: float | None) -> str:
    if value is None:
        return ""
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= size:
            return f"{value / size:.4g}{suffix}"
    return f"{value:.4g}"


def write_report(run: PathLike) -> Path:
    """Write ``report.html`` into a run's or a comparison's folder, and return its path.

    The run may be finished, stopped or still going. An earlier report is replaced.

    Args:
        run: the folder of the run or the comparison.
    """
    record = read_record(folder := Path(run))
    is_comparison = record["kind"] == "compare"
    view = comparison_view(folder, record) if is_comparison else run_view(Run(folder))
    templates = Environment(
        loader=PackageLoader(__package__), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    templates.filters["number"] = _number
    settings = dict(record["settings"]) | record["model"]["context"]
    for number, stage in enumerate(stages := settings.pop("stages"), 1):
        place = f"stage {number}: " if len(stages) > 1 else ""
        settings |= {place + name: value for name, value in stage.items()}
    page = templates.get_template("page.html").render(
        view, name=folder.resolve().name, settings=settings
    )
    with write_whole(folder / REPORT) as file:
        file.write(page)
    return folder / REPORT
