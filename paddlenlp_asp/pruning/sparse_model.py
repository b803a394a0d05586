"""A model together with its selected weights, their layout on this rank, and their masks."""

from collections.abc import Callable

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
from ..parallel.sharded import layout_in
from ..parallel.split import ModelSplit
from ..runtime.ranks import count_over_ranks
from . import mask_state
from .metadata_checks import check_every_save
from .selection import Candidate, recorded_in, select


class SparseModel:
    """Pruning, training and export all go through this class, so they agree on the weights and their axes.

    Building it changes nothing. If the model is split over ranks, that and all methods but `metadata` are
    collective.
    """

    def __init__(self, model: nn.Layer, settings: ASPConfig, checks: bool = True) -> None:
        if not isinstance(model, nn.Layer):
            raise ASPError(f"Expected a paddle.nn.Layer to prune, not {type(model).__name__}.")
        if checks and type(model).__name__ == "ReFTModel":
            raise ASPError(
                "ReFT neither trains nor saves its base. Prune the base first, and set asp to false."
            )
        self.model, self.settings, self.pattern = model, settings, settings.pattern
        self.split = ModelSplit.of(model)
        self.candidates, self.report = select(model, settings, self.split, checks)
        self._has_logged_report = False
        self.chosen = [candidate for candidate in self.candidates if candidate.reason is None]
        self.rotated = is_rotated(model)

    @classmethod
    def as_recorded(cls, model: nn.Layer, metadata: Metadata) -> "SparseModel":
        """Choose the weights that `metadata` claims. Its globs need not match, as under another head."""
        sparse = cls(model, metadata.settings, checks=False)
        sparse.chosen = recorded_in(metadata, model, sparse.candidates)
        return sparse

    def layout(self) -> Layout:
        """Return where the weights live, after waiting for any update that is still on its way."""
        layouts = (mask_state.layout_for(candidate.weight) for candidate in self.candidates)
        layout = next(filter(None, layouts), None) or layout_in(self.model)
        layout.finish_gathers()
        return layout

    def dense_weights(self) -> list[str]:
        """Return the names of the chosen weights that lack the pattern on any rank."""
        return self._failing(lambda weight, axis: has_pattern(weight, self.pattern, axis))

    def check_finite(self) -> None:
        if broken := self._failing(lambda weight, _: is_finite(weight)):
            raise ASPError(f"Cannot prune: NaN or infinite values in {first_few(broken)}.")

    def check_adapters(self) -> None:
        check_adapters(self.model, self.chosen, self.settings.include)

    def apply_masks(self, store: bool = True) -> None:
        """Prune each chosen weight by magnitude, unless it has the pattern already, and attach its mask.

        Without `store`, the masks take no memory until an optimizer reads them from the weights.
        """
        self.check_finite()
        self._warn_of_changed_settings()
        self._mask(self.chosen, store)
        set_metadata(self.model, self.metadata())
        check_every_save()
        mark_masked_adapters(self.model)
        self.log_report_once()

    def log_report_once(self) -> None:
        if not self._has_logged_report:
            logger.info(str(self.report))
        self._has_logged_report = True

    def keep_existing_masks(self) -> bool:
        """Return whether all chosen weights have the pattern. If only some do, attach the masks of those."""
        dense = set(self.dense_weights())
        if not dense:
            return True
        self._warn_of_changed_settings()
        set_metadata(self.model, None)
        # A weight that starts as all zeros has the pattern, but no mask yet.
        dense.update(self._failing(lambda weight, _: bool(count_nonzero(weight))))
        for candidate in self.chosen:
            mask_state.attach_mask(candidate.weight, None)
        self._mask([candidate for candidate in self.chosen if candidate.name not in dense])
        return False

    def release_unchosen(self) -> None:
        """Take the masks off the weights that came sparse, but that these settings leave dense."""
        for candidate in self.candidates:
            if candidate.reason and (mask := mask_state.mask_of(candidate.weight)) and mask.adopted:
                mask_state.attach_mask(candidate.weight, None)

    def mark_kept_zeros(self) -> None:
        """Store kept weights that are zero as -0.0, so that the saved weights alone give back the masks."""
        layout = self.layout()
        weights = [candidate.weight for candidate in self.candidates]
        masked = [(weight, mask) for weight in weights if (mask := mask_state.mask_of(weight))]
        for weight, mask in masked:
            layout.update(weight, mask.shard, mask.keep, mask_state.mark_kept_zeros)
        if masked:
            layout.broadcast_shards([weight for weight, _ in masked])

    def density(self) -> dict[str, float]:
        """Measure the fraction of non-zero values, over the shards of all ranks."""
        nonzero, total = 0, 0
        for candidate in self.chosen:
            layout = mask_state.layout_for(candidate.weight) or Layout()
            if (shard := layout.shard(candidate.weight)).size:
                nonzero += count_nonzero(layout.values(candidate.weight, shard))
                total += shard.size
        nonzero, total = count_over_ranks(nonzero, total)
        return {"asp_density": round(nonzero / total, 6)} if total else {}

    def metadata(self, latent: bool = False) -> Metadata:
        """Describe the weights under the names that they have in the layer that owns the config."""
        prefix = find_config(self.model)[0] + "."
        weights = {entry.name.removeprefix(prefix): entry.reason or entry.axis for entry in self.report}
        return Metadata(self.settings, latent, weights, rotated=self.rotated)

    def _mask(self, candidates: list[Candidate], store: bool = True) -> None:
        layout = self.layout()
        for candidate in candidates:
            enable_adapter_masks()
            mask_state.prune_weight(candidate.weight, self.pattern, candidate.axis, layout)
            if not store:
                mask_state.adopt_mask(candidate.weight, self.pattern, candidate.axis)

    def _failing(self, passes: Callable[[paddle.Tensor, int], bool]) -> list[str]:
        layout = self.layout()
        names = [chosen.name for chosen in self.chosen if not passes(layout.full(chosen.weight), chosen.axis)]
        # Ranks that judged by their own shards alone could take different branches, and hang.
        return list(dict.fromkeys(self.split.gather_from_all(names)))

    def _warn_of_changed_settings(self) -> None:
        self.release_unchosen()
        metadata = model_metadata(self.model)
        if metadata is None or metadata.settings.pattern_settings() == self.settings.pattern_settings():
            return
        earlier, layout = metadata.settings, self.layout()
        if earlier.pattern != self.pattern:
            logger.warning(
                f"The model was pruned to {earlier.pattern} ({earlier.mask_algo}), and is now kept "
                f"{self.pattern} ({self.pattern.algo})."
            )
        unmasked = [
            candidate.name
            for candidate in self.candidates
            if candidate.reason
            and not mask_state.mask_of(candidate.weight)
            and has_pattern(layout.full(candidate.weight), earlier.pattern, candidate.axis)
        ]
        if unmasked:
            logger.warning(
                f"{first_few(unmasked)} will turn dense if trained: the model was pruned with include "
                f"{list(earlier.include)} and exclude {list(earlier.exclude)}."
            )


def is_pruned(model: nn.Layer) -> bool:
    """Return whether the model's record says so, or its weights are 2:4 without one. It is collective."""
    if model_metadata(model):
        return True
    sparse = SparseModel(model, ASPConfig.parse(), checks=False)
    return bool(sparse.chosen) and not sparse.dense_weights()
