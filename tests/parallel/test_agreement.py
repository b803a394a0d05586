"""What one rank finds, all ranks act on."""

import numpy as np
import paddle
import pytest
from paddlenlp.trainer import TrainerCallback

from paddlenlp_asp import prune_model
from paddlenlp_asp.pruning.mask_state import mask_of
from paddlenlp_asp.runtime.tensors import flat_view, overwrite
from tests.parallel import job
from tests.parallel.checks import (
    FUSED,
    OVERLAP,
    PIPELINE,
    STAGE1,
    TENSOR,
    assert_equals_one_process,
    one_process,
    saved_weights,
    stage1,
)
from tests.ranks import on_ranks
from tests.support import linears

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            TENSOR | {"config": {"intermediate_size": 44}},
            "2:4 group of llama.layers.0.mlp.down_proj.weight: its 44 inputs make 22 a rank",
        ),
        (
            TENSOR
            | {"config": FUSED["config"] | {"intermediate_size": 44}}
            | {"asp_mask_algo": "mask_2d_greedy", "asp_exclude": "*down_proj*"},
            "gate_up_fused_proj.weight: its 44 outputs make 22 a rank",
        ),
        (PIPELINE | {"asp_exclude": "*layers.7.*"}, "matches no weight"),
        (
            PIPELINE | {"config": {"tie_word_embeddings": True}, "asp_include": "*embed_tokens*"},
            "tied across pipeline stages",
        ),
    ],
)
def test_every_rank_rejects(flags, message, tmp_path):
    for rejection in on_ranks(2, job.rejection, job.train, tmp_path, **flags):
        assert message in rejection


@pytest.mark.parametrize(
    ("mode", "settings"),
    [
        (PIPELINE, {"asp_exclude": "*layers.0.*"}),
        (TENSOR, {"config": {"intermediate_size": 42}}),
        (TENSOR, {"asp_include": "lm_head*"}),
    ],
    ids=["a stage with nothing to prune", "a weight that no degree could prune", "a split head"],
)
def test_the_choice_of_weights_is_that_of_one_process(mode, settings, tmp_path):
    results = on_ranks(2, job.train, tmp_path, **mode | settings)
    assert_equals_one_process(results, one_process(**settings), mode | settings)


def prune_with_nan_on_rank_1(folder, flags):
    model = job.build(job.arguments(folder, **flags))
    if paddle.distributed.get_rank() == 1:
        overwrite(flat_view(next(iter(linears(model.state_dict()).values())), 0, 1), paddle.full([1], np.nan))
    return job.rejection(prune_model, model), all(job.values(w).all() for w in model.parameters())


@pytest.mark.parametrize("flags", [TENSOR, PIPELINE], ids=str)
def test_nan_on_one_rank_stops_all_before_any_weight_changes(flags, tmp_path):
    for rejection, untouched in on_ranks(2, prune_with_nan_on_rank_1, tmp_path, flags):
        assert "NaN" in rejection
        assert untouched


class KeptWeightsHitZero(TrainerCallback):
    """Leaves nothing but the sign of zero to tell the mask by."""

    def on_step_end(self, args, state, control, model, **_):
        for weight in model.parameters() if state.global_step == 2 else ():
            if mask_of(weight):
                weight.asp_layout().finish_gathers()
                overwrite(flat_view(weight), paddle.zeros(weight.shape))


@pytest.mark.parametrize("flags", [STAGE1, OVERLAP], ids=str)
def test_kept_zeros_of_other_ranks_reach_the_checkpoint(flags, tmp_path):
    saving = {"max_steps": 2, "save_strategy": "steps", "save_steps": 2}
    on_ranks(2, job.train, tmp_path, callbacks=[KeptWeightsHitZero], **flags | saving)
    for name, saved in linears(saved_weights(tmp_path / "checkpoint-2")).items():
        np.testing.assert_array_equal(np.signbit(saved), one_process().weights[name] != 0)


@pytest.mark.parametrize("flags", [{"sharding": "stage3"}, stage1("enable_stage1_overlap")], ids=str)
def test_stock_loses_weight_decay_and_asp_trainer_does_not_even_dense(flags, tmp_path):
    reference = one_process(asp=False)
    assert_equals_one_process(on_ranks(2, job.train, tmp_path, asp=False, **flags), reference, flags)
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        assert_equals_one_process(on_ranks(2, job.train, tmp_path, "stock", **flags), reference, flags)
