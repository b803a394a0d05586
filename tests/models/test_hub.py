"""Real models, in the libraries that their users load them with."""

import json
import os
import subprocess

import numpy as np
import pytest

from paddlenlp_asp.formats.tokenizer import write_tokenizer
from paddlenlp_asp.models.config import load_config
from paddlenlp_asp.models.tokenizer import load_tokenizer
from tests.support import ROOT
from tests.workflows.support import succeed

pytestmark = [pytest.mark.hub, pytest.mark.transformers]
TEXTS = [
    "How many weights does 2:4 keep?",
    " It keeps  TWO of four,\nnaïve café.",
    "稀疏 models 🙂 don't $1,024.50",
]
NAMES = [
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "distilbert/distilbert-base-cased-distilled-squad",
    "dslim/bert-base-NER",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    "sentence-transformers/all-mpnet-base-v2",
]


def in_transformers(command, *names):
    script = ROOT / "tests/models/hub_in_transformers.py"
    words = [os.environ["TRANSFORMERS_PYTHON"], script, command, json.dumps(TEXTS), *names]
    done = subprocess.run(words, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


def test_tokenizers_give_the_same_ids_after_import_and_after_export(tmp_path):
    ours, exports = [], []
    for index, name in enumerate(NAMES):
        config = load_config(name)
        config.save_pretrained(saved := tmp_path / f"saved {index}")
        load_tokenizer(name).save_pretrained(str(saved))
        tokenizer = load_tokenizer(saved)
        inputs = [*([text] for text in TEXTS), TEXTS[:2]]
        ours.append(
            [dict(tokenizer(*texts)) for texts in inputs] + [tokenizer.pad_token_id, tokenizer.mask_token_id]
        )
        exports.append(tmp_path / f"export {index}")
        exports[-1].mkdir()
        write_tokenizer(tokenizer, config, exports[-1])
        (exports[-1] / "config.json").write_text(json.dumps(config.hf_origin["config"]))
    theirs = in_transformers("tokenize", *NAMES, *exports)
    for name, own, original, exported in zip(NAMES, ours, theirs, theirs[len(NAMES) :], strict=False):
        # DistilBERT takes no segments, whether or not a release of transformers returns them.
        for inputs in original[:4] if "distilbert" in name else ():
            inputs.pop("token_type_ids", None)
        assert own == original[:-1] and exported == original, name


def test_an_embedder_and_a_reranker_come_out_the_same_in_sentence_transformers(tmp_path, capsys):
    names = []
    for name in ("sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"):
        pruned, exported = (tmp_path / f"{stage} {len(names)}" for stage in ("pruned", "exported"))
        # One pruned weight changes the outputs so little that any other change shows.
        others = ["*layers.[1-5].*", "*linear*", "*[qvt]_proj*"]
        succeed(capsys, "prune", name, "--exclude", *others, "--method=magnitude", "--output_dir", pruned)
        succeed(capsys, "export", pruned, "--format", "hf", "--output_dir", exported)
        names += [name, exported if names else pruned]
    (dense, sparse), scores = in_transformers("embed", *names)
    np.testing.assert_allclose(np.linalg.norm(sparse, axis=1), 1, atol=1e-5)
    assert (np.sum(np.multiply(dense, sparse), 1) > 0.97).all() and dense != sparse
    assert min(scores[0]) < -5
    np.testing.assert_allclose(scores[1], scores[0], atol=1)
