"""The pictures that `verify --plot`, `compare --plot` and the report of `compress` show."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from ..errors import printable
from ..formats.checking import FileCheck, WeightCheck

_COLOURS = {"has the pattern": "#2b6cb0", "fails": "#d1491b", "skipped": "#b8bec7"}
_MOST_BARS = 40


@contextmanager
def _drawing(target: Path | io.BytesIO, width: float, height: float) -> Iterator[Figure]:
    # A weight's name is text, whatever dollar signs it holds.
    with rc_context({"text.parse_math": False, "text.usetex": False}):
        yield (figure := Figure(figsize=(width, height), layout="constrained"))
        if isinstance(target, Path):
            target.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(target, format=None if isinstance(target, Path) else "png", dpi=110)


def layer_map(layers: list[dict[str, Any]], dense: list[str]) -> bytes:
    """Return a PNG of each weight's share of all costs, by its block and its kind."""
    total = sum(layer["cost"] / len(layer["unit"]) for layer in layers) or 1
    places = {layer["name"]: _block_and_kind(layer["name"]) for layer in layers}
    kinds = sorted({kind for _, kind in places.values()})
    shares = np.full((len(kinds), 1 + max(block for block, _ in places.values())), np.nan)
    with _drawing(picture := io.BytesIO(), 9, 1 + 0.4 * len(kinds)) as figure:
        axes = figure.subplots()
        for layer in layers:
            block, kind = places[layer["name"]]
            shares[kinds.index(kind), block] = 100 * layer["cost"] / len(layer["unit"]) / total
            if layer["name"] in dense:
                axes.plot(block, kinds.index(kind), "x", color=_COLOURS["fails"], markeredgewidth=2)
        figure.colorbar(
            axes.imshow(shares, cmap="Blues", vmin=0, aspect="auto"), label="Share of the error, %"
        )
        axes.set(xlabel="Block", yticks=range(len(kinds)), yticklabels=list(map(printable, kinds)))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return picture.getvalue()


def _block_and_kind(name: str) -> tuple[int, str]:
    found = re.fullmatch(r".*?\b(\d+)\.(.*)\.weight", name)
    return (int(found[1]), found[2]) if found else (0, name)


def draw_layer_costs(layers: list[dict[str, Any]], measure: str, label: str, path: Path) -> None:
    shown = layers[:_MOST_BARS][::-1]
    with _drawing(path, 9, 1.2 + 0.22 * max(len(shown), 4)) as figure:
        axes = figure.subplots()
        names = [printable(layer["name"])[-70:] for layer in shown]
        costs = [layer[measure] for layer in shown]
        axes.barh(range(len(shown)), costs, tick_label=names, color=_COLOURS["has the pattern"])
        axes.margins(y=0.01)
        axes.set(xlabel=f"{label} with this layer alone pruned")
        axes.set_title(f"The layers that hurt most ({len(shown)} of {len(layers)})")


def draw(verdict: FileCheck, path: Path) -> None:
    with _drawing(path, 12, 4.2) as figure:
        layers, patch = figure.subplots(1, 2, width_ratios=(3, 2))
        pattern, weights = verdict.pattern, verdict.weights
        passed = sum(not weight.failed for weight in verdict.checked)
        colours = [_COLOURS[_kind(weight)] for weight in weights]
        layers.bar(range(len(weights)), [weight.density for weight in weights], color=colours)
        layers.xaxis.get_major_locator().set_params(integer=True)
        layers.axhline(pattern.n / pattern.m, color="black", linewidth=0.8, linestyle="--")
        layers.set(
            xlabel="Weight, in the table's order", ylabel="Fraction of non-zero values", ylim=(0, 1.18)
        )
        layers.set_title(f"{passed} of {len(verdict.checked)} checked weights are {pattern}")
        handles = [Patch(color=colour, label=kind) for kind, colour in _COLOURS.items()]
        layers.legend(handles=handles, ncols=3, loc="upper center", frameon=False)

        name, mask = verdict.patch
        patch.imshow(mask, cmap="Blues", vmin=0, vmax=1.25, interpolation="nearest")
        patch.set(xticks=range(0, mask.shape[1], 8), yticks=range(0, mask.shape[0], pattern.m))
        for row in range(pattern.m, mask.shape[0], pattern.m):
            patch.axhline(row - 0.5, color="black", linewidth=0.6)
        patch.set(xlabel="Output", ylabel=f"Input, in groups of {pattern.m}")
        patch.set_title(f"Non-zero values in a corner of\n{printable(name)[-70:]}", fontsize=10)


def _kind(weight: WeightCheck) -> str:
    return "fails" if weight.failed else "skipped" if weight.skipped else "has the pattern"
