"""The pictures that `verify --plot`, `compare --plot` and the report of `compress` show."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from ..errors import printable
from ..files import Json
from ..formats.checking import FileCheck, WeightCheck

_BLUE = "#2b6cb0"
_RED = "#d1491b"
_GREY = "#b8bec7"
_MOST_BARS = 40


def layer_map(layers: list[Json], dense: list[str]) -> bytes:
    """Return a PNG of each weight's share of all costs, by block and by kind. `dense` ones get a cross."""
    total = sum(layer["cost"] / len(layer["unit"]) for layer in layers) or 1
    places = [_block_and_kind(layer["name"]) for layer in layers]
    kinds = sorted({kind for _, kind in places})
    shares = np.full((len(kinds), 1 + max(block for block, _ in places)), np.nan)
    picture = io.BytesIO()
    with _drawing(picture, 9, 1 + 0.4 * len(kinds)) as figure:
        axes = figure.subplots()
        for layer, (block, kind) in zip(layers, places, strict=True):
            row = kinds.index(kind)
            shares[row, block] = 100 * layer["cost"] / len(layer["unit"]) / total
            if layer["name"] in dense:
                axes.plot(block, row, "x", color=_RED, markeredgewidth=2)
        image = axes.imshow(shares, cmap="Blues", vmin=0, aspect="auto")
        figure.colorbar(image, label="Share of the error, %")
        axes.set(xlabel="Block", yticks=range(len(kinds)), yticklabels=list(map(printable, kinds)))
        axes.locator_params("x", integer=True)
    return picture.getvalue()


def draw_layer_costs(layers: list[Json], measure: str, label: str, path: Path) -> None:
    """Draw a bar for each of the first `layers`. `measure` is the key of its cost, and `label` names that."""
    shown = layers[:_MOST_BARS][::-1]
    with _drawing(path, 9, 1.2 + 0.22 * max(len(shown), 4)) as figure:
        axes = figure.subplots()
        names = [_short_name(layer["name"]) for layer in shown]
        axes.barh(range(len(shown)), [layer[measure] for layer in shown], tick_label=names, color=_BLUE)
        axes.margins(y=0.01)
        axes.set(
            xlabel=f"{label} with this layer alone pruned",
            title=f"The layers that hurt most ({len(shown)} of {len(layers)})",
        )


def draw_check(check: FileCheck, path: Path) -> None:
    """Draw each weight's density, and beside that a corner of one mask."""
    with _drawing(path, 12, 4.2) as figure:
        left, right = figure.subplots(1, 2, width_ratios=(3, 2))
        _draw_densities(left, check)
        _draw_mask(right, *check.patch, check.pattern.m)


def _draw_densities(axes: Axes, check: FileCheck) -> None:
    weights = check.weights
    pattern = check.pattern
    axes.bar(range(len(weights)), [weight.density for weight in weights], color=list(map(_colour, weights)))
    axes.locator_params("x", integer=True)
    axes.axhline(pattern.n / pattern.m, color="black", linewidth=0.8, linestyle="--")
    passed = sum(not weight.problem for weight in check.checked)
    axes.set(
        title=f"{passed} of {len(check.checked)} checked weights are {pattern}",
        xlabel="Weight, in the table's order",
        ylabel="Fraction of non-zero values",
        ylim=(0, 1.18),
    )
    patches = [Patch(color=colour) for colour in (_BLUE, _RED, _GREY)]
    axes.legend(patches, ["has the pattern", "fails", "skipped"], ncols=3, loc="upper center", frameon=False)


def _draw_mask(axes: Axes, name: str, mask: np.ndarray, group_size: int) -> None:
    inputs, outputs = mask.shape
    axes.imshow(mask, cmap="Blues", vmin=0, vmax=1.25, interpolation="nearest")
    for row in range(group_size, inputs, group_size):
        axes.axhline(row - 0.5, color="black", linewidth=0.6)
    axes.set(
        xlabel="Output",
        xticks=range(0, outputs, 8),
        ylabel=f"Input, in groups of {group_size}",
        yticks=range(0, inputs, group_size),
    )
    axes.set_title(f"Non-zero values in a corner of\n{_short_name(name)}", fontsize=10)


@contextmanager
def _drawing(target: Path | io.BytesIO, width: float, height: float) -> Iterator[Figure]:
    """Yield a figure of this size in inches, and then save it."""
    # A weight's name is text, whatever dollar signs it holds.
    with rc_context({"text.parse_math": False, "text.usetex": False, "savefig.format": "png"}):
        figure = Figure(figsize=(width, height), layout="constrained")
        yield figure
        if isinstance(target, Path):
            target.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(target, dpi=110)


def _block_and_kind(name: str) -> tuple[int, str]:
    """Split a name such as `llama.layers.3.mlp.up_proj.weight` into 3 and `mlp.up_proj`."""
    found = re.fullmatch(r".*?\b(\d+)\.(.*)\.weight", name)
    if not found:
        return 0, name
    return int(found[1]), found[2]


def _short_name(name: str) -> str:
    return printable(name)[-70:]


def _colour(weight: WeightCheck) -> str:
    if weight.problem:
        return _RED
    return _GREY if weight.skipped else _BLUE
