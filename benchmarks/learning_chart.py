"""Draw what learning.py --json printed as one chart: a bar for each stage of each world."""

import argparse
import json
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ElementTree, SubElement, indent

from torchrl_actprm.report.charts import Axis

_WIDTH, _LEFT, _FULL = 720, 230, 440  # In pixels. A bar of 100% is _FULL long.
_x = Axis(low=0, high=1, step=0.25, start=_LEFT, end=_LEFT + _FULL)
_TOP, _ROW, _GAP = 52, 18, 14
_BASELINES = {"untrained": "#b8bcc2", "cloning": "#5b8fc7"}
_THINKING, _INK = "#e58a3c", "#222"


def _add(parent: Element, tag: str, text: str | None = None, **attributes: object) -> None:
    named = {name.replace("_", "-"): str(value) for name, value in attributes.items()}
    SubElement(parent, tag, named).text = text


def _bar(svg: Element, y: int, stage: str, figures: dict[str, Any]) -> None:
    rate, (low, high), middle = figures["success_rate"], figures["ci95"], y + _ROW // 2
    fill = _BASELINES.get(stage, _THINKING)
    _add(svg, "text", stage, x=_LEFT - 8, y=middle + 4, text_anchor="end")
    _add(svg, "rect", x=_LEFT, y=y + 2, width=round(rate * _FULL, 1), height=_ROW - 4, fill=fill)
    _add(svg, "line", x1=_x(low), x2=_x(high), y1=middle, y2=middle, stroke=_INK)
    _add(svg, "text", f"{rate:.0%}", x=_x(high) + 6, y=middle + 4)


def draw(records: list[dict[str, Any]]) -> Element:
    bottom = _TOP + sum(len(record["stages"]) * _ROW + _GAP for record in records) - _GAP
    svg = Element("svg", xmlns="http://www.w3.org/2000/svg", fill=_INK)
    svg.attrib |= {"viewBox": f"0 0 {_WIDTH} {bottom + 12}", "width": str(_WIDTH)}
    svg.attrib |= {"font-family": "sans-serif", "font-size": "12"}
    _add(svg, "rect", width="100%", height="100%", fill="white")
    splits = " and ".join(dict.fromkeys(record["split"] for record in records)).capitalize()
    title = f"{splits} tasks won, with 95% intervals. Orange agents think before they act."
    _add(svg, "text", title, x=12, y=20, font_size=14)
    for share in _x.ticks:
        _add(svg, "line", x1=_x(share), x2=_x(share), y1=_TOP - 4, y2=bottom, stroke="#ddd")
        _add(svg, "text", f"{share:.0%}", x=_x(share), y=_TOP - 9, text_anchor="middle")
    y = _TOP
    for record in records:
        _add(svg, "text", record["name"], x=12, y=y + _ROW // 2 + 4, font_weight="bold")
        for stage, figures in record["stages"].items():
            _bar(svg, y, stage, figures)
            y += _ROW
        y += _GAP
    return svg


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("records", nargs="+", type=Path)
    parser.add_argument("--out", type=Path, required=True, help="an SVG file")
    options = parser.parse_args(arguments)
    indent(svg := draw([json.loads(path.read_bytes()) for path in options.records]))
    ElementTree(svg).write(options.out, encoding="utf-8")


if __name__ == "__main__":
    main()
