"""Checkpoint files: reading them, merging shards, atomic saves, and finding one to resume from."""
