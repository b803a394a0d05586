"""Which weights of a model are pruned, how, and the report."""
