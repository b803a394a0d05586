"""N:M arithmetic on NumPy arrays and Paddle tensors. It knows no model, and does not import Paddle."""

from .pattern import Pattern
from .weights import check_sparsity, create_mask

__all__ = ["Pattern", "check_sparsity", "create_mask"]
