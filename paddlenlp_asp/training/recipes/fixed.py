"""The default recipe."""

from .base import Recipe


class FixedMasks(Recipe):
    """The masks are chosen once, and stay."""

    def start(self) -> None:
        self.sparse.apply_masks()
