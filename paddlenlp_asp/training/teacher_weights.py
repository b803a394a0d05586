"""The dense weights of a teacher: where they come from, where they wait, and their file in a checkpoint.

They stay on the device only if they are small beside its memory. Otherwise the replicas each keep a part of
every weight, and gather it for each use. Where they cannot, each use uploads the weight from the host.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import paddle
from paddle import Tensor, nn
from paddle.distributed.fleet.meta_parallel import PipelineLayer
from paddlenlp.transformers import PretrainedModel
from paddlenlp.transformers.tokenizer_utils_base import PretrainedTokenizerBase
from paddlenlp.utils.log import logger

from ..errors import ASPError, first_few
from ..lora.masking import base_of
from ..masks.arrays import to_host, widen
from ..metadata import config_metadata, config_of
from ..models.config import check_original, load_config, plain_name
from ..models.families import family_of
from ..models.pretrained import load_model
from ..models.unsplit import plain_class, plain_config
from ..parallel.mesh import is_on_this_rank, own_block, shard_bounds
from ..parallel.sharing import joined, own_share
from ..parallel.split import ModelSplit
from ..pruning.sparse_model import SparseModel
from ..runtime.offload import bytes_of, device_bytes, waiting_on_host
from ..runtime.ranks import all_gather_objects, fail_together, rank_and_count
from ..runtime.tensors import as_tensor, local, on_current_device, shaped_view, size_of
from ..storage.digest import digest_of
from ..storage.discovery import TEACHER
from ..storage.staging import Staging, is_first_on_its_disk
from ..storage.weights import open_own_tensors, save_own_tensors

_DEVICE_SHARE = 0.1
_NAME_IT = "Name the dense model with asp_teacher."


class TeacherWeights:
    """For each of a model's weights on this rank, its dense value. Take every method for collective."""

    def __init__(self, sparse: SparseModel, read: Callable[[str], Tensor | None]) -> None:
        """Keep what `read` gives for each name. None stands for an adapter that the teacher lacks."""
        weights = weights_of(sparse.model)
        self._names = {weight: name for name, weight in weights.items()}
        self._file_name = _file_name(sparse)
        self._last_file: Path | str = ""
        size = bytes_of(map(local, weights.values()))
        # In other families, a batch may skip a layer, and its rank would then miss a gather.
        can_share = sparse.split == ModelSplit() and family_of(config_of(sparse.model)) is not None
        should_share = is_large(size) and not is_large(size / rank_and_count()[1])
        self._is_shared = all(all_gather_objects(can_share and should_share))
        self._values = {}
        for name, weight in weights.items():
            value = read(name)
            if value is None:
                continue
            value = on_current_device(value.detach()).astype(weight.dtype)
            if self._is_shared:
                self._values[name] = own_share(value.flatten(), 0).clone()
            else:
                self._values[name] = waiting_on_host(value) if is_large(size) else value.clone()

    @classmethod
    def copy_of(cls, sparse: SparseModel) -> TeacherWeights:
        """Copy the model's weights as they are now."""
        layout = sparse.layout()
        weights = weights_of(sparse.model)
        return cls(sparse, lambda name: layout.full(weights[name]))

    @classmethod
    def named(
        cls, sparse: SparseModel, name: str, tokenizer: PretrainedTokenizerBase | None
    ) -> TeacherWeights:
        """Load the model `name`, which must be of the student's kind, sizes and tokenizer."""
        student = base_of(sparse.model)
        if not isinstance(student, PretrainedModel):
            raise ASPError(f"asp_teacher needs a PaddleNLP model to train, not {type(student).__name__}.")
        check_original(name, student.config, plain_name(student), tokenizer)
        if config_metadata(vars(load_config(name))):
            logger.warning(f"The teacher {name} is itself pruned. Its dense original would teach more.")
        return cls(sparse, weights_saved_as(student, name).get)

    @classmethod
    def saved_in(cls, sparse: SparseModel, checkpoint: str) -> TeacherWeights:
        """Load the weights that `save` has put in a checkpoint."""
        path = Path(checkpoint, _file_name(sparse))
        with fail_together():
            if not path.is_file():
                raise ASPError(
                    f"{checkpoint} has no {path.name}: it was saved without asp_distill, or under another "
                    f"parallel layout. {_NAME_IT}"
                )
            saved = open_own_tensors(path)
            missing = weights_of(sparse.model).keys() - saved
            if missing:
                raise ASPError(f"{path} lacks {first_few(sorted(missing))}. {_NAME_IT}")
        return cls(sparse, lambda name: as_tensor(widen(saved[name]())))

    def value_of(self, weight: Tensor) -> Tensor:
        """Return the teacher's value of one of the student's weights, as `Layout.full` would."""
        name = self._names[weight]
        if name not in self._values:
            # The adapter's layer then skips its work.
            absent = paddle.zeros(weight.shape, weight.dtype)
            absent.asp_is_absent = True
            return absent
        if self._is_shared:
            return shaped_view(joined(self._values[name], 0, size_of(weight)), weight.shape)
        return on_current_device(self._values[name])

    def save(self, staging: Staging) -> None:
        """Write the weights into a checkpoint. Ranks that hold the same ones share a file."""
        path = staging.folder / self._file_name
        peers = [rank for rank, name in enumerate(all_gather_objects(path.name)) if name == path.name]
        must_write = is_first_on_its_disk(staging.folder, peers)
        if must_write:
            # The teacher never changes, so all checkpoints can share one copy on disk.
            # This fails in the first save, if the last file has been deleted, or if the disk takes no links.
            with suppress(OSError):
                os.link(self._last_file, path)
                must_write = False
        self._last_file = staging.final / path.name
        if not any(all_gather_objects(must_write)):
            return
        arrays = {}
        for weight, name in self._names.items():
            value = self.value_of(weight)
            if must_write:
                arrays[name] = to_host(value)
        with fail_together():
            if must_write:
                save_own_tensors(arrays, path)


def is_large(size: float) -> bool:
    """Return whether a teacher of so many bytes would take too much of the device to stay there."""
    return paddle.get_device() != "cpu" and size > _DEVICE_SHARE * device_bytes()


def weights_saved_as(model: PretrainedModel, name: str) -> dict[str, Tensor]:
    """Load another model of the same kind on the host, and return this rank's weights, but no adapter."""
    other, _ = load_model(name, plain_class(model), {"config": plain_config(model)}, as_stored=True)
    saved = other.state_dict()
    own = weights_of(model)
    return {key: own_block(saved[key], own[key]) for key in own if ".lora_" not in key}


def weights_of(model: nn.Layer) -> dict[str, Tensor]:
    """Return the weights that this rank holds, by the names that they have on one process."""
    base = base_of(model)
    weights = base.state_dict() if isinstance(base, PipelineLayer) else dict(base.named_parameters())
    return {name: weight for name, weight in weights.items() if is_on_this_rank(weight)}


def _file_name(sparse: SparseModel) -> str:
    """Return a name that is the same on two ranks only if they hold the same shards."""
    split = sparse.split
    parts = [TEACHER]
    if split.pipeline or split.meshes:
        shards = [(name, shard_bounds(weight)) for name, weight in weights_of(sparse.model).items()]
        parts.append(digest_of(shards)[:8])
    if split.tensor:
        parts.append(f"{split.tensor.rank + 1}-of-{split.tensor.nranks}")
    return ".".join([*parts, "safetensors"])
