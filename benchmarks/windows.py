"""Windows of token ids from the start of a text, as `paddlenlp-asp eval` cuts them."""

from itertools import islice
from pathlib import Path
from typing import Any

from paddlenlp_asp.data.samples import Samples
from paddlenlp_asp.data.text import Text
from paddlenlp_asp.tasks import task_of


def windows_of(path: Path, model: Any, tokenizer: Any, count: int | None, length: int) -> list[Any]:
    windows = Samples(Text(path), task_of(model, tokenizer), length).windows()
    return [window["input_ids"] for window in islice(windows, count)]
