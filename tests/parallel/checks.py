"""The modes, and what it means to equal one process."""

import functools
import json
import tempfile
from collections import Counter

import numpy as np
import paddle
from paddlenlp import transformers
from safetensors.numpy import load_file

from tests.parallel import job
from tests.ranks import on_ranks
from tests.support import is_2_4, linears

STEPS = range(job.FLAGS["max_steps"])
TENSOR = {"tensor_parallel_degree": 2}
PIPELINE = {"pipeline_parallel_degree": 2, "gradient_accumulation_steps": 2}
STAGE1 = {"sharding": "stage1"}


def stage1(options):
    return STAGE1 | {"sharding_parallel_config": options}


def split_param(options=""):
    # It insists on half precision. At level O1 the CPU backend computes and stores all in fp32.
    return stage1(f"split_param {options}") | {"bf16": True, "amp_master_grad": True}


OVERLAP = split_param("enable_stage1_allgather_overlap")
FUSED = {"config": {"fuse_attention_qkv": True, "fuse_attention_ffn": True, "num_key_value_heads": 2}}


def one_process(**flags):
    return _one_process(json.dumps(flags, sort_keys=True))


@functools.cache
def _one_process(flags):
    with tempfile.TemporaryDirectory() as folder:
        return on_ranks(1, job.train, folder, **json.loads(flags))[0]


def run_each(count, folder, runs, function=job.train):
    """For each of `runs`, the ranks' results."""
    return list(zip(*on_ranks(count, job.run_each, function, folder, runs), strict=True))


def shards_for(result, full, flags):
    """What of the weights `full` the rank that gave `result` should hold."""
    config = job.SIZES | flags.get("config", {})
    family = config.pop("family", "Llama")
    config["tensor_parallel_degree"] = flags.get("tensor_parallel_degree", 1)
    config["tensor_parallel_rank"] = result.tensor_rank
    cls = getattr(transformers, f"{family}ForCausalLM")
    return job.tensor_shards(cls, job.config_for(family, config), full)


def assert_close(got, expected, tolerance=1e-4):
    assert expected
    assert got.keys() == expected.keys()
    for name, weight in got.items():
        np.testing.assert_array_equal(weight != 0, expected[name] != 0, err_msg=f"the mask of {name}")
        np.testing.assert_allclose(weight, expected[name], atol=tolerance, rtol=0, err_msg=name)


def assert_same_losses(result, reference, resumed_at=0):
    expected = reference.losses[resumed_at // job.FLAGS["logging_steps"] :]
    assert len(result.losses) == len(expected) > 0
    np.testing.assert_allclose(result.losses, expected, atol=1e-5, rtol=0)


def assert_equals_one_process(results, reference, flags, resumed_at=0):
    # Every rank holds every weight, but for a pipeline, in which every rank of at least one stage does.
    holders = Counter(name for result in results for name in result.weights)
    assert holders.keys() == reference.weights.keys()
    assert min(holders.values()) == len(results) // flags.get("pipeline_parallel_degree", 1)
    for result in results:
        assert_same_losses(result, reference, resumed_at)
        shards = shards_for(result, reference.weights, flags)
        assert_close(result.weights, {name: shards[name] for name in result.weights})


def assert_same_cost_of_pruning(results, reference):
    expected = next(entry for entry in reference.logs if "asp_dense_loss" in entry)
    for result in results:
        (found,) = (entry for entry in result.logs if "asp_dense_loss" in entry)
        for key in ("asp_dense_loss", "asp_pruned_loss"):
            np.testing.assert_allclose(found[key], expected[key], atol=1e-4, rtol=0)


def sparse_from(step, steps):
    """What `job.Watch` should see in a run of `steps`, whose model is pruned at `step`."""
    return {at: {at >= step} for at in steps}


def assert_sparse_from(step, results, steps=STEPS):
    for result in results:
        assert result.sparse_at_forward == sparse_from(step, steps)
        assert all(map(is_2_4, linears(result.weights).values()))


def saved_weights(folder):
    """Read without the package."""
    state = {}
    for file in folder.glob("model*.safetensors"):
        state |= load_file(file)
    for file in folder.glob("model_state*.pdparams"):
        state |= paddle.load(str(file), return_numpy=True)
    return state
