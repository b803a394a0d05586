"""Which of a file's matrices must have the pattern, and along which axis, going by names and shapes alone."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import median, mode
from typing import Any

from ..config import ASPConfig
from ..errors import ASPError
from ..metadata import Metadata, absent_from_blocks, without_indices
from ..pruning.names import FUSIONS, dense_by_name, first_match

Shape = tuple[int, ...]

_EMBEDDING = re.compile(
    r"(embeddings?|embed_\w+|\w*_emb|emb|embed|wte|wpe|shared|relative_attention_bias)\.weight$"
)
_POSITIONS = re.compile(r"(pos(ition(al)?)?_embed\w*|position_ids|\battn\.(masked_)?bias|(cos|sin)_cached)$")
# A static graph's weights are named as in linear_0.w_0.
_WEIGHT = re.compile(r"(^|\.)((in|q|k|v)_proj_weight|weight|w_\d+)$")
_IN_BLOCK = re.compile(r"\b(layers?|h|blocks?)\.\d+\.(?!.*relative_attention_bias)")
_PACKED = re.compile(r"(^|\.)(qweight|weight_packed|quant_weight)$")
# GPT-2's Conv1D layers, which are [in, out] in PyTorch too.
_CONV1D = re.compile(r"\.(c_attn|c_fc|c_proj|q_attn)\.weight$")
_HEADS = ("task head", "LM head", "pooler")
_UNKNOWN = "not a Linear or convolution weight"
# More weights than these under one head's name are another part of the model, such as a decoder.
_MOST_HEAD_WEIGHTS = 4
# Unknown tensors may add up to this fraction of the checked values, as routers and scales do.
_MOST_UNKNOWN = 0.1
_LAYER_COUNTS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")


@dataclass(frozen=True)
class Account:
    axis: int
    skipped: str | None
    """Why the weight need not have the pattern, or None if it must."""
    doubt: str | None = None
    """Why it must, although its name or its record says otherwise."""


def account_for(
    shapes: dict[str, Shape],
    settings: ASPConfig,
    metadata: Metadata | None,
    config: dict[str, Any],
    hf: bool,
    one_head: bool = False,
) -> dict[str, Account]:
    """Decide for each matrix. No name or record can excuse a large part of the model.

    With `one_head`, the weights of all heads count together, because their names do not tell heads apart.
    """
    backbone = _backbone(list(shapes)) if config else ""
    widest = max((max(shape) for shape in shapes.values() if len(shape) >= 2), default=math.inf)
    routers = {name.partition("experts.")[0] + "gate.weight" for name in shapes if "experts." in name}
    accounts = {}
    for name, shape in shapes.items():
        if len(shape) == 1 and shape[0] > widest:
            # No bias is this long: it holds flattened weights.
            accounts[name] = Account(0, _why_skipped(name, backbone, settings, _UNKNOWN))
        elif len(shape) >= 2 and 0 not in shape:
            # The metadata's axes are for one layout. A weight that it omits is judged by its name.
            recorded = metadata.of_weight(name) if metadata and metadata.hf == hf else None
            recorded = "router" if recorded is None and name in routers else recorded
            axis = recorded if isinstance(recorded, int) else _guess_axis(name, shape, hf, config)
            skipped = _why_skipped(name, backbone, settings, recorded)
            skipped = skipped or (_UNKNOWN if _is_disguised(name, shape, axis, settings, recorded) else None)
            accounts[name] = Account(axis, skipped or settings.pattern.shape_problem(shape, axis))
    for name in _unaccounted(accounts, shapes, one_head):
        accounts[name] = Account(accounts[name].axis, None, accounts[name].skipped)
    return accounts


def account_for_graph(
    shapes: dict[str, Shape], settings: ASPConfig, metadata: Metadata | None, roles: dict[str, int | str]
) -> dict[str, Account]:
    """Decide for an ONNX file, whose graph gives the true axes, and a role to weights that have no record."""
    weights = {}
    for name in shapes:
        recorded = metadata.of_weight(name) if metadata else None
        role = roles.get(name, _UNKNOWN)
        if recorded is None:
            weights[name] = dense_by_name(name) or role
        elif isinstance(role, int) and recorded not in (*_HEADS, "router"):
            weights[name] = role
        else:
            weights[name] = recorded
    return account_for(shapes, settings, Metadata(settings, weights=weights), {}, hf=False, one_head=True)


def missing_weights(
    names: list[str], accounts: dict[str, Account], metadata: Metadata, hf: bool
) -> list[str]:
    """Return the weights that `metadata` records as pruned, and that are not among the file's `names`."""
    recorded = [name for name, value in metadata.weights.items() if isinstance(value, int)]
    if not recorded or metadata.hf != hf:
        # The record has no list for this layout, so the blocks can only be held against each other.
        recorded = [without_indices(name) for name, account in accounts.items() if not account.skipped]
    # The model may since have been saved with another head, or with its weights fused.
    fusions = [
        fusion for fusion in FUSIONS.values() if any(fusion[1] in name for name in (*names, *recorded))
    ]

    def endings(name: str) -> set[str]:
        for parts, fused in fusions:
            name = re.sub(parts, fused, name)
        return {name, name.partition(".")[2]} - {"weight"}

    present = set().union(*(endings(name) | endings(without_indices(name)) for name in names))
    gaps = sorted(name for name in absent_from_blocks(names) if without_indices(name) in recorded)
    absent = [name for name in recorded if not endings(name) & present]
    # If none is there, another tool has renamed them all, as some ONNX optimisers do.
    return gaps + absent if len(absent) < len(recorded) else gaps


def can_judge(name: str, shape: Shape) -> bool:
    """Return whether the values of a weight in doubt can settle it. Those of an unknown layout cannot."""
    return len(shape) not in (1, 3) and not _PACKED.search(name)


def check_all_layers(path: Path, names: list[str], config: dict[str, Any]) -> None:
    """Reject a file that has fewer blocks than its config, such as one shard of a model."""
    config = config | inner if isinstance(inner := config.get("text_config"), dict) else config
    wanted = next((config[key] for key in _LAYER_COUNTS if isinstance(config.get(key), int)), 0)
    numbers = defaultdict(set)
    for name in names:
        if match := re.match(r"(.*?)\b(\d+)\.", name):
            numbers[match[1]].add(match[2])
    found = max(map(len, numbers.values()), default=wanted)
    # ALBERT's layers share their weights.
    if found < wanted and "num_hidden_groups" not in config:
        remedy = "Give the model's folder" if path.is_file() else "Get the rest, or correct num_hidden_layers"
        raise ASPError(f"{path} has {found} of the {wanted} layers that its config.json names. {remedy}.")


def _unaccounted(accounts: dict[str, Account], shapes: dict[str, Shape], one_head: bool) -> list[str]:
    """Return the skipped weights that are too large or too many for the reason that they were skipped by."""
    sizes = {name: math.prod(shapes[name]) for name in accounts}
    checked = [sizes[name] for name, account in accounts.items() if not account.skipped]
    embeddings = [name for name, account in accounts.items() if account.skipped == "embedding"]
    vocabulary = sorted(shapes[max(embeddings, key=sizes.__getitem__)]) if embeddings else None
    # One matrix of the embedding's shape is the LM head, under whatever name.
    alike = [name for name in accounts if sorted(shapes[name]) == vocabulary and accounts[name].skipped]
    heads = [name for name in alike if accounts[name].skipped != _UNKNOWN]
    heads += [name for name in alike if accounts[name].skipped == _UNKNOWN][:1]
    skipped = {name: account.skipped for name, account in accounts.items() if name not in heads}

    unknown = [name for name, why in skipped.items() if why in (_UNKNOWN, "not floating point")]
    unknown = [name for name in unknown if not _POSITIONS.search(name) and "lora_" not in name]
    if checked and sum(map(sizes.__getitem__, unknown)) <= _MOST_UNKNOWN * sum(checked):
        unknown = [name for name in unknown if sizes[name] >= median(checked) or _PACKED.search(name)]

    groups = defaultdict(list)
    for name in (name for name, why in skipped.items() if why in _HEADS):
        groups["" if one_head else name.partition(".")[0]].append(name)
    for names in groups.values():
        # One large matrix is all that an LM head is.
        size = sum(sizes[name] for name in names if skipped[name] != "LM head" or len(names) > 1)
        is_stack = len(names) > _MOST_HEAD_WEIGHTS
        if (checked or is_stack) and size > (_MOST_UNKNOWN if is_stack else 1) * sum(checked):
            unknown += names
    return unknown


def _why_skipped(name: str, backbone: str, settings: ASPConfig, recorded: int | str | None) -> str | None:
    """Return why `prune_model` left a weight dense: by the globs, by its metadata, or else by the name."""
    if glob := first_match(settings.exclude, [name]):
        return f"excluded by {glob}"
    if first_match(settings.include, [name]) or isinstance(recorded, int):
        return None
    # The user may have given other globs than the one that excluded it.
    if recorded and not recorded.startswith("excluded"):
        return recorded
    if _EMBEDDING.search(name):
        return _UNKNOWN if _IN_BLOCK.search(name) else "embedding"
    if reason := dense_by_name(name):
        return reason
    if not _WEIGHT.search(name):
        return _UNKNOWN
    return None if name.startswith(backbone) else "task head"


def _is_disguised(
    name: str, shape: Shape, axis: int, settings: ASPConfig, recorded: int | str | None
) -> bool:
    """Return whether this is a stack of experts or a packed weight, which only its name makes a layer's."""
    if isinstance(recorded, int) or first_match(settings.include, [name]):
        return False
    is_indivisible = settings.pattern.shape_problem(shape, axis) is not None
    is_stack = len(shape) == 3 and (is_indivisible or bool(re.search("expert|moe", name)))
    return is_stack or (len(shape) == 2 and shape[1] == 1 and is_indivisible)


def _backbone(names: list[str]) -> str:
    """Return the prefix of a task model's embedding and of most of its weights, or "" if it has none."""
    prefix = mode([name.partition(".")[0] + "." for name in names] or [""])
    outside = [name for name in names if not name.startswith(prefix) and name.endswith(".weight")]
    embedded = any(map(_EMBEDDING.search, names)) and not any(map(_EMBEDDING.search, outside))
    return prefix if embedded and len(outside) <= _MOST_HEAD_WEIGHTS else ""


def _guess_axis(name: str, shape: Shape, hf: bool, config: dict[str, Any]) -> int:
    model_type = str(config.get("model_type", "gpt2"))
    if len(shape) == 3 and "expert" in name and hf:
        # Experts are stacked as [experts, out, in], except in these two families.
        return 1 if model_type.startswith(("gpt_oss", "llama4")) else 2
    if len(shape) > 2 or _EMBEDDING.search(name):
        return 1
    if hf:
        return int(not (_CONV1D.search(name) and model_type in ("gpt2", "openai-gpt")))
    # A head that is, or could be, tied to the embedding is stored like it.
    return int(dense_by_name(name) is not None and shape[0] == config.get("vocab_size") != shape[1])
