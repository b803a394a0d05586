"""Fixes PaddleNLP's `AutoTrainer` on Paddle 3.3.

- It imports `paddle.distributed.checkpoint`, which has moved.
- It hands a nested state to a loader that takes a flat one.
- On a resume it miscounts an epoch's steps under accumulation, and shuffles as in the first epoch.
- Every rank writes the files that all share, at the same time.
- It never deletes an old checkpoint, and never loads the best one.
- Its models drop a batch's attention mask under flash attention, and fail on it otherwise.
"""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib import import_module
from typing import Any

import paddle
from paddle import distributed, nn
from paddle.distributed.flex_checkpoint.dcp.utils import flatten_state_dict
from paddlenlp.trainer import Trainer, TrainerState, TrainingArguments
from paddlenlp.transformers import PretrainedModel

from ..errors import ASPError
from ..runtime.outputs import inputs_by_name
from ..runtime.patching import Overlay, replaced
from ..runtime.ranks import all_gather_objects
from ..runtime.tensors import local
from .kernels import keep_attention_masks


def auto_trainer_class() -> Any:
    old, new = "paddle.distributed.checkpoint", "paddle.distributed.flex_checkpoint.dcp"
    moved = {old + sub: import_module(new + sub) for sub in ("", ".load_state_dict", ".metadata", ".utils")}
    missing = moved.keys() - sys.modules.keys()
    sys.modules.update({name: moved[name] for name in missing})
    try:
        return import_module("paddlenlp.trainer.auto_trainer").AutoTrainer
    finally:
        for name in missing:
            del sys.modules[name]


def load_nested(load: Callable[..., None], state: dict[str, Any], path: str) -> None:
    load(flatten_state_dict(state)[0], path)


def at_resumed_epoch(loader: Any, state: TrainerState) -> Any:
    """Set the loader's shuffle to that of the epoch in which a resumed run goes on, and return the loader."""
    sampler: Any = getattr(loader, "batch_sampler", None)
    if state.global_step and getattr(sampler, "shuffle", False):
        sampler.set_epoch(state.global_step // len(sampler))
    return loader


def load_best_model(trainer: Trainer) -> None:
    best = trainer.state.best_model_checkpoint
    if trainer.args.enable_auto_parallel and trainer.args.load_best_model_at_end and best:
        trainer._load_ckpt_func({"model": trainer.model.state_dict()}, os.path.join(best, "dist_ckpt"))


def without_fleet_sharding(args: TrainingArguments) -> AbstractContextManager[None]:
    """Stop `save_model` from asking Fleet's stage 3 for the weights, since semi-auto parallel has its own."""
    return replaced(args, "sharding", []) if args.enable_auto_parallel else nullcontext()


@contextmanager
def one_writer(trainer: Trainer, is_writer: bool) -> Iterator[None]:
    """Inside, a semi-auto rank that is not the writer saves only its shards of the distributed checkpoint.

    Turning `should_save` off would not do, because it also guards that collective save.
    """
    if is_writer or not trainer.args.enable_auto_parallel:
        yield
        return

    def skip(*_: Any, **__: Any) -> None:
        pass

    with (
        replaced(import_module("paddlenlp.trainer.auto_trainer"), "paddle", Overlay(paddle, save=skip)),
        replaced(TrainerState, "save_to_json", skip),
        replaced(trainer, "tokenizer", None),
    ):
        yield


def on_meshes(trainer: Trainer, inputs: dict[str, Any]) -> dict[str, Any]:
    """Distribute a batch as the loader does: over the data ranks, with the labels on the last mesh."""
    meshes = trainer._get_meshes_for_loader()

    def placed(name: str, tensor: paddle.Tensor) -> paddle.Tensor:
        mesh = meshes[-1 if name in trainer.label_names else 0]
        placements = [
            distributed.Shard(0) if axis == "dp" else distributed.Replicate() for axis in mesh.dim_names
        ]
        return distributed.shard_tensor(tensor, mesh, placements)

    return {
        name: placed(name, value) if isinstance(value, paddle.Tensor) else value
        for name, value in inputs.items()
    }


def loss_on_all_ranks(loss: paddle.Tensor) -> float:
    """Return the mean of a loss. If it is a distributed tensor, only one mesh may hold it."""
    if not loss.is_dist():
        return float(loss.astype("float32").mean())
    own = float(_replicated(loss).astype("float32").mean()) if loss._is_initialized() else None
    return next(found for found in all_gather_objects(own) if found is not None)


def honour_attention_mask(model: nn.Layer) -> None:
    for layer in model.sublayers(include_self=True):
        is_backbone = isinstance(layer, PretrainedModel) and type(layer).__name__.endswith(
            ("ModelAuto", "ModelNet")
        )
        if is_backbone and _pass_mask_on not in layer._forward_pre_hooks.values():
            keep_attention_masks(sys.modules[type(layer).__module__])
            layer.register_forward_pre_hook(_pass_mask_on, with_kwargs=True)
            layer.register_forward_post_hook(_restore_config, always_call=True)


def _pass_mask_on(backbone: nn.Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The backbone distributes the mask and the positions by itself, so it needs them as plain tensors."""
    inputs = inputs_by_name(backbone, args, kwargs)
    for name in ("attention_mask", "position_ids"):
        if inputs.get(name) is not None and inputs[name].is_dist():
            inputs[name] = _replicated(inputs[name])
    mask = inputs.get("attention_mask")
    # Causal attention alone hides padding on the right from every real token.
    if mask is None or (
        mask.ndim == 2 and (mask[:, 1:].astype("int32") <= mask[:, :-1].astype("int32")).all()
    ):
        return (), inputs
    if getattr(backbone.config, "use_flash_attention", False):
        if not type(backbone).__name__.startswith("Llama"):
            kind = type(backbone).__name__
            raise ASPError(f"{kind} ignores attention_mask under use_flash_attention: turn that off.")
        # Only the backbone sees this config. Its layers keep their flash kernel, which takes a mask.
        backbone.config = Overlay(backbone.config, use_flash_attention=False)
    return (), inputs


def _restore_config(backbone: nn.Layer, *_: Any) -> None:
    if isinstance(backbone.config, Overlay):
        backbone.config = backbone.config._base


def _replicated(tensor: paddle.Tensor) -> paddle.Tensor:
    mesh = tensor.process_mesh
    return local(distributed.reshard(tensor, mesh, [distributed.Replicate()] * mesh.ndim))
