"""Pruning that looks at what the layers compute on sample data."""
