"""A pretraining corpus: its sources, their weights, and the split into training, validation and test."""

import math
import os
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from paddlenlp.transformers.tokenizer_utils_base import PretrainedTokenizerBase
from tqdm import tqdm

from ..data.text import Text
from ..data.tokens import TokenFile
from ..errors import ASPError, naming_write_errors, parse_count, parse_number
from ..storage.digest import digest_of, digest_of_files
from ..storage.output_folder import atomic_folder
from ..tasks.encoding import encode, end_of_text
from .vocabulary import build_tokenizer
from .windows import Span, Windows

_CHECKED_TOKENS = 1 << 20
# It is in each cached file's name, so that a change of format or tokenising never reads an old file.
_CACHE_VERSION = 3


class Corpus:
    """The text or the token ids to pretrain on.

    Args:
        input_dir: A file, a folder, a preprocessed data set's prefix, or `weight path weight path ...`.
        encoding: The encoding of the text files. By default, it is detected.

    Attributes:
        raw_texts: The sources that are text, and so need a tokenizer.
    """

    def __init__(self, input_dir: str, encoding: str | None = None) -> None:
        self.raw_texts: list[Text] = []
        self._sources: list[Text | TokenFile] = []
        self._weights: list[float | None] = []
        """Each source's weight, or None if `input_dir` gives none."""
        for weight, name in _weighted_names(input_dir):
            text = Text(name, encoding)
            if not text.token_files:
                self.raw_texts.append(text)
            sources: Sequence[Text | TokenFile] = text.token_files or [text]
            if weight:
                weight /= len(sources)
            self._sources += sources
            self._weights += [weight] * len(sources)

    def build_tokenizer(self, vocab_size: int, folder: Path) -> PretrainedTokenizerBase:
        """Learn a lossless BPE vocabulary from the text.

        Args:
            vocab_size: The most tokens that it may have.
            folder: Where to save the tokenizer.

        Returns:
            The tokenizer, loaded from `folder`.
        """
        if len(self.raw_texts) < len(self._sources):
            raise ASPError("The corpus mixes text and token ids: name the tokenizer that made the ids.")
        return build_tokenizer(self.raw_texts, vocab_size, folder)

    def split(
        self,
        shares: str,
        length: int,
        tokenizer: PretrainedTokenizerBase | None,
        vocab_size: int,
        cache: Path,
    ) -> tuple[Windows, ...]:
        """Cut each source into windows: the first for training, the next for validation, the last for test.

        Args:
            shares: The three parts' shares, such as `949,50,1`.
            length: The number of tokens in a window.
            tokenizer: The tokenizer for the sources that are text.
            vocab_size: The model's number of tokens, which the ids are checked against.
            cache: The folder that keeps the ids of the tokenized text.

        Returns:
            The data sets for training, validation and test.
        """
        parse_count("max_seq_length", length)
        self._fractions = _split_fractions(shares)
        self._token_files: list[TokenFile] = []
        counts = []
        for source in self._sources:
            tokens = _tokenized(source, tokenizer, cache) if isinstance(source, Text) else source
            _check_ids(tokens, source.name, vocab_size)
            self._token_files.append(tokens)
            counts.append(_counts(tokens.length, length, self._fractions, source.name))
        return tuple(Windows(self._spans(counts, part), length) for part in range(3))

    def digest(self) -> str:
        """Digest the training data, for `check_same_inputs`. Call it after `split`.

        Returns:
            A value that changes when the training tokens or their weights do.
        """
        files = digest_of_files(tokens.path for tokens in self._token_files)
        return digest_of([files, self._weights, self._fractions[0]])

    def _spans(self, counts: list[list[int]], part: int) -> list[Span]:
        """Return each source's windows in one part. `counts` has each source's number in each part."""
        per_weight = sum(own[0] for own in counts) / sum(weight or 1 for weight in self._weights)
        spans = []
        for tokens, own, weight in zip(self._token_files, counts, self._weights, strict=True):
            drawn = own[part]
            # Weights mix the training data. Evaluation reads each window once.
            if drawn and weight and part == 0:
                drawn = max(round(weight * per_weight), 1)
            spans.append(Span(tokens, sum(own[:part]), own[part], drawn))
        return spans


def _check_ids(tokens: TokenFile, name: str, vocab_size: int) -> None:
    if not tokens.length:
        raise ASPError(f"The corpus is empty: {name} has no text.")
    ids = tokens.read(0, _CHECKED_TOKENS)
    if ids.min() < 0 or ids.max() >= vocab_size:
        raise ASPError(f"{name} has token ids {ids.min()} to {ids.max()}, but vocab_size is {vocab_size}.")


def _counts(tokens: int, length: int, fractions: list[float], name: str) -> list[int]:
    """Return the number of windows in each part. A part with any fraction gets at least one."""
    windows = (tokens - 1) // length
    counts = [max(round(windows * fraction), math.ceil(fraction)) for fraction in fractions]
    # The largest part makes up for the rounding.
    largest = np.argmax(fractions)
    counts[largest] += windows - sum(counts)
    if counts[largest] < 1:
        raise ASPError(
            f"{name} is too small for its split: {tokens} tokens make {windows} windows of {length}. "
            "Add text, or lower max_seq_length."
        )
    return counts


def _weighted_names(input_dir: str) -> list[tuple[float | None, str]]:
    """Return the names in `weight path weight path ...`, or else `input_dir` itself with no weight."""
    words = input_dir.split()
    if not words or len(words) % 2 or os.path.exists(input_dir):
        return [(None, input_dir)]
    try:
        weights = [float(word) for word in words[::2]]
    except ValueError:
        return [(None, input_dir)]
    largest = max(parse_number("Each weight in input_dir", weight) for weight in weights)
    # Scale them so that no sum overflows and no weight rounds to zero.
    scaled = [max(weight / largest, 1e-12) for weight in weights]
    return list(zip(scaled, words[1::2], strict=True))


def _split_fractions(shares: str) -> list[float]:
    """Return the fractions for training, validation and test, which add up to 1."""
    try:
        numbers = [float(share) for share in re.split(r"[,/\s]+", shares.strip())]
    except ValueError:
        numbers = []
    if len(numbers) > 3 or not 0 < sum(numbers) < math.inf or min(numbers) < 0:
        raise ASPError(f"split must be up to three shares, such as 949,50,1, not {shares!r}.")
    return [number / sum(numbers) for number in [*numbers, 0, 0][:3]]


def _tokenized(text: Text, tokenizer: PretrainedTokenizerBase, cache: Path) -> TokenFile:
    """Write the ids to `cache`, with the end-of-text token after each document, unless they are there."""
    content: object
    if text.files:
        # The digest of a huge file reads only parts of it, so its time counts too.
        content = digest_of_files(text.files), [(file.name, file.stat().st_mtime_ns) for file in text.files]
    else:
        content = text.digest()
    probe = encode(tokenizer, " Casing, spaces  and 123 é 字\n")
    key = [content, text.encoding, sorted(tokenizer.get_vocab().items()), probe, tokenizer.eos_token_id]
    path = cache / f"tokens-v{_CACHE_VERSION}-{digest_of(key)}" / "ids.uint32"
    dtype = np.dtype("<u4")
    if not path.is_file():
        with (
            atomic_folder(path.parent, exist_ok=True) as folder,
            naming_write_errors(path),
            open(folder / path.name, "wb") as file,
        ):
            for chunk in tqdm(text.chunks(), desc="Tokenizing", unit=" chunks"):
                ids = encode(tokenizer, chunk.text)
                if chunk.ends_document:
                    ids += end_of_text(tokenizer)
                file.write(np.array(ids, dtype).tobytes())
    return TokenFile(path, dtype, path.stat().st_size // dtype.itemsize)
