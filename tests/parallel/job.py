"""What a rank runs: the same small Llama on the same global batches, under any parallel flags."""

import functools
import zlib
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
from paddle.base.core import ProcessGroupGloo
from paddle.distributed import fleet, sharding
from paddlenlp import transformers
from paddlenlp.peft import LoRAConfig, LoRAModel
from paddlenlp.trainer import Trainer, TrainerCallback, TrainingArguments
from paddlenlp.utils.batch_sampler import DistributedBatchSampler

from paddlenlp_asp import ASPCallback, ASPError, ASPTrainer, ASPTrainingArguments, enable_cpu_parallel
from paddlenlp_asp.pruning.mask_state import mask_of
from paddlenlp_asp.runtime import optimizers
from paddlenlp_asp.runtime.patching import replaced
from paddlenlp_asp.runtime.tensors import local
from tests.parallel.late_gathers import in_flight, late_gathers
from tests.support import Logs, Tokens, current_device, fresh_names, is_2_4

BATCH = 4
# Rows of 48 and 88 make a rank's slice start inside a group.
SIZES = {
    "vocab_size": 32,
    "hidden_size": 48,
    "intermediate_size": 88,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 16,
    "seq_length": 8,
    "use_cache": False,
}
FLAGS = {
    "max_steps": 4,
    "learning_rate": 1e-3,
    "adam_epsilon": 1e-6,
    "weight_decay": 0.5,
    "lr_scheduler_type": "constant",
    "logging_steps": 2,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
    "unified_checkpoint": True,
}


def arguments(folder, cls=ASPTrainingArguments, **flags):
    enable_cpu_parallel()
    if issubclass(cls, ASPTrainingArguments):
        # The norms of `initial_weights` are random, so the model would count as trained.
        flags = {"asp_method": "magnitude"} | flags
    args = cls(str(folder), **FLAGS | {"device": current_device()} | flags)
    args.per_device_train_batch_size = BATCH // args.dataset_world_size // args.gradient_accumulation_steps
    args.per_device_eval_batch_size = BATCH // args.dataset_world_size
    if args.pipeline_parallel_degree > 1:
        fleet.fleet._user_defined_strategy.pipeline_configs = {
            "micro_batch_size": args.per_device_train_batch_size
        }
    return args


def config_for(family, settings):
    config = getattr(transformers, f"{family}Config")(**settings)
    # The constructor forgets some, such as the fusions.
    config.update(settings)
    return config


def initial_weights(family, config):
    """The same for every layout."""
    return dict(_initial_weights(family, tuple(config.items())))


@functools.cache
def _initial_weights(family, settings):
    config = dict(settings)
    fresh_names(0)
    full = getattr(transformers, f"{family}ForCausalLM")(config_for(family, config))
    return {
        name: np.float32(
            np.random.default_rng(zlib.crc32(tensor.name.encode())).normal("norm" in name, 0.1, tensor.shape)
        )
        for name, tensor in full.state_dict().items()
    }


def tensor_shards(cls, config, state):
    if config.tensor_parallel_degree <= 1:
        return state
    split = cls.get_tensor_parallel_convert_actions(config, list(state), ignore_error=True)
    return {name: split[name](w) if name in split else w for name, w in state.items()}


def build(args, family="Llama", **config):
    config = SIZES | config
    parallel = {
        "tensor_parallel_degree": max(args.tensor_parallel_degree, 1),
        "tensor_parallel_rank": args.tensor_parallel_rank,
        "sequence_parallel": args.sequence_parallel,
        "recompute": args.recompute,
    }
    state = initial_weights(family, config)
    fresh_names(0)
    cls = getattr(transformers, f"{family}ForCausalLM{'Pipe' * (args.pipeline_parallel_degree > 1)}")
    model = cls(config_for(family, config | parallel))
    shards = tensor_shards(cls, model.config, state)
    for name, tensor in model.state_dict().items():
        tensor.set_value(np.array(shards[name], order="C"))
    return model


def with_adapters(model, args):
    """Every layout starts from the same factors."""
    model = LoRAModel(model, LoRAConfig(target_modules=[".*_proj"], r=2, lora_alpha=4))
    for name, factor in model.model.state_dict().items():
        if name.endswith(("lora_A", "lora_B")):
            axis, shards = name.endswith("B"), args.tensor_parallel_degree if factor.is_distributed else 1
            shape = [size * (shards if at == axis else 1) for at, size in enumerate(factor.shape)]
            full = np.float32(np.random.default_rng(zlib.crc32(name.encode())).normal(0, 0.1, shape))
            factor.set_value(np.split(full, shards, int(axis))[args.tensor_parallel_rank % shards].copy())
    return model


def values(tensor):
    return tensor.detach().astype("float32").numpy().copy()


class Watch(TrainerCallback):
    """What the forward pass sees, and what a step sends."""

    is_pruning = False

    def __init__(self, model):
        self.step, self.sparse, self.pending, self.collectives = 0, {}, [], 0
        for name, layer in model.named_sublayers():
            if name.endswith("_proj") and not layer.weight.shape[0] % 4:
                layer.register_forward_post_hook(self.look)

    def look(self, layer, *_):
        if not self.is_pruning:
            self.sparse.setdefault(self.step, set()).add(is_2_4(values(local(layer.weight))))

    def on_prune_begin(self, *_, **__):
        self.is_pruning = True

    def on_prune_end(self, *_, **__):
        self.is_pruning = False

    def on_step_begin(self, args, state, control, **_):
        self.step = state.global_step
        self.pending.append(len(in_flight))

    def counting(self, name):
        real = getattr(ProcessGroupGloo, name)

        def counted(*args):
            self.collectives += self.step > 0
            return real(*args)

        return replaced(ProcessGroupGloo, name, counted)

    def on_epoch_end(self, *_, **__):
        self.in_steps = self.collectives


def make_trainer(folder, entry, config, callbacks, flags, watching=True):
    shuffled, adapters = flags.pop("shuffled", False), flags.pop("adapters", False)
    if entry == "flags":
        args, cls, own = arguments(folder, **{"asp": True} | flags), ASPTrainer, []
    else:
        settings = {name[4:]: flags.pop(name) for name in list(flags) if name.startswith("asp_")}
        own = [ASPCallback(**{"method": "magnitude"} | settings)] if entry in ("callback", "added") else []
        args, cls = arguments(folder, TrainingArguments, **flags), Trainer
    model = build(args, **config or {})
    if adapters:
        model = with_adapters(model, args)
    logs, watch = Logs(), Watch(model) if watching else TrainerCallback()
    data = Tokens(BATCH * 8)
    callbacks = [*([] if entry == "added" else own), logs, watch, *callbacks]
    trainer = cls(model=model, args=args, train_dataset=data, eval_dataset=Tokens(BATCH), callbacks=callbacks)
    if entry == "added":
        trainer.add_callback(*own)
    if not shuffled:
        trainer._get_train_sampler = lambda: DistributedBatchSampler(
            data, args.per_device_train_batch_size, args.dataset_world_size, args.dataset_rank
        )
    return trainer, logs, watch


def small_shards():
    """Buckets and slices of a size that suits a tiny model."""
    helper = fleet.meta_optimizers.dygraph_optimizer.dygraph_sharding_optimizer
    by_size = helper.assign_group_by_size
    stack = ExitStack()
    stack.enter_context(replaced(helper, "assign_group_by_size", lambda weights, _: by_size(weights, 20_000)))
    slicing = functools.partial(sharding.group_sharded_parallel, segment_size=2400)
    stack.enter_context(replaced(sharding, "group_sharded_parallel", slicing))
    return stack


def train(folder, entry="flags", config=None, resume=None, callbacks=(), **flags):
    """`entry` is flags (ASPTrainer), stock, or the stock Trainer with ASPCallback as callback or added."""
    extra = [cls() for cls in callbacks]
    trainer, logs, watch = make_trainer(folder, entry, config, extra, flags)
    with small_shards() as stack:
        stack.enter_context(late_gathers())
        for name in ("all_reduce", "all_gather", "all_gather_into_tensor", "broadcast", "reduce"):
            stack.enter_context(watch.counting(name))
        trainer.train(resume_from_checkpoint=resume)
        if wrapper := optimizers.stage3_wrapper(trainer.optimizer):
            wrapper.get_all_parameters(convert2cpu=True)
    if isinstance(trainer.model, LoRAModel):
        trainer.model.merge()
    state = getattr(trainer.model, "model", trainer.model).state_dict()
    state = {name: weight for name, weight in state.items() if "lora_" not in name}
    masters = getattr(optimizers.updaters(trainer.optimizer)[-1], "_master_weights", {})
    masks = {name: mask for name, weight in state.items() if (mask := mask_of(weight))}
    return SimpleNamespace(
        losses=logs.of("loss"),
        logs=logs.entries,
        weights={name: values(tensor) for name, tensor in state.items()},
        masters={name: values(masters[w.name]) for name, w in state.items() if w.name in masters},
        dtypes={str(weight.dtype) for name, weight in state.items() if "_proj" in name},
        tensor_rank=trainer.args.tensor_parallel_rank,
        mask_bytes=sum(mask.stored.size for mask in masks.values() if mask.shard.size),
        masks={name: mask.keep.numpy() * 1 for name, mask in masks.items() if mask.shard.size},
        parts={name: (mask.shard.begin, mask.shard.size) for name, mask in masks.items()},
        sparse_at_forward=watch.sparse,
        pending=watch.pending,
        collectives=watch.in_steps,
        notes=[callback.notes for callback in extra if hasattr(callback, "notes")],
    )


def run_each(function, folder, runs):
    """Several runs of one mode in one launch, which takes longer than they do. Run 0 saves in `folder/0`."""
    return [function(folder / str(index), **flags) for index, flags in enumerate(runs)]


def rejection(function, *args, **kwargs):
    """The message with which this rank rejects."""
    try:
        function(*args, **kwargs)
    except ASPError as error:
        return str(error)
    return None
