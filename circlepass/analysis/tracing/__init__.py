"""Index tracing: where the elements of a tensor, or its whole axes, go through operators."""
