"""One finished run, which several files read."""

import pytest

from paddlenlp_asp import compress
from tests.workflows.compress.support import MARKUP
from tests.workflows.support import (
    classifier,
    sentences,
)


@pytest.fixture(scope="session")
def dense(tmp_path_factory):
    return classifier(tmp_path_factory.mktemp("compress") / "dense")


@pytest.fixture(scope="session")
def finished(dense):
    text = [f"{sentence} {MARKUP}" for sentence in sentences(200)]
    options = {"text_file": text, "max_loss": 0.6, "num_samples": 16, "max_steps": 3}
    return compress(dense, output_dir=dense.with_name("out"), **options), dense.with_name("out"), options
