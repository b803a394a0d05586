"""A shipped 8-GPU config through run_pretrain.py, on simulated devices at 1/256 of its size.

Widths and the sequence length are divided by 16, so that weights, activations and logits shrink 256 times.
Buckets and budgets are divided by 256. benchmarks/shipped_configs.py runs the full depth on eight devices.
"""

import functools
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import paddle
from paddle.distributed import sharding
from paddlenlp import transformers

from paddlenlp_asp import prune_model
from paddlenlp_asp.masks.arrays import PaddleOps
from paddlenlp_asp.runtime import tensors
from paddlenlp_asp.runtime.patching import replaced
from paddlenlp_asp.tasks.generate import Generate
from tests.device import simulator
from tests.device.meter import Meter
from tests.support import ROOT, example, fresh_names, run_example

SCALE = 256
CAPACITY = 79 * 2**30 // SCALE
SEQUENCE = 4096 // 16
# More than the configs take by default.
CALIBRATION_SAMPLES = 128
MODELS = {
    "llama": {
        "vocab_size": 128256 // 16,
        "hidden_size": 4096 // 16,
        "intermediate_size": 14336 // 16,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    },
    "qwen2": {
        "vocab_size": 152064 // 16,
        "hidden_size": 3584 // 16,
        "intermediate_size": 18944 // 16,
        "num_hidden_layers": 28,
        "num_attention_heads": 28,
        "num_key_value_heads": 4,
    },
}
# Fewer steps, accumulated batches and samples than the configs', which would only repeat the same peaks.
SHORT_RUN = {
    "max_steps": 3,
    "warmup_steps": 0,
    "gradient_accumulation_steps": 2,
    "logging_steps": 2,
    "save_steps": 2,
    "eval_steps": 2,
    "eval_iters": 1,
    "asp_calibration_samples": 2,
    "split": "8,2,0",
    "report_to": "none",
}


def prepare(folder, family, dense_blocks=None, **sizes):
    """Write a model of random weights and a corpus of random tokens. Later blocks may be sparse already."""
    fresh_names(0)
    sizes = MODELS[family] | sizes
    config = getattr(transformers, f"{family.title()}Config")(**sizes, max_position_embeddings=SEQUENCE)
    model = getattr(transformers, f"{family.title()}ForCausalLM")(config)
    for block in getattr(model, family).layers[dense_blocks or config.num_hidden_layers :]:
        prune_model(block)
    model.save_pretrained(str(folder / "dense"), safe_serialization=True)
    lengths = np.full(100, SEQUENCE + 1)
    ids = np.random.default_rng(0).integers(3, sizes["vocab_size"], lengths.sum())
    (folder / "data").mkdir()
    np.save(folder / "data/corpus_ids.npy", ids.astype("int32"))
    np.savez(folder / "data/corpus_idx.npz", lens=lengths)


def run(folder, config, capacity=CAPACITY, callbacks=(), **flags):
    """Run `config` of llm_configs/ on what `prepare` wrote. Returns this rank's costs and the metrics."""
    settings = SHORT_RUN | {
        "model_name_or_path": folder / "dense",
        "input_dir": folder / "data",
        "output_dir": folder / "out",
        "device": simulator.NAME,
        "max_seq_length": SEQUENCE,
        "sharding_comm_buffer_size_MB": 256 // SCALE,
        "tp_merge_chunk_mb": 256 / SCALE,
    }
    settings |= flags
    omitted = CALIBRATION_SAMPLES - settings["asp_calibration_samples"]
    meter = _MeterWithAllSamples(omitted if settings.get("asp_method") != "magnitude" else 0)
    script = example("run_pretrain")
    trainer = functools.partial(script.PretrainingTrainer, callbacks=[*(cls() for cls in callbacks), meter])
    simulator.counters().capacity = capacity
    with scaled_budgets(), replaced(script, "PretrainingTrainer", trainer):
        metrics = run_example("run_pretrain", ROOT / "llm_configs" / config, **settings)
    return dict(meter.costs), metrics


def scaled_budgets():
    """The fixed sizes in the package and in Paddle, for a model at 1/256 of its size."""
    stack = ExitStack()
    for owner, name in [(PaddleOps, "tile_size"), (tensors, "_MOST_VALUES")]:
        stack.enter_context(replaced(owner, name, getattr(owner, name) // SCALE))
    stack.enter_context(replaced(Generate, "scored_tokens", Generate.scored_tokens // 16))
    stack.enter_context(replaced(paddle.device, "get_device_properties", _scaled_properties))
    slicing = functools.partial(sharding.group_sharded_parallel, segment_size=2**20 // SCALE)
    stack.enter_context(replaced(sharding, "group_sharded_parallel", slicing))
    return stack


def _scaled_properties(_):
    return SimpleNamespace(total_memory=CAPACITY)


class _MeterWithAllSamples(Meter):
    """During pruning it takes up the memory of the calibration samples that the short run omits."""

    def __init__(self, omitted):
        super().__init__()
        self._omitted = omitted

    def on_prune_begin(self, *args, model, **kwargs):
        super().on_prune_begin(*args, **kwargs)
        # A rank first holds the states of all samples and of a third more. Its share then takes less.
        self._ballast = paddle.empty([4 * self._omitted // 3, SEQUENCE, model.config.hidden_size], "bfloat16")

    def on_prune_end(self, *args, **kwargs):
        del self._ballast
        super().on_prune_end(*args, **kwargs)
