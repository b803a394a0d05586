"""A model that stays on the host as it was stored, so that it takes no more memory than its files do."""

from dataclasses import replace
from pathlib import Path

from paddlenlp.transformers import PretrainedModel
from paddlenlp.transformers.tokenizer_utils_base import PretrainedTokenizerBase

from ..errors import naming_write_errors
from ..masks.arrays import dtype_name, to_host
from ..metadata import UNUSED, set_metadata
from ..patches.heads import fix_for_plain_text
from ..pruning.sparse_model import SparseModel
from ..runtime.offload import on_host, release_freed_memory, share_buffers, use_array_as_memory
from ..storage.pickles import named_bfloat16
from .extras import extras_of, name_files_left
from .hf_folder import converted, write_like_source
from .paddle_folder import write_paddle_folder
from .pretrained import load_model
from .source import Name


def load_offloaded(
    name: Name, dtype: str | None = None
) -> tuple[PretrainedModel, PretrainedTokenizerBase | None]:
    """Load a model and its tokenizer. Each weight has its stored dtype, unless `dtype` is given.

    The model runs only inside `evaluating_with(model, fetched)`.
    """
    with on_host():
        model, tokenizer = load_model(name, None, {}, as_stored=True)
    for weight_name, weight in model.named_parameters():
        if dtype and dtype_name(weight) != dtype:
            use_array_as_memory(weight, converted(named_bfloat16(to_host(weight)), dtype, weight_name))
    share_buffers(model)
    release_freed_memory()
    fix_for_plain_text(model)
    return model, tokenizer


def save_in_source_format(
    sparse: SparseModel,
    tokenizer: PretrainedTokenizerBase | None,
    folder: Path,
    dtype: str | None = None,
    as_paddle: bool = False,
) -> None:
    """Write a model of `load_offloaded` in the format that it came in, or with `as_paddle` in PaddleNLP's.

    `dtype` is the one that it was loaded with. The model cannot be used afterwards.
    """
    model = sparse.model
    extras = extras_of(model)
    with naming_write_errors(folder):
        if extras.source and extras.is_imported and not as_paddle:
            write_like_source(sparse, extras.source, folder, dtype)
            name_files_left(model)
        else:
            metadata = sparse.metadata()
            matrices = {name: UNUSED for name, array in extras.unused.items() if array.ndim > 1}
            set_metadata(model, replace(metadata, weights=metadata.weights | matrices))
            write_paddle_folder(
                model, tokenizer, extras.unused | model.state_dict(), folder, safetensors=True
            )
