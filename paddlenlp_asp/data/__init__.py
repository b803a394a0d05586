"""From users' files to records, from records to samples, and from samples to batches."""
