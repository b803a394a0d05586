"""The arguments, the callback, the Trainer and the optimizer hook."""
