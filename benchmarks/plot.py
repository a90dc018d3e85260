"""Draws the output of `shm-tensor bench --json`: python benchmarks/plot.py RESULTS.json PLOT.png"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

LINES = {
    "gloo": ("gloo", "tab:red", "o-"),
    "recv_out": ("recv(out=)", "tab:purple", "s-"),
    "recv": ("recv()", "tab:blue", "o-"),
    "pool": ("pool tensor", "tab:green", "^-"),
    "copy": ("copy_ in one process", "grey", "--"),
}


def main() -> None:
    report = json.loads(Path(sys.argv[1]).read_text())
    sizes = [row["bytes"] for row in report["rows"]]
    figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
    for way, (label, colour, style) in LINES.items():
        times = [row["one_way_us"][way] for row in report["rows"]]
        axes.loglog(sizes, times, style, color=colour, label=label)
    axes.set_xticks(sizes, [f"{s >> 20} MiB" if s >> 20 else f"{s >> 10} KiB" for s in sizes])
    axes.minorticks_off()
    axes.set(xlabel="tensor size", ylabel="one-way time (µs)")
    axes.set_title(f"{report['transport']}, torch {report['torch']}, {report['cores']} cores")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(sys.argv[2], dpi=110)


if __name__ == "__main__":
    main()
