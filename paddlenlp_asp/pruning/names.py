"""What a weight's name says about it."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from ..config import ASPConfig
from ..errors import ASPError, first_few

UNKNOWN_KIND = "not a Linear or convolution weight"
"""Why a weight of no known kind stays dense. Saved models record these words, and `verify` reads them."""

# For models whose structure does not tell the backbone from the rest.
_DENSE_BY_NAME = {
    "lm_head": "LM head",
    "pooler": "pooler",
    "prefix_encoder": "prefix",
    **dict.fromkeys(["classifier", "classification_head", "cls", "head", "qa_outputs", "score"], "task head"),
}
# A router has a few columns, which no sparse kernel speeds up, and an error in them changes the experts.
_ROUTER = re.compile(r"(^|\.)(router(\.\w+)?|\w*moe\.gate|shared_expert_gate)\.weight$")
# For each of PaddleNLP's switches, the layers that it fuses and the name of the result.
FUSIONS = {
    "fuse_attention_qkv": (r"\b[qkv]_proj\b", "qkv_proj"),
    "fuse_attention_ffn": (r"\b(gate|up)_proj\b", "gate_up_fused_proj"),
}


def dense_by_name(name: str) -> str | None:
    """Return why a weight with this name stays dense, or None if the name gives no reason."""
    if _ROUTER.search(name):
        return "router"
    if name.endswith("encoder.conv.conv.weight"):
        return "DeBERTa's convolution, which no method calibrates"
    for part in name.split("."):
        if part in _DENSE_BY_NAME:
            return _DENSE_BY_NAME[part]
    return None


def first_match(globs: Iterable[str], names: list[str]) -> str | None:
    """Return the first of `globs` that matches one of `names`, or None."""
    for glob in globs:
        if any(fnmatchcase(name, glob) for name in names):
            return glob
    return None


def check_globs(names: list[str], settings: ASPConfig) -> None:
    """Raise if a glob of `include` or `exclude` matches none of `names`."""
    for setting in ("include", "exclude"):
        for glob in getattr(settings, setting):
            if first_match([glob], names):
                continue
            wider = f"*{glob.strip('*')}*"
            if first_match([wider], names):
                hint = f"Did you mean {wider!r}?"
            else:
                hint = f"The model has {first_few(names) or 'none'}."
            raise ASPError(f"The {setting} glob {glob!r} matches no weight. {hint}")
