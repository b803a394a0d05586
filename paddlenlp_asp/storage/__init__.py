"""Files on disk: weights, atomic writes, locks, merges of shards, and finding a checkpoint to resume."""
