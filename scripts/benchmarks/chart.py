"""Draws the first table of docs/performance.md."""

from itertools import dropwhile, takewhile
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[2] / "docs"

lines = dropwhile(lambda line: not line.startswith("|"), (DOCS / "performance.md").read_text().splitlines())
header, _, *rows = ([cell.strip(" `*") for cell in line.split("|")] for line in takewhile(bool, lines))
names, peers, measured = ([row[header.index(title)] for row in rows] for title in ("Workload", "Against", "Speed-up"))

figure = Figure(figsize=(7, 3.6), layout="constrained")
axes = figure.subplots()
labels = [f"{name} ({peer})" for name, peer in zip(names, peers)]
bars = axes.barh(labels, [float(cell.rstrip("x")) for cell in measured])
axes.bar_label(bars, measured, label_type="center", color="white")
axes.set_xlabel("Times as fast as the peer, on two CPU cores")
axes.invert_yaxis()
figure.savefig(DOCS / "images/speed.png", dpi=110)
