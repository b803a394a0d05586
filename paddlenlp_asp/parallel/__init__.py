"""Which shard of a weight this rank holds under each parallel mode, and the collectives on shards."""
