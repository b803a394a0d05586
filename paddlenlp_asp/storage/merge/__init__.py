"""Merging shards on the host, within a budget of device memory."""
