"""Running two models on the same samples, their scores with intervals, and the verdict."""
