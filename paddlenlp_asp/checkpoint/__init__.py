"""Saved models: finding, reading and importing them."""
