"""Draws the README's chart from the table in docs/benchmarks.md: `python -m benchmarks.chart`."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
ROW = r"^\| ([^|]+) \|[^|]+\|[^|]+\|[^|(]+\(\**([\d.]+).\**\) (\w+) \|"


def main():
    rows = re.findall(ROW, (DOCS / "benchmarks.md").read_text("utf-8"), re.MULTILINE)
    rows = [(work.replace("`", ""), *rest) for work, *rest in rows if "12288 →" not in work]
    ratios = [float(ratio) for _, ratio, _ in rows]
    figure = Figure(figsize=(8, 6.4), layout="constrained")
    panel = figure.subplots()
    colours = ["C0" if ratio >= 1 else "C3" for ratio in ratios]
    bars = panel.barh([work for work, _, _ in rows], ratios, color=colours)
    panel.bar_label(
        bars, [f"{ratio}\N{MULTIPLICATION SIGN} {peer}" for _, ratio, peer in rows], padding=14
    )
    panel.axvline(1, color="black", linewidth=0.8)
    panel.set(xlabel="times as fast as the best peer, on an H100", xlim=(0, 1.4 * max(ratios)))
    panel.invert_yaxis()
    panel.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "speed.png", dpi=100)


if __name__ == "__main__":
    main()
