#!/usr/bin/env python3
"""Writes benches/results.toml into the tables of the README and the manual, and draws the chart.

A page marks a table's position with the two lines `<!-- results: NAME -->` and `<!-- end -->`.
"""

import argparse
import re
import sys
import tomllib
from pathlib import Path
from typing import Any

REPOSITORY = Path(__file__).resolve().parents[2]
RESULTS = tomllib.loads((REPOSITORY / "benches/results.toml").read_text(encoding="utf-8"))
PAGES = "README.md", "docs/performance.md"
# The source tables of the headline table and the chart, by machine.
STEP_TABLES = {"H100": "torch-gpu", "CPU": "torch-cpu"}

LEFT, TOP, BAR_HEIGHT, PIXELS_PER_UNIT, WIDTH = 250, 56, 13, 60, 800
COLORS = "#3b78b4", "#d98a2b"


def format_cell(value: str | float) -> str:
    """Numbers get at least three significant digits."""
    if isinstance(value, str):
        return value
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def format_table(columns: list[str], rows: list[list[Any]]) -> str:
    lines = ["| " + " | ".join(map(format_cell, row)) + " |" for row in (columns, *rows)]
    return "\n".join([lines[0], "|---" * len(columns) + "|", *lines[1:]]) + "\n"


def compute_speedups(name: str) -> dict[str, float]:
    """Returns the baseline's time divided by fused_adam's, for each row of the table `name`."""
    return {label: baseline / fused for label, fused, baseline, *_ in RESULTS[name]["rows"]}


def render_table(name: str) -> str:
    columns, rows = RESULTS[name]["columns"], RESULTS[name]["rows"]
    if name == "headline":
        machines = list(map(compute_speedups, STEP_TABLES.values()))
        rows = [[title, *(f"{machine[key]:.1f}x" for machine in machines)] for key, title in rows]
    elif RESULTS[name].get("compares"):
        speedups = compute_speedups(name)
        columns = [*columns[:3], "Speed-up", *columns[3:]]
        rows = [[*row[:3], format_cell(speedups[row[0]]) + "x", *row[3:]] for row in rows]
    return format_table(columns, rows)


def render_chart() -> str:
    """Draws one bar per machine, for each benchmark that both machines have run."""
    machines = list(map(compute_speedups, STEP_TABLES.values()))
    labels = [label for label in machines[0] if label in machines[1]]
    bottom, baseline_x = TOP + 3 * BAR_HEIGHT * len(labels), LEFT + PIXELS_PER_UNIT
    title = "A step in PyTorch: speed-up over the baseline"
    elements = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{bottom + 26}" '
        'font-family="sans-serif" font-size="12" fill="#222">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        f'<text x="12" y="22" font-weight="bold">{title}</text>',
    ]
    for series, (machine, speedups) in enumerate(zip(STEP_TABLES, machines, strict=True)):
        fill = f'fill="{COLORS[series]}"'
        elements.append(f'<text x="{LEFT + 60 * series}" y="44" {fill}>■ {machine}</text>')
        for index, label in enumerate(labels):
            y = TOP + BAR_HEIGHT * (3 * index + series)
            length = round(speedups[label] * PIXELS_PER_UNIT)
            elements.append(
                f'<rect x="{LEFT}" y="{y}" width="{length}" height="{BAR_HEIGHT - 1}" {fill}/>'
                f'<text x="{LEFT + length + 6}" y="{y + 11}">{speedups[label]:.1f}x</text>'
            )
    for index, label in enumerate(labels):
        y, text = TOP + BAR_HEIGHT * (3 * index + 1) + 4, label.replace("`", "")
        elements.append(f'<text x="{LEFT - 8}" y="{y}" text-anchor="end">{text}</text>')
    elements += [
        f'<path d="M{baseline_x} {TOP - 6}V{bottom}" stroke="#222" stroke-dasharray="3"/>',
        f'<text x="{baseline_x}" y="{bottom + 16}" text-anchor="middle">baseline</text>',
    ]
    return "\n".join([*elements, "</svg>\n"])


def render_page(page: str) -> str:
    text = (REPOSITORY / page).read_text(encoding="utf-8")
    table = re.compile(r"(<!-- results: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)
    return table.sub(lambda match: match[1] + render_table(match[2]) + match[3], text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="only fail if a file is out of date")
    check_only = parser.parse_args().check
    outputs = {page: render_page(page) for page in PAGES} | {"docs/speed.svg": render_chart()}
    for name, text in outputs.items():
        if not check_only:
            (REPOSITORY / name).write_text(text, encoding="utf-8")
        elif (REPOSITORY / name).read_text(encoding="utf-8") != text:
            sys.exit(f"{name} is out of date; run scripts/generate/results.py")


if __name__ == "__main__":
    main()
