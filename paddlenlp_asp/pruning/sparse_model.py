"""A model together with its selected weights, their layout on this rank, and their masks."""

from collections.abc import Callable
from typing import TypeVar

import paddle
from paddle import nn
from paddlenlp.utils.log import logger

from ..config import ASPConfig
from ..errors import ASPError, first_few
from ..lora.marks import enable_adapter_masks, mark_masked_adapters
from ..lora.unsupported import check_adapters
from ..masks.weights import count_nonzero, has_pattern, is_finite
from ..metadata import Metadata, find_config, is_rotated, model_metadata, set_metadata
from ..parallel.layout import Layout
from ..parallel.mesh import is_on_this_rank
from ..parallel.sharded import layout_in
from ..parallel.split import ModelSplit
from ..runtime.ranks import count_over_ranks
from .mask_state import adopt_mask, attach_mask, layout_for, mark_kept_zeros, mask_of, prune_weight
from .metadata_checks import check_every_save
from .report import PruneReport, WeightReport
from .selection import Candidate, check_report, find_candidates, names_by_tensor, recorded_in

_Kind = TypeVar("_Kind", bound="SparseModel")


class SparseModel:
    """A model and the choice of its weights to prune.

    Pruning, training and export all go through this class, so they agree on the weights and their axes.
    Building it changes nothing. If the model is split over ranks, that and all methods but `metadata` are
    collective.

    Attributes:
        candidates: The parameters of two or more dimensions on this rank.
        chosen: The candidates that are pruned.
        report: The decision for each weight of the full model.
        rotated: Whether pruning has rotated the attention heads' values.
    """

    def __init__(self, model: nn.Layer, settings: ASPConfig, checks: bool = True) -> None:
        """Select the weights. With `checks`, raise if the settings do not fit the model."""
        if not isinstance(model, nn.Layer):
            raise ASPError(f"Expected a paddle.nn.Layer to prune, not {type(model).__name__}.")
        if checks and type(model).__name__ == "ReFTModel":
            raise ASPError(
                "ReFT neither trains nor saves its base. Prune the base first, and set asp to false."
            )
        self.model = model
        self.settings = settings
        self.pattern = settings.pattern
        self.split = ModelSplit.of(model)
        self.rotated = is_rotated(model)
        self._has_logged_report = False

        found = find_candidates(model, settings)
        self.candidates = [candidate for candidate in found if is_on_this_rank(candidate.weight)]
        self.chosen = [candidate for candidate in self.candidates if not candidate.reason]
        entries = [
            WeightReport(
                candidate.name, self.split.full_shape(candidate.weight), candidate.reason, candidate.axis
            )
            for candidate in found
        ]
        self.report = PruneReport(str(self.pattern), tuple(self.split.gather_from_stages(entries)))
        if checks:
            self._check_selection(found)

    @classmethod
    def as_recorded(cls: type[_Kind], model: nn.Layer, metadata: Metadata) -> _Kind:
        """Choose the weights that `metadata` claims. Its globs need not match, as under another head."""
        sparse = cls(model, metadata.settings, checks=False)
        sparse.chosen = recorded_in(metadata, model, sparse.candidates)
        return sparse

    def layout(self) -> Layout:
        """Return where the weights live, after waiting for any update that is still on its way."""
        for candidate in self.candidates:
            layout = layout_for(candidate.weight)
            if layout:
                break
        else:
            layout = layout_in(self.model)
        layout.finish_gathers()
        return layout

    def dense_weights(self) -> list[str]:
        """Return the names of the chosen weights that lack the pattern on any rank."""
        return self._failing(lambda weight, axis: has_pattern(weight, self.pattern, axis))

    def check_finite(self) -> None:
        """Raise if a chosen weight holds a NaN or an infinite value."""
        broken = self._failing(lambda weight, _: is_finite(weight))
        if broken:
            raise ASPError(f"Cannot prune: NaN or infinite values in {first_few(broken)}.")

    def check_adapters(self) -> None:
        """Raise if a chosen weight has an adapter that cannot be masked."""
        check_adapters(self.model, self.chosen, self.settings.include)

    def apply_masks(self, store: bool = True) -> None:
        """Prune each chosen weight by magnitude, unless it has the pattern already, and attach its mask.

        Without `store`, the masks take no memory until an optimizer reads them from the weights.
        """
        self.check_finite()
        self._warn_of_changed_pattern()
        self.release_unchosen()
        self._mask(self.chosen, store)
        set_metadata(self.model, self.metadata())
        check_every_save()
        mark_masked_adapters(self.model)
        self.log_report_once()

    def log_report_once(self) -> None:
        """Log the table of pruned and skipped weights, unless this object has done so."""
        if not self._has_logged_report:
            logger.info(str(self.report))
        self._has_logged_report = True

    def keep_existing_masks(self) -> bool:
        """Return whether all chosen weights have the pattern. If only some do, attach the masks of those."""
        dense = set(self.dense_weights())
        if not dense:
            return True
        self._warn_of_changed_pattern()
        self.release_unchosen()
        set_metadata(self.model, None)
        # A weight that starts as all zeros has the pattern, but no mask yet.
        dense.update(self._failing(lambda weight, _: count_nonzero(weight) > 0))
        for candidate in self.chosen:
            attach_mask(candidate.weight, None)
        self._mask([candidate for candidate in self.chosen if candidate.name not in dense])
        return False

    def release_unchosen(self) -> None:
        """Take the masks off the weights that came sparse, but that these settings leave dense."""
        for candidate in self.candidates:
            mask = mask_of(candidate.weight)
            if candidate.reason and mask and mask.adopted:
                attach_mask(candidate.weight, None)

    def mark_kept_zeros(self) -> None:
        """Store kept weights that are zero as -0.0, so that the saved weights alone give back the masks."""
        layout = self.layout()
        masked = []
        for candidate in self.candidates:
            mask = mask_of(candidate.weight)
            if mask:
                layout.update(candidate.weight, mask.shard, mask.keep, mark_kept_zeros)
                masked.append(candidate.weight)
        if masked:
            layout.broadcast_shards(masked)

    def density(self) -> dict[str, float]:
        """Measure the fraction of non-zero values over the shards of all ranks, as an entry for the log."""
        nonzero = 0
        total = 0
        for candidate in self.chosen:
            layout = layout_for(candidate.weight) or Layout(None)
            shard = layout.shard(candidate.weight)
            if shard.size:
                nonzero += count_nonzero(layout.values(candidate.weight, shard))
                total += shard.size
        nonzero, total = count_over_ranks(nonzero, total)
        return {"asp_density": round(nonzero / total, 6)} if total else {}

    def metadata(self, latent: bool = False) -> Metadata:
        """Describe the weights under the names that they have in the layer that owns the config."""
        prefix = find_config(self.model)[0] + "."
        weights = {entry.name.removeprefix(prefix): entry.reason or entry.axis for entry in self.report}
        return Metadata(self.settings, latent, weights, rotated=self.rotated)

    def _check_selection(self, candidates: list[Candidate]) -> None:
        """Raise on all ranks alike if the settings do not fit the model, or the way that it is split."""
        names_of = names_by_tensor(self.model)
        names = []
        conflicts = []
        for candidate in candidates:
            names += names_of[candidate.weight]
            if not candidate.reason:
                conflicts.append(
                    self.split.conflict(candidate.name, candidate.weight, candidate.axis, self.pattern)
                )
        check_report(self.report, self.split.gather_from_stages(names), self.settings)
        for conflict in self.split.gather_from_stages(conflicts):
            if conflict:
                raise ASPError(conflict)

    def _mask(self, candidates: list[Candidate], store: bool = True) -> None:
        layout = self.layout()
        for candidate in candidates:
            enable_adapter_masks()
            prune_weight(candidate.weight, self.pattern, candidate.axis, layout)
            if not store:
                adopt_mask(candidate.weight, self.pattern, candidate.axis)

    def _failing(self, passes: Callable[[paddle.Tensor, int], bool]) -> list[str]:
        """Return the names of the chosen weights for which `passes(weight, axis)` is false on any rank."""
        layout = self.layout()
        names = [chosen.name for chosen in self.chosen if not passes(layout.full(chosen.weight), chosen.axis)]
        # Ranks that judged by their own shards alone could take different branches, and hang.
        return list(dict.fromkeys(self.split.gather_from_all(names)))

    def _warn_of_changed_pattern(self) -> None:
        metadata = model_metadata(self.model)
        if metadata and metadata.settings.pattern != self.pattern:
            earlier = metadata.settings.pattern
            logger.warning(
                f"The model was pruned to {earlier} ({earlier.algo}), and is now kept "
                f"{self.pattern} ({self.pattern.algo})."
            )


def is_pruned(model: nn.Layer) -> bool:
    """Return whether the model's metadata says so, or its weights are 2:4 without any. It is collective."""
    if model_metadata(model):
        return True
    sparse = SparseModel(model, ASPConfig.parse(), checks=False)
    return bool(sparse.chosen) and not sparse.dense_weights()
