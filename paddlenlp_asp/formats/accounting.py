"""Which of a file's matrices must have the pattern, and along which axis, going by names and shapes alone."""

import math
import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from statistics import median, mode

from ..config import ASPConfig
from ..errors import ASPError
from ..files import Json
from ..metadata import Metadata, absent_from_blocks, without_indices
from ..pruning.names import FUSIONS, UNKNOWN_KIND, dense_by_name, first_match

Shape = tuple[int, ...]
Role = int | str
"""A pruned weight's reduction axis, or the reason why a weight may be dense."""

_HEADS = ("task head", "LM head", "pooler")
_EMBEDDING = re.compile(
    r"(embeddings?|embed_\w+|\w*_emb|emb|embed|wte|wpe|shared|relative_attention_bias)\.weight$"
)
# Position tables, causal masks and LoRA's factors may be of any size.
_NO_LAYER = re.compile(
    r"(pos(ition(al)?)?_embed\w*|position_ids|\battn\.(masked_)?bias|(cos|sin)_cached)$|lora_"
)
# A static graph's weights are named as in linear_0.w_0.
_WEIGHT = re.compile(r"(^|\.)((in|q|k|v)_proj_weight|weight|w_\d+)$")
_IN_BLOCK = re.compile(r"\b(layers?|h|blocks?)\.\d+\.(?!.*relative_attention_bias)")
_PACKED = re.compile(r"(^|\.)(qweight|weight_packed|quant_weight)$")
# GPT-2's Conv1D layers, which are [in, out] in PyTorch too.
_CONV1D = re.compile(r"\.(c_attn|c_fc|c_proj|q_attn)\.weight$")
# More weights than these under one head's name are another part of the model, such as a decoder.
_MOST_HEAD_WEIGHTS = 4
# Unknown tensors may add up to this fraction of the checked values, as routers and scales do.
_MOST_UNKNOWN = 0.1
_LAYER_COUNTS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")


@dataclass
class Account:
    """What is expected of one matrix.

    Attributes:
        axis: Its reduction axis.
        skipped: Why it need not have the pattern, or None if it must.
        doubt: The reason to skip it that was rejected, because it is too large for that reason.
    """

    axis: int
    skipped: str | None
    doubt: str | None = None


def account_for(
    shapes: dict[str, Shape],
    settings: ASPConfig,
    metadata: Metadata | None,
    layout: str,
    config: Json,
    graph_roles: dict[str, Role],
) -> dict[str, Account]:
    """Decide what is expected of each matrix. No name or record can excuse a large part of the model.

    Args:
        shapes: The shape of each tensor in the file.
        settings: The pattern and the globs.
        metadata: The file's record of how the model was pruned.
        layout: "paddle", "hf" or "onnx".
        config: The model's config, which an ONNX file does not need.
        graph_roles: The roles that the graph of an ONNX file gives to its weights.
    """
    is_hf = layout == "hf"
    if not metadata or metadata.hf != is_hf:
        # The recorded names and axes hold for one layout only.
        metadata = Metadata(settings)
    backbone = _backbone(shapes) if config else ""
    widest = max((max(shape) for shape in shapes.values() if len(shape) >= 2), default=math.inf)
    routers = {name.partition("experts.")[0] + "gate.weight" for name in shapes if "experts." in name}

    accounts = {}
    for name, shape in shapes.items():
        if len(shape) == 1 and shape[0] > widest:
            # No bias is this long: it holds flattened weights.
            accounts[name] = Account(0, _why_skipped(name, backbone, settings, UNKNOWN_KIND))
        if len(shape) < 2 or 0 in shape:
            continue
        role = metadata.of_weight(name)
        if layout == "onnx":
            role = _role_in_graph(name, role, graph_roles.get(name, UNKNOWN_KIND))
        elif role is None and name in routers:
            role = "router"

        skipped = _why_skipped(name, backbone, settings, role)
        if isinstance(role, int):
            axis = role
        else:
            axis = _guess_axis(name, shape, is_hf, config)
            if not skipped and _is_stacked_or_packed(name, shape, axis, settings):
                skipped = UNKNOWN_KIND
        accounts[name] = Account(axis, skipped or settings.pattern.shape_problem(shape, axis))

    # The names in an ONNX file may not tell its heads apart.
    for name in _too_large_to_skip(accounts, shapes, heads_count_as_one=layout == "onnx"):
        account = accounts[name]
        account.doubt = account.skipped
        account.skipped = None
    return accounts


def _role_in_graph(name: str, recorded: Role | None, wired: Role) -> Role:
    """Combine a weight's record with its wiring. The graph has the true axis, and knows what is a layer."""
    if recorded is None:
        return dense_by_name(name) or wired
    if isinstance(wired, int) and recorded not in (*_HEADS, "router"):
        return wired
    return recorded


def _why_skipped(name: str, backbone: str, settings: ASPConfig, role: Role | None) -> str | None:
    """Return why `prune_model` left a weight dense: by the globs, by its role, or else by its name."""
    glob = first_match(settings.exclude, [name])
    if glob:
        return f"excluded by {glob}"
    if first_match(settings.include, [name]) or isinstance(role, int):
        return None
    # The user may have given other globs than the one that excluded it.
    if role and not role.startswith("excluded"):
        return role
    if _EMBEDDING.search(name):
        return UNKNOWN_KIND if _IN_BLOCK.search(name) else "embedding"
    reason = dense_by_name(name)
    if reason:
        return reason
    if not _WEIGHT.search(name):
        return UNKNOWN_KIND
    if not name.startswith(backbone):
        return "task head"
    return None


def _is_stacked_or_packed(name: str, shape: Shape, axis: int, settings: ASPConfig) -> bool:
    """Return whether this is a stack of experts or a packed weight, whose layout its shape does not tell."""
    is_stack = len(shape) == 3
    if is_stack and re.search("expert|moe", name):
        return True
    is_column = shape[1:] == (1,)
    return (is_stack or is_column) and bool(settings.pattern.shape_problem(shape, axis))


def _backbone(names: Collection[str]) -> str:
    """Return the prefix of a task model's embedding and of most of its weights, or "" if it has none."""
    prefix = mode([name.partition(".")[0] + "." for name in names] or [""])
    outside = [name for name in names if not name.startswith(prefix) and name.endswith(".weight")]
    has_embeddings = any(map(_EMBEDDING.search, names)) and not any(map(_EMBEDDING.search, outside))
    if has_embeddings and len(outside) <= _MOST_HEAD_WEIGHTS:
        return prefix
    return ""


def _guess_axis(name: str, shape: Shape, is_hf: bool, config: Json) -> int:
    """Return the reduction axis of a weight that has no record."""
    if len(shape) > 2 or _EMBEDDING.search(name):
        return 1
    if is_hf:
        is_conv1d = _CONV1D.search(name) and config.get("model_type", "gpt2") in ("gpt2", "openai-gpt")
        return int(not is_conv1d)
    # A head that is, or could be, tied to the embedding is stored like it.
    has_vocabulary_rows = shape[0] == config.get("vocab_size") != shape[1]
    return int(has_vocabulary_rows and bool(dense_by_name(name)))


def _too_large_to_skip(
    accounts: dict[str, Account], shapes: dict[str, Shape], heads_count_as_one: bool
) -> list[str]:
    """Return the skipped weights that are too large or too many to be heads, or to be left unknown."""
    sizes = {name: math.prod(shapes[name]) for name in accounts}
    checked = [sizes[name] for name in accounts if not accounts[name].skipped]
    embeddings = [shapes[name] for name in accounts if accounts[name].skipped == "embedding"]
    word_embedding = sorted(max(embeddings, key=math.prod, default=()))

    unknown = []
    heads = defaultdict(list)
    has_unknown_lm_head = False
    for name, account in accounts.items():
        if sorted(shapes[name]) == word_embedding:
            # This is the LM head, under whatever name. Only one unknown matrix may pass for it.
            if account.skipped != UNKNOWN_KIND:
                continue
            if not has_unknown_lm_head:
                has_unknown_lm_head = True
                continue
        if account.skipped in _HEADS:
            head = "" if heads_count_as_one else name.partition(".")[0]
            heads[head].append(name)
        elif account.skipped in (UNKNOWN_KIND, "not floating point") and not _NO_LAYER.search(name):
            unknown.append(name)

    too_large = unknown
    allowance = _MOST_UNKNOWN * sum(checked)
    if checked and sum(sizes[name] for name in unknown) <= allowance:
        too_large = [name for name in unknown if sizes[name] >= median(checked) or _PACKED.search(name)]
    for names in heads.values():
        size = sum(sizes[name] for name in names)
        # An LM head is one matrix, which may be larger than all the rest.
        is_lm_head = [accounts[name].skipped for name in names] == ["LM head"]
        is_decoder = len(names) > _MOST_HEAD_WEIGHTS and size > allowance
        if is_decoder or (checked and size > sum(checked) and not is_lm_head):
            too_large += names
    return too_large


def has_known_layout(name: str, shape: Shape, doubt: str) -> bool:
    """Return whether the pattern can clear a weight in doubt. Along a guessed axis, it proves nothing."""
    return doubt != UNKNOWN_KIND and len(shape) != 3 and not _PACKED.search(name)


def fused_names(names: Collection[str], stored_names: Collection[str]) -> dict[str, str]:
    """Return what each of `names` is called if its layer is fused as the layers in `stored_names` are."""
    fused = {name: name for name in names}
    for parts, whole in FUSIONS.values():
        if any(whole in name for name in stored_names):
            fused = {name: re.sub(parts, whole, fused[name]) for name in names}
    return fused


def missing_weights(
    names: Collection[str], accounts: dict[str, Account], metadata: Metadata, is_hf: bool
) -> list[str]:
    """Return the weights that `metadata` records as pruned, and that are not among the file's `names`."""
    recorded = [name for name, role in metadata.weights.items() if isinstance(role, int)]
    if not recorded or metadata.hf != is_hf:
        # The record has no list for this layout, so the blocks can only be compared with each other.
        recorded = [without_indices(name) for name in accounts if not accounts[name].skipped]
    gaps = sorted(name for name in absent_from_blocks(names) if without_indices(name) in recorded)

    # The model may since have been saved with its weights fused, or with a head, which adds a prefix.
    stored = [*names, *map(without_indices, names)]
    fused = fused_names(stored + recorded, stored + recorded)
    spellings = {name: {new, new.partition(".")[2]} - {"weight"} for name, new in fused.items()}
    present = set().union(*(spellings[name] for name in stored))
    absent = [name for name in recorded if present.isdisjoint(spellings[name])]
    if absent == recorded:
        # Another tool has renamed them all, as some ONNX optimisers do.
        return gaps
    return gaps + absent


def check_all_layers(path: Path, names: Collection[str], config: Json) -> None:
    """Reject a file that has fewer blocks than its config, such as one shard of a model."""
    if isinstance(config.get("text_config"), dict):
        config = config | config["text_config"]
    wanted = next((config[key] for key in _LAYER_COUNTS if isinstance(config.get(key), int)), 0)
    numbers = defaultdict(set)
    for name in names:
        match = re.match(r"(.*?)\b(\d+)\.", name)
        if match:
            numbers[match[1]].add(match[2])
    found = max(map(len, numbers.values()), default=wanted)
    # ALBERT's layers share their weights.
    if found < wanted and "num_hidden_groups" not in config:
        raise ASPError(
            f"{path} has {found} of the {wanted} layers that its config.json names. Give the folder of the "
            "whole model, or correct num_hidden_layers."
        )
