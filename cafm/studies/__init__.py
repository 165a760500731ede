"""Several runs from one gin file, and their comparison."""
