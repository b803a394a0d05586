import dataclasses
import json
import random

import pytest

from paddlenlp_asp import ASPError, ASPTrainingArguments
from paddlenlp_asp.parallel.options import ShardingOptions
from paddlenlp_asp.scripting import is_set, parse_arguments
from tests.parallel import job
from tests.ranks import on_ranks
from tests.support import ROOT, example

NAMES = [field.name for field in dataclasses.fields(ShardingOptions)]
HALF = {"sharding": "stage1", "bf16": True, "amp_master_grad": True}


@pytest.mark.parametrize("seed", range(10))
def test_every_spelling_means_the_same(seed):
    rng = random.Random(seed)
    chosen = rng.sample(NAMES, rng.randrange(len(NAMES)))
    expected = ShardingOptions(**dict.fromkeys(chosen, True))
    spellings = [gap.join(chosen) for gap in (" ", ",", ", ", " ,\t")]
    for spelling in [*spellings, chosen, str(chosen).replace("'", '"'), str(expected)]:
        assert ShardingOptions.parse(spelling) == expected


@pytest.mark.parametrize(
    ("options", "flags", "message"),
    [
        ("split_parm", HALF, "Did you mean 'split_param'"),
        ('["split_param"', HALF, "JSON list"),
        ([3], HALF, "option names"),
        ("", {"sharding": "stage4"}, "choose from stage1"),
        ("split_param", HALF | {"sharding": "stage2"}, "needs --sharding stage1"),
        ("enable_stage2_overlap", HALF, "needs --sharding stage2"),
        ("split_param", HALF | {"amp_master_grad": False}, "--amp_master_grad true"),
        ("split_param", HALF | {"bf16": False}, "--bf16 true"),
        ("enable_stage1_allgather_overlap", HALF, "needs split_param"),
        ("split_param enable_stage1_broadcast_overlap", HALF, "use enable_stage1_allgather_overlap"),
        ("split_param enable_stage1_tensor_fusion", HALF, "cannot go with"),
        ("enable_stage1_broadcast_overlap", HALF | {"logging_steps": 1}, "--logging_steps 2"),
    ],
)
def test_rejected_even_on_one_process(options, flags, message, tmp_path):
    with pytest.raises(ASPError, match=message):
        ASPTrainingArguments(str(tmp_path), sharding_parallel_config=options, **flags)


@pytest.mark.parametrize("kind", ["tensor_parallel", "pipeline_parallel", "sharding_parallel", "sharding"])
def test_a_degree_that_one_process_cannot_give_is_an_error(kind, tmp_path):
    with pytest.raises(ASPError, match="degree 2 needs a multiple of 2 processes, and this run has 1"):
        ASPTrainingArguments(str(tmp_path), sharding="stage1", **{f"{kind}_degree": 2})


@pytest.mark.slow
def test_degrees_count_together(tmp_path):
    flags = {"tensor_parallel_degree": 2, "sharding": "stage1", "sharding_parallel_degree": 2}
    for message in on_ranks(2, job.rejection, job.arguments, tmp_path, **flags):
        assert "needs a multiple of 4 processes, and this run has 2" in message


def parse_shipped_configs():
    script = example("run_pretrain")
    parsed = {}
    for path in (ROOT / "llm_configs").rglob("*.json"):
        if path.name.startswith(("sft", "lora")):
            continue
        auto = is_set("enable_auto_parallel", [str(path)])
        cls = script.AutoPretrainingArguments if auto else script.PretrainingArguments
        degrees = [f"--{kind}_parallel_degree=1" for kind in ("tensor", "pipeline", "sharding")]
        parsed[path] = parse_arguments(
            script.ModelArguments, script.DataArguments, cls, argv=[str(path), *degrees]
        )[2]
    return {
        str(path.relative_to(ROOT / "llm_configs")): (args.asp, args.sharding_options.overlaps_forward)
        for path, args in parsed.items()
    }


def test_no_shipped_config_prunes_a_trained_model_by_magnitude():
    for path in (ROOT / "llm_configs").rglob("*.json"):
        config = json.loads(path.read_text())
        assert "asp_method" not in config, path


def test_every_shipped_config_parses():
    # In a process of its own, because half precision turns the CPU backend on.
    (configs,) = on_ranks(1, parse_shipped_configs)
    assert all(asp for asp, _ in configs.values())
    assert {name for name, (_, overlaps) in configs.items() if overlaps} == {
        "llama/pretrain_argument.json",
        "qwen2/pretrain_argument.json",
        "cpu/sharding_overlap.json",
    }
