"""Draws the README's chart from the first table of docs/performance.md, so that the two always agree."""

import re

from matplotlib import rcParams
from matplotlib.figure import Figure

from tests.rig.process import ROOT

TITLES = {
    "full save, fp32": "Save the whole state",
    "delta save, bf16": "Save changed bf16 weights",
    "load, fp32": "Load the whole state",
}
OURS, THEIRS = "#1f6feb", "#b6bec8"


def speeds():
    """For each task, how many times as fast as s3torchconnector each tool is."""
    table = re.search(r"(?m)^(\|.*\n)+", (ROOT / "docs/performance.md").read_text())[0]
    found = {}
    for row in table.splitlines()[2:]:
        task, tool, speed = (cell.strip(" *") for cell in row.split("|")[1:4])
        if task:
            found[task] = tools = {}
        tools[tool] = float(re.match(r"[\d.]+", speed)[0])
    return found


def main():
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "milepost", "font.size": 10})
    rcParams["font.sans-serif"] = ["Helvetica", "Arial", "DejaVu Sans"]
    figure, found = Figure(figsize=(9, 2.3), layout="constrained"), speeds()
    for axes, (task, tools) in zip(
        figure.subplots(1, 3, sharex=True, sharey=True), found.items(), strict=True
    ):
        colors = [OURS if tool == "Milepost" else THEIRS for tool in tools]
        axes.bar_label(axes.barh(list(tools), list(tools.values()), color=colors), fmt="{:.2f}", padding=3)
        axes.set_title(TITLES[task], loc="left", fontsize=10, fontweight="bold")
        axes.set(xticks=[], frame_on=False)
        axes.tick_params(left=False)
        axes.margins(x=0.18)
    axes.invert_yaxis()
    figure.supxlabel(
        "Times as fast as s3torchconnector, with a distant bucket. Longer is better.", fontsize=10
    )
    figure.savefig(ROOT / "docs/speed.svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))


if __name__ == "__main__":
    main()
