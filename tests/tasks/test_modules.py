"""A model of sentence-transformers is judged as what it is, or not at all."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from safetensors.numpy import save_file

from paddlenlp_asp import ASPError, compare, compress, export, prune
from tests.tasks.test_embed import DENSE, TEXTS, assert_scores, backbones, embedders, vectors  # noqa: F401
from tests.workflows.support import build, save

PAIRS = [(TEXTS[at % 3] + " .", text) for at, text in enumerate(TEXTS[:12])]


def write(folders, file, content):
    for folder in folders:
        (folder / file).write_text(json.dumps(content))


def test_truncate_dim_cuts_the_vector(backbones, tmp_path):  # noqa: F811
    models = embedders(backbones, tmp_path, "mean_tokens", {"truncate_dim": 3})
    cut = [vectors(model, "mean_tokens", TEXTS[:12])[:, :3] for model in models]
    unit = [one / np.linalg.norm(one, axis=1, keepdims=True) for one in cut]
    assert compare(*models, text_file=TEXTS[:12]).cosine == pytest.approx(
        (unit[0] * unit[1]).sum(1).mean(), abs=1e-5
    )


@pytest.mark.parametrize(
    ("file", "content", "named"),
    [
        ("modules.json", [{"path": "1_Pooling", "type": "st.SpladePooling"}], "the module SpladePooling"),
        ("3_Normalize/config.json", {"module_input_name": "token_embeddings"}, "the module Normalize"),
        (
            "sentence_bert_config.json",
            {"processing_kwargs": {"text": {"max_length": 4}}},
            "processing_kwargs",
        ),
        ("sentence_bert_config.json", {"modality_config": {"message": {}}}, "modality_config"),
        (
            "sentence_bert_config.json",
            {"modality_config": {"text": {"method_output_name": "pooler_output"}}},
            "modality_config",
        ),
        ("sentence_bert_config.json", {"query_length": 4}, "query_length"),
        ("config_sentence_transformers.json", {"similarity_fn_name": "manhattan"}, "similarity_fn_name"),
        ("config_sentence_transformers.json", {"model_type": "CrossEncoder"}, "one score for a pair"),
    ],
)
def test_what_is_not_computed_gets_no_verdict(file, content, named, backbones, tmp_path):  # noqa: F811
    dense, pruned = embedders(backbones, tmp_path, "mean_tokens")
    (dense / "3_Normalize").mkdir()
    write([dense], file, content)
    with pytest.raises(ASPError, match=named):
        compare(dense, pruned, text_file=TEXTS)
    with pytest.raises(ASPError, match=named):
        compress(dense, text_file=TEXTS, output_dir=tmp_path / "out")
    result = prune(dense, method="wanda", calibration_file=TEXTS, output_dir=tmp_path / "out")
    assert result.verdict.startswith("No verdict") and named in result.verdict


def test_a_reranker_of_pooling_and_dense_exports_its_score(backbones, tmp_path):  # noqa: F811
    models = embedders(backbones, tmp_path, "cls_token", {"model_type": "CrossEncoder"})
    write(models, "modules.json", json.loads((models[0] / "modules.json").read_text())[:3])
    for model in models:
        save_file(
            {name: values[:1] / 9 for name, values in DENSE.items()}, model / "2_Dense/model.safetensors"
        )
    export(models[1], format="onnx", output_dir=tmp_path / "onnx")
    assert onnxruntime.InferenceSession(tmp_path / "onnx/model.onnx").get_outputs()[-1].name == "scores"
    of_folder, of_file = (compare(models[0], one, text_file=PAIRS) for one in (models[1], tmp_path / "onnx"))
    assert "top_overlap" in of_file.scores and of_file.squared_error == pytest.approx(
        of_folder.squared_error, rel=1e-3
    )


@pytest.mark.transformers
def test_the_scores_of_rerankers_are_those_of_sentence_transformers(backbones, tmp_path):  # noqa: F811
    for name in ("dense", "pruned"):
        model = build("LlamaForCausalLM", vocab_size=320, max_position_embeddings=64)
        source = save(model, tmp_path / f"{name}-paddle", name == "pruned", tokenizer=True)
        export(source, format="hf", allow_dense=True, output_dir=tmp_path / f"{name}-llama")
    pairs = [*PAIRS, ("a", " ".join(TEXTS[:30]))]
    (tmp_path / "pairs.json").write_text(json.dumps(pairs))
    script = Path(__file__).with_name("rerankers_in_sentence_transformers.py")
    subprocess.run([os.environ["TRANSFORMERS_PYTHON"], script, tmp_path, backbones], check=True)
    for kind, scores in json.loads((tmp_path / "scores.json").read_text()).items():
        result = compare(tmp_path / f"{kind}-dense", tmp_path / f"{kind}-pruned", text_file=pairs)
        assert result.squared_error == pytest.approx(np.square(np.subtract(*scores)).mean(), rel=1e-3), kind


def test_compress_takes_a_model_whose_modules_have_folders(backbones, tmp_path):  # noqa: F811
    dense = embedders(backbones, tmp_path, "mean_tokens")[0]
    options = {"format": "hf", "max_steps": 1, "num_samples": 8, "max_loss": 0.9}
    assert compress(dense, text_file=TEXTS, output_dir=tmp_path / "out", **options).ok
    assert (tmp_path / "out/2_Dense/model.safetensors").is_file() and not (tmp_path / "out/work").exists()
