"""Draw seconds per step as bars. speed.py starts this.

usage: chart.py FILE '{"WORKLOAD": {"TRL": SECONDS, "Cohort": SECONDS}}'
"""

import json
import sys

from matplotlib import pyplot


def main(path: str, figures: str) -> None:
    seconds: dict[str, dict[str, float]] = json.loads(figures)
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "cohort", "font.family": "sans-serif"})
    figure, axes = pyplot.subplots(figsize=(7, 2.4), layout="constrained")
    for offset, trainer, colour in [(-0.19, "TRL", "#b4b9c2"), (0.19, "Cohort", "#2563eb")]:
        places = [row + offset for row in range(len(seconds))]
        bars = axes.barh(places, [times[trainer] for times in seconds.values()], 0.36, color=colour)
        labels = [f"{trainer}, {times[trainer]:.1f} s" for times in seconds.values()]
        axes.bar_label(bars, labels, padding=4, fontsize=9)
    names = [f"{name}\n{times['TRL'] / times['Cohort']:.1f} times faster" for name, times in seconds.items()]
    axes.set_yticks(range(len(names)), names)
    axes.set_title("Seconds for a training step", loc="left", fontsize=11)
    axes.set(xticks=[], xmargin=0.17)
    axes.invert_yaxis()
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
