"""Measuring a model, and what pruning has cost it."""
