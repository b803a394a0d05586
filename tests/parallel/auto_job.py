"""The run of `job`, under semi-auto parallel."""

from types import SimpleNamespace

import numpy as np
import paddle
from paddle import distributed
from paddlenlp.trainer.auto_training_args import AutoTrainingArguments
from paddlenlp.transformers import LlamaForCausalLM3DAuto, LlamaPretrainingCriterion3DAuto

from paddlenlp_asp import ASPAutoTrainer, ASPAutoTrainingArguments, ASPCallback
from paddlenlp_asp.integrations.paddlenlp.auto import AutoTrainer
from paddlenlp_asp.parallel.mesh import shard_bounds
from paddlenlp_asp.pruning.mask_state import mask_of
from paddlenlp_asp.runtime.tensors import local
from tests.parallel import job
from tests.support import Logs, Tokens, fresh_names


def block(tensor):
    """This rank's values, and where they lie in the full tensor."""
    return job.values(local(tensor)), tuple(slice(*span) for span in shard_bounds(tensor))


def train(folder, entry="flags", config=None, resume=None, callbacks=(), shuffled=False, size=8, **flags):
    sizes, extra = job.SIZES | (config or {}), [cls() for cls in callbacks]
    if entry == "flags":
        args, cls, own = (
            job.arguments(folder, ASPAutoTrainingArguments, **{"asp": True} | flags),
            ASPAutoTrainer,
            [],
        )
    else:
        own = [ASPCallback(method="magnitude", start_step=flags.pop("asp_start_step", 0))] * (
            entry == "callback"
        )
        args, cls = (
            job.arguments(folder, AutoTrainingArguments, enable_auto_parallel=True, **flags),
            AutoTrainer,
        )
    state = job.initial_weights("Llama", sizes)
    fresh_names(0)
    config = job.config_for("Llama", sizes | {"tensor_parallel_degree": args.tensor_parallel_degree})
    model = LlamaForCausalLM3DAuto(config)
    for name, weight in model.state_dict().items():
        weight.set_value(state[name])
    logs, watch, data = Logs(), job.Watch(model), Tokens(job.BATCH * size)
    trainer = cls(
        model=model,
        criterion=LlamaPretrainingCriterion3DAuto(config),
        args=args,
        train_dataset=data,
        eval_dataset=Tokens(job.BATCH),
        callbacks=[*own, logs, watch, *extra],
    )
    if not shuffled:
        trainer._get_train_sampler = lambda: paddle.io.BatchSampler(data, batch_size=job.BATCH)
    trainer.train(resume_from_checkpoint=resume)
    trainer.save_model()
    weights, masters = model.state_dict(), trainer.optimizer._master_weights
    return SimpleNamespace(
        losses=logs.of("loss"),
        logs=logs.entries,
        blocks={name: block(weight) for name, weight in weights.items()},
        masters={name: block(masters[w.name]) for name, w in weights.items() if w.name in masters},
        mask_bytes=sum(
            mask.stored.size for mask in map(mask_of, weights.values()) if mask and mask.shard.size
        ),
        sparse_at_forward=watch.sparse,
        notes=[callback.notes for callback in extra],
    )


def assert_blocks_close(blocks, full, tolerance=1e-4):
    assert full
    assert blocks.keys() == full.keys()
    for name, (values, where) in blocks.items():
        np.testing.assert_array_equal(values != 0, full[name][where] != 0, err_msg=f"the mask of {name}")
        np.testing.assert_allclose(values, full[name][where], atol=tolerance, rtol=0, err_msg=name)


def mesh_of(*ranks):
    return distributed.ProcessMesh(list(ranks), dim_names=["x"])
