"""A pretraining corpus: its sources, their weights, and the split into training, validation and test."""

import math
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from ..data.text import Text
from ..data.tokens import TokenFile
from ..errors import ASPError, naming_write_errors
from ..storage.digest import digest_of, digest_of_files
from ..storage.output_folder import atomic_folder
from ..tasks.encoding import encode
from .vocabulary import build_tokenizer
from .windows import Span, Windows

_CHECKED_TOKENS = 1 << 20
# It is in each cached file's name, so that a change of format or tokenising never reads an old file.
_CACHE_VERSION = 3


class Corpus:
    """`input_dir` is a file, a folder, a preprocessed data set's prefix, or `weight path weight path ...`."""

    def __init__(self, input_dir: str, encoding: str | None = None) -> None:
        self._sources: list[tuple[float | None, Text | TokenFile]] = []
        self._token_files: list[Path] = []
        self._training_share = 1.0
        for weight, name in _weighted_names(input_dir):
            text = Text(name, encoding)
            found: Sequence[Text | TokenFile] = text.token_files or [text]
            self._sources += [(weight and weight / len(found), source) for source in found]

    @property
    def raw_texts(self) -> list[Text]:
        return [source for _, source in self._sources if isinstance(source, Text)]

    def build_tokenizer(self, vocab_size: int, folder: Path) -> Any:
        if len(self.raw_texts) < len(self._sources):
            raise ASPError("The corpus mixes text and token ids: name the tokenizer that made the ids.")
        return build_tokenizer(self.raw_texts, vocab_size, folder)

    def split(
        self, shares: str, length: int, tokenizer: Any, vocab_size: int, cache: Path
    ) -> tuple[Windows, Windows, Windows]:
        """Cut each source into training, validation and test windows of `length` tokens, in that order."""
        if length < 1:
            raise ASPError(f"max_seq_length must be at least 1, not {length}.")
        fractions = _split_fractions(shares)
        cuts = []
        for _, source in self._sources:
            tokens = _tokenized(source, tokenizer, cache) if isinstance(source, Text) else source
            name = source.name if isinstance(source, Text) else str(source.path)
            _check_ids(tokens, name, vocab_size)
            cuts.append((tokens, _counts(tokens.length, length, fractions, name)))
        weights = [weight for weight, _ in self._sources]
        self._token_files = [tokens.path for tokens, _ in cuts]
        self._training_share = fractions[0]
        train, validation, test = (Windows(_spans(cuts, weights, split), length) for split in range(3))
        return train, validation, test

    def digest(self) -> str:
        """Return a value that changes when the training tokens or their weights do. Call it after `split`."""
        weights = [weight for weight, _ in self._sources]
        return digest_of([digest_of_files(self._token_files), weights, self._training_share])


def _check_ids(tokens: TokenFile, name: str, vocab_size: int) -> None:
    if not tokens.length:
        raise ASPError(f"The corpus is empty: {name} has no text.")
    ids = tokens.read(0, _CHECKED_TOKENS)
    if ids.min() < 0 or ids.max() >= vocab_size:
        raise ASPError(f"{name} has token ids {ids.min()} to {ids.max()}, but vocab_size is {vocab_size}.")


def _counts(tokens: int, length: int, fractions: list[float], name: str) -> list[int]:
    """Return the number of windows in each split. A split with any fraction gets at least one."""
    windows = (tokens - 1) // length
    counts = [max(round(windows * fraction), 1) if fraction else 0 for fraction in fractions]
    counts[fractions.index(max(fractions))] -= sum(counts) - windows
    if any(count < 1 for count, fraction in zip(counts, fractions, strict=True) if fraction):
        raise ASPError(
            f"{name} is too small for its split: {tokens} tokens make {windows} windows of {length}. "
            "Add text, or lower max_seq_length."
        )
    return counts


def _spans(
    cuts: Sequence[tuple[TokenFile, list[int]]], weights: list[float | None], split: int
) -> list[Span]:
    # Weights mix the training data. Evaluation reads each window once.
    per_weight = sum(counts[split] for _, counts in cuts) / sum(weight or 1 for weight in weights)
    spans = []
    for (tokens, counts), weight in zip(cuts, weights, strict=True):
        if count := counts[split]:
            drawn = max(round(weight * per_weight), 1) if weight and not split else count
            spans.append(Span(tokens, sum(counts[:split]), count, drawn))
    return spans


def _weighted_names(input_dir: str) -> list[tuple[float | None, str]]:
    """Return the names in `weight path weight path ...`, or else `input_dir` itself with no weight."""
    words = input_dir.split()
    if len(words) < 2 or len(words) % 2 or os.path.exists(input_dir):
        return [(None, input_dir)]
    try:
        weights = [float(word) for word in words[::2]]
    except ValueError:
        return [(None, input_dir)]
    if not all(0 < weight < math.inf for weight in weights):
        raise ASPError(f"The weights in input_dir must be positive: {input_dir!r}")
    # Scale them so that no sum overflows and no weight rounds to zero.
    scaled = [max(weight / max(weights), 1e-12) for weight in weights]
    return list(zip(scaled, words[1::2], strict=True))


def _split_fractions(shares: str) -> list[float]:
    try:
        numbers = [float(share) for share in re.split(r"[,/\s]+", shares.strip())]
    except ValueError:
        numbers = []
    if not 0 < len(numbers) <= 3 or not 0 < sum(numbers) < math.inf or min(numbers) < 0:
        raise ASPError(f"split must be up to three shares, such as 949,50,1, not {shares!r}.")
    return [number / sum(numbers) for number in [*numbers, 0, 0][:3]]


def _tokenized(text: Text, tokenizer: Any, cache: Path) -> TokenFile:
    """Write the ids to `cache`, with the end-of-text token after each document, unless they are there."""
    probe = encode(tokenizer, " Casing, spaces  and 123 é 字\n")
    # The digest of a huge file reads only parts of it, so its time counts too.
    files = digest_of_files(text.files), [(file.name, file.stat().st_mtime_ns) for file in text.files]
    key = files if text.files else text.digest(), text.encoding, sorted(tokenizer.get_vocab().items()), probe
    path = cache / f"tokens-v{_CACHE_VERSION}-{digest_of([*key, tokenizer.eos_token_id])}" / "ids.uint32"
    end, dtype = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id], np.dtype("<u4")
    if not path.is_file():
        with (
            atomic_folder(path.parent, exist_ok=True) as folder,
            naming_write_errors(path),
            open(folder / path.name, "wb") as file,
        ):
            for chunk in tqdm(text.chunks(), desc="Tokenizing", unit=" chunks"):
                ids = encode(tokenizer, chunk.text) + (end if chunk.ends_document else [])
                file.write(np.array(ids, dtype).tobytes())
    return TokenFile(path, dtype, path.stat().st_size // dtype.itemsize)
