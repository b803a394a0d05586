"""Merging a LoRA adapter into its base model."""

import copy
from dataclasses import fields
from functools import partial
from pathlib import Path

from paddlenlp.peft import LoRAConfig, LoRAModel
from paddlenlp.transformers import PretrainedModel
from paddlenlp.transformers.tokenizer_utils_base import PretrainedTokenizerBase

from ..errors import ASPError, explaining, first_few
from ..files import read_json, read_optional_json, user_path
from ..masks.arrays import to_host
from ..metadata import model_metadata, set_metadata
from ..models.config import first_difference, load_config, resolve_class
from ..models.extras import chosen_generation, extras_of
from ..models.families import fix_arithmetic
from ..models.families.base import TOKEN_IDS
from ..models.load_state_dict import assign, load_state_dict
from ..models.pretrained import load_pretrained
from ..models.source import Name
from ..models.tokenizer import tokenizer_in
from ..pruning.names import FUSIONS
from ..storage.weights import Reader, check_one_set, open_weights
from .marks import check_base, was_masked, without_notice
from .masking import ADAPTERS
from .unsupported import check_lora_config

_WEIGHT_FILES = ("peft_model.safetensors.index.json", "peft_model.safetensors", "lora_model_state.pdparams")
_LABELS = ("id2label", "label2id", "problem_type")


def load_merged(
    name: Name, adapter: Name, switches: dict[str, bool]
) -> tuple[PretrainedModel, PretrainedTokenizerBase | None]:
    """Return the model `name` with the masked update of `adapter` in its weights, and its tokenizer.

    `switches` are settings for the model's config.
    """
    folder = user_path(adapter)
    tensors = open_weights(_weights_file(folder)).tensors
    adapter_config = read_optional_json(folder / "config.json")
    base_config = load_config(name)
    # An adapter may bring a head of its own, and other special tokens. All else must be as in its base.
    overrides = {}
    for key in (*_LABELS, *TOKEN_IDS):
        if adapter_config.get(key) is not None:
            overrides[key] = adapter_config.pop(key)
    difference = first_difference(adapter_config, base_config)
    if difference:
        raise ASPError(f"{folder} was trained on a model with {difference}, so {name} is not its base.")
    if "id2label" in overrides:
        overrides["id2label"] = {int(index): label for index, label in overrides["id2label"].items()}
    for switch, (_, fused_layer) in FUSIONS.items():
        if any(fused_layer in key for key in tensors):
            overrides[switch] = True
    base_config.architectures = adapter_config.get("architectures") or base_config.architectures

    model, tokenizer = load_pretrained(name, resolve_class(base_config, None), **switches | overrides)
    if model_metadata(model) and not was_masked(folder):
        raise ASPError(
            f"{folder} was trained without masks, so merging it would make {name} dense. Export it with its "
            "dense base and --allow_dense, and prune the result."
        )
    untrained = [key for key in model.asp_new_weights if key not in tensors]
    if untrained:
        raise ASPError(
            f"Neither {name} nor {folder} has {first_few(untrained)}: add it to trainable_modules."
        )
    _merge(model, folder, tensors)
    if model.can_generate():
        for key in TOKEN_IDS:
            if key in overrides and overrides[key] != getattr(base_config, key):
                setattr(model.generation_config, key, overrides[key])
        extras_of(model).generation |= chosen_generation(folder, base_config)
    if any(getattr(model.config, switch) for switch in FUSIONS):
        model = _unfused(model)
    model.eval()
    return model, tokenizer_in(folder) or tokenizer


def _weights_file(folder: Path) -> Path:
    """Return the file that holds an adapter's weights, or raise if `folder` is not an adapter's."""
    if not (folder / "lora_config.json").is_file():
        raise ASPError(f"{folder} is not the folder of a PaddleNLP adapter: it has no lora_config.json.")
    files = [folder / name for name in _WEIGHT_FILES if (folder / name).is_file()]
    if not files:
        raise ASPError(
            f"{folder} has no lora_model_state.pdparams or peft_model.safetensors. If its weights are split "
            "by rank, save them with unified_checkpoint true."
        )
    check_one_set(files)
    return files[0]


def _merge(model: PretrainedModel, folder: Path, tensors: dict[str, Reader]) -> None:
    """Add the adapter in `folder` to the weights of `model`, which keeps its own layers."""
    original_layers = dict(model.named_sublayers(include_self=True))
    metadata = model_metadata(model)
    adapted = _with_adapters(model, folder)
    check_base(adapted, folder)
    state = model.state_dict()
    unloaded = adapted.get_trainable_state_dict()
    for key, read in tensors.items():
        if key not in state:
            key = key.removeprefix("model.")
        array = read()
        if key not in state or list(array.shape) != state[key].shape:
            raise ASPError(f"{folder} has a {key} that does not fit the model.")
        assign(state[key], array)
        unloaded.pop(key, None)
    if unloaded:
        raise ASPError(f"{folder} lacks {first_few(unloaded)}.")
    adapted.merge()
    # The original layers share their weights with the adapters. PaddleNLP's way back would add biases.
    for path, layer in list(model.named_sublayers()):
        if isinstance(layer, ADAPTERS):
            parent, _, child = path.rpartition(".")
            setattr(original_layers[parent], child, original_layers[path])
    set_metadata(model, metadata)


def _with_adapters(model: PretrainedModel, folder: Path) -> LoRAModel:
    """Give `model` new adapters, of the kind that the `lora_config.json` in `folder` describes."""
    settings = read_json(folder / "lora_config.json") | {"dtype": "float32", "tensor_parallel_degree": -1}
    known = {field.name: settings[field.name] for field in fields(LoRAConfig) if field.name in settings}
    with explaining(f"Cannot use the lora_config.json of {folder}", TypeError, ValueError, AssertionError):
        config = without_notice(LoRAConfig(**known))
        check_lora_config(config)
        return LoRAModel(model, config)


def _unfused(fused: PretrainedModel) -> PretrainedModel:
    """Return the same model with a layer for each projection."""
    config = copy.deepcopy(fused.config)
    config.update(dict.fromkeys(FUSIONS, False))
    model = type(fused).from_config(config)
    tensors: dict[str, Reader] = {name: partial(to_host, value) for name, value in fused.state_dict().items()}
    load_state_dict(model, tensors, "The merged model", keeps_head=True)
    fix_arithmetic(model)
    model.asp_extras = extras_of(fused)
    model.generation_config = fused.generation_config
    return model
