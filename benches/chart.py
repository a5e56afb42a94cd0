"""Draw time against M from the JSON of the GPU benchmark."""

import argparse
import json
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from matplotlib import rcParams
from matplotlib.figure import Figure

# The case, the contender, its label and its style.
LINES: list[tuple[str, str, str, dict[str, Any]]] = [
    ("int4", "PyTorch", "PyTorch int4", {"color": "#cc79a7"}),
    ("bf16", "cuBLAS", "cuBLAS bf16", {"color": "#009e73"}),
    ("int4", "Humming", "Humming int4", {"color": "#e69f00"}),
    ("int4", "ours", "skinnygemm int4", {"color": "#0072b2", "linewidth": 2.5}),
    ("int4", "floor", "only reading the int4 weight", {"color": "#666666", "linestyle": "--", "marker": ""}),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", type=Path)
    parser.add_argument("picture", type=Path)
    args = parser.parse_args()
    figures = json.loads(args.figures.read_text())
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "skinnygemm"})

    picture = Figure(figsize=(7, 4), layout="constrained")
    axes = picture.subplots()
    for case, name, label, style in LINES:
        times: dict[int, list[float]] = {}
        for cell in figures["cells"]:
            # A peer counts with the fastest of its settings.
            own = [us["chained"] for column, us in cell["us"].items() if column.split(",")[0] == name]
            if cell["case"] == case and own:
                times.setdefault(cell["m"], []).append(min(own))
        axes.loglog(list(times), list(map(geometric_mean, times.values())), label=label, **{"marker": "."} | style)
    batches, ticks = sorted({cell["m"] for cell in figures["cells"]}), [5, 10, 20, 50, 100, 200]
    axes.set_xticks(batches, list(map(str, batches)))
    axes.set_yticks(ticks, list(map(str, ticks)))
    axes.minorticks_off()
    axes.grid(color="#e5e5e5")
    axes.legend(frameon=False)
    axes.set(xlabel="M, the rows of x", ylabel="µs a call, chained (lower is better)")
    axes.set_title(f"{figures['device']}: geometric mean over the layer shapes", fontsize=10)
    picture.savefig(args.picture, metadata={"Date": None} if args.picture.suffix == ".svg" else None)


if __name__ == "__main__":
    main()
