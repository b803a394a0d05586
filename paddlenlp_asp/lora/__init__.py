"""LoRA on a sparse model.

PaddleNLP adds a dense update to each adapted weight, so merging an adapter makes a pruned weight dense. Here
the update gets the mask of its weight. The files, in the order of an adapter's life:

- `marks.py` marks the adapters of pruned weights, in memory and in their saved files, and checks that an
  adapter is loaded on its own base. Start there, at `enable_adapter_masks`, which applies all the patches.
- `unsupported.py` rejects the kinds of adapter that cannot be masked.
- `masking.py` masks the update of a marked layer, in `forward` and in `merge`.
- `pruned_base.py` saves a base that was pruned in memory beside the run's adapter.
- `merging.py` loads a base and a saved adapter as one sparse model, for `export`.
- `prefix.py` checks that a tuned prefix fits attention heads which pruning has rotated.
"""
