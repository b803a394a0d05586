"""The default recipe: the masks are chosen once, and stay."""

from .base import Recipe


class FixedMasks(Recipe):
    def start(self) -> None:
        self.sparse.apply_masks()
