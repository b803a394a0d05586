"""LoRA on a sparse model."""
