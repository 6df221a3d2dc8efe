"""Tables in Markdown, and the chart of speed-ups."""

from pathlib import Path

import numpy as np


def print_table(rows: list[dict[str, str]], text_columns: int = 1) -> None:
    print(f"\n| {' | '.join(rows[0])} |\n|{'---|' * text_columns}{'--:|' * (len(rows[0]) - text_columns)}")
    for row in rows:
        print(f"| {' | '.join(row.values())} |")


def draw(names: list[str], ratios: dict[str, list[float]], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((7, 6.6), layout="constrained")
    axes, height = figure.subplots(), 0.84 / len(ratios)
    for index, (engine, row) in enumerate(ratios.items()):
        places = np.arange(len(row)) - 0.42 + (index + 0.5) * height
        bars = axes.barh(places, row, height, label=engine)
        axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
    axes.set_title(title, fontsize=10)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(names)), names)
    axes.set_xlabel("Speed over the fastest of ONNX Runtime, PyTorch and OpenVINO in float32")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(path, dpi=110)
