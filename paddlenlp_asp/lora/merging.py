"""Merging a LoRA adapter into its base model."""

import copy
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

from paddlenlp.peft import LoRAConfig, LoRAModel
from paddlenlp.transformers import PretrainedModel

from ..errors import ASPError, first_few, summary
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
from ..storage.weights import Reader, check_one_set, open_weights, shard_files
from .marks import check_base, was_masked, without_notice
from .masking import adapters_of
from .unsupported import check_lora_config

_WEIGHT_FILES = ("peft_model.safetensors.index.json", "peft_model.safetensors", "lora_model_state.pdparams")
_LABELS = ("id2label", "label2id", "problem_type")


def _weights_file(adapter: Name) -> Path:
    """Return the file that holds an adapter's weights, or raise if `adapter` is not an adapter's folder."""
    folder = user_path(adapter)
    if not (folder / "lora_config.json").is_file():
        cause = (
            "has no lora_config.json, so it holds no PaddleNLP adapter" if folder.is_dir() else "is no folder"
        )
        raise ASPError(f"{adapter} {cause}.")
    if found := [folder / name for name in _WEIGHT_FILES if (folder / name).is_file()]:
        check_one_set([found[0], *(path for path in found[1:] if path not in shard_files(found[0]))])
        return found[0]
    raise ASPError(
        f"{adapter} has no {_WEIGHT_FILES[-1]} or {_WEIGHT_FILES[1]}. If its weights are split by rank, save "
        "them with unified_checkpoint true."
    )


def load_merged(name: Name, adapter: Name, switches: dict[str, bool]) -> tuple[PretrainedModel, Any]:
    """Return the model `name` with the masked update of `adapter` in its weights, and its tokenizer."""
    tensors, folder = open_weights(_weights_file(adapter)).tensors, user_path(adapter)
    trained, base = read_optional_json(folder / "config.json"), load_config(name)
    # An adapter may bring a head of its own, and other special tokens.
    own = {key: trained[key] for key in (*_LABELS, *TOKEN_IDS) if trained.get(key) is not None}
    if difference := first_difference({key: trained[key] for key in trained.keys() - own.keys()}, base):
        raise ASPError(f"{adapter} was trained on a model with {difference}, so {name} is not its base.")
    if "id2label" in own:
        own["id2label"] = {int(index): label for index, label in own["id2label"].items()}
    base.architectures = trained.get("architectures") or base.architectures
    fusion = {switch: True for switch, (_, layer) in FUSIONS.items() if any(layer in key for key in tensors)}
    model, tokenizer = load_pretrained(name, resolve_class(base, None), **switches | own | fusion)
    _check_masking(model, was_masked(folder), name, adapter)
    if fresh := [key for key in model.asp_new_weights if key not in tensors]:
        raise ASPError(f"Neither {name} nor {adapter} has {first_few(fresh)}: add it to trainable_modules.")
    if model.can_generate():
        changed = [key for key in TOKEN_IDS if key in own and own[key] != getattr(base, key)]
        model.generation_config.update(**{key: own[key] for key in changed})
        extras_of(model).generation |= chosen_generation(folder, base)
    _merge(model, folder, tensors, adapter)
    is_fused = any(getattr(model.config, switch) for switch in FUSIONS)
    return _unfused(model) if is_fused else model, tokenizer_in(folder) or tokenizer


def _check_masking(model: PretrainedModel, masked: bool, name: Name, adapter: Name) -> None:
    if masked and not model_metadata(model):
        raise ASPError(f"{adapter} was trained on a pruned model, and {name} is dense. Give the pruned one.")
    if not masked and model_metadata(model):
        raise ASPError(
            f"{adapter} was trained without masks, so merging it would make {name} dense. Export it with its "
            "dense base and --allow_dense, and prune the result."
        )


def _merge(model: PretrainedModel, folder: Path, tensors: dict[str, Reader], adapter: Name) -> None:
    settings = read_json(folder / "lora_config.json") | {"dtype": "float32", "tensor_parallel_degree": -1}
    layers, metadata = dict(model.named_sublayers(include_self=True)), model_metadata(model)
    try:
        known = settings.keys() & {field.name for field in fields(LoRAConfig)}
        config = without_notice(LoRAConfig(**{key: settings[key] for key in known}))
        check_lora_config(config)
        adapted = LoRAModel(model, config)
    except (TypeError, ValueError, AssertionError) as error:
        raise ASPError(f"Cannot use the lora_config.json of {adapter}: {summary(error)}") from None
    check_base(adapted, folder)
    state = model.state_dict()
    tensors = {key if key in state else key.removeprefix("model."): read for key, read in tensors.items()}
    if missing := [key for key in adapted.get_trainable_state_dict() if key not in tensors]:
        raise ASPError(f"{adapter} lacks {first_few(missing)}.")
    for key, read in tensors.items():
        if key not in state or list((array := read()).shape) != state[key].shape:
            raise ASPError(f"{adapter} has a {key} that does not fit the model.")
        assign(state[key], array)
    adapted.merge()
    # The original layers share their weights with the adapters. PaddleNLP's way back would add biases.
    for path, layer in list(model.named_sublayers()):
        if layer in adapters_of(layer):
            parent, _, child = path.rpartition(".")
            setattr(layers[parent], child, layers[path])
    set_metadata(model, metadata)
    model.eval()


def _unfused(fused: PretrainedModel) -> PretrainedModel:
    config = copy.deepcopy(fused.config)
    config.update(dict.fromkeys(FUSIONS, False))
    model = type(fused).from_config(config)
    tensors: dict[str, Reader] = {name: partial(to_host, value) for name, value in fused.state_dict().items()}
    load_state_dict(model, tensors, "The merged model", keeps_head=True)
    fix_arithmetic(model)
    model.asp_extras, model.generation_config = extras_of(fused), fused.generation_config
    model.eval()
    return model
