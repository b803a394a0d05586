"""Writing a sparse model for other runtimes, and checking saved weights."""
