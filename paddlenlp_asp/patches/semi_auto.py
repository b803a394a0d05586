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

import paddle
from paddle import distributed, nn
from paddle.distributed.flex_checkpoint.dcp.utils import flatten_state_dict
from paddle.io import DataLoader
from paddlenlp.trainer import Trainer, TrainerState, TrainingArguments
from paddlenlp.transformers import PretrainedModel

from ..errors import ASPError
from ..runtime.outputs import inputs_by_name
from ..runtime.patching import Overlay, layers_in, replaced
from ..runtime.ranks import all_gather_objects
from ..runtime.tensors import over_replicas, whole
from .kernels import keep_attention_masks

_BACKBONES = ("ModelAuto", "ModelNet")


def auto_trainer_class() -> type[Trainer]:
    """Import `AutoTrainer`, while the modules that have moved also answer to their old names."""
    aliases = []
    for module in ("", ".load_state_dict", ".metadata", ".utils"):
        old_name = f"paddle.distributed.checkpoint{module}"
        if old_name not in sys.modules:
            sys.modules[old_name] = import_module(f"paddle.distributed.flex_checkpoint.dcp{module}")
            aliases.append(old_name)
    try:
        return import_module("paddlenlp.trainer.auto_trainer").AutoTrainer
    finally:
        for name in aliases:
            del sys.modules[name]


def load_nested(load: Callable[..., None], state: dict[str, object], path: str) -> None:
    """Load a nested `state` in place, with a `load` that takes a flat one."""
    load(flatten_state_dict(state)[0], path)


def at_resumed_epoch(loader: DataLoader, state: TrainerState) -> DataLoader:
    """Set the loader's shuffle to that of the epoch in which a resumed run goes on, and return the loader."""
    sampler: paddle.io.BatchSampler = getattr(loader, "batch_sampler", None)
    if state.global_step and getattr(sampler, "shuffle", False):
        sampler.set_epoch(state.global_step // len(sampler))
    return loader


def load_best_model(trainer: Trainer) -> None:
    """Do what `load_best_model_at_end` asks for, if this is a semi-auto Trainer."""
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

    def skip(*_: object, **__: object) -> None:
        pass

    with (
        replaced(import_module("paddlenlp.trainer.auto_trainer"), "paddle", Overlay(paddle, save=skip)),
        replaced(TrainerState, "save_to_json", skip),
        replaced(trainer, "tokenizer", None),
    ):
        yield


def on_meshes(trainer: Trainer, inputs: dict[str, paddle.Tensor]) -> dict[str, paddle.Tensor]:
    """Distribute a batch as the loader does: over the data ranks, with the labels on the last mesh."""
    meshes = trainer._get_meshes_for_loader()
    placed = dict(inputs)
    for name, value in inputs.items():
        if isinstance(value, paddle.Tensor):
            mesh = meshes[-1] if name in trainer.label_names else meshes[0]
            placed[name] = distributed.shard_tensor(value, mesh, over_replicas(mesh, distributed.Shard(0)))
    return placed


def loss_on_all_ranks(loss: paddle.Tensor) -> float:
    """Return the mean of a loss. If it is a distributed tensor, only one mesh may hold it."""
    if not loss.is_dist():
        return float(loss.astype("float32").mean())
    own = None
    if loss._is_initialized():
        own = loss_on_all_ranks(whole(loss))
    return next(found for found in all_gather_objects(own) if found is not None)


def honour_attention_mask(model: nn.Layer) -> None:
    """Make the backbone of a semi-auto model use the attention mask of a batch."""
    for layer in layers_in(model, PretrainedModel):
        is_backbone = type(layer).__name__.endswith(_BACKBONES)
        if is_backbone and _pass_mask_on not in layer._forward_pre_hooks.values():
            keep_attention_masks(sys.modules[type(layer).__module__])
            layer.register_forward_pre_hook(_pass_mask_on, with_kwargs=True)
            layer.register_forward_post_hook(_restore_config, always_call=True)


def _pass_mask_on(
    backbone: nn.Layer, args: tuple[object, ...], kwargs: dict[str, object]
) -> tuple[tuple[()], dict[str, object]]:
    """Give the backbone the mask and the positions as plain tensors. It distributes them by itself."""
    inputs = inputs_by_name(backbone, args, kwargs)
    for name in ("attention_mask", "position_ids"):
        if inputs.get(name) is not None:
            inputs[name] = whole(inputs[name])
    if _needs_mask(inputs.get("attention_mask")) and getattr(backbone.config, "use_flash_attention", False):
        kind = type(backbone).__name__
        if not kind.startswith("Llama"):
            raise ASPError(f"{kind} ignores attention_mask under use_flash_attention: turn that off.")
        # Only the backbone sees this config. Its layers keep their flash kernel, which takes a mask.
        backbone.config = Overlay(backbone.config, use_flash_attention=False)
    return (), inputs


def _needs_mask(mask: paddle.Tensor | None) -> bool:
    """Return False if causal attention is enough. It hides padding on the right from every real token."""
    if mask is None:
        return False
    if mask.ndim != 2:
        return True
    mask = mask.astype("int32")
    return bool((mask[:, 1:] > mask[:, :-1]).any())


def _restore_config(backbone: nn.Layer, *_: object) -> None:
    if isinstance(backbone.config, Overlay):
        backbone.config = backbone.config._base
