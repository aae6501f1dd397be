"""Draws a needle task's accuracy by context length and depth."""

from collections.abc import Sequence
from statistics import fmean

from tokenmill.evaluation.statistics import Row
from tokenmill.plots import figure
from tokenmill.storage import Location


def draw_heat_map(rows: Sequence[Row], title: str, file: Location) -> None:
    lengths, depths = (sorted({row[key] for row in rows}) for key in ("length", "depth"))
    cells: dict[tuple[int, int], list[Row]] = {}
    for row in rows:
        cells.setdefault((lengths.index(row["length"]), depths.index(row["depth"])), []).append(row)
    shares = [[float("nan")] * len(lengths) for _ in depths]
    with figure(file, title, "context length, in tokens", "depth of the fact") as axes:
        for (x, y), own in cells.items():
            shares[y][x] = fmean(row["correct"] for row in own)
            label = "too long" if all(row["too_long"] for row in own) else f"{shares[y][x]:.0%}"
            colour = "black" if shares[y][x] > 0.5 else "white"
            axes.text(x, y, label, ha="center", va="center", color=colour)
        image = axes.imshow(shares, cmap="viridis", vmin=0, vmax=1, aspect="auto")
        axes.figure.colorbar(image, label="share found")
        axes.set_xticks(range(len(lengths)), [f"{length:,}" for length in lengths])
        axes.set_yticks(range(len(depths)), [f"{depth:.0%}" for depth in depths])
