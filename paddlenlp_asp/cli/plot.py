"""The picture that `verify --plot` draws."""

import io
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from ..errors import printable
from ..export.verify import Verdict, WeightCheck

_COLOURS = {"has the pattern": "#2b6cb0", "fails": "#d1491b", "skipped": "#b8bec7"}


def draw(verdict: Verdict, path: Path) -> None:
    # A weight's name is text, whatever dollar signs it holds.
    with rc_context({"text.parse_math": False, "text.usetex": False}):
        figure = Figure(figsize=(12, 4.2), layout="constrained")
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
        picture = io.BytesIO()
        figure.savefig(picture, format=path.suffix[1:].lower(), dpi=110)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(picture.getvalue())


def _kind(weight: WeightCheck) -> str:
    return "fails" if weight.failed else "skipped" if weight.skipped else "has the pattern"
